"""Patches by which one engine of vLLM's serves several data-parallel ranks."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from ..patching import replaced


@cache
def choose_cache_manager(scheduler: Any, choose: Callable[[Any, Any], Any]) -> None:
    """Have each `Scheduler` of that module make its KV cache manager by `choose(scheduler, vllm_config)`, unless None.

    vLLM names its own class. Drop this when a platform can name another.
    """
    initialize = scheduler.Scheduler.__init__

    @wraps(initialize)
    def initialize_with_manager(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        with replaced(scheduler, "KVCacheManager", choose(self, vllm_config) or scheduler.KVCacheManager):
            initialize(self, vllm_config, *args, **kwargs)

    scheduler.Scheduler.__init__ = initialize_with_manager


@cache
def pass_rank_to_scheduler(input_processor: Any, as_headers: Callable[[Any, int], dict[str, str]]) -> None:
    """Replace a request's data-parallel rank by the trace headers `as_headers(vllm_config, rank)`, if there are any.

    vLLM takes a rank for the number of an engine, and its scheduler never sees it. Drop this when a `Request` has it.
    """
    process = input_processor.process_inputs
    signature = inspect.signature(process)

    @wraps(process)
    def process_with_rank(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        given = call.arguments
        rank = given.get("data_parallel_rank")
        if rank is not None and (headers := as_headers(self.vllm_config, rank)):
            given["data_parallel_rank"] = None
            given["trace_headers"] = {**(given.get("trace_headers") or {}), **headers}
        return process(*call.args, **call.kwargs)

    input_processor.process_inputs = process_with_rank


@cache
def before_headless_config(engine_args: Any, prepare: Callable[[Any], None]) -> None:
    """Call `prepare(arguments)` before vLLM makes the config of `vllm serve --headless`.

    The config does not say that another process has the front end, and counts the engines. Drop this when it does.
    """
    create = engine_args.create_engine_config

    @wraps(create)
    def prepare_and_create(self: Any, usage_context: Any = None, headless: bool = False) -> Any:
        if headless:
            prepare(self)
        return create(self, usage_context, headless)

    engine_args.create_engine_config = prepare_and_create
