"""The ways in which one primitive can run on parts of its operands."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..parallel.layout import Layout, by_heads, even
from .axes import Labels, subscripts
from .ir import Node, Program, Value


@dataclass(frozen=True)
class NodeSharding:
    """The layouts of a primitive's operands and result. If `summed`, the result is whole once added over devices."""

    operands: Sequence[Layout | None]
    result: Layout | None = None
    summed: bool = False
    columns: tuple[int, int] | None = None  # for a slice along the split axis: what it takes of a device's part


def unsplit(node: Node) -> NodeSharding:
    return NodeSharding([None] * len(node.inputs))


def by_attention_heads(node: Node, devices: int) -> NodeSharding:
    q, kv = by_heads(1, node.inputs[0].shape[1], node.inputs[1].shape[1], devices)
    return NodeSharding([q, kv, kv, *[q.on(0)] * (len(node.inputs) - 3)], q)


def by_expert(program: Program, devices: int) -> dict[Node, NodeSharding]:
    """A product that only feeds the same experts' next one is not summed: each device goes on with its own rows."""
    splits, readers = {}, defaultdict(list)
    for node in program.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def stays(value: Value, experts: Value) -> bool:
        return bool(readers[value]) and all(
            node.inputs[2] is experts and node.inputs[0] is value
            if node.name == "grouped_matmul"
            else _keeps_rows(node) and all(stays(made, experts) for made in node.outputs)
            for node in readers[value]
        )

    for node in (node for node in program.nodes if node.name == "grouped_matmul"):
        operands: list[Layout | None] = [None] * len(node.inputs)
        operands[1] = even(0, node.inputs[1].shape[0], devices)
        splits[node] = NodeSharding(operands, summed=len(node.inputs) > 3 or not stays(node.outputs[0], node.inputs[2]))
    return splits


def _keeps_rows(node: Node) -> bool:
    """Whether it has as many rows after as before, as an activation does. A sum over experts does not."""
    before = max(math.prod(value.shape[:-1]) for value in node.inputs)
    return node.name != "attention" and all(math.prod(value.shape[:-1]) >= before for value in node.outputs)


def along(node: Node, label: Hashable, layout: Layout) -> NodeSharding | None:
    """Split every axis that has `label` as `layout` splits its own."""
    rule = subscripts(node)
    if label is None or label not in (*rule.result, *rule.summed) or len(node.outputs) > 1:
        return None

    def on(labels: Labels) -> Layout | None:
        return layout.on(labels.index(label)) if label in labels else None

    return NodeSharding([on(labels) for labels in rule.operands], on(rule.result), label in rule.summed)


def giving(node: Node, result: Layout) -> NodeSharding | None:
    """The split that makes `result` with no exchange between devices."""
    if node.name == "reshape":
        operand = _through_reshape(node, result, node.outputs[0], node.inputs[0])
        return NodeSharding([operand], result) if operand else None
    return along(node, subscripts(node).result[result.axis], result)


def taking(node: Node, position: int, operand: Layout) -> NodeSharding | None:
    """The split that uses the operand at `position` as it lies."""
    if node.name == "reshape":
        result = _through_reshape(node, operand, node.inputs[0], node.outputs[0])
        return NodeSharding([operand], result) if result else None
    if taken := cut(node, operand.axis):
        inside = np.isin(operand.index, taken)
        at = np.flatnonzero(inside[0])
        if not len(at) or (inside != inside[0]).any() or (np.diff(at) != 1).any():
            return None
        result = Layout(operand.axis, len(taken), (operand.index[:, at] - taken.start) // taken.step)
        return NodeSharding([operand], result, columns=(at[0], at[-1] + 1))
    return along(node, subscripts(node).operands[position][operand.axis], operand)


def cut(node: Node, axis: int) -> range | None:
    """What `node` takes of `axis`, if it is a slice of that axis alone, such as one piece of a fused projection."""
    if node.name != "slice" or [i for i, label in enumerate(subscripts(node).result) if label is None] != [axis]:
        return None
    step = node.params["strides"][axis] if node.params["strides"] else 1
    return range(node.params["start_indices"][axis], node.params["limit_indices"][axis], step)


def _through_reshape(node: Node, layout: Layout, old: Value, new: Value) -> Layout | None:
    if node.params["dimensions"] is not None:
        return None

    def moved(axis: int) -> bool:
        return (math.prod(new.shape[:axis]), new.shape[axis]) != (math.prod(old.shape[: layout.axis]), layout.size)

    axes = sorted((axis for axis in reversed(range(len(new.shape))) if axis != new.token_axis), key=moved)
    return next(filter(None, (layout.reshaped(old.shape, new.shape, axis) for axis in axes)), None)
