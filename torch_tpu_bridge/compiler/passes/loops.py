"""Finds the stretches of a program that repeat, so that each can be compiled once and run as a loop.

Nothing is assumed of layers. Rounds must apply the same primitives to values that play the same parts, so a loop
computes exactly what the stretch does, and whatever a model does between its layers, or in only some, is kept.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..ir import Node, Program, Value, same_constant

type Column = tuple[Value, ...]  # the values that play one part, in each round

_MOST_TRIMMED = 2


@dataclass(eq=False)
class Loop:
    """The second round stands for them all, since one value may play several parts in the first.

    Of the values that it reads, those `carried` come from the round before, and map to what the first round reads and
    to what the next will. `weights` and `constants` differ in each round. `results` map values of the last round that
    are read later to their counterparts.
    """

    rounds: list[list[Node]]
    carried: dict[Value, tuple[Value, Value]] = field(default_factory=dict)
    weights: dict[Value, Column] = field(default_factory=dict)
    constants: dict[Value, Column] = field(default_factory=dict)
    results: dict[Value, Value] = field(default_factory=dict)

    @property
    def body(self) -> list[Node]:
        return self.rounds[1]


def find_loops(program: Program, weights: Collection[Value], trait: Callable[[Node | Value], Hashable]) -> list[Loop]:
    """The loops that save the most come first. Nodes or weights play the same part only if they agree in `trait`."""
    nodes, numbers = program.nodes, dict[Hashable, int]()
    kinds = np.array([numbers.setdefault((_kind(node), trait(node)), len(numbers)) for node in nodes])
    last_read = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    last_read |= dict.fromkeys(program.outputs, len(nodes))
    anchors = np.flatnonzero([node.name == "attention" for node in nodes])
    stacks: dict[Value, Column] = {}

    def can_stack(column: Column, taken: dict[Value, Column]) -> bool:
        distinct = len({*column}) == len(column) and all(value in weights for value in column)
        return (
            distinct and len({*map(trait, column)}) == 1 and all(taken.setdefault(v, column) == column for v in column)
        )

    def within(low: int, high: int) -> list[Loop]:
        for start, period, count in _repeats(kinds, anchors, low, high):
            end, taken = start + period * count, dict(stacks)
            loop = _as_loop([nodes[at : at + period] for at in range(start, end, period)], last_read, end)
            if loop and all(can_stack(column, taken) for column in loop.weights.values()):
                stacks.update(taken)
                return [loop, *within(low, start), *within(end, high)]
        return []

    # A value that is output from between two layers must not lie inside a loop.
    cuts = {0, len(nodes), *(at + 1 for at, node in enumerate(nodes) if {*node.outputs} & {*program.outputs})}
    return [loop for low, high in pairwise(sorted(cuts)) for loop in within(low, high)]


def _kind(node: Node) -> Hashable:
    values = tuple((value.shape, value.dtype, value.token_axis) for value in node.inputs + node.outputs)
    # The text of a body, such as a scatter's, leaves out the constants that it holds.
    opaque = any(getattr(param, "consts", None) for param in node.params.values())
    return node if opaque else (node.primitive, repr(node.params), values)


def _repeats(kinds: np.ndarray, anchors: np.ndarray, low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of each way to cut rounds of like kinds. A round holds at least one anchor."""
    anchors, found = anchors[(anchors >= low) & (anchors < high)], []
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
    loop, peers = Loop(rounds), list(zip(*rounds, strict=True))
    made = {c[1]: c for nodes in peers for c in zip(*(node.outputs for node in nodes), strict=True)}
    inside = {value: column for column in made.values() for value in column}
    for value, column in inside.items():
        if last_read.get(value, 0) >= end:
            if value is not column[-1]:
                return None
            loop.results[value] = column[1]
    parts = dict(made)
    for column in (c for nodes in peers for c in zip(*(node.inputs for node in nodes), strict=True)):
        if parts.setdefault(value := column[1], column) != column:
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
