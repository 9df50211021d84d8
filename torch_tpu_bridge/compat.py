"""Every patch to a dependency, each with the condition for removing it."""

import copy
import importlib
import inspect
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

# What torchax 0.0.13 names in its tables and PyTorch 2.13 removed. Drop these when torchax imports without them.
REMOVED_OPERATORS = "cholesky", "qr"
REMOVED_OVERLOADS = {
    "all": "dimname dimname_out",
    "index_add": "dimname",
    "index_copy": "dimname",
    "index_copy_": "dimname",
    "index_fill": "Dimname_Scalar Dimname_Tensor",
    "index_fill_": "Dimname_Scalar Dimname_Tensor",
    "norm": "names_ScalarOpt_dim names_ScalarOpt_dim_dtype names_dtype_out names_out",
    "prod": "dim_Dimname",
    "std": "correction_names correction_names_out names_dim names_out",
    "std_mean": "correction_names names_dim",
    "unbind": "Dimname",
}
_READERS, _READERS_LOCK = list[ExitStack](), threading.Lock()
_LOG = logging.getLogger("vllm.torch_tpu_bridge")
_AFRESH = ContextVar("afresh", default=False)


@cache
def import_torchax() -> ModuleType:
    """Import torchax and its ATen lowerings, and leave the rest of the process's PyTorch as it was.

    torchax also claims PyTorch's one custom device, turns off the fast path of `nn.MultiheadAttention` and opts in to
    libtpu's telemetry. We use none of that. Stop masking it when torchax does it on request and not on import.
    """
    aten: Any = torch.ops.aten
    missing = [(aten, name) for name in REMOVED_OPERATORS]
    missing += [(getattr(aten, op), name) for op, names in REMOVED_OVERLOADS.items() for name in names.split()]
    with ExitStack() as stack:
        for owner, name in missing:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(), create=True))
        for name in "utils.rename_privateuse1_backend", "_register_device_module", "backends.mha.set_fastpath_enabled":
            stack.enter_context(mock.patch(f"torch.{name}"))
        if "ENABLE_RUNTIME_UPTIME_TELEMETRY" not in os.environ:
            stack.callback(os.environ.pop, "ENABLE_RUNTIME_UPTIME_TELEMETRY", None)
        importlib.import_module("torchax.ops.jaten")
    return importlib.import_module("torchax")


@contextmanager
def configs_in_any_encoding() -> Iterator[None]:
    """Transformers refuses a config that an editor saved with a byte order mark. Drop this when it does not.

    Threads may enter and leave in any order, so the patches are undone from one stack.
    """
    _add_reader()
    try:
        yield
    finally:
        with _READERS_LOCK:
            _READERS.pop().close()


def _add_reader() -> None:
    from transformers import GenerationConfig, PreTrainedConfig

    def read(_: type, file: str) -> Any:
        return PreTrainedConfig._decode_special_floats(json.loads(Path(file).read_bytes()))

    with _READERS_LOCK:
        _READERS.append(patches := ExitStack())
        for kind in GenerationConfig, PreTrainedConfig:
            patches.enter_context(mock.patch.object(kind, "_dict_from_json_file", classmethod(read)))


@cache
def allow_any_head_count(model_config: Any) -> None:
    """vLLM holds the parallel sizes to its own classes, before any hook of a platform runs. Drop this when one does."""
    verify = model_config.verify_with_parallel_config

    def verify_for_one_device(self: Any, parallel_config: Any) -> None:
        whole = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "enable_expert_parallel": False}
        with mock.patch.dict(vars(parallel_config), whole):
            verify(self, parallel_config)

    model_config.verify_with_parallel_config = verify_for_one_device


def set_batch_defaults(engine_args: Any, tokens: int, sequences: int) -> None:
    """vLLM's defaults are a GPU's, and would add buckets to compile. Drop this when a platform can give its own."""
    from_usage = engine_args.get_batch_defaults(1)[0]
    defaults = dict.fromkeys(from_usage, tokens), dict.fromkeys(from_usage, sequences)
    engine_args.get_batch_defaults = staticmethod(lambda world_size: defaults)


def leave_quantization_to_us(model_config: Any, vllm_config: Any) -> None:
    """vLLM knows only its own methods, and would build its layers around their GPU kernels.

    Drop this when a platform can say that it quantizes for itself.
    """
    model_config._verify_quantization = lambda self: None
    vllm_config._get_quantization_config = staticmethod(lambda *_: None)


