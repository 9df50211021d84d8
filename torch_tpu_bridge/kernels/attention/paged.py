"""The KV cache's layout and the batch's metadata, which the Pallas kernel and its XLA reference share.

A cache is one array, `[layers, pages, kv_heads, page_size, width]`. A row holds a token's key in its first lanes and
its value in its last, so one DMA fetches both, and heads of 64 fill the TPU's 128 lanes with no padding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Num

from ...errors import UnsupportedError
from ..arrays import LANES, TILE, pad_axis, round_up, saturate

# Where a running maximum starts. It is finite, so that a row with every score masked gives exp(-inf), not NaN.
LOWEST_SCORE = -1e30
# For `AttentionConfig.right_window`. Times the heads in a group, it must fit 32 bits.
UNLIMITED_WINDOW = 2**22

type Cache = Num[Array, "layers pages kv_heads page_size width"]
type CacheLike = Cache | jax.ShapeDtypeStruct
# For an 8-bit cache: the scale of the queries, keys and values of each KV head. Queries with 0 are not quantized.
type Scales = Float[Array, "kv_heads 3"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RaggedMetadata:
    """The metadata of a ragged batch: which tokens belong to which sequence, and each sequence's pages of KV cache.

    Slot `i` owns tokens `query_starts[i]:query_starts[i + 1]`, the last of its `kv_lens[i]`. Any slot may be empty.
    Tokens from `query_starts[-1]` on are padding. If `bidirectional` is given, only slots where it is 1 have a right
    window.

    Nothing behind the window of a slot's first query affects the result: those rows may hold NaN, and the entries of
    pages that lie wholly behind it may be stale.
    """

    page_table: Int32[Array, "slots pages"]
    kv_lens: Int32[Array, " slots"]
    query_starts: Int32[Array, " slots+1"]
    bidirectional: Int32[Array, " slots"] | None = None


@dataclass(frozen=True)
class AttentionConfig:
    """The static settings of an attention layer: its scale, soft cap and mask.

    A query sees the keys up to its own, and `right_window` later ones. A sliding `window` counts the query's own token.
    With a `chunk`, positions fall into chunks of that length, and a query sees only its own chunk. If `latent` (MLA), a
    value is the last entries of its key, and a row of the cache holds only that key. If `read_only`, as in
    cross-attention, the cache has all of a slot's `kv_lens` rows already, and `k` and `v` give only their sizes.
    """

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    chunk: int | None = None
    right_window: int = 0
    latent: bool = False
    read_only: bool = False

    def __post_init__(self) -> None:
        if self.chunk is not None and self.right_window:
            raise UnsupportedError("Attention that is both chunked and bidirectional has no kernel")

    @property
    def is_local(self) -> bool:
        """Whether a window or a chunk hides earlier keys from a query."""
        return self.window is not None or self.chunk is not None

    def logits(self, dots: Array, factor: float = 1.0) -> Array:
        """The logits of query-key dot products, times `factor`, which costs no further multiplication."""
        if self.soft_cap is None:
            return dots * (self.scale * factor)
        return jnp.tanh(dots * (self.scale / self.soft_cap)) * (self.soft_cap * factor)

    def first_visible(self, position: Array) -> Array:
        """The position of the first key that the query at `position` sees."""
        first = jnp.zeros_like(position) if self.chunk is None else position - jax.lax.rem(position, self.chunk)
        return first if self.window is None else jnp.maximum(position - self.window + 1, first)

    def reach(self, position: Array) -> Array | int | None:
        """How many queries see the key at `position`, from its own token on. None is no limit."""
        if self.chunk is None:
            return self.window
        return jnp.minimum(self.chunk - jax.lax.rem(position, self.chunk), self.window or self.chunk)


class TokenLocations(NamedTuple):
    """Where each token lies: its slot, its position, the index at which its slot's tokens end, and its page."""

    slot: Array
    position: Array
    end: Array
    page: Array


