"""What the decode and prefill kernels share: copying pages into VMEM, and an online softmax."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Ref, lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ..arrays import LANES, ceil_div, precision_for
from .paged import LOWEST_SCORE, AttentionConfig, Cache

# Logits are kept in base 2, the base of the TPU's exponential.
LOG2_E = math.log2(math.e)
_MAX_UNROLLED_PAGES = 8

# A field of a record that Pallas takes as scratch shapes, and hands to the kernel as references.
type ScratchRef = Any


class KernelTarget(NamedTuple):
    """The chip that a kernel is built for: each core's VMEM in bytes, and how many cores share a grid."""

    vmem: int
    cores: int
    interpret: pltpu.InterpretParams | bool

    def options(self, name: str) -> dict[str, Any]:
        """Arguments for `pallas_call`. Bounds checks cost more than the DMAs they guard, so callers clip page ids."""
        params = pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=self.vmem * 7 // 8,
            disable_bounds_checks=True,
        )
        return {"name": name, "interpret": self.interpret, "compiler_params": params}


@cache
def shared_kernel(kernel: Callable[..., None], **static: Any) -> Callable[..., None]:
    """`partial`, but the same object for the same arguments, so that buckets with equal blocks share one trace.

    Pallas looks a trace up by the function and its blocks' shapes. The grid is no part of that key, so the kernel must
    not call `pl.num_programs`.
    """
    return partial(kernel, **static)


def page_buffers(cache: Cache, heads: int, keys: int) -> pl.MemoryRef:
    """VMEM scratch for double-buffering `keys` rows of the cache.

    With 8 spare rows the buffers are tiled as HBM is. Without, 7x tiles by 16, and each DMA becomes a loop.
    """
    return pltpu.VMEM((2, heads, keys + 8, cache.shape[4]), cache.dtype)


def start_copies(
    page_at: Callable[[Array], Ref], page_size: int, keys: Array, buffer: Ref, semaphore: Ref, *, unroll: bool
) -> Array:
    """Fetch the pages that hold the next `keys` keys, or as many as fill `buffer`, and return how many they are."""
    capacity = buffer.shape[1] // page_size
    count = lax.div(lax.clamp(0, keys, buffer.shape[1]) + (page_size - 1), page_size)

    def start(i: Array) -> None:
        destination = buffer.at[:, pl.ds(pl.multiple_of(i * page_size, page_size), page_size)]
        pltpu.make_async_copy(page_at(i), destination, semaphore).start()

    if unroll and capacity <= _MAX_UNROLLED_PAGES:
        pl.loop(0, capacity, unroll=True)(lambda i: pl.when(i < count)(lambda: start(i)))
    else:
        pl.loop(0, count)(start)
    return count