def leave_the_cache_unquantized(arg_utils: Any) -> None:
    """vLLM takes `--kv-cache-dtype auto` for fp8 if a ModelOpt checkpoint has scales for that, and `load` does not.

    Drop this when a platform is asked.
    """
    arg_utils.resolve_kv_cache_dtype_string = lambda kv_cache_dtype, model_config: kv_cache_dtype


@cache
def read_model_configs_through(engine_args: Any, reader: Callable[[Any, Any], Any]) -> None:
    """vLLM reads a checkpoint's config before a platform sees it. Drop this when a platform has a say in that."""
    create = engine_args.create_model_config
    engine_args.create_model_config = wraps(create)(lambda self: reader(self, create))


def own_placement_group(executor: ModuleType) -> Any:
    """vLLM refuses a placement group that gives a worker several chips. Drop this when it does not."""
    return mock.patch.object(executor, "initialize_ray_cluster")


def say_how_to_get_ray(ray_utils: Any, advice: str) -> None:
    """vLLM refuses Ray's absence before a platform is asked, and names no version. Drop this when one is asked."""

    def refuse() -> None:
        raise ValueError(f"Serving on several hosts needs Ray. {advice}.")

    ray_utils.assert_ray_available = refuse


@cache
def always_read_configs_in_any_encoding() -> None:
    """vLLM reads them in many places, and passes over a generation config that fails. Drop this with its namesake."""
    _add_reader()


def allow_adapters(model_config: Any) -> None:
    """vLLM asks its own class whether it takes LoRA, and ours is a pass. Drop this when a platform is asked."""
    model_config.is_lora_supported = True


def inspect_models_in_process(registry: Any) -> None:
    """vLLM imports a model's class in a new interpreter, lest it start CUDA, which adds many seconds to a first start.

    Drop this when that is left to the platform.
    """
    registry._run_in_subprocess = lambda function: function()


def accept_any_causal_model(registry: Any, stand_in: str) -> None:
    """vLLM turns away a Transformers model whose attention is inline. Drop this when a platform may vouch for one."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    resolve = registry._try_resolve_transformers

    def resolve_or_accept(architecture: str, model_config: Any) -> str | None:
        config = model_config.hf_config
        remote = model_config.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        if remote or (model_config.model_impl == "transformers" and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            return stand_in
        return resolve(architecture, model_config)

    registry._try_resolve_transformers = resolve_or_accept


@cache
def load_adapters_first(engine: Any, async_engine: Any) -> None:
    """vLLM reads a request's adapter within a step, where an error ends the engine. Drop this when it checks sooner."""
    add, add_async = engine.add_request, async_engine.add_request

    def unchecked(self: Any, method: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(method).bind(self, *args, **kwargs).arguments
        request = given.get("lora_request") or getattr(given["prompt"], "lora_request", None)
        checked = vars(self).setdefault("_checked_adapters", {})
        if request and self.vllm_config.lora_config and checked.get(request.lora_int_id) is not request:
            return request
        return None

    @wraps(add)
    def add_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        if request := unchecked(self, add, args, kwargs):
            self.engine_core.add_lora(request)
            self._checked_adapters[request.lora_int_id] = request
        return add(self, *args, **kwargs)

    @wraps(add_async)
    async def add_request_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        if request := unchecked(self, add_async, args, kwargs):
            await self.add_lora(request)
            self._checked_adapters[request.lora_int_id] = request
        return await add_async(self, *args, **kwargs)

    engine.add_request, async_engine.add_request = add_request, add_request_async


@cache
def schedulers(scheduler: Any) -> Any:
    """Those made from now on, by the identity of their configs. They act on a step's `failures`.

    A worker cannot clear the prefix cache or fail one request, and its scheduler can. Drop this when a worker can.
    """
    made, build, update = WeakValueDictionary[int, Any](), scheduler.__init__, scheduler.update_from_output

    @wraps(build)
    def build_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        made[id(self.vllm_config)] = self

    @wraps(update)
    def update_and_fail(self: Any, schedule: Any, output: Any) -> Any:
        for name, failure in getattr(output, "failures", {}).items():
            _fail_or_retry(self, name, failure)
        return update(self, schedule, output)

    scheduler.__init__, scheduler.update_from_output = build_and_note, update_and_fail
    return made


def _fail_or_retry(scheduler: Any, name: str, failure: Any) -> None:
    request = scheduler.requests.get(name)
    if not request or request.is_finished() or (request.drop_stale_output and request.num_stale_output_tokens):
        return  # async scheduling ran a step whose output nobody wants
    if failure.evict:
        blocks = scheduler.kv_cache_manager.get_block_ids(name)
        scheduler.kv_cache_manager.evict_blocks({block for group in blocks for block in group})
    if not failure.retry:
        scheduler.grammar_compile_error_reqs[name] = failure.error  # it ends the requests that it finds there
        return
    field = "sampling_params" if request.sampling_params else "pooling_params"
    params = copy.copy(getattr(request, field))  # the samples of one prompt may share them
    params.skip_reading_prefix_cache = True
    setattr(request, field, params)
    if request in scheduler.running:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)


