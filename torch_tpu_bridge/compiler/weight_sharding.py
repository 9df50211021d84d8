"""Splits only the weights of a program, and leaves the rest to XLA's partitioner. This serves any program."""

import math
from collections.abc import Collection, Sequence

from ..parallel.layout import Layout, even
from .axes import is_lookup, subscripts
from .ir import Program, Value
from .matmuls import MATMULS


def weight_layouts(program: Program, weights: Collection[Value], devices: int) -> dict[Value, Layout | None]:
    """Products alternate: by columns where their input is whole, and by rows where it is already in parts."""
    origins = {weight: (weight, list(range(len(weight.shape)))) for weight in weights}
    in_parts: set[Value] = set()
    preferred: dict[Value, list[int]] = {}
    for node in program.nodes:
        sides = [side for side, value in enumerate(node.inputs[:2]) if value in origins]
        split = not in_parts.isdisjoint(node.inputs)
        if sides and node.name in ("convert_element_type", "transpose"):
            weight, axes = origins[node.inputs[0]]
            origins[node.outputs[0]] = weight, [axes[axis] for axis in node.params.get("permutation", range(len(axes)))]
        elif len(sides) == 1 and (node.name in MATMULS or is_lookup(node)):
            rule, (weight, axes), by_rows = subscripts(node), origins[node.inputs[sides[0]]], split or is_lookup(node)
            wanted = rule.summed if by_rows else rule.result
            labels = zip(axes, rule.operands[sides[0]], strict=True)
            preferred.setdefault(weight, [axis for axis, label in labels if label is not None and label in wanted])
            split = not by_rows
        if split:
            in_parts.update(node.outputs)
    return {weight: dividing(weight.shape, devices, preferred.get(weight, ())) for weight in weights}


def dividing(shape: Sequence[int], devices: int, preferred: Sequence[int] = ()) -> Layout | None:
    """Equal parts of the first axis that allows them: a preferred one, or else the longest. Vectors stay whole."""
    if devices == 1 or max(shape, default=1) == math.prod(shape):
        return None
    axes = *preferred, *sorted(range(len(shape)), key=lambda axis: -shape[axis])
    return next((even(axis, shape[axis], devices) for axis in axes if shape[axis] and not shape[axis] % devices), None)
