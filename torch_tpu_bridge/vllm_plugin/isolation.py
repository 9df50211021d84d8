"""Request isolation: the patches by which a request ends when it should, or fails alone and says why."""

from functools import cache

from vllm import SamplingParams
from vllm.v1.engine import async_llm, core, llm_engine, output_processor

from .. import compat


@cache
def isolate_requests() -> None:
    """Apply them. The front end and the engine core each call this, since a spawned process inherits no patch."""
    compat.honour_every_eos(SamplingParams)
    compat.survive_undecodable_requests(core)
    compat.survive_rejected_requests(core)
    compat.forget_unsent_requests(llm_engine.LLMEngine, async_llm.AsyncLLM)
    compat.pass_on_causes(output_processor.OutputProcessor)
