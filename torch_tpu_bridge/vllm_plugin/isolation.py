"""Request isolation: the patches by which a request ends when it should, or fails alone and says why.

They also keep it to one attention group.
"""

from functools import cache

from vllm import SamplingParams
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import async_llm, core, input_processor, llm_engine, output_processor

from .. import compat
from .grouped_cache import cache_manager_for, rank_as_headers


@cache
def isolate_requests() -> None:
    """Apply the patches. The front end and the engine core each call this, since a spawned process inherits none."""
    compat.honour_every_eos(SamplingParams)
    compat.survive_undecodable_requests(core)
    compat.survive_rejected_requests(core)
    compat.forget_unsent_requests(llm_engine.LLMEngine, async_llm.AsyncLLM)
    compat.pass_on_causes(output_processor.OutputProcessor)
    compat.choose_cache_manager(scheduler, cache_manager_for)
    compat.pass_rank_to_scheduler(input_processor.InputProcessor, rank_as_headers)
