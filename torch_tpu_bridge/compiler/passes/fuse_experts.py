"""Fuses an MoE layer's projections and the activation between them into one node, for the Pallas kernel."""

from collections import defaultdict
from dataclasses import replace

import jax.numpy as jnp

from ...kernels.matmul.activation import DTYPES, ELEMENTWISE, Activation, Columns, Elementwise, Scalar
from ...parallel.layout import Layout
from ..ir import Node, Program, Value
from ..primitives.moe import expert_mlp_p, grouped_matmul_p
from .options import PassOptions


def fuse_experts(program: Program, options: PassOptions) -> Program:
    """Replace each grouped matmul whose rows are an activation of the same experts' grouped matmuls.

    The activation may cut columns, add a bias of each expert's, and apply elementwise functions. It must need no
    collective, and nothing else may read its values. Whatever is otherwise stays as it is.
    """
    if options.kernel != "pallas":
        return program
    makers = {value: node for node in program.nodes for value in node.outputs}
    readers: dict[Value, set[Node | None]] = defaultdict(set, {value: {None} for value in program.outputs})
    for node in program.nodes:
        for value in node.inputs:
            readers[value].add(node)

    fused: dict[Node, Node] = {}
    absorbed: set[Node] = set()
    for down in program.nodes:
        if down.primitive is not grouped_matmul_p:
            continue
        match = _Match(down, makers)
        within = {down, *match.nodes}
        if match.is_sound() and all(readers[value] <= within for node in match.nodes for value in node.outputs):
            fused[down] = match.fused()
            absorbed.update(match.nodes)

    nodes = [fused.get(node, node) for node in program.nodes if node not in absorbed]
    # The broadcasts and reshapes that only the fused nodes read are no longer needed.
    needed = set(program.outputs)
    kept = []
    for node in reversed(nodes):
        if node.name not in ("broadcast_in_dim", "reshape") or node.outputs[0] in needed or not fused:
            kept.append(node)
            needed.update(node.inputs)
    program.nodes = kept[::-1]
    return program


