"""The reference implementation of ragged paged attention, in plain XLA: the kernel's oracle, and the path off a TPU."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from ..arrays import ceil_div, precision_for
from .paged import (
    LOWEST_SCORE,
    AttentionConfig,
    Cache,
    RaggedMetadata,
    Scales,
    apply_kv_scales,
    cache_rows,
    locate,
    undo_value_scale,
)


class _Block(NamedTuple):
    """How many queries and keys one step of attention takes."""

    queries: int
    keys: int

    def within(self, tokens: int) -> "_Block":
        return self._replace(queries=min(self.queries, tokens))


_DECODE = _Block(1, 32)  # more keys would be handed to a CPU's other threads, which costs more than it saves
_SMALL = _Block(32, 32)
_LARGE = _Block(256, 256)  # its matmuls run at their full speed

type _Grouped = Float[Array, "tokens kv_heads group size"]
type _ByHead = Float[Array, "kv_heads queries group size"]


@partial(jax.jit, static_argnames=("attention_config", "bytes_of"))
def ragged_paged_attention(
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    cache: Cache,
    layer: Int32[Array, ""] | int,
    metadata: RaggedMetadata,
    sinks: Float[Array, " heads"] | None = None,
    slopes: Float[Array, " heads"] | None = None,
    scales: Scales | None = None,
    *,
    attention_config: AttentionConfig,
    bytes_of: str | None = None,
) -> tuple[Float[Array, "tokens heads value_size"], Cache]:
    """Store `k` and `v` in `layer` of the cache, and attend within each sequence. Padding gives zeros.

    `sinks` are logits that take part in each head's softmax and have no value. `slopes` are ALiBi's: what a head's
    logit loses for each position between the query and the key. With `bytes_of`, the cache is of uint8 and holds
    numbers of that type: a CPU would widen all of an fp8 array to write one row.
    """
    logical_cache = jax.ShapeDtypeStruct(cache.shape, bytes_of or cache.dtype)
    q, k, v = apply_kv_scales(q, k, v, logical_cache, scales)
    count, heads, key_size = q.shape
    _, pages, kv_heads, page_size, _ = cache.shape
    if not attention_config.read_only:
        tokens = locate(metadata, count, page_size)
        token_pages = jnp.where(jnp.arange(count) < tokens.end, tokens.page, pages)  # padding is out of range
        new_rows = cache_rows(q, k, v, logical_cache, attention_config.latent).view(cache.dtype)
        cache = cache.at[layer, token_pages, :, tokens.position % page_size].set(new_rows, mode="drop")

    sinks, slopes = (x if x is None else x.reshape(kv_heads, 1, -1, 1) for x in (sinks, slopes))
    attention = _BlockwiseAttention(
        attention_config, metadata, cache, layer, logical_cache.dtype, v.shape[2], sinks, slopes
    )
    out = attention(q.reshape(count, kv_heads, heads // kv_heads, key_size))
    return undo_value_scale(out.reshape(count, heads, -1), scales).astype(q.dtype), cache


@dataclass(frozen=True)
class _BlockwiseAttention:
    """Attention over one layer of a cache that has the batch's own keys and values already, as numbers of `dtype`."""

    config: AttentionConfig
    metadata: RaggedMetadata
    cache: Cache
    layer: Array | int
    dtype: jnp.dtype
    value_size: int
    sinks: Float[Array, "kv_heads 1 group 1"] | None
    slopes: Float[Array, "kv_heads 1 group 1"] | None

    def __call__(self, q: _Grouped) -> _Grouped:
        """Give each slot as many large blocks as it can half fill, then small ones. A decode has its own."""
        starts = self.metadata.query_starts[:-1]
        lengths = jnp.diff(self.metadata.query_starts)
        out = jnp.zeros((*q.shape[:-1], self.value_size), jnp.float32)
        done = jnp.where(lengths == 1, 1, 0)
        out = self._in_blocks(_DECODE, q, starts, done, out)
        if len(q) > 2 * _SMALL.queries:
            large = _LARGE.within(len(q))
            counts = (lengths + large.queries // 2) // large.queries
            out = self._in_blocks(large, q, starts, counts, out)
            done += counts * large.queries
        small = _SMALL.within(len(q))
        counts = ceil_div(jnp.maximum(lengths - done, 0), small.queries)
        return self._in_blocks(small, q, starts + done, counts, out)

    def _in_blocks(self, block: _Block, q: _Grouped, starts: Array, counts: Array, out: _Grouped) -> _Grouped:
        """Fill in `counts[slot]` blocks of each slot's results, from token `starts[slot]` on."""
        ends = counts.cumsum()

        def one_block(i: Array, out: Array) -> Array:
            slot = (i >= ends).sum()
            index_in_slot = i - (ends[slot] - counts[slot])
            tokens = starts[slot] + index_in_slot * block.queries + jnp.arange(block.queries)
            slot_end = self.metadata.query_starts[slot + 1]
            positions = self.metadata.kv_lens[slot] - (slot_end - tokens)
            result = self._attend(q[tokens].swapaxes(0, 1), slot, positions, block.keys)
            return out.at[jnp.where(tokens < slot_end, tokens, len(out))].set(result.swapaxes(0, 1), mode="drop")

        return lax.fori_loop(0, ends[-1], one_block, out)

    def _attend(self, queries: _ByHead, slot: Array, positions: Array, keys_per_step: int) -> _ByHead:
        """The results of some of a slot's queries, by an online softmax over the pages that they can see."""
        config = self.config
        page_size, width = self.cache.shape[3:]
        pages_per_step = max(keys_per_step // page_size, 1)
        bidirectional = 1 if self.metadata.bidirectional is None else self.metadata.bidirectional[slot]
        first_visible = config.first_visible(positions)
        last_visible = jnp.minimum(positions + config.right_window * bidirectional, self.metadata.kv_lens[slot] - 1)
        first_page = first_visible[0] // page_size
        last_page = last_visible[-1] // page_size
        einsum = partial(jnp.einsum, precision=precision_for(queries.dtype))
        queries = queries.astype(jnp.float32) * config.scale  # scaling the scores would take a pass over them

        def step(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            maximum, total, weighted = state
            columns = first_page + i * pages_per_step + jnp.arange(pages_per_step)
            pages = self.metadata.page_table[slot, jnp.minimum(columns, last_page)]
            key_positions = columns[0] * page_size + jnp.arange(pages_per_step * page_size)
            in_range = (key_positions >= first_visible[0]) & (key_positions <= last_visible[-1])
            keys = self._read(pages, slice(queries.shape[-1]))
            values = self._read(pages, slice(width - self.value_size, width))
            values = jnp.where(in_range[:, None], values, 0)  # a weight of 0 would not stop NaN

            scores = replace(config, scale=1.0).logits(einsum("hqgd,hkd->hqgk", queries, keys))
            if self.slopes is not None:
                scores += self.slopes * (key_positions - positions[:, None])[:, None]
            scores = _mask(scores, key_positions, first_visible, last_visible)

            new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_maximum)
            decay = jnp.exp(maximum - new_maximum)
            weighted = weighted * decay + einsum("hqgk,hkd->hqgd", weights, values)
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_maximum, total, weighted

        shape = queries.shape[:-1]
        initial = jnp.full((*shape, 1), LOWEST_SCORE), jnp.zeros((*shape, 1)), jnp.zeros((*shape, self.value_size))
        maximum, total, weighted = lax.fori_loop(0, (last_page - first_page) // pages_per_step + 1, step, initial)
        if self.sinks is not None:
            total += jnp.exp(self.sinks - maximum)
        return weighted / total

    def _read(self, pages: Array, lanes: slice) -> Float[Array, "kv_heads keys lanes"]:
        rows = self.cache[self.layer, pages, :, :, lanes].view(self.dtype).astype(jnp.float32)
        return lax.collapse(rows.swapaxes(0, 1), 1, 3)


def _mask(scores: _ByHead, key_positions: Array, first_visible: Array, last_visible: Array) -> _ByHead:
    """Hide from each query the keys outside its range. Most of a long prefill's blocks have none, and skip the pass."""

    def hide(scores: Array) -> Array:
        visible = (key_positions >= first_visible[:, None]) & (key_positions <= last_visible[:, None])
        return jnp.where(visible[:, None], scores, -jnp.inf)

    if len(first_visible) <= _SMALL.queries:
        return hide(scores)
    any_hidden = (key_positions[0] < first_visible[-1]) | (key_positions[-1] > last_visible[0])
    return lax.fori_loop(0, jnp.int32(any_hidden), lambda _, x: hide(x), scores)  # a `cond` would copy the scores
