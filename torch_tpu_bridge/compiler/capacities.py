"""Estimates how much room each size within a program needs, once its arguments are padded.

An estimate that is too low costs another compile, and one that is too high some time. Neither changes a result.
"""

import math
from collections.abc import Mapping
from itertools import combinations_with_replacement

import numpy as np

type Samples = tuple[int, ...]  # the values that a size has had, one for each trace

_HALF_STEPS_FROM = 1024
_HIGHEST_DEGREE = 3
_MARGIN = 9 / 8
_UNRELATED = 1.5  # a size whose ratio to every product of the arguments' sizes changes by more follows none of them


def bucket(size: int) -> int:
    """The next power of two, or for large sizes, the next point halfway between two."""
    power = 1 << max(size - 1, 0).bit_length()
    halfway = power * 3 // 4
    return halfway if _HALF_STEPS_FROM < size <= halfway else power


def extrapolated(size: Samples, arguments: Mapping[Samples, int]) -> int:
    """The capacity for `size`, from those of the arguments' sizes."""
    seen = np.array(size)
    products = [
        (np.prod(factors, 0), math.prod(arguments[factor] for factor in factors))
        for degree in range(1, _HIGHEST_DEGREE + 1)
        for factors in combinations_with_replacement(arguments, degree)
    ]
    products = [(product, room) for product, room in products if product.all() and np.ptp(product)]
    for product, room in products:
        if seen.all() and (seen * product[0] == seen[0] * product).all():
            return -(-size[0] * room // int(product[0]))
    for argument, room in arguments.items():
        slope, remainder = divmod(np.ptp(seen), np.ptp(argument))
        if not remainder and not np.ptp(seen - slope * np.array(argument)):
            return size[0] + int(slope) * (room - argument[0])
    if products and seen.all():
        ratios, room = min(((seen / product, room) for product, room in products), key=lambda x: _spread(x[0]))
        if _spread(ratios) < _UNRELATED:
            return math.ceil(ratios.max() * room * _MARGIN)
    return bucket(max(size))


def _spread(ratios: np.ndarray) -> float:
    return ratios.max() / ratios.min()
