"""Shards only the weights of a program, and leaves the rest to XLA's partitioner. This serves any program."""

import math
from collections.abc import Sequence

from ..parallel.layout import Layout, even
from .axes import is_lookup, subscripts
from .ir import Program, Value
from .matmuls import is_matmul


def weight_layouts(program: Program, devices: int) -> dict[str, Layout | None]:
    """A layout for each weight. Matmuls alternate: column-parallel after a replicated input, and else row-parallel."""
    origins = {weight: (weight, list(range(len(weight.shape)))) for weight in program.weights.values()}
    partitioned: set[Value] = set()
    preferred: dict[Value, list[int]] = {}
    for node in program.nodes:
        sides = [side for side, value in enumerate(node.inputs[:2]) if value in origins]
        is_partitioned = not partitioned.isdisjoint(node.inputs)
        if sides and node.name in ("convert_element_type", "transpose"):
            weight, axes = origins[node.inputs[0]]
            origins[node.outputs[0]] = weight, [axes[axis] for axis in node.params.get("permutation", range(len(axes)))]
        elif len(sides) == 1 and (is_matmul(node) or is_lookup(node)):
            rule = subscripts(node)
            weight, axes = origins[node.inputs[sides[0]]]
            row_parallel = is_partitioned or is_lookup(node)
            wanted = rule.summed if row_parallel else rule.result
            labels = zip(axes, rule.operands[sides[0]], strict=True)
            preferred.setdefault(weight, [axis for axis, label in labels if label is not None and label in wanted])
            is_partitioned = not row_parallel
        if is_partitioned:
            partitioned.update(node.outputs)
    return {name: dividing(x.shape, devices, preferred.get(x, ())) for name, x in program.weights.items()}


def dividing(shape: Sequence[int], devices: int, preferred: Sequence[int] = ()) -> Layout | None:
    """Equal shards of the first axis that allows them: a preferred one, or the longest. Vectors are replicated."""
    if devices == 1 or max(shape, default=1) == math.prod(shape):
        return None
    axes = *preferred, *sorted(range(len(shape)), key=lambda axis: -shape[axis])
    return next((even(axis, shape[axis], devices) for axis in axes if shape[axis] and not shape[axis] % devices), None)
