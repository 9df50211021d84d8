"""The attention primitive: ragged paged attention over the KV cache."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax import Array, lax
from jax.core import ShapedArray

from ...kernels.attention import pallas_kernel, xla_reference
from ...kernels.attention.paged import AttentionConfig, RaggedMetadata, cut_into_runs, row_width
from ...parallel.attention_groups import TOKEN_GROUPS, TokenRouting, divided_among_peers, in_every_group
from ...parallel.layout import Layout, by_heads
from ...parallel.mesh import AXIS
from ..ir import Node, NodeSharding, Subscripts
from .record import CacheRow, Context, PagedMixer

KERNELS: dict[str, Callable[..., Any]] = {
    "pallas": pallas_kernel.ragged_paged_attention,
    "xla": xla_reference.ragged_paged_attention,
}
# A token input. If a model has it, only the runs of tokens where it is 1 attend bidirectionally.
SPANS = "spans"


class RoutedBatch(NamedTuple):
    """What a `GroupedMixer` has made of its group's sequences. With one attention group there is no `routing`."""

    own: Any
    routing: TokenRouting | None


class GroupedMixer(PagedMixer):
    """A paged mixer that can run in attention groups. If there are several, its nodes have `attention_groups`."""

    @staticmethod
    def groups(node: Node) -> int:
        return node.params.get("attention_groups", 1)

    def prepare(self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]) -> Any:
        groups = self.groups(nodes[0])
        if groups == 1:
            return RoutedBatch(self.prepare_own(nodes, sequences, token_inputs), None)
        routing = TokenRouting.of(sequences, token_inputs[TOKEN_GROUPS], groups)
        own_inputs = {name: routing.take(array) for name, array in token_inputs.items()}
        return RoutedBatch(self.prepare_own(nodes, routing.sequences, own_inputs), routing)

    @abstractmethod
    def prepare_own(self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]) -> Any:
        """As `prepare`, for the sequences and tokens of this device's group."""


class PagedAttention(GroupedMixer):
    """Ragged paged attention.

    Its operands are the queries, keys and values, and then any sinks or ALiBi slopes that `per_head` names.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        q, _, v = operands[:3]
        return q.update(shape=(*q.shape[:2], v.shape[2]))

    def subscripts(self, node: Node) -> Subscripts:
        by_token = "token", None, None
        return Subscripts([by_token] * 3 + [(None,)] * (len(node.inputs) - 3), by_token)

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        """Its sharding by heads.

        Peers compute the same keys and values, so only the queries and the results pass between groups.
        """
        groups = self.groups(node)
        heads, kv_heads = self._within_group(node, devices)
        q = divided_among_peers(heads, groups)
        kv = in_every_group(kv_heads, groups)
        per_head = in_every_group(heads.on(0), groups)
        return NodeSharding((q, kv, kv, *[per_head] * (len(node.inputs) - 3)), q)

    def cache_row(self, node: Node) -> CacheRow:
        config: AttentionConfig = node.params["attention_config"]
        _, k, v = node.inputs[:3]
        layout = node.sharding and node.sharding.operands[1]
        heads = layout.index.ravel().tolist() if layout else range(k.shape[1])
        width = row_width(k.shape[2], 0 if config.latent else v.shape[2])
        window = min(filter(None, (config.window, config.chunk)), default=None)
        return CacheRow((k, v), tuple(heads), width, k.shape[2], k.dtype, window)

    def is_bidirectional(self, node: Node) -> bool:
        return bool(node.params["attention_config"].right_window)

    def prepare_own(
        self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]
    ) -> dict[bool, RaggedMetadata]:
        """The metadata for causal layers, and for bidirectional ones."""
        in_spans = SPANS in token_inputs and any(map(self.is_bidirectional, nodes))
        return {False: sequences, True: cut_into_runs(sequences, token_inputs[SPANS]) if in_spans else sequences}

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        routing = context.batch[self].routing
        if not routing:
            return self.attend(node, operands, context)
        q, *others, layer = operands
        heads, _ = self._within_group(node, lax.axis_size(AXIS))
        q = routing.dispatch(q, heads.index.shape[1])
        own = [x if x.ndim == 1 else routing.take(x) for x in others]  # sinks and slopes have no rows
        return routing.combine(self.attend(node, [q, *own, layer], context))

    def attend(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        """As `run`, for the tokens of this device's group, in all the heads of its rank."""
        q, k, v, *per_head, layer = operands
        index = node.params["cache_array"]
        cache = context.cache[index]
        sequences = context.batch[self].own[self.is_bidirectional(node)]
        kernel = KERNELS[context.kernel]
        options = self.kernel_options(node, per_head, layer, context)

        layer, page_table = context.locate(index, layer, sequences.page_table)
        out, context.cache[index] = kernel(q, k, v, cache, layer, replace(sequences, page_table=page_table), **options)
        return out

    def kernel_options(self, node: Node, per_head: Sequence[Array], layer: Array, context: Context) -> dict[str, Any]:
        """The kernel's keyword arguments."""
        options = dict(zip(node.params["per_head"], per_head, strict=True))
        options["attention_config"] = node.params["attention_config"]
        index = node.params["cache_array"]
        if index in context.scales:
            options["scales"] = context.scales[index][layer]
        if bytes_of := node.params.get("bytes_of"):
            options["bytes_of"] = bytes_of
        return options

    def _within_group(self, node: Node, devices: int) -> tuple[Layout, Layout]:
        """The layouts of the query heads and of the KV heads over one attention group's devices."""
        return by_heads(1, node.inputs[0].shape[1], node.inputs[1].shape[1], devices // self.groups(node))


attention_p = PagedAttention("attention")


def attention(q: Array, k: Array, v: Array, attention_config: AttentionConfig, **per_head: Array | None) -> Array:
    """`ragged_paged_attention`, for which the runtime supplies the KV cache. `per_head` are its sinks or slopes."""
    given = {name: array for name, array in per_head.items() if array is not None}
    return attention_p.bind(q, k, v, *given.values(), attention_config=attention_config, per_head=tuple(given))
