"""Attention within each of several sequences that are laid end to end and have no past."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE
from .paged import AttentionConfig, RaggedMetadata, row_width


def packed_attention(
    kernel: Callable[..., Any],
    attention_config: AttentionConfig,
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    starts: Int32[Array, " slots+1"],
) -> Float[Array, "tokens heads value_size"]:
    """`kernel` is ragged paged attention. Its cache lasts for this call, and each sequence begins a page."""
    slots, (count, kv_heads, key_size) = len(starts) - 1, k.shape
    page_size = LANES if count >= slots * LANES else TILE
    pages = count // page_size + slots + 1
    table = (starts[:-1] // page_size + jnp.arange(slots))[:, None] + jnp.arange(-(-count // page_size))
    cache = jnp.zeros((1, pages, kv_heads, page_size, row_width(key_size, v.shape[2])), k.dtype)
    metadata = RaggedMetadata(jnp.minimum(table, pages - 1), jnp.diff(starts), starts)
    return kernel(q, k, v, cache, 0, metadata, attention_config=attention_config)[0]
