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
def pass_rank_to_scheduler(input_processor: Any, ranks_of: Callable[[Any], int], header: str) -> None:
    """Where one engine has several `ranks_of(vllm_config)`, put a request's rank in its trace headers, as `header`.

    vLLM takes a rank for the number of an engine, and its scheduler never sees it. Drop this when a `Request` has it.
    """
    from vllm.exceptions import VLLMValidationError

    process = input_processor.process_inputs
    signature = inspect.signature(process)

    @wraps(process)
    def process_with_rank(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = ranks_of(self.vllm_config)
        if ranks == 1:
            return process(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        if (rank := given.pop("data_parallel_rank", None)) is not None:
            if not 0 <= rank < ranks:
                raise VLLMValidationError(f"data_parallel_rank {rank} is out of range [0, {ranks}).")
            given["trace_headers"] = {**(given.get("trace_headers") or {}), header: str(rank)}
        return process(**given)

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