class _Match:
    """The nodes between a grouped matmul and the grouped matmuls before it, found by walking back from its rows."""

    def __init__(self, down: Node, makers: dict[Value, Node]) -> None:
        self._down = down
        self._makers = makers
        self._experts = down.inputs[2]
        self._ups: list[Node] = []
        self._biases: list[Node] = []
        self._operations: list[Node] = []
        self._is_complete = self._visit(down.inputs[0])

    @property
    def nodes(self) -> list[Node]:
        return [*self._ups, *self._biases, *self._operations]

    def is_sound(self) -> bool:
        """Whether one kernel on each device computes what the nodes do."""
        down = self._down
        if not (self._is_complete and self._ups and _needs_no_resharding(down)):
            return False
        same_rows = len({self._unshaped(self._tokens(up)) for up in self._ups}) == 1
        rows = down.inputs[0].layout
        has_copies = rows is not None and rows.index.size != rows.size  # they would have to be masked
        same_experts = len({_by_expert(node) for node in (*self._ups, down)}) == 1
        same_dtype = all(up.outputs[0].dtype == down.inputs[0].dtype for up in self._ups)
        return same_rows and same_experts and same_dtype and not has_copies

    def fused(self) -> Node:
        down = self._down
        matmuls = *self._ups, down
        tokens = self._tokens(self._ups[0])
        weights = [node.inputs[1] for node in matmuls]
        biases = [node.inputs[0] for node in self._biases]
        gates = down.inputs[3:]
        sharding = down.sharding
        if sharding:
            layouts = (
                *(None, None),
                *(_operand_layout(node, 1) for node in matmuls),
                *(_by_expert(down) or _operand_layout(node, 0) for node in self._biases),
                *[None] * len(gates),
            )
            sharding = replace(sharding, operands=layouts, partial=False)
        params = {
            "activation": self._activation(),
            "transposed": tuple(node.params["transposed"] for node in matmuls),
            "biases": len(biases),
        }
        inputs = [tokens, self._experts, *weights, *biases, *gates]
        return replace(down, primitive=expert_mlp_p, params=params, inputs=inputs, sharding=sharding)

    def _visit(self, value: Value) -> bool:
        """Record the nodes that make `value`, operands first. False if one is not of an activation."""
        node = self._makers.get(value)
        if node in self.nodes:
            return True
        if node is None or len(node.outputs) > 1 or not self._has_rows(value) or not _needs_no_resharding(node):
            return False
        if node.sharding and (node.sharding.all_reduce or node.sharding.partial):
            return False
        if node.primitive is grouped_matmul_p:
            self._ups.append(node)
            return node.inputs[2] is self._experts and not _operand_layout(node, 0)
        if node.name == "gather":
            self._biases.append(node)
            return self._is_bias(node)
        operands = [x for x in node.inputs if self._scalar(x) is None]
        if node.name in ELEMENTWISE:
            fits = all(x.shape == value.shape for x in operands)
        elif node.name == "reshape":
            fits = node.params["dimensions"] is None
        else:
            fits = node.name == "slice" and _columns(node) is not None
        if not (fits and operands and all(map(self._visit, operands))):
            return False
        self._operations.append(node)
        return True

    def _has_rows(self, value: Value) -> bool:
        """Whether it has a row for each choice of an expert, and at most its columns are partitioned."""
        tokens, chosen = self._experts.shape
        by_columns = value.layout is None or value.layout.axis == len(value.shape) - 1
        return value.shape[:-1] in ((tokens, chosen), (tokens * chosen,)) and by_columns and str(value.dtype) in DTYPES

    def _is_bias(self, gather: Node) -> bool:
        """Whether it looks up each chosen expert's row of a weight."""
        table, ids = gather.inputs
        numbers = gather.params["dimension_numbers"]
        whole_rows = len(table.shape) == 2 and gather.params["slice_sizes"] == (1, table.shape[1])
        by_row = numbers.start_index_map == numbers.collapsed_slice_dims == (0,) and numbers.offset_dims == (2,)
        has_all = table.shape[0] == self._down.inputs[1].shape[0]
        return table.is_weight and whole_rows and by_row and has_all and self._before(ids, (0, 1)) is self._experts

    def _tokens(self, up: Node) -> Value:
        """Its rows, or the `[tokens, in]` of which they are copies, one for each choice."""
        rows = up.inputs[0]
        tokens = self._before(self._before(rows, (0, 1, 2)) or rows, (0, 2))
        return tokens if tokens and tokens.shape == rows.shape[::2] else rows

    def _scalar(self, value: Value) -> Scalar | None:
        """The floating-point constant that fills it, if one does."""
        value = self._before(value, ()) or value
        is_scalar = value.constant is not None and not value.shape and jnp.issubdtype(value.dtype, jnp.floating)
        return Scalar(float(value.constant)) if is_scalar else None

    def _unshaped(self, value: Value) -> Value:
        """The value before any reshapes."""
        node = self._makers.get(value)
        is_reshape = node and node.name == "reshape" and node.params["dimensions"] is None
        return self._unshaped(node.inputs[0]) if node and is_reshape else value

    def _before(self, value: Value, axes: tuple[int, ...]) -> Value | None:
        """What `value` is a broadcast of, along these axes."""
        node = self._makers.get(value)
        is_broadcast = node and node.name == "broadcast_in_dim" and node.params["broadcast_dimensions"] == axes
        return node.inputs[0] if node and is_broadcast else None

    def _activation(self) -> Activation:
        numbers = {node.outputs[0]: number for number, node in enumerate((*self._ups, *self._biases))}
        arguments = len(numbers)
        operations: list[Elementwise | Columns] = []
        for node in self._operations:
            (result,) = node.outputs
            if node.name == "reshape":
                numbers[result] = numbers[node.inputs[0]]
                continue
            numbers[result] = arguments + len(operations)
            if node.name == "slice" and (taken := _columns(node)):
                operations.append(Columns(numbers[node.inputs[0]], taken, str(result.dtype)))
            else:
                operands = tuple(self._scalar(x) or numbers[x] for x in node.inputs)
                params = (node.params["y"],) if node.name == "integer_pow" else ()
                operations.append(Elementwise(node.name, operands, str(result.dtype), params))
        return Activation(tuple(operations))


def _operand_layout(node: Node, side: int) -> Layout | None:
    return node.sharding.operands[side] if node.sharding else None


def _by_expert(matmul: Node) -> Layout | None:
    """The layout of its weights, if each device has whole experts."""
    layout = _operand_layout(matmul, 1)
    return layout if layout and layout.axis == 0 else None


def _needs_no_resharding(node: Node) -> bool:
    """Whether none of the values that it takes from other nodes is resharded for it."""
    return all(x.is_weight or x.layout == _operand_layout(node, side) for side, x in enumerate(node.inputs))


def _columns(cut: Node) -> range | None:
    """The columns that a slice takes of each device's shard, if it takes all the rows."""
    (operand,) = cut.inputs
    if cut.outputs[0].shape[:-1] != operand.shape[:-1] or str(operand.dtype) == "bool":
        return None
    if cut.sharding and cut.sharding.columns:
        return range(*cut.sharding.columns)
    step = cut.params["strides"][-1] if cut.params["strides"] else 1
    taken = range(cut.params["start_indices"][-1], cut.params["limit_indices"][-1], step)
    return taken if taken and operand.layout is None else None
