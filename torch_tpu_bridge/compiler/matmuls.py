"""The part that each of a program's matmuls plays, and which weights nothing else reads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .axes import subscripts
from .ir import Node, Program, Value
from .primitives.markers import head_p
from .primitives.record import record_of


class MatmulUse(NamedTuple):
    """How a weight is multiplied: along `axis`, -1 or -2. It is `sensitive` if it is the LM head or an MoE router."""

    axis: int
    sensitive: bool


def is_matmul(node: Node) -> bool:
    record = record_of(node)
    return record.is_matmul if record else node.name == "dot_general"


def head_matmuls(program: Program) -> list[Node]:
    """The matmuls that read the head marker."""
    marked = {node.outputs[0] for node in program.nodes if node.primitive is head_p}
    return [node for node in program.nodes if node.name == "dot_general" and not marked.isdisjoint(node.inputs)]


def routers(program: Program) -> Iterator[Node]:
    """The matmuls whose results choose experts. They are too small to be worth an all-reduce, or any rounding."""
    ranked: set[Value] = set()
    for node in reversed(program.nodes):
        if node.name == "top_k" or not ranked.isdisjoint(node.outputs):
            if node.name == "dot_general":
                yield node
            else:
                ranked.update(node.inputs)


def matrices(program: Program) -> dict[Value, MatmulUse]:
    """The weights that are only ever multiplied, after a cast or not, and always along the same axis."""
    sources = {weight: weight for weight in program.weights.values()}
    sensitive = {*routers(program), *head_matmuls(program)}
    uses: dict[Value, set[MatmulUse | None]] = defaultdict(set)
    for node in program.nodes:
        for side, value in enumerate(node.inputs):
            if value in sources and node.name == "convert_element_type":
                sources[node.outputs[0]] = sources[value]
            elif value in sources:
                axis = _contracted_axis(node, side)
                uses[sources[value]].add(MatmulUse(axis, node in sensitive) if axis else None)
    return {weight: use for weight, (use, *others) in uses.items() if use and not others}


def _contracted_axis(node: Node, side: int) -> int | None:
    if not is_matmul(node) or side > 1:
        return None
    rule = subscripts(node)
    labels = rule.operands[side]
    axes = [axis - len(labels) for axis, label in enumerate(labels) if label in rule.summed]
    return axes[0] if len(labels) > 1 and axes in ([-1], [-2]) else None


def layer_number(name: str) -> int | None:
    """The first number in a weight's name."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)