def forget_computed(scheduler: Any) -> None:
    """Its prefix and encoder caches, and the tokens of running requests. Drop this with `schedulers`."""
    scheduler.reset_prefix_cache(reset_running_requests=True)
    scheduler.reset_encoder_cache()


def honour_every_eos(sampling_params: Any) -> None:
    """vLLM adds a model's further EOS tokens to `stop_token_ids`, after it has checked and cached that list.

    An engine in the same process reads the stale cache. One in another checks the longer list against the limit. So
    they stay out of the list, and the scheduler reads the set of all stop tokens. Drop this when vLLM does likewise.
    """
    update = sampling_params.update_from_generation_config

    @wraps(update)
    def update_apart(self: Any, *args: Any, **kwargs: Any) -> None:
        given = self.stop_token_ids = self.stop_token_ids or []
        self._stop_token_ids_set = frozenset(given)
        self._all_stop_token_ids = set(given)
        update(self, *args, **kwargs)
        self.stop_token_ids = given

    def stop_tokens(self: Any) -> Any:
        return self._stop_token_ids_set if self.ignore_eos else self._all_stop_token_ids

    sampling_params.update_from_generation_config = update_apart
    sampling_params.stop_token_ids_set = property(stop_tokens)


class _Undecodable(NamedTuple):
    """What the engine core needs to refuse a request that it could not decode."""

    request_id: str
    client_index: int
    error: Exception


def survive_undecodable_requests(core: Any) -> None:
    """An error in decoding a request ends the engine core's input thread, and every later request waits for ever.

    It is raised in preprocessing instead, where vLLM answers it. Drop this when vLLM catches it.
    """
    import msgspec

    preprocess = core.EngineCoreProc.preprocess_add_request

    class Decoder(core.MsgpackDecoder):
        def decode(self, bufs: Any) -> Any:
            try:
                return super().decode(bufs)
            except Exception as error:
                if self.decoder.type is not core.EngineCoreRequest:
                    raise
                values = msgspec.msgpack.decode(bufs[0], type=list[msgspec.Raw])
                fields = dict(zip(core.EngineCoreRequest.__struct_fields__, values, strict=False))
                client = msgspec.msgpack.decode(fields["client_index"]) if "client_index" in fields else 0
                return _Undecodable(msgspec.msgpack.decode(fields["request_id"]), client, error)

    @wraps(preprocess)
    def preprocess_or_refuse(self: Any, request: Any) -> Any:
        if isinstance(request, _Undecodable):
            raise core.VLLMValidationError(f"The engine cannot read this request: {request.error}")
        return preprocess(self, request)

    core.MsgpackDecoder = Decoder
    core.EngineCoreProc.preprocess_add_request = preprocess_or_refuse


def survive_rejected_requests(core: Any) -> None:
    """An error in queueing a request ends the engine core, and one in preprocessing it reaches no client.

    Drop this when vLLM sends both to the request's client.
    """
    engine_core = core.EngineCoreProc
    handle = engine_core._handle_client_request

    def refuse(self: Any, request: Any) -> None:
        _LOG.exception("The engine cannot take request %s.", request.request_id)
        error = core.RequestError("rejected", f"The engine cannot take this request: {sys.exception()!r}")
        self._send_finish_outputs_to_client([request.request_id], request.client_index, core.FinishReason.ERROR, error)

    @wraps(handle)
    def handle_or_refuse(self: Any, kind: Any, request: Any) -> None:
        try:
            handle(self, kind, request)
        except Exception:
            if kind != core.EngineCoreRequestType.ADD:
                raise
            refuse(self, request[0])

    engine_core._handle_client_request = handle_or_refuse
    engine_core._handle_request_preproc_error = refuse


