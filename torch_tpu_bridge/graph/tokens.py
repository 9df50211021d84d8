"""Proves that a program treats each token alone, outside attention.

Only then may one flat batch hold pieces of many sequences, and one trace serve batches of every length. The trace is
made with a prime number of tokens that divides no other size, so an axis whose size it divides is the token axis.
"""

import math
from collections.abc import Iterable
from itertools import count

from jax import lax

from ..errors import UnsupportedError
from .axes import subscripts
from .program import Node, Program, Value


def telltale_count(shapes: Iterable[tuple[int, ...]]) -> int:
    sizes = {size for shape in shapes for size in shape if size}
    return next(n for n in count(61) if all(n % d for d in range(2, n)) and all(size % n for size in sizes))


def token_indices(program: Program, tokens: int) -> list[Node]:
    """Where the model counts its tokens from 0, as it does when it takes no positions."""
    return [node for node in program.nodes if node.name == "iota" and node.outputs[0].shape == (tokens,)]


def number_by_position(indices: Iterable[Node], positions: Value) -> None:
    """The trace is of one whole sequence, where a token's index is its position. In a flat batch only that is right."""
    for node in indices:
        node.primitive, node.inputs = lax.convert_element_type_p, [positions]
        node.params = {"new_dtype": node.outputs[0].dtype, "weak_type": False, "sharding": None}


def mark_token_axes(program: Program, tokens: int) -> None:
    """Set each value's `token_axis`, or raise at the first primitive that lets a token see another or its own index."""

    def mark(value: Value) -> bool:
        axes = [axis for axis, size in enumerate(value.shape) if size and size % tokens == 0]
        value.token_axis = axes[0] if axes else None
        return len(axes) <= (value.constant is None)

    for value in program.inputs:
        mark(value)
    for node in program.nodes:
        if not (all(map(mark, node.inputs + node.outputs)) and _keeps_tokens_apart(node)):
            where = f"{node.name} in {node.place}"
            raise UnsupportedError(f"The model counts or mixes tokens outside the attention interface ({where})")


def _keeps_tokens_apart(node: Node) -> bool:
    values = node.inputs + node.outputs
    if node.name == "reshape":  # the token must stay the slowest part of its axis
        before = {None if v.token_axis is None else math.prod(v.shape[: v.token_axis]) for v in values}
        return len(before) == 1 and node.params["dimensions"] is None
    rule = subscripts(node)
    labelled = zip(values, [*rule.operands, *[rule.result] * len(node.outputs)], strict=True)
    labels = {labels[value.token_axis] for value, labels in labelled if value.token_axis is not None}
    return not labels or (len(labels) == 1 and None not in labels and labels <= set(rule.result))
