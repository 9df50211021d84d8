"""Patches to how vLLM builds and checks its config, most of it before any hook of a platform runs."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


@cache
def allow_any_head_count(model_config: Any) -> None:
    """Have `ModelConfig` check a model as for one device.

    vLLM holds the parallel sizes to what its own classes can shard, before any hook of a platform runs. Drop this when
    one runs first.
    """
    verify = model_config.verify_with_parallel_config

    def verify_for_one_device(self: Any, parallel_config: Any) -> None:
        one_device = copy.copy(parallel_config)
        one_device.tensor_parallel_size = 1
        one_device.pipeline_parallel_size = 1
        one_device.enable_expert_parallel = False
        verify(self, one_device)

    model_config.verify_with_parallel_config = verify_for_one_device


def set_batch_defaults(engine_args: Any, tokens: int, sequences: int) -> None:
    """Set the defaults of `--max-num-batched-tokens` and `--max-num-seqs`.

    vLLM's are a GPU's, and would add buckets to compile. Drop this when a platform can give its own.
    """
    usage_contexts = engine_args.get_batch_defaults(1)[0]
    defaults = dict.fromkeys(usage_contexts, tokens), dict.fromkeys(usage_contexts, sequences)
    engine_args.get_batch_defaults = staticmethod(lambda world_size: defaults)


@cache
def before_engine_config(engine_args: Any, prepare: Callable[[Any, Any], None]) -> None:
    """Call `prepare(arguments, usage_context)` before vLLM makes its config from the engine's arguments.

    The config does not say whether it is a server's or an offline engine's. Drop this when it does.
    """
    # `create_engine_config`, which calls this, may be under way by the time that a platform can patch it.
    set_defaults = engine_args._set_default_max_num_seqs_and_batched_tokens_args

    @wraps(set_defaults)
    def prepare_and_set(self: Any, usage_context: Any, *configs: Any) -> None:
        prepare(self, usage_context)
        set_defaults(self, usage_context, *configs)

    engine_args._set_default_max_num_seqs_and_batched_tokens_args = prepare_and_set


def leave_quantization_to_us(model_config: Any, vllm_config: Any) -> None:
    """Have vLLM neither check a quantization method nor build layers for it.

    It knows only its own methods, and would build its layers around their GPU kernels. Drop this when a platform can
    say that it quantizes for itself.
    """
    model_config._verify_quantization = lambda self: None
    vllm_config._get_quantization_config = staticmethod(lambda *_: None)


def leave_the_cache_unquantized(arg_utils: Any) -> None:
    """Have `--kv-cache-dtype auto` always mean the model's dtype, as it does for `load`.

    vLLM takes it for fp8 if a ModelOpt checkpoint has scales for that. Drop this when a platform is asked.
    """
    arg_utils.resolve_kv_cache_dtype_string = lambda kv_cache_dtype, model_config: kv_cache_dtype


@cache
def read_model_configs_through(engine_args: Any, reader: Callable[[Any, Any], Any]) -> None:
    """Have `reader(arguments, create_model_config)` make each `ModelConfig`.

    vLLM reads a checkpoint's config before a platform sees it. Drop this when a platform has a say in that.
    """
    create = engine_args.create_model_config

    @wraps(create)
    def create_through_reader(self: Any) -> Any:
        return reader(self, create)

    engine_args.create_model_config = create_through_reader


def accept_kv_ip(parser: Any) -> None:
    """Have `--kv-transfer-config` take `kv_ip` beside `kv_port`, and keep it in `kv_connector_extra_config`.

    vLLM's config has lost that field, which its connectors' command lines have long had. Drop this if it returns.
    """
    action = parser._option_string_actions["--kv-transfer-config"]
    parse = action.type

    @wraps(parse)
    def move_and_parse(text: str) -> Any:
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # vLLM says what is wrong with it
            fields = json.loads(text)
            fields.setdefault("kv_connector_extra_config", {})["kv_ip"] = fields.pop("kv_ip")
            text = json.dumps(fields)
        return parse(text)

    action.type = move_and_parse


def allow_adapters(model_config: Any) -> None:
    """Let every model take LoRA adapters.

    vLLM asks its own model class whether it does, and our LoRA is a compiler pass. Drop this when a platform is asked.
    """
    model_config.is_lora_supported = True


def run_replicas_independently(config: Any, replica_config: type) -> None:
    """Hide from vLLM that a data-parallel model is an MoE, by recasting its `ModelConfig` as `replica_config`.

    vLLM steps the replicas of an MoE together, since its own share their experts. Ours share nothing. A subclass
    reaches each replica's process with the pickled config, which a patched property would not. Drop this when a
    platform can ask for independent replicas.
    """
    config.model_config.__class__ = replica_config
    config.parallel_config.is_moe_model = False
