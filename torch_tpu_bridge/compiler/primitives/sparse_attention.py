"""The primitives of sparse attention: an indexer that chooses keys, and attention to the chosen ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from ...kernels.attention import sparse
from ...kernels.attention.paged import AttentionConfig, RaggedMetadata, row_width
from ...parallel.layout import by_heads
from ...parallel.mesh import AXIS
from ..ir import Node, NodeSharding, Subscripts
from .paged_attention import GroupedMixer, PagedAttention
from .record import CacheRow, Context, Record


class _TopKeys(Record):
    """The positions of each token's `top_k` best keys, from causal scores `[tokens, tokens]`.

    It exists only in a fresh trace: `fuse_indexers` puts an `Indexer` in its place, or the token-axis proof fails.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return ShapedArray((operands[0].shape[0], params["top_k"]), np.int32)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        raise AssertionError("An indexer's scores were left in a program")


class _SparseMixer(GroupedMixer):
    """A token mixer that treats the first `top_k` tokens of a sequence apart."""

    def prepare_own(
        self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]
    ) -> dict[Any, Any]:
        """The `SplitBatch` for each `top_k`."""
        count = len(next(iter(token_inputs.values())))
        sizes = sorted({node.params["top_k"] for node in nodes})
        return {top_k: sparse.split_batch(sequences, count, top_k) for top_k in sizes}

    def locate(self, node: Node, layer: Array, context: Context) -> tuple[Array, sparse.SplitBatch]:
        """Its layer in this device's cache array, and the batch with its cache group's page table."""
        batch = context.batch[self].own[node.params["top_k"]]
        layer, page_table = context.locate(node.params["cache_array"], layer, batch.whole.page_table)
        return layer, batch.with_table(page_table)


class Indexer(_SparseMixer):
    """Chooses keys, as `choose_keys` does. Its operands are the queries, the keys and the heads' weights.

    Its rows are never quantized, since rounding them would change which tokens are chosen. Every device holds all
    those of its attention group, and chooses for a share of that group's queries.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return ShapedArray((operands[0].shape[0], params["top_k"]), np.int32)

    def subscripts(self, node: Node) -> Subscripts:
        return Subscripts([("token", None, None)] * 2 + [("token", None)], ("token", None))

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        _, on_every_device = by_heads(1, 1, 1, devices)
        return NodeSharding((None, on_every_device, None), all_reduce=True)

    def cache_row(self, node: Node) -> CacheRow:
        k = node.inputs[1]
        size = k.shape[2]
        layout = node.sharding and node.sharding.operands[1]
        return CacheRow((k,), (0,) * (layout.index.size if layout else 1), row_width(size, 0), size, k.dtype, None)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        q, k, weights, layer = operands
        index = node.params["cache_array"]
        layer, batch = self.locate(node, layer, context)
        routing = context.batch[self].routing
        if routing:
            q, k, weights = map(routing.take, (q, k, weights))
        groups = self.groups(node)
        options = {"top_k": node.params["top_k"], "kernel": context.kernel, "devices": lax.axis_size(AXIS) // groups}
        chosen, context.cache[index] = sparse.choose_keys(
            q, k, weights, context.cache[index], layer, batch, lax.axis_index(AXIS) // groups, **options
        )
        return routing.put_back(chosen) if routing else chosen


class SparseAttention(_SparseMixer, PagedAttention):
    """Attention that reads `top_k` rows for a token. What an `Indexer` chose follows attention's own operands."""

    def subscripts(self, node: Node) -> Subscripts:
        dense = super().subscripts(node)
        return replace(dense, operands=[*dense.operands[:-1], ("token", None)])

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        dense = super().sharding(node, devices)
        return replace(dense, operands=(*dense.operands[:-1], None))

    def attend(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        q, k, v, *per_head, chosen, layer = operands
        index = node.params["cache_array"]
        options = self.kernel_options(node, per_head, layer, context)
        layer, batch = self.locate(node, layer, context)
        out, context.cache[index] = sparse.sparse_attention(
            q, k, v, chosen, context.cache[index], layer, batch, kernel=context.kernel, **options
        )
        return out


top_keys_p = _TopKeys("top_keys")
indexer_p = Indexer("indexer")
sparse_attention_p = SparseAttention("sparse_attention")


def sparse_attention(
    q: Array, k: Array, v: Array, attention_config: AttentionConfig, *, chosen: Array, sinks: Array | None = None
) -> Array:
    """As `attention`, with each token kept to its `chosen` keys."""
    given = {} if sinks is None else {"sinks": sinks}
    params = {"attention_config": attention_config, "per_head": tuple(given), "top_k": chosen.shape[1]}
    return sparse_attention_p.bind(q, k, v, *given.values(), chosen, **params)
