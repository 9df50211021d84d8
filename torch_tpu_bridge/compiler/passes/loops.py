"""Finds the stretches of a program that repeat, so that each can be compiled once and run as a loop.

Nothing is assumed of layers. Rounds must apply the same primitives to values that play the same parts, so a loop
computes exactly what the stretch does, and whatever a model does between its layers, or in only some, is kept.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby, pairwise

import numpy as np

from ..ir import Column, Loop, Node, Program, Value, same_constant
from ..primitives.cross_attention import EncoderAttention
from ..primitives.record import TokenMixer
from .encoder import encoder_of
from .head import head_input
from .options import PassOptions

_MOST_TRIMMED = 2


def roll_loops(program: Program, options: PassOptions) -> Program:
    """Set the program's `loops`: the repeats that hold a token mixer, the longest first, and then any encoder's."""
    if options.layer_loop:
        outputs = [head_input(program), *program.outputs[1:]]
        program.loops = _find_loops(program.between([], outputs), options.stages > 1)
        program.loops += _find_loops(encoder_of(program), is_pipelined=False)
    return program


def _find_loops(body: Program, is_pipelined: bool) -> list[Loop]:
    nodes = body.nodes
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(_kind(node), len(numbers)) for node in nodes])
    last_read = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    last_read |= dict.fromkeys(body.outputs, len(nodes))
    anchors = np.flatnonzero([isinstance(node.primitive, TokenMixer | EncoderAttention) for node in nodes])
    stacks: dict[Value, Column] = {}

    def can_stack(column: Column, taken: dict[Value, Column]) -> bool:
        distinct = len({*column}) == len(column) and all(value.is_weight for value in column)
        alike = len({(value.layout, value.quantization) for value in column}) == 1
        return distinct and alike and all(taken.setdefault(value, column) == column for value in column)

    def valid(cuts: Iterable[tuple[int, int, int]]) -> Iterator[tuple[Loop, int, int]]:
        """The loops that these cuts make, each with its start and end."""
        for start, period, count in cuts:
            end = start + period * count
            taken = dict(stacks)
            loop = _as_loop([nodes[at : at + period] for at in range(start, end, period)], last_read, end)
            if loop and all(can_stack(column, taken) for column in loop.weights.values()):
                yield loop, start, end

    def within(low: int, high: int) -> list[Loop]:
        for _, cuts in groupby(_repeats(kinds, anchors, low, high), key=lambda cut: cut[1:]):
            loops = valid(cuts)
            if is_pipelined:
                loops = iter(sorted(loops, key=lambda found: _carried_bytes(found[0])))
            if found := next(loops, None):
                loop, start, end = found
                stacks.update((value, column) for column in loop.weights.values() for value in column)
                return [loop, *within(low, start), *within(end, high)]
        return []

    # A value that is output from between two layers must not lie inside a loop.
    cuts = {0, len(nodes), *(at + 1 for at, node in enumerate(nodes) if {*node.outputs} & {*body.outputs})}
    return [loop for low, high in pairwise(sorted(cuts)) for loop in within(low, high)]


def _carried_bytes(loop: Loop) -> int:
    """What passes between its rounds, and so from one pipeline stage to the next."""
    return sum(math.prod(value.shape) * np.dtype(value.dtype).itemsize for value in loop.carried)


def _kind(node: Node) -> Hashable:
    """A key that is equal for nodes that can play the same part in two rounds."""
    values = tuple((value.shape, value.dtype, value.token_axis) for value in node.inputs + node.outputs)
    # The text of a body, such as a scatter's, leaves out the constants that it holds.
    opaque = any(getattr(param, "consts", None) for param in node.params.values())
    return node if opaque else (node.primitive, repr(node.params), values, node.sharding)


def _repeats(kinds: np.ndarray, anchors: np.ndarray, low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of each way to cut rounds of like kinds. A round holds at least one anchor."""
    anchors = anchors[(anchors >= low) & (anchors < high)]
    found = []
    for period in np.unique(anchors[:, None] - anchors).tolist():
        if 0 < period <= (high - low) // 2:
            alike = kinds[low : high - period] == kinds[low + period : high]
            for first, last in low + np.flatnonzero(np.diff(alike, prepend=False, append=False)).reshape(-1, 2):
                if ((anchors >= first) & (anchors < first + period)).any():
                    most = int(last - first) // period + 1
                    counts = range(max(most - _MOST_TRIMMED, 2), most + 1)
                    found += [(count, period, int(first), int(last) + period) for count in counts]
    for count, period, first, end in sorted(found, key=lambda each: ((1 - each[0]) * each[1], each[1])):
        spare = (end - first) % period
        for skipped in range(first, end - count * period + 1, period):
            yield from ((skipped + shift, period, count) for shift in dict.fromkeys((0, spare, *range(min(spare, 32)))))


def _as_loop(rounds: list[list[Node]], last_read: dict[Value, int], end: int) -> Loop | None:
    """The loop that computes what `rounds` do, or None if they are wired unlike."""
    loop = Loop(rounds)
    peers = list(zip(*rounds, strict=True))
    made = {c[1]: c for nodes in peers for c in zip(*(node.outputs for node in nodes), strict=True)}
    inside = {value: column for column in made.values() for value in column}
    for value, column in inside.items():
        if last_read.get(value, 0) >= end:
            if value is not column[-1]:
                return None
            loop.results[value] = column[1]
    parts = dict(made)
    for column in (c for nodes in peers for c in zip(*(node.inputs for node in nodes), strict=True)):
        value = column[1]
        if parts.setdefault(value, column) != column:
            return None
        if value in made:
            continue
        if value in inside and column[0] not in inside and column[1:] == inside[value][:-1]:
            loop.carried[value] = column[0], inside[value][1]
        elif not inside.keys().isdisjoint(column):
            return None
        elif all(each.constant is not None for each in column):
            if not all(same_constant(value, each) for each in column):
                loop.constants[value] = column
        elif len({*column}) > 1:
            loop.weights[value] = column
    return loop
