"""What the decode and prefill kernels share: copying pages into VMEM, and a softmax that takes its keys in chunks."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float

from ..arrays import LANES, precision_for
from .paged import LOWEST_SCORE, AttentionConfig, Cache

# Logits are kept in base 2, the base of the TPU's exponential.
LOG2_E = math.log2(math.e)
_MOST_UNROLLED_PAGES = 8


class KernelTarget(NamedTuple):
    """The chip: each core's VMEM in bytes, and how many cores share a grid."""

    vmem: int
    cores: int
    interpret: pltpu.InterpretParams | bool

    def options(self, name: str) -> dict[str, Any]:
        """For `pallas_call`. Bounds checks cost more than the DMAs that they guard, so callers clip page numbers."""
        params = pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=self.vmem * 7 // 8,
            disable_bounds_checks=True,
        )
        return {"name": name, "interpret": self.interpret, "compiler_params": params}


def page_buffers(cache: Cache, heads: int, keys: int) -> Any:
    """Two buffers. With 8 spare rows they are tiled as HBM is. Without, 7x tiles by 16, and each DMA becomes a loop."""
    return pltpu.VMEM((2, heads, keys + 8, cache.shape[4]), cache.dtype)


def start_copies(
    layer: Any, page_at: Callable[[Array], Array], keys: Array, buffer: Any, semaphore: Any, *, unroll: bool
) -> Array:
    """Fetch the pages that hold the next `keys` keys, or as many as fill `buffer`, and return how many they are."""
    page_size = layer.shape[2]
    capacity = buffer.shape[1] // page_size
    count = lax.div(lax.clamp(0, keys, buffer.shape[1]) + (page_size - 1), page_size)

    def start(i: Array) -> None:
        place = buffer.at[:, pl.ds(pl.multiple_of(i * page_size, page_size), page_size)]
        pltpu.make_async_copy(layer.at[page_at(i)], place, semaphore).start()

    if unroll and capacity <= _MOST_UNROLLED_PAGES:
        pl.loop(0, capacity, unroll=True)(lambda i: pl.when(i < count)(lambda: start(i)))
    else:
        pl.loop(0, count)(start)
    return count


def await_copies(count: Array, page_size: int, buffer: Any, semaphore: Any) -> None:
    """A semaphore counts bytes, so there is one wait for each binary digit of `count`, not one for each page."""
    for digit in range((buffer.shape[1] // page_size).bit_length()):
        part = buffer.at[:, : page_size << digit]
        pl.when(count & (1 << digit) != 0)(pltpu.make_async_copy(part, part, semaphore).wait)


def across(column: Array, lanes: int) -> Array:
    """Widen a statistic that is held once in each of 128 lanes."""
    return jnp.tile(column, lanes // LANES)


def _product(left: Array, right: Array, axis: int) -> Array:
    numbers = ((2,), (axis,)), ((0,), (0,))
    return lax.dot_general(left, right, numbers, precision_for(left.dtype), preferred_element_type=jnp.float32)


def widen(rows: Array, dtype: Any) -> Array:
    """Every chip converts through 32 bits, and not all can skip them."""
    return rows if rows.dtype == dtype else rows.astype(jnp.float32).astype(dtype)


def logits(
    q: Float[Array, "heads rows lanes"], chunk: Any, attention_config: AttentionConfig
) -> Float[Array, "heads rows keys"]:
    return attention_config.logits(_product(q, widen(chunk[:, :, : q.shape[2]], q.dtype), 2), LOG2_E)


def clear_rows(chunk: Any, keys: Array) -> None:
    """Zero the rows that follow the first `keys`. They may be NaN, which a weight of 0 would not stop."""

    @pl.loop(lax.div(jnp.maximum(keys, 0), LANES), chunk.shape[1] // LANES)
    def _(i: Array) -> None:
        part = chunk.at[:, pl.ds(pl.multiple_of(i * LANES, LANES), LANES)]
        kept = lax.broadcasted_iota(jnp.int32, part.shape[1:], 0) < keys - i * LANES
        part[...] = jnp.where(kept, part[...].astype(jnp.float32), 0).astype(part.dtype)


def clear_rows_before(chunk: Any, first: Array) -> None:
    """Zero the rows before `first`, which are behind the window and may be NaN too. It may be negative."""

    @pl.loop(0, lax.div(jnp.maximum(first, 0) + (LANES - 1), LANES))
    def _(i: Array) -> None:
        part = chunk.at[:, pl.ds(pl.multiple_of(i * LANES, LANES), LANES)]
        kept = lax.broadcasted_iota(jnp.int32, part.shape[1:], 0) >= first - i * LANES
        part[...] = jnp.where(kept, part[...].astype(jnp.float32), 0).astype(part.dtype)


class Softmax(NamedTuple):
    """For each query: the highest logit so far, the weights' sum in 128 parts, and the weighted sum of the values."""

    top: Any
    total: Any
    weighted: Any

    @staticmethod
    def scratch(heads: int, rows: int, lanes: int) -> "Softmax":
        return Softmax(*(pltpu.VMEM((heads, rows, size), jnp.float32) for size in (LANES, LANES, lanes)))

    def initial(self, sinks: Any) -> "Softmax":
        """A sink is a first logit that has no value. Without one, the first real logit decays this start to nothing."""
        top = jnp.full(self.top.shape, LOWEST_SCORE) if sinks is None else sinks[...]
        return Softmax(top, jnp.full(self.total.shape, 1 / LANES), jnp.zeros(self.weighted.shape))

    def load(self) -> "Softmax":
        return Softmax(*(ref[...] for ref in self))

    def store(self, state: "Softmax") -> None:
        for ref, value in zip(self, state, strict=True):
            ref[...] = value

    def update(self, scores: Float[Array, "heads rows keys"], values: Float[Array, "heads keys lanes"]) -> "Softmax":
        keys = scores.shape[2]
        top = jnp.maximum(self.top, scores.max(2, keepdims=True))
        weights, decay = jnp.exp2(scores - across(top, keys)), jnp.exp2(self.top - top)
        total = reduce(lax.add, jnp.split(weights, keys // LANES, 2), self.total * decay)
        weighted = self.weighted * across(decay, values.shape[2]) + _product(weights.astype(values.dtype), values, 1)
        return Softmax(top, total, weighted)

    def result(self) -> Float[Array, "heads rows lanes"]:
        return self.weighted / self.total.sum(2, keepdims=True)


def for_each_row(per_head: Array | None, kv_heads: int, rows: int) -> Float[Array, "kv_heads rows lanes"] | None:
    """Sinks or slopes in base 2, for rows that run through each KV head's query heads again and again."""
    if per_head is None:
        return None
    per_head = jnp.maximum(per_head.astype(jnp.float32) * LOG2_E, LOWEST_SCORE).reshape(kv_heads, -1, 1)
    return jnp.tile(per_head, (1, -(-rows // per_head.shape[1]), LANES))[:, :rows]


def indices_of(mask: Array, size: int) -> tuple[Array, Array]:
    """The first `size` places where `mask` holds, padded with its last place, and how many there are."""
    index = jnp.arange(len(mask))
    rank = (mask & (index <= index[:, None])).sum(1)
    return jnp.minimum((rank <= jnp.arange(size)[:, None]).sum(1), len(mask) - 1), rank[-1]
