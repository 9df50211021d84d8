"""The model as jitted functions. Weights are arguments, and the cache is donated."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int32

from ..kernels.paged import Cache
from ..wrappers.paged import PagedModel
from ..wrappers.weights import Params
from .batch import Batch, Limits
from .sampling import log_probabilities

_SCORED_AT_ONCE = 256


class Output(NamedTuple):
    logits: Float[Array, "slots vocab"]
    hidden: Float[Array, "tokens hidden"]


class Step:
    """`run(params, cache, batch)` and `score(params, hidden, targets)`, each compiled once for a bucket."""

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.run = jax.jit(partial(_step, model), donate_argnums=1)
        self.score = jax.jit(partial(_score, model))

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        """The program that `run` would compile for `tokens`. It needs no weights, and no real devices."""
        whole = NamedSharding(self.model.mesh, PartitionSpec())
        batch = self.limits.pack([], at_least=tokens)
        batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole), batch)
        params = {name: placement.abstract for name, placement in self.model.placements.items()}
        return self.run.lower(params, self.model.cache_shapes(pages, self.limits.page_size), batch)


def _step(model: PagedModel, params: Params, cache: list[Cache], batch: Batch) -> tuple[Output, list[Cache]]:
    hidden, cache = model.forward(params, cache, batch.token_ids, batch.positions, batch.sequences)
    return Output(model.compute_logits(params, hidden[batch.logit_rows]), hidden), cache


def _score(
    model: PagedModel, params: Params, hidden: Float[Array, "tokens hidden"], targets: Int32[Array, " tokens"]
) -> Float[Array, " tokens"]:
    """The log-probability of each row's target. A long chunk's logits are never all in memory."""
    count = len(targets)
    rows = jnp.arange(-(-count // _SCORED_AT_ONCE) * min(count, _SCORED_AT_ONCE)) % count

    def block(rows: Array) -> Array:
        return log_probabilities(model.compute_logits(params, hidden[rows]), targets[rows])

    return lax.map(block, rows.reshape(-1, min(count, _SCORED_AT_ONCE))).ravel()[:count]
