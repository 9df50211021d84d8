"""The ways in which one node can run on shards of its operands."""

import math
from collections.abc import Hashable

import numpy as np

from ..parallel.layout import Layout
from .axes import is_lookup, subscripts
from .ir import Labels, Node, NodeSharding, Value


def replicated(node: Node) -> NodeSharding:
    return NodeSharding((None,) * len(node.inputs))


def along(node: Node, label: Hashable, layout: Layout) -> NodeSharding | None:
    """The sharding that partitions every axis with `label` as `layout` does its own."""
    rule = subscripts(node)
    if label is None or label not in (*rule.result, *rule.summed) or len(node.outputs) > 1:
        return None

    def on(labels: Labels) -> Layout | None:
        return layout.on(labels.index(label)) if label in labels else None

    summed = label in rule.summed
    scope = "lookup" if is_lookup(node) else "all_reduce"
    return NodeSharding(tuple(map(on, rule.operands)), on(rule.result), partial=summed, all_reduce=summed, scope=scope)


def giving(node: Node, result: Layout) -> NodeSharding | None:
    """The sharding that makes `result` with no collective."""
    if node.name == "reshape":
        operand = _through_reshape(node, result, node.outputs[0], node.inputs[0])
        return NodeSharding((operand,), result) if operand else None
    return along(node, subscripts(node).result[result.axis], result)


def taking(node: Node, position: int, operand: Layout) -> NodeSharding | None:
    """The sharding that uses the operand at `position` as it lies."""
    if node.name == "reshape":
        result = _through_reshape(node, operand, node.inputs[0], node.outputs[0])
        return NodeSharding((operand,), result) if result else None
    if taken := cut(node, operand.axis):
        inside = np.isin(operand.index, taken)
        at = np.flatnonzero(inside[0])
        if not len(at) or (inside != inside[0]).any() or (np.diff(at) != 1).any():
            return None
        result = Layout(operand.axis, len(taken), (operand.index[:, at] - taken.start) // taken.step)
        return NodeSharding((operand,), result, columns=(at[0], at[-1] + 1))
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
