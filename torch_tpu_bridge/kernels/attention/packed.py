"""Attention over packed sequences: they are laid end to end, and have no KV cache."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE, ceil_div
from .paged import AttentionConfig, Cache, RaggedMetadata, row_width


def packed_attention(
    kernel: Callable[..., tuple[Array, Cache]],
    attention_config: AttentionConfig,
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    starts: Int32[Array, " slots+1"],
) -> Float[Array, "tokens heads value_size"]:
    """Run `kernel`, a ragged paged attention, on a temporary cache in which each sequence begins a page."""
    num_slots = len(starts) - 1
    num_tokens, kv_heads, key_size = k.shape
    page_size = LANES if num_tokens >= num_slots * LANES else TILE
    num_pages = num_tokens // page_size + num_slots + 1
    first_pages = starts[:-1] // page_size + jnp.arange(num_slots)
    page_table = first_pages[:, None] + jnp.arange(ceil_div(num_tokens, page_size))
    cache = jnp.zeros((1, num_pages, kv_heads, page_size, row_width(key_size, v.shape[2])), k.dtype)
    metadata = RaggedMetadata(jnp.minimum(page_table, num_pages - 1), jnp.diff(starts), starts)
    out, _ = kernel(q, k, v, cache, 0, metadata, attention_config=attention_config)
    return out
