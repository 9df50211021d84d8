"""The model as jitted functions. Weights are arguments, and the cache is donated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from ..wrappers.base import CausalModel
from ..wrappers.paged import PagedModel
from ..wrappers.weights import Params
from .batch import Batch, Chunk, Limits
from .sampling import Report, report

_SCORED_AT_ONCE = 64


class Output(NamedTuple):
    logits: Float[Array, "slots vocab"]
    hidden: Float[Array, "tokens hidden"]


class Step(ABC):
    def __init__(self, model: CausalModel, limits: Limits) -> None:
        self.model, self.limits, self._restart = model, limits, model.restart_length()
        self.whole = NamedSharding(model.mesh, PartitionSpec())
        self.logits = jax.jit(partial(_logits, model), out_shardings=self.whole)

    @abstractmethod
    def run(self, params: Params, cache: list[Array], batch: Batch) -> tuple[Output, list[Array]]:
        """Return the output and the new cache. The old one is consumed."""

    @abstractmethod
    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        """The program that `run` would compile for `tokens`. It needs no weights, and no real devices."""

    def _abstract(self, pages: int, *others: Any) -> tuple[Any, ...]:
        """The shapes and shardings of the weights, the cache, and arrays that are whole on each device."""
        params = {name: placement.abstract for name, placement in self.model.placements.items()}
        others = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.whole), others)
        return params, self.model.cache_shapes(pages, self.limits.page_size), *others

    def rehearsals(self) -> list[Callable[[Params, list[Array]], list[Array]]]:
        """Calls that change nothing, and compile the programs that a run of padding in each bucket would not."""
        return []

    def prepare(
        self, params: Params, cache: list[Array], chunk: Chunk, tokens: Sequence[int], length: int
    ) -> tuple[Chunk, list[Array]]:
        """If its sequence, now of `length` `tokens`, has just outgrown the model's short context, compute it again."""
        if self._restart is None or not chunk.horizon <= self._restart < length:
            return chunk, cache
        chunk, most = chunk._replace(horizon=self._restart + 1), self.limits.max_num_batched_tokens
        for past in range(0, chunk.past, most) if chunk.past == self._restart else ():
            again = chunk._replace(token_ids=tokens[past : min(past + most, chunk.past)], past=past)
            _, cache = self.run(params, cache, self.limits.pack([again]))
        return chunk, cache

    def score(self, params: Params, output: Output, first: int, targets: Sequence[int], top: int = 0) -> Report:
        """Report on `targets` as the tokens that follow those from row `first` on. The result is on the host.

        It takes a block of rows at a time, so a long chunk's logits are never all in memory.
        """
        blocks = np.resize(
            np.arange(len(targets), dtype=np.int32), (-(-len(targets) // _SCORED_AT_ONCE), _SCORED_AT_ONCE)
        )
        wanted = np.asarray(targets, np.int32)
        parts = [report(self.logits(params, take(output.hidden, first + at)), wanted[at], top) for at in blocks]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(targets)], *jax.device_get(parts))


class PagedStep(Step):
    """One program for each bucket."""

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        super().__init__(model, limits)
        self.program = jax.jit(partial(_step, model), donate_argnums=1)

    def run(self, params: Params, cache: list[Array], batch: Batch) -> tuple[Output, list[Array]]:
        return self.program(params, cache, self._placed(batch))

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        return self.program.lower(*self._abstract(pages, self.limits.pack([], at_least=tokens)))

    def _placed(self, batch: Batch) -> Batch:
        """Token ids come from the host or from the sampler, and must not need a program for each."""
        return replace(batch, token_ids=jax.device_put(batch.token_ids, self.whole))


def _step(model: PagedModel, params: Params, cache: list[Array], batch: Batch) -> tuple[Output, list[Array]]:
    hidden, cache = model.forward(params, cache, batch.token_ids, batch.positions, batch.sequences, batch.horizons)
    return Output(_logits(model, params, hidden[batch.logit_rows]), hidden), cache


def _logits(model: CausalModel, params: Params, hidden: Array) -> Array:
    return model.compute_logits(params, hidden).astype(jnp.float32)


@jax.jit
def take(hidden: Array, rows: Array) -> Array:
    return hidden[rows]
