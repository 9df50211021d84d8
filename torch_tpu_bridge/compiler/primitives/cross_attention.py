"""The attention primitives of an encoder-decoder model: within its encoder, and from its decoder to that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from ...kernels.arrays import pad_axis
from ...kernels.attention.packed import packed_attention
from ...kernels.attention.paged import UNLIMITED_WINDOW, AttentionConfig, RaggedMetadata, cache_rows
from ..ir import Node, NodeSharding, Subscripts
from .paged_attention import KERNELS, PagedAttention, attention_p
from .record import CacheRow, Context, Record


class EncoderAttention(Record):
    """Bidirectional attention over one whole sequence. It keeps nothing."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return attention_p.result(*operands)

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        return attention_p.sharding(node, devices)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        q, k, v = operands
        starts = jnp.array([0, len(q)], jnp.int32)
        return packed_attention(KERNELS[context.kernel], node.params["attention_config"], q, k, v, starts)


class CrossAttention(PagedAttention):
    """Attention of each token to all `encoder_length` keys and values of its sequence's encoder.

    `split_encoder` has those stored ahead of the step, and leaves one row of zeros in the place of each, for its shape.
    """

    def subscripts(self, node: Node) -> Subscripts:
        by_token = "token", None, None
        return Subscripts([by_token, (None,) * 3, (None,) * 3], by_token)

    def cache_row(self, node: Node) -> CacheRow:
        return super().cache_row(node)._replace(encoder_length=node.params["encoder_length"])

    def is_bidirectional(self, node: Node) -> bool:
        return False

    def prepare_own(
        self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]
    ) -> dict[bool, RaggedMetadata]:
        (length,) = {node.params["encoder_length"] for node in nodes}
        return {False: replace(sequences, kv_lens=jnp.where(jnp.diff(sequences.query_starts) > 0, length, 0))}


class StoreEncoded(Record):
    """Writes one sequence's keys and values to whole pages, for a `CrossAttention`. Its result means nothing.

    Its operands are those two and its layer in the cache array. The context's `batch` has the pages.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return ShapedArray((), np.int32)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        k, v, layer = operands
        index = node.params["cache_array"]
        cache = context.cache[index]
        pages = context.batch[self]
        _, _, kv_heads, page_size, width = cache.shape
        rows = pad_axis(cache_rows(k, k, v, cache, latent=False), 0, len(pages) * page_size)
        contents = rows.reshape(len(pages), page_size, kv_heads, width).swapaxes(1, 2)
        entry = jnp.asarray(context.addresses[index].layer)[layer]
        context.cache[index] = cache.at[entry, pages].set(contents)
        return jnp.int32(0)


encoder_attention_p = EncoderAttention("encoder_attention")
cross_attention_p = CrossAttention("cross_attention")
store_encoded_p = StoreEncoded("store_encoded")


def encoder_attention(q: Array, k: Array, v: Array, scale: float) -> Array:
    return encoder_attention_p.bind(q, k, v, attention_config=AttentionConfig(scale, right_window=UNLIMITED_WINDOW))


def cross_attention(q: Array, k: Array, v: Array, scale: float) -> Array:
    config = AttentionConfig(scale, right_window=UNLIMITED_WINDOW, read_only=True)
    return cross_attention_p.bind(q, k, v, attention_config=config, per_head=(), encoder_length=len(k))
