"""The ways in which one node can run on shards of its operands."""

import math
from collections.abc import Hashable
from itertools import accumulate, pairwise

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
    if node.name == "concatenate" and node.params["dimension"] == result.axis:
        return _piece_by_piece(node, result)
    return along(node, subscripts(node).result[result.axis], result)


def taking(node: Node, position: int, operand: Layout) -> NodeSharding | None:
    """The sharding that uses the operand at `position` with no resharding."""
    if node.name == "reshape":
        result = _through_reshape(node, operand, node.inputs[0], node.outputs[0])
        return NodeSharding((operand,), result) if result else None
    if taken := cut(node, operand.axis):
        part = _part(operand, taken)
        return NodeSharding((operand,), part[0], columns=part[1]) if part else None
    return along(node, subscripts(node).operands[position][operand.axis], operand)


def cut(node: Node, axis: int) -> range | None:
    """What `node` takes of `axis`, if it is a slice of that axis alone, such as one piece of a fused projection."""
    if node.name != "slice" or [i for i, label in enumerate(subscripts(node).result) if label is None] != [axis]:
        return None
    step = node.params["strides"][axis] if node.params["strides"] else 1
    return range(node.params["start_indices"][axis], node.params["limit_indices"][axis], step)


def _part(layout: Layout, taken: range) -> tuple[Layout, tuple[int, int]] | None:
    """The layout of some entries, and where they begin and end in a shard, if that is the same on every device."""
    inside = np.isin(layout.index, taken)
    at = np.flatnonzero(inside[0])
    if not len(at) or (inside != inside[0]).any() or (np.diff(at) != 1).any():
        return None
    return Layout(layout.axis, len(taken), (layout.index[:, at] - taken.start) // taken.step), (at[0], at[-1] + 1)


def _piece_by_piece(node: Node, result: Layout) -> NodeSharding | None:
    """A concatenation's sharding, if each device's shard of the result is its shards of the operands in order."""
    ends = accumulate((value.shape[result.axis] for value in node.inputs), initial=0)
    parts = [part for start, end in pairwise(ends) if (part := _part(result, range(start, end)))]
    columns = [part[1] for part in parts]
    if len(parts) < len(node.inputs) or columns != sorted(columns):
        return None
    return NodeSharding(tuple(part[0] for part in parts), result)


def _through_reshape(node: Node, layout: Layout, old: Value, new: Value) -> Layout | None:
    if node.params["dimensions"] is not None:
        return None
    old_shape, old_axes = _with_tokens_apart(old)
    new_shape, new_axes = _with_tokens_apart(new)
    layout = layout.on(old_axes[layout.axis])

    def moved(axis: int) -> bool:
        at = new_axes[axis]
        return (math.prod(new_shape[:at]), new_shape[at]) != (math.prod(old_shape[: layout.axis]), layout.size)

    for axis in sorted(new_axes, key=lambda axis: (moved(axis), -axis)):
        if found := layout.reshaped(old_shape, new_shape, new_axes[axis]):
            return found.on(axis)
    return None


def _with_tokens_apart(value: Value) -> tuple[list[int], dict[int, int]]:
    """The shape with a token's run as an axis of its own, and the place there of each axis that can be partitioned."""
    shape = list(value.shape)
    tokens = value.token_axis
    if tokens is None or (value.token_run or 1) == 1:
        return shape, {axis: axis for axis in range(len(shape)) if axis != tokens}
    run = value.token_run or 1
    shape[tokens : tokens + 1] = shape[tokens] // run, run
    return shape, {axis: axis + (axis >= tokens) for axis in range(len(value.shape))}
