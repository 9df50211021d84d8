"""The protocol of a serving feature: the stages at which the worker and the runner call it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput, LogprobsLists

from ...compile_cache.jit import Call, ProgramMemory
from ...runtime.batch import Batch, BatchLimits
from ...runtime.feature import Feature
from ...runtime.step import Step, StepOutput
from ...weights.store import Params
from ...wrappers.base import CausalModel
from ...wrappers.options import CompileOptions
from ..failures import Failure
from ..request_state import RequestState, ScheduledRequests, SuppressedTokens
from ..results import StepResult


class LoadedModel(NamedTuple):
    """The model as the worker has loaded it.

    Attributes:
        params: Empty if only its programs are wanted.
        free_bytes: What is left on each device.
        invalidate: Drops the prefix cache, and whatever else was computed with the weights as they were.
        adapter_version: Gives a hash of an adapter that has been added.
    """

    model: CausalModel
    params: Params
    limits: BatchLimits
    free_bytes: int
    invalidate: Callable[[], None]
    adapter_version: Callable[[LoRARequest], str]


class RunningStep(NamedTuple):
    """A step that is under way on the devices. `failures` are of the requests that could not be prepared for it."""

    scheduled: ScheduledRequests
    batch: Batch
    output: StepOutput
    failures: dict[str, Failure]


class SamplingRows(NamedTuple):
    """Which rows of a step are to be sampled, and how.

    Attributes:
        requests: By row, those that need more than the runner's arrays hold.
        ready: The rows whose sequences have no token left to prefill.
        checked: The rows that fail if their logits have a fault.
        grammars: For each request with structured output, a bitmask for each of its next tokens.
        most_logprobs: How many of the likeliest tokens a request may ask for.
    """

    requests: dict[int, RequestState]
    ready: np.ndarray
    checked: np.ndarray
    grammars: Mapping[str, np.ndarray]
    most_logprobs: int


class HostSamples(NamedTuple):
    """Each row's new tokens, which are on the host and have been appended to its request."""

    token_ids: list[list[int]]
    logprobs: LogprobsLists | None
    failures: dict[str, Failure]


class ServingFeature(Feature):
    """An optional part of the server. Each stage does nothing unless it is overridden.

    At start-up: `compile_options`, `applies_to`, `load`, `start`, `warm_up`, `program_memory`, `allocate` and
    `run_once`. For a new request: `admit`, with vLLM's `NewRequestData`. In each step: `move_pages`, `release`,
    `prepare`, `outdated`, `edit_batch`, `feed`, `after_step`, `sample` and `transfers`.
    """

    # A model of its own, whose KV cache shares the target's page table, with its weights and that cache.
    draft: CausalModel | None = None
    draft_params: Params
    draft_cache: list[Array]
    # Whether `sample` needs the state of every request.
    samples_on_host = False
    # The tokens that it keeps every request from generating.
    suppressed: SuppressedTokens | None = None

    def __init__(self, config: VllmConfig) -> None:
        self.config = config

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        raise NotImplementedError

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        """The options, with what it needs of the model's programs."""
        return options

    def applies_to(self, model: CausalModel) -> bool:
        """Whether it stays on, now that the model is known."""
        return True

    def load(self, loaded: LoadedModel) -> None:
        """Load whatever it needs. This comes before the KV cache takes the memory that is left."""

    def start(self, step: Step) -> None:
        """Take the step, once it is known. This runs again if its limits change."""

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        """The programs to compile before serving, given those that would be without it."""
        return calls

    def program_memory(self) -> list[ProgramMemory]:
        """The memory of any programs that it has compiled by itself. The KV cache leaves room for them."""
        return []

    def allocate(self, pages: int) -> None:
        """Make whatever depends on the size of the KV cache, once that is known."""

    def run_once(self) -> None:
        """Run the programs of `program_memory`, now that the KV cache has its memory."""

    def move_pages(self, schedule: SchedulerOutput, cache: list[Array]) -> list[Array]:
        """Copy pages out of the KV cache or into it, and return the cache. This runs even if no token is scheduled."""
        return cache

    def release(self, schedule: SchedulerOutput) -> None:
        """Drop what the scheduler has freed. This runs even if no token is scheduled."""

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> Mapping[int, Exception]:
        """Get ready for a step. Return the error for each state slot whose request must fail."""
        return {}

    def edit_batch(self, batch: Batch, scheduled: ScheduledRequests, schedule: SchedulerOutput) -> None:
        """Change the packed batch in place."""

    def after_step(self, running: RunningStep, requests: Mapping[str, RequestState]) -> StepResult | None:
        """The step's result, if there is nothing to sample."""
        return None

    def sample(self, running: RunningStep, rows: SamplingRows) -> HostSamples | None:
        """The step's tokens, if it chooses them in place of the runner."""
        return None

    def transfers(self) -> KVConnectorOutput | None:
        """What the scheduler's connector is to hear of this step's `move_pages`."""
        return None

    def sleep(self) -> None:
        """Free what it has on the devices, but for `draft_params`. `allocate` runs again before the next step."""

    def forget(self) -> None:
        """Drop what was computed with the old weights, after they have changed."""