def await_copies(count: Array | int, page_size: int, buffer: Ref, semaphore: Ref) -> None:
    """Wait for `count` pages. A semaphore counts bytes, so there is one wait for each bit of `count`, not each page."""

    def wait(pages: int) -> None:
        part = buffer.at[:, : pages * page_size]
        pltpu.make_async_copy(part, part, semaphore).wait()

    for digit in range((buffer.shape[1] // page_size).bit_length()):
        pl.when(count & (1 << digit) != 0)(partial(wait, 1 << digit))


def broadcast_lanes(column: Array, lanes: int) -> Array:
    """Broadcast to `lanes` lanes a statistic that is replicated over 128."""
    return jnp.tile(column, lanes // LANES)


def _matmul(left: Array, right: Array, axis: int) -> Array:
    """For each head, contract the last axis of `left` with `axis` of `right`."""
    numbers = ((2,), (axis,)), ((0,), (0,))
    return lax.dot_general(left, right, numbers, precision_for(left.dtype), preferred_element_type=jnp.float32)


def widen(rows: Array, dtype: DTypeLike) -> Array:
    """Cast rows of the cache to `dtype`. Every chip converts through 32 bits, and not all can skip them."""
    return rows if rows.dtype == dtype else rows.astype(jnp.float32).astype(dtype)


def logits(
    q: Float[Array, "heads rows lanes"], chunk: Ref, attention_config: AttentionConfig
) -> Float[Array, "heads rows keys"]:
    """The base-2 logits of `q` against the keys in a chunk of cache rows."""
    keys = widen(chunk[:, :, : q.shape[2]], q.dtype)
    return attention_config.logits(_matmul(q, keys, 2), LOG2_E)


def clear_rows_from(chunk: Ref, keys: Array) -> None:
    """Zero the rows that follow the first `keys`. They may be NaN, which a weight of 0 would not stop."""

    @pl.loop(lax.div(jnp.maximum(keys, 0), LANES), chunk.shape[1] // LANES)
    def _(i: Array) -> None:
        part = chunk.at[:, pl.ds(pl.multiple_of(i * LANES, LANES), LANES)]
        kept = lax.broadcasted_iota(jnp.int32, part.shape[1:], 0) < keys - i * LANES
        part[...] = jnp.where(kept, part[...].astype(jnp.float32), 0).astype(part.dtype)


def clear_rows_before(chunk: Ref, first: Array) -> None:
    """Zero the rows before `first`, which are behind the window and may be NaN too. It may be negative."""

    @pl.loop(0, lax.div(jnp.maximum(first, 0) + (LANES - 1), LANES))
    def _(i: Array) -> None:
        part = chunk.at[:, pl.ds(pl.multiple_of(i * LANES, LANES), LANES)]
        kept = lax.broadcasted_iota(jnp.int32, part.shape[1:], 0) >= first - i * LANES
        part[...] = jnp.where(kept, part[...].astype(jnp.float32), 0).astype(part.dtype)


class OnlineSoftmax(NamedTuple):
    """The running state of an online softmax.

    For each query: the highest logit so far, the weights' sum in 128 parts, and the weighted sum of the values. The
    fields are scratch shapes outside a kernel, references to that scratch within it, and arrays once loaded.
    """

    maximum: Any
    total: Any
    weighted: Any

    @staticmethod
    def scratch(heads: int, rows: int, lanes: int) -> "OnlineSoftmax":
        return OnlineSoftmax(*(pltpu.VMEM((heads, rows, size), jnp.float32) for size in (LANES, LANES, lanes)))

    def initial(self, sinks: Ref | None) -> "OnlineSoftmax":
        """The state before any key.

        A sink is a first logit that has no value. Without one, the first real logit decays this start to nothing.
        """
        maximum = jnp.full(self.maximum.shape, LOWEST_SCORE) if sinks is None else sinks[...]
        return OnlineSoftmax(maximum, jnp.full(self.total.shape, 1 / LANES), jnp.zeros(self.weighted.shape))

    def load(self) -> "OnlineSoftmax":
        return OnlineSoftmax(*(ref[...] for ref in self))

    def store(self, state: "OnlineSoftmax") -> None:
        for ref, value in zip(self, state, strict=True):
            ref[...] = value

    def update(
        self, scores: Float[Array, "heads rows keys"], values: Float[Array, "heads keys lanes"]
    ) -> "OnlineSoftmax":
        """The state after one more chunk of keys."""
        keys = scores.shape[2]
        maximum = jnp.maximum(self.maximum, scores.max(2, keepdims=True))
        weights = jnp.exp2(scores - broadcast_lanes(maximum, keys))
        decay = jnp.exp2(self.maximum - maximum)
        total = reduce(lax.add, jnp.split(weights, keys // LANES, 2), self.total * decay)
        weighted = self.weighted * broadcast_lanes(decay, values.shape[2])
        weighted += _matmul(weights.astype(values.dtype), values, 1)
        return OnlineSoftmax(maximum, total, weighted)

    def result(self) -> Float[Array, "heads rows lanes"]:
        return self.weighted / self.total.sum(2, keepdims=True)


def per_row(per_head: Array | None, kv_heads: int, rows: int) -> Float[Array, "kv_heads rows lanes"] | None:
    """Sinks or slopes in base 2, for rows that run through each KV head's query heads again and again."""
    if per_head is None:
        return None
    per_head = jnp.maximum(per_head.astype(jnp.float32) * LOG2_E, LOWEST_SCORE).reshape(kv_heads, -1, 1)
    repeats = ceil_div(rows, per_head.shape[1])
    return jnp.tile(per_head, (1, repeats, LANES))[:, :rows]


def indices_of(mask: Array, size: int) -> tuple[Array, Array]:
    """The first `size` indices at which `mask` holds, padded with its last index, and how many there are."""
    index = jnp.arange(len(mask))
    rank = (mask & (index <= index[:, None])).sum(1)
    indices = (rank <= jnp.arange(size)[:, None]).sum(1)
    return jnp.minimum(indices, len(mask) - 1), rank[-1]
