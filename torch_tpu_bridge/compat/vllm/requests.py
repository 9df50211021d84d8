"""Patches to vLLM's engine, by which a request ends when it should, or fails alone and says why."""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

_LOG = logging.getLogger("vllm.torch_tpu_bridge")


@cache
def load_adapters_first(engine: Any, async_engine: Any) -> None:
    """Have `LLMEngine` and `AsyncLLM` load a request's LoRA adapter before they queue the request.

    vLLM reads the adapter within a step, where an error ends the engine. Drop this when it checks sooner.
    """
    add = engine.add_request
    add_async = async_engine.add_request

    def unchecked_adapter(self: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(method).bind(self, *args, **kwargs).arguments
        adapter = arguments.get("lora_request") or getattr(arguments["prompt"], "lora_request", None)
        checked = vars(self).setdefault("_checked_adapters", {})
        if adapter and self.vllm_config.lora_config and checked.get(adapter.lora_int_id) is not adapter:
            return adapter
        return None

    @wraps(add)
    def add_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        if adapter := unchecked_adapter(self, add, *args, **kwargs):
            self.engine_core.add_lora(adapter)
            self._checked_adapters[adapter.lora_int_id] = adapter
        return add(self, *args, **kwargs)

    @wraps(add_async)
    async def add_request_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        if adapter := unchecked_adapter(self, add_async, *args, **kwargs):
            await self.add_lora(adapter)
            self._checked_adapters[adapter.lora_int_id] = adapter
        return await add_async(self, *args, **kwargs)

    engine.add_request = add_request
    async_engine.add_request = add_request_async


def honour_every_eos(sampling_params: Any) -> None:
    """Have a request stop at each of its model's EOS tokens.

    vLLM adds the further ones to `stop_token_ids`, after it has checked and cached that list. An engine in the same
    process reads the stale cache. One in another checks the longer list against the limit. So they stay out of the
    list, and the scheduler reads the set of all stop tokens. Drop this when vLLM does likewise.
    """
    update = sampling_params.update_from_generation_config

    @wraps(update)
    def update_all_but_the_list(self: Any, *args: Any, **kwargs: Any) -> None:
        given = self.stop_token_ids or []
        self.stop_token_ids = given
        self._stop_token_ids_set = frozenset(given)
        self._all_stop_token_ids = set(given)
        update(self, *args, **kwargs)
        self.stop_token_ids = given

    def stop_tokens(self: Any) -> Any:
        return self._stop_token_ids_set if self.ignore_eos else self._all_stop_token_ids

    sampling_params.update_from_generation_config = update_all_but_the_list
    sampling_params.stop_token_ids_set = property(stop_tokens)


class _UndecodableRequest(NamedTuple):
    """What the engine core needs to refuse a request that it could not decode."""

    request_id: str
    client_index: int
    error: Exception


def survive_undecodable_requests(core: Any) -> None:
    """Have the engine core refuse a request that it cannot decode.

    An error in decoding ends its input thread, and every later request waits for ever. It is raised in preprocessing
    instead, where vLLM answers it. Drop this when vLLM catches it.
    """
    from msgspec import Raw, msgpack

    preprocess = core.EngineCoreProc.preprocess_add_request

    class TolerantDecoder(core.MsgpackDecoder):
        """vLLM's decoder, which returns an `_UndecodableRequest` where it would raise for a request."""

        def decode(self, bufs: Any) -> Any:
            try:
                return super().decode(bufs)
            except Exception as error:
                if self.decoder.type is not core.EngineCoreRequest:
                    raise
                values = msgpack.decode(bufs[0], type=list[Raw])
                fields = dict(zip(core.EngineCoreRequest.__struct_fields__, values, strict=False))
                request_id = msgpack.decode(fields["request_id"])
                client_index = msgpack.decode(fields["client_index"]) if "client_index" in fields else 0
                return _UndecodableRequest(request_id, client_index, error)

    @wraps(preprocess)
    def preprocess_or_refuse(self: Any, request: Any) -> Any:
        if isinstance(request, _UndecodableRequest):
            raise core.VLLMValidationError(f"The engine cannot read this request: {request.error}")
        return preprocess(self, request)

    core.MsgpackDecoder = TolerantDecoder
    core.EngineCoreProc.preprocess_add_request = preprocess_or_refuse


def survive_rejected_requests(core: Any) -> None:
    """Have the engine core send an error in preprocessing or queueing a request to that request's client.

    An error in queueing ends the engine core, and one in preprocessing reaches no client. Drop this when vLLM sends
    both.
    """
    engine_core = core.EngineCoreProc
    handle = engine_core._handle_client_request

    def refuse(self: Any, request: Any) -> None:
        _LOG.exception("The engine cannot take request %s.", request.request_id)
        error = core.RequestError("rejected", f"The engine cannot take this request: {sys.exception()!r}")
        self._send_finish_outputs_to_client([request.request_id], request.client_index, core.FinishReason.ERROR, error)

    @wraps(handle)
    def handle_or_refuse(self: Any, request_type: Any, request: Any) -> None:
        try:
            handle(self, request_type, request)
        except Exception:
            if request_type != core.EngineCoreRequestType.ADD:
                raise
            refuse(self, request[0])

    engine_core._handle_client_request = handle_or_refuse
    engine_core._handle_request_preproc_error = refuse


def forget_unsent_requests(engine: Any, async_engine: Any) -> None:
    """Have `LLMEngine` and `AsyncLLM` abort a request that they could not send to the engine core.

    vLLM registers a request before it sends it, and leaves it registered if sending raises. `LLM` then waits for it
    for ever, and the server counts it as running. Drop this when vLLM takes it back.
    """
    add = engine.add_request
    add_async = async_engine._add_request

    @wraps(add)
    def add_or_abort(self: Any, *args: Any, **kwargs: Any) -> Any:
        registered = self.output_processor.request_states
        count_before = len(registered)
        try:
            return add(self, *args, **kwargs)
        except Exception:
            self.abort_request(list(registered)[count_before:], internal=True)
            raise

    @wraps(add_async)
    async def add_or_abort_async(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        try:
            await add_async(self, request, *args, **kwargs)
        except Exception:
            await self.abort(request.request_id, internal=True)
            raise

    engine.add_request = add_or_abort
    async_engine._add_request = add_or_abort_async


def pass_on_causes(output_processor: Any) -> None:
    """Log the cause of a failed request, and give it as a completion's `stop_reason` or a pooled output's `error`.

    `LLM` drops the cause, and fails an assertion on a failed request that pools. Drop this when vLLM keeps it.
    """
    import torch

    process = output_processor.process_outputs

    @wraps(process)
    def process_with_causes(self: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        pooling_errors = {}
        for output in outputs:
            if not output.error:
                continue
            state = self.request_states.get(output.request_id)
            if not state:
                continue
            if not output.error.retryable:  # a paused engine's refusals are routine
                _LOG.error("Request %s has failed. %s", output.request_id, output.error.message)
            output.stop_reason = output.error.message
            if not state.detokenizer:
                output.pooling_output = torch.empty(0)
                pooling_errors[state.external_req_id] = output.error
        processed = process(self, outputs, *args, **kwargs)
        if pooling_errors:
            for result in processed.request_outputs:
                result.error = pooling_errors.get(result.request_id, result.error)
        return processed

    output_processor.process_outputs = process_with_causes