def locate(metadata: RaggedMetadata, count: int, page_size: int) -> TokenLocations:
    """Describe the first `count` tokens. The entries of padding are in range, and mean nothing."""
    index = jnp.arange(count, dtype=jnp.int32)
    starts, ends = metadata.query_starts[:-1], metadata.query_starts[1:]
    started = index >= starts[:, None]
    not_ended = index < ends[:, None]
    is_last_slot = (jnp.arange(len(ends)) == len(ends) - 1)[:, None]  # it takes the padding
    in_slot = started & (not_ended | is_last_slot)

    def per_token(per_slot: Array) -> Array:
        """Each token's entry of an array that has one for each slot.

        A gather from a short array becomes a long chain of selects, which takes a second to compile.
        """
        return jnp.where(in_slot, per_slot[:, None], 0).sum(0)

    slot = per_token(jnp.arange(len(ends)))
    end = per_token(ends)
    length = per_token(metadata.kv_lens)
    position = jnp.where(index < end, length - (end - index), 0)
    return TokenLocations(slot, position, end, metadata.page_table[slot, position // page_size])


def cut_into_runs(metadata: RaggedMetadata, bidirectional: Int32[Array, " tokens"]) -> RaggedMetadata:
    """Give each run of a sequence's tokens that agree in `bidirectional` a slot, which ends where that run does."""
    index = jnp.arange(len(bidirectional))
    total = metadata.query_starts[-1]
    tokens = locate(metadata, len(index), 2**30)
    begins = (index == 0) | (tokens.slot != jnp.roll(tokens.slot, 1)) | (bidirectional != jnp.roll(bidirectional, 1))
    starts = jnp.append(jnp.sort(jnp.where(begins & (index < total), index, total)), total)
    first = jnp.minimum(starts[:-1], len(index) - 1)
    lengths = jnp.diff(starts)
    kv_lens = jnp.where(lengths > 0, tokens.position[first] + lengths, 0)
    return RaggedMetadata(metadata.page_table[tokens.slot[first]], kv_lens, starts, bidirectional[first])


def row_width(key_size: int, value_size: int) -> int:
    """The lanes in a row of the cache."""
    return round_up(key_size + value_size, LANES)


def cache_rows(q: Array, k: Array, v: Array, cache: CacheLike, latent: bool) -> Float[Array, "tokens kv_heads width"]:
    """Pack new keys and values as the cache holds them, once their shapes are seen to fit it."""
    _, _, kv_heads, page_size, width = cache.shape
    v = v[..., :0] if latent else v
    if k.shape[1] != kv_heads or q.shape[1] % kv_heads or width != row_width(k.shape[2], v.shape[2]):
        raise ValueError(f"Queries {q.shape}, keys {k.shape} and values {v.shape} do not fit a cache of {cache.shape}.")
    if page_size % TILE:
        raise ValueError(f"The page size must be a multiple of {TILE}, not {page_size}.")
    return saturate(jnp.concatenate([pad_axis(k, 2, width - v.shape[2]), v], axis=2), cache.dtype)


def apply_kv_scales(
    q: Array, k: Array, v: Array, cache: CacheLike, scales: Scales | None
) -> tuple[Array, Array, Array]:
    """Keys and values as multiples of their scales. The keys' scale goes into the queries, so no loop applies it."""
    if scales is None:
        return q, k, v
    q_scale, k_scale, _ = scales.repeat(q.shape[1] // len(scales), 0).T[..., None]
    rounded = jnp.where(q_scale > 0, saturate(q / q_scale, cache.dtype).astype(jnp.float32) * q_scale, q)
    return (rounded * k_scale).astype(q.dtype), k / scales[:, 1:2], v / scales[:, 2:]


def undo_value_scale(out: Array, scales: Scales | None) -> Array:
    """Multiply attention's result by the scale that `apply_kv_scales` divided the values by."""
    if scales is None:
        return out
    v_scale = scales[:, 2:].repeat(out.shape[1] // len(scales), 0)
    return (out * v_scale).astype(out.dtype)
