"""The grouped matmul and its fused form, which take each token through the experts that an MoE router chose."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from ...errors import InputError
from ...kernels import grouped_matmul as kernels
from ...kernels.matmul.columns import Matrices
from ...kernels.matmul.experts import ExpertLayers
from ...parallel.layout import Layout, even, mine
from ..ir import Node, NodeSharding, Program, Subscripts, Value
from .record import Context, Record, Stacked, TokenMixer


class _GroupedMatmul(Record):
    """A matmul of each row by the weights of its chosen expert.

    Its operands are the inputs, the experts' weights, the chosen experts, and any gates to sum the results by.
    """

    is_matmul = True

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        x, weights, _, *gates = operands
        rows = x.shape[:1] if gates else x.shape[:2]
        return x.update(shape=(*rows, weights.shape[2 if params["transposed"] else 1]))

    def subscripts(self, node: Node) -> Subscripts:
        weights = (None, "in", "out") if node.params["transposed"] else (None, "out", "in")
        operands = [("token", "choice", "in"), weights, *[("token", "choice")] * (len(node.inputs) - 2)]
        result = ("token", "out") if _is_gated(node) else ("token", "choice", "out")
        return Subscripts(operands, result, ["in"])

    def weight_share(self, node: Node) -> float:
        return node.inputs[2].shape[-1] / node.inputs[1].shape[0]

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        if context.auto_mesh:
            return kernels.batchable_grouped_matmul(*operands, **node.params)
        x, weights, experts, *gates = operands
        options = dict(node.params)
        if isinstance(weights, Stacked):
            weights, options["layer"] = weights
        return kernels.grouped_matmul(x, weights, _own_choices(node, 2, 1, experts, context), *gates, **options)


class _ExpertMLP(Record):
    """Grouped matmuls and the activation between them, as `fuse_experts` joins them once they are sharded.

    Its operands are the tokens, the chosen experts, the weights of the up projections and of the down projection, the
    activation's biases, and any gates.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        x, experts, *rest = operands
        transposed = params["transposed"]
        is_gated = len(rest) > len(transposed) + params["biases"]
        outputs = rest[len(transposed) - 1].shape[2 if transposed[-1] else 1]
        return x.update(shape=(*experts.shape[: 1 if is_gated else 2], outputs))

    def matrix_operands(self, node: Node) -> Sequence[int]:
        return range(2, 2 + len(node.params["transposed"]))

    def weight_share(self, node: Node) -> float:
        return node.inputs[1].shape[-1] / node.inputs[2].shape[0]

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        x, experts, *rest = operands
        *ups, down = (
            Matrices(*weights, transposed) if isinstance(weights, Stacked) else Matrices(weights, None, transposed)
            for weights, transposed in zip(rest, node.params["transposed"], strict=False)
        )
        rest = rest[len(ups) + 1 :]
        biases = node.params["biases"]
        layers = ExpertLayers(down, tuple(ups), tuple(rest[:biases]), node.params["activation"])
        return kernels.expert_mlp(x, layers, _own_choices(node, 1, 2, experts, context), *rest[biases:])


grouped_matmul_p = _GroupedMatmul("grouped_matmul")
expert_mlp_p = _ExpertMLP("expert_mlp")


def grouped_matmul(x: Array, weights: Array, experts: Array, gates: Array | None, transposed: bool) -> Array:
    """The kernel of the same name, as one node."""
    return grouped_matmul_p.bind(x, weights, experts, *([] if gates is None else [gates]), transposed=transposed)


def expert_parallel_shardings(program: Program, devices: int) -> dict[Node, NodeSharding]:
    """The shardings that give each device whole experts.

    A grouped matmul that only feeds the same experts' next one needs no all-reduce: each device keeps its own rows.
    """
    nodes = [node for node in program.nodes if node.primitive is grouped_matmul_p]
    if not nodes:
        raise InputError("Expert parallelism needs a mixture of experts, and this model has none.")
    readers = defaultdict(list)
    for node in program.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def stays_local(value: Value, experts: Value) -> bool:
        def keeps_local(reader: Node) -> bool:
            if reader.primitive is grouped_matmul_p:
                return reader.inputs[2] is experts and reader.inputs[0] is value
            return _keeps_rows(reader) and all(stays_local(result, experts) for result in reader.outputs)

        return bool(readers[value]) and all(map(keeps_local, readers[value]))

    shardings = {}
    for node in nodes:
        operands: list[Layout | None] = [None] * len(node.inputs)
        operands[1] = even(0, node.inputs[1].shape[0], devices)
        all_reduce = _is_gated(node) or not stays_local(node.outputs[0], node.inputs[2])
        shardings[node] = NodeSharding(tuple(operands), all_reduce=all_reduce)
    return shardings


def _is_gated(node: Node) -> bool:
    return len(node.inputs) > 3


def _keeps_rows(node: Node) -> bool:
    """Whether it has as many rows after as before, as an activation does. A sum over experts does not."""
    if isinstance(node.primitive, TokenMixer):
        return False
    before = max(math.prod(value.shape[:-1]) for value in node.inputs)
    return all(math.prod(value.shape[:-1]) >= before for value in node.outputs)


def _own_choices(node: Node, side: int, weights_side: int, experts: Array, context: Context) -> Array:
    """The chosen experts, which are operand `side`, as this device's kernel takes them.

    A step's padding goes to no expert, or else the weights that it chose would be read for nothing.
    """
    choices = node.inputs[side]
    if context.live_tokens is not None and choices.token_axis == 0 and len(experts) == context.tokens:
        is_live = jnp.arange(len(experts)) < context.live_tokens
        experts = jnp.where(is_live[:, None], experts, node.inputs[weights_side].shape[0])
    layout = node.sharding and node.sharding.operands[weights_side]
    return _local_experts(layout, experts) if layout and layout.axis == 0 else experts


def _local_experts(layout: Layout, experts: Array) -> Array:
    """This device's numbers for the experts that it owns, and one past its last for the rest, which give zeros."""
    local = experts - mine(layout.index[:, 0])
    count = layout.index.shape[1]
    first_owned = count - mine(layout.owned().sum(1))
    return jnp.where((local >= first_owned) & (local < count), local, count)
