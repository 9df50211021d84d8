"""Finds which axes a reshape regroups, for shapes in which some sizes vary."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .affine import varies


class Regrouping(NamedTuple):
    """A reshape from `(*before, *old, *after)` to `(*before, *new, *after)`, with the shortest `old` and `new`."""

    before: list[Any]
    old: list[Any]
    new: list[Any]
    after: list[Any]


def regrouped(source: Sequence[Any], target: Sequence[Any]) -> Regrouping:
    """What a reshape does, whatever values the sizes that vary may take."""
    old = _factors(source)
    new = _factors(target)
    after = _take_common(old, new, end=-1)
    before = _take_common(old, new, end=0)
    return Regrouping(before, old, new, after[::-1])


def _factors(shape: Sequence[Any]) -> list[Any]:
    """The shape without its ones, and with each run of fixed sizes multiplied out."""
    factors: list[Any] = []
    for size in shape:
        if factors and not varies([factors[-1], size]):
            factors[-1] *= size
        elif size != 1:
            factors.append(size)
    return factors


def _take_common(old: list[Any], new: list[Any], end: int) -> list[Any]:
    """Remove the factors that both have at that end, and return them."""
    common = []
    while old and new:
        if varies(old[end]) and varies(new[end]) and vars(old[end]) == vars(new[end]):
            common.append(old.pop(end))
            new.pop(end)
        elif not varies([old[end], new[end]]) and (divisor := math.gcd(old[end], new[end])) > 1:
            common.append(divisor)
            for factors in old, new:
                factors[end] //= divisor
                if factors[end] == 1:
                    factors.pop(end)
        else:
            break
    return common
