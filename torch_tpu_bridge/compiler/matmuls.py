"""What part each of a program's matrix products plays, and which weights nothing else reads."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .axes import subscripts
from .ir import Node, Program, Value

MATMULS = "dot_general", "grouped_matmul"


class MatmulUse(NamedTuple):
    """`axis` is that of a matrix's inputs, -1 or -2. It is `delicate` if it makes the logits or chooses experts."""

    axis: int
    delicate: bool


def routers(program: Program) -> Iterator[Node]:
    """The products whose results choose experts. They are too small to be worth an all-reduce, or any rounding."""
    ranked: set[Value] = set()
    for node in reversed(program.nodes):
        if node.name == "top_k" or not ranked.isdisjoint(node.outputs):
            if node.name == "dot_general":
                yield node
            else:
                ranked.update(node.inputs)


def matrices(program: Program, weights: Collection[Value]) -> dict[Value, MatmulUse]:
    """The weights that are only ever multiplied, after a cast or not, and always along the same axis."""
    sources, delicate = {weight: weight for weight in weights}, {*routers(program), program.last_matmul()}
    uses: dict[Value, set[MatmulUse | None]] = defaultdict(set)
    for node in program.nodes:
        for side, value in enumerate(node.inputs):
            if value in sources and node.name == "convert_element_type":
                sources[node.outputs[0]] = sources[value]
            elif value in sources:
                axis = _summed_axis(node, side)
                uses[sources[value]].add(MatmulUse(axis, node in delicate) if axis else None)
    return {weight: use for weight, (use, *others) in uses.items() if use and not others}


def _summed_axis(node: Node, side: int) -> int | None:
    if node.name not in MATMULS or side > 1:
        return None
    rule = subscripts(node)
    labels = rule.operands[side]
    axes = [axis - len(labels) for axis, label in enumerate(labels) if label in rule.summed]
    return axes[0] if len(labels) > 1 and axes in ([-1], [-2]) else None


def layer_number(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdigit()), None)
