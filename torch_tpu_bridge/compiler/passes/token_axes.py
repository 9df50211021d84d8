"""Proves that a program treats each token alone, outside attention.

Only then may one flat batch hold pieces of many sequences, and one trace serve batches of every length. The trace is
made with a prime number of tokens that divides no other size, so an axis whose size it divides is the token axis.
"""

import math
from collections.abc import Iterable
from itertools import count

from jax import lax

from ...errors import UnsupportedError
from ..axes import subscripts
from ..ir import Node, Program, Value


def prime_token_count(shapes: Iterable[tuple[int, ...]]) -> int:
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
    runs: dict[
        Value, int
    ] = {}  # a token axis may have others merged into it: how many entries in a row are one token's

    def mark(value: Value) -> bool:
        axes = [axis for axis, size in enumerate(value.shape) if size and size % tokens == 0]
        value.token_axis = axes[0] if axes else None
        if axes:
            runs.setdefault(value, value.shape[axes[0]] // tokens)
        return len(axes) <= (value.constant is None)

    for value in program.inputs:
        mark(value)
    for node in program.nodes:
        if not (all(map(mark, node.inputs + node.outputs)) and _keeps_tokens_apart(node, runs, tokens)):
            where = f"{node.name} in {node.place}"
            raise UnsupportedError(f"The model counts or mixes tokens outside the attention interface ({where})")


def _keeps_tokens_apart(node: Node, runs: dict[Value, int], tokens: int) -> bool:
    """It also finds the runs of the node's results."""
    given, values = {runs[value] for value in node.inputs if value in runs}, node.inputs + node.outputs
    if given:
        runs.update(dict.fromkeys(node.outputs, max(given)))
    if node.name == "reshape" and given:
        old, new = (math.prod(value.shape[(value.token_axis or 0) + 1 :]) for value in values)
        run, rest = divmod(max(given) * old, new)
        runs[values[1]], size = run, values[1].shape[values[1].token_axis or 0]
        return not rest and size % (run * tokens) == 0 and node.params["dimensions"] is None
    if node.name in ("reshape", "tile"):
        return bool(given) or node.outputs[0].token_axis is None
    if node.name == "attention" and node.inputs[0].shape[0] != tokens:
        return False
    rule = subscripts(node)
    labelled = zip(values, [*rule.operands, *[rule.result] * len(node.outputs)], strict=True)
    labels = {labels[value.token_axis] for value, labels in labelled if value.token_axis is not None}
    return not labels or (len(given) <= 1 and len(labels) == 1 and None not in labels and labels <= set(rule.result))
