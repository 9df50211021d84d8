"""The model as jitted functions. Weights are arguments, and the cache is donated."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from ..kernels.paged import Cache
from ..wrappers.paged import PagedModel
from ..wrappers.weights import Params
from .batch import Batch, Limits
from .sampling import Report, report

_SCORED_AT_ONCE = 64


class Output(NamedTuple):
    logits: Float[Array, "slots vocab"]
    hidden: Float[Array, "tokens hidden"]


class Step:
    """`run(params, cache, batch)` returns an `Output` and the new cache. It is compiled once for each bucket."""

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.whole = NamedSharding(model.mesh, PartitionSpec())
        self.run = jax.jit(partial(_step, model), donate_argnums=1)
        self._logits = jax.jit(partial(_logits, model))

    def score(self, params: Params, output: Output, first: int, targets: Sequence[int], top: int = 0) -> Report:
        """Report on `targets` as the tokens that follow those from row `first` on. The result is on the host.

        It takes a block of rows at a time, so a long chunk's logits are never all in memory.
        """
        blocks = np.resize(
            np.arange(len(targets), dtype=np.int32), (-(-len(targets) // _SCORED_AT_ONCE), _SCORED_AT_ONCE)
        )
        wanted = np.asarray(targets, np.int32)
        parts = [report(self._logits(params, _take(output.hidden, first + at)), wanted[at], top) for at in blocks]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(targets)], *jax.device_get(parts))

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        """The program that `run` would compile for `tokens`. It needs no weights, and no real devices."""
        batch = self.limits.pack([], at_least=tokens)
        batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.whole), batch)
        params = {name: placement.abstract for name, placement in self.model.placements.items()}
        return self.run.lower(params, self.model.cache_shapes(pages, self.limits.page_size), batch)


def _step(model: PagedModel, params: Params, cache: list[Cache], batch: Batch) -> tuple[Output, list[Cache]]:
    hidden, cache = model.forward(params, cache, batch.token_ids, batch.positions, batch.sequences)
    return Output(_logits(model, params, hidden[batch.logit_rows]), hidden), cache


def _logits(model: PagedModel, params: Params, hidden: Array) -> Array:
    return model.compute_logits(params, hidden).astype(jnp.float32)


@jax.jit
def _take(hidden: Array, rows: Array) -> Array:
    return hidden[rows]