def forget_unsent_requests(engine: Any, async_engine: Any) -> None:
    """vLLM registers a request before it sends it, and leaves it registered if sending raises.

    `LLM` then waits for it for ever, and the server counts it as running. Drop this when vLLM takes it back.
    """
    add, add_async = engine.add_request, async_engine._add_request

    @wraps(add)
    def add_or_forget(self: Any, *args: Any, **kwargs: Any) -> Any:
        noted = self.output_processor.request_states
        before = len(noted)
        try:
            return add(self, *args, **kwargs)
        except Exception:
            self.abort_request(list(noted)[before:], internal=True)
            raise

    @wraps(add_async)
    async def add_or_forget_async(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        try:
            await add_async(self, request, *args, **kwargs)
        except Exception:
            await self.abort(request.request_id, internal=True)
            raise

    engine.add_request = add_or_forget
    async_engine._add_request = add_or_forget_async


def pass_on_causes(output_processor: Any) -> None:
    """`LLM` drops the cause of a failed request, and fails an assertion on one that pools.

    The cause is logged, and is a completion's `stop_reason` or a pooled output's `error`. Drop this when vLLM keeps it.
    """
    process = output_processor.process_outputs

    @wraps(process)
    def process_with_causes(self: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        pooling = {}
        for output in outputs:
            if output.error and (state := self.request_states.get(output.request_id)):
                if not output.error.retryable:  # a paused engine's refusals are routine
                    _LOG.error("Request %s has failed. %s", output.request_id, output.error.message)
                output.stop_reason = output.error.message
                if not state.detokenizer:
                    output.pooling_output = torch.empty(0)
                    pooling[state.external_req_id] = output.error
        processed = process(self, outputs, *args, **kwargs)
        for result in processed.request_outputs if pooling else ():
            result.error = pooling.get(result.request_id, result.error)
        return processed

    output_processor.process_outputs = process_with_causes


_CONSTANTS = WeakKeyDictionary[Any, dict[Any, Any]]()


def keep_constants() -> None:
    """A model may cache a mask that it made in a trace. Drop this when JAX keeps a trace's constants past its end."""
    from jax._src.core import trace_ctx

    trace: Any = trace_ctx.trace
    if hasattr(trace, "frame"):
        _CONSTANTS[trace] = trace.frame.constvar_to_val


def has_ended(x: Any) -> bool:
    """Whether this is a tracer of a trace that is over. Drop this when JAX marks such traces as invalid."""
    trace: Any = getattr(x, "_trace", None)
    return trace in _CONSTANTS and _CONSTANTS[trace] is not trace.frame.constvar_to_val


def constant_value(x: Any) -> Any:
    """The value of a tracer that depends on no argument of its trace, or None. Drop this when JAX has such a call."""
    import jax

    values: dict[Any, Any] = {}
    pending, order = [(x, False)], []
    while pending:
        tracer, ready = pending.pop()
        if not isinstance(tracer, jax.core.Tracer) or not hasattr(tracer, "parent"):
            return None if isinstance(tracer, jax.core.Tracer) else tracer
        if ready:
            order.append(tracer.parent)
        elif id(tracer.val) not in values:
            constant = tracer.get_const()
            if constant is None and has_ended(tracer):
                constant = _CONSTANTS[tracer._trace].get(tracer.val)
            values[id(tracer.val)] = constant
            if constant is None:
                if tracer.parent is None or tracer.parent.primitive.name == "refusal":
                    return None
                pending += [(tracer, True), *((operand, False) for operand in tracer.parent.in_tracers)]
    with jax.core.eval_context():
        for eqn in order:
            operands = (values[id(operand.val)] for operand in eqn.in_tracers)
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            values.update(
                zip(map(id, eqn.outvars), results if eqn.primitive.multiple_results else [results], strict=True)
            )
    return values[id(x.val)]


def compile_afresh(lowered: Any) -> Any:
    """Compile past JAX's own disk cache. A CPU executable read from there loses its code when it is serialized again.

    Drop this when it does not, or when `jax_enable_compilation_cache` can be turned off for one call.
    """
    _heed_afresh()
    token = _AFRESH.set(True)
    try:
        return lowered.compile()
    finally:
        _AFRESH.reset(token)


@cache
def _heed_afresh() -> None:
    from jax._src import compilation_cache

    is_used = compilation_cache.is_cache_used
    compilation_cache.is_cache_used = lambda backend: not _AFRESH.get() and is_used(backend)
