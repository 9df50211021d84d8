"""A model on a slice that need not be here: its steps' programs, and its memory as `vllm serve` would divide it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property

import jax
from jax.sharding import AbstractMesh, use_abstract_mesh
from jax.stages import Compiled, Lowered, Traced

from ..compile_cache.jit import XlaCompiler
from ..errors import BridgeError
from ..progress import waiting
from ..runtime.batch import BatchLimits
from ..runtime.cache import (
    logits_bytes,
    page_bytes,
    sequence_pages,
    serving_pages,
    size_state_pool,
    state_bytes,
    weight_bytes,
)
from ..runtime.factory import ModelChoice
from ..runtime.routes import make_step
from ..runtime.warm_up import first_guess, is_out_of_memory
from ..table import in_units
from .costs import collectives, explicit_collectives
from .liveness import temporary_bytes
from .plan_report import PlannedStep
from .slices import Slice, has_libtpu

_SHARE = 0.92  # vLLM's default `gpu_memory_utilization`


class RefusedStepError(BridgeError):
    """The TPU compiler ran out of some memory of the chip's."""


class Deployment:
    """A model with no weights, on the devices of `where`. Bytes are on each device.

    The cache gets what the weights, the logits and the largest step's temporaries leave of `budget`. With libtpu the
    temporaries are the compiler's, and without it an estimate.

    Attributes:
        room: What is left of `budget` for the temporaries and for sequences' pages.
        sequence_bytes: The pages of one sequence of the greatest length.
    """

    def __init__(self, where: Slice, choice: ModelChoice, limits: BatchLimits) -> None:
        self.where = where
        self.choice = choice
        model = choice.model
        self.model = model
        self.limits = limits
        self.budget = int(where.memory * _SHARE)
        size_state_pool(self.budget - weight_bytes(model), model, limits, checkpoints=True)
        self._page_bytes = page_bytes(model, limits.page_size)
        self.room = self.budget - weight_bytes(model) - logits_bytes(model, limits) - state_bytes(model)
        self.sequence_bytes = sequence_pages(model, limits) * self._page_bytes
        self._step = make_step(model, limits)
        self._traced = cache(self._trace)
        self._refusal: str | None = None

    @cached_property
    def temporaries(self) -> int:
        """The largest step's temporary bytes, beside a cache for at most one sequence. Zero if it has no room."""
        if self.room <= 0:
            return 0
        pages = min(self.room // max(self._page_bytes, 1), sequence_pages(self.model, self.limits)) + 1
        sizes = [self.limits.max_num_batched_tokens]
        if self.model.route == "dense":
            sizes.append(1)  # its decode gathers the contexts of many sequences
        if not has_libtpu():
            return max(self._estimate(size, pages) for size in sizes)
        try:
            lowered = [self._lower(size, pages) for size in sizes]
            return max(map(_reported_temporaries, _compile(self.model.compiler, lowered)))
        except RefusedStepError as error:
            self._refusal = str(error)
            return 0

    @cached_property
    def pages(self) -> int:
        if self.room < self.temporaries:
            return 0
        free = self.budget - weight_bytes(self.model)
        held_back = max(self.temporaries, first_guess(free, self.room - self.sequence_bytes))
        return serving_pages(free - held_back, self.model, self.limits)

    @property
    def cache_bytes(self) -> int:
        return state_bytes(self.model) + self.pages * self._page_bytes

    @property
    def shortfall(self) -> int:
        """How much more memory it would take to serve one sequence of the greatest length."""
        return max(self.sequence_bytes + self.temporaries - self.room, 0)

    @property
    def problem(self) -> str | None:
        """Why it does not fit, if it does not."""
        if not self.shortfall:
            return self._refusal
        temporaries = ", a step's temporaries" if self.temporaries else ""
        what = f"The weights, the logits{temporaries} and one sequence's cache"
        needed = self.budget + self.shortfall
        return f"{what} need {in_units(needed)} on each device, where {in_units(self.budget)} may be used."

    @property
    def fits(self) -> bool:
        """Whether it has no `problem`. No step is traced if the answer is clear without one."""
        return self.sequence_bytes <= self.room and not self.problem

    def temporaries_and_logits(self, steps: Sequence[PlannedStep]) -> int:
        largest = max(self.temporaries, *(step.temporary_bytes for step in steps))
        return largest + logits_bytes(self.model, self.limits)

    def overflow(self, steps: Sequence[PlannedStep]) -> str | None:
        """Why `steps` cannot run beside the whole cache, if they cannot. One that copies the cache grows with it."""
        excess = weight_bytes(self.model) + self.cache_bytes + self.temporaries_and_logits(steps) - self.where.memory
        return f"A step's temporaries need {in_units(excess)} more than the cache leaves." if excess > 0 else None

    def lower(self, counts: Sequence[int]) -> list[PlannedStep]:
        """The steps for so many tokens. If the model does not fit, they have the cache that it would need."""
        steps = [PlannedStep(int(count), len(self.limits.pack([], count).token_ids)) for count in counts]
        pages = max(self.pages, sequence_pages(self.model, self.limits) + 1)
        lowered = {size: self._lower(size, pages) for size in set(map(self._size, steps))}
        return [replace(step, lowered=lowered[self._size(step)]) for step in steps]

    def examine(self, steps: Sequence[PlannedStep], layers: int) -> list[PlannedStep]:
        """Lowered steps with their temporaries and collectives. With libtpu they are compiled."""
        compiled: dict[Lowered | None, Compiled] = {}
        if has_libtpu():
            # The largest goes first, since it takes the longest.
            programs = dict.fromkeys(step.lowered for step in sorted(steps, key=self._size, reverse=True))
            executables = _compile(self.model.compiler, [each for each in programs if each])
            compiled = dict(zip(programs, executables, strict=True))
        return [self._examined(step, compiled.get(step.lowered), layers) for step in steps]

    def _examined(self, step: PlannedStep, compiled: Compiled | None, layers: int) -> PlannedStep:
        mesh = self.model.mesh
        if compiled:
            step = replace(step, compiled=compiled, temporary_bytes=_reported_temporaries(compiled))
            within, around = collectives(compiled.as_text() or "")
        else:
            step = replace(step, temporary_bytes=self._estimate(self._size(step), self.pages))
            if self.model.route == "dense" and mesh.size > 1:
                return replace(step, collectives_per_layer=None, other_collectives=None)
            within, around = explicit_collectives(self._traced(self._size(step), self.pages).jaxpr, mesh.shape)
        per_layer = {kind: count / layers for kind, count in within.items()}
        return replace(step, collectives_per_layer=per_layer, other_collectives=dict(around))

    def _size(self, step: PlannedStep) -> int:
        return step.bucket if self.model.route == "paged" else step.tokens

    def _trace(self, tokens: int, pages: int) -> Traced:
        function, args = self._step.call_for(tokens, pages)
        # Outside `shard_map`, Pallas would take this machine's device for the one that the program is for.
        target = AbstractMesh((), (), abstract_device=self.model.mesh.abstract_mesh.abstract_device)
        with waiting("Tracing"), use_abstract_mesh(target):
            return function.trace(*args)

    def _lower(self, tokens: int, pages: int) -> Lowered:
        return self._traced(tokens, pages).lower(lowering_platforms=None if has_libtpu() else ("tpu",))

    def _estimate(self, tokens: int, pages: int) -> int:
        return temporary_bytes(self._traced(tokens, pages).jaxpr, self._step.call_for(tokens, pages).args)


def _compile(compiler: XlaCompiler, programs: Sequence[Lowered]) -> list[Compiled]:
    try:
        with waiting("Compiling"), ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compiler.compile, programs))
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RefusedStepError(f"The compiler refuses a step: {str(error).splitlines()[0]}") from error


def _reported_temporaries(compiled: Compiled) -> int:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes
