"""Nested data with numbers that vary: affine functions of one integer, fitted to samples, or slots."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


class NotAffine(Exception):
    """The samples differ in more than numbers that change at a steady rate."""


@dataclass(frozen=True, eq=False)
class Affine:
    """The function `start + slope * (t - origin)`."""

    start: Any
    slope: Any
    origin: int


@dataclass(frozen=True)
class Slot:
    """A size or a constant that each run is given, as the entry `index` of a list."""

    index: int


def fit(samples: Mapping[int, Any]) -> Any:
    """The first sample, with an `Affine` for each number that changes. The first two keys are neighbours."""
    counts = list(samples)
    values = list(samples.values())
    first = values[0]
    if all(value is first or (type(value) is int and value == first) for value in values):
        return first
    if any(type(value) is not type(first) for value in values):
        raise NotAffine
    if isinstance(first, dict):
        return dict(fit({t: tuple(value.items()) for t, value in samples.items()}))
    if isinstance(first, list | tuple):
        if any(len(value) != len(first) for value in values):
            raise NotAffine
        parts = [fit(dict(zip(samples, column, strict=True))) for column in zip(*values, strict=True)]
        return _like(first, parts) if any(part is not old for part, old in zip(parts, first, strict=True)) else first
    if not isinstance(first, int | np.integer | np.ndarray):
        if all(value == first or repr(value) == repr(first) for value in values):  # jaxprs equal only in print
            return first
        raise NotAffine
    if all(np.array_equal(value, first, equal_nan=True) for value in values):
        return first
    if any(np.shape(value) != np.shape(first) for value in values) or np.asarray(first).dtype == bool:
        raise NotAffine
    affine = Affine(first, (values[1] - first) * (counts[1] - counts[0]), counts[0])
    if not all(np.array_equal(at(affine, t), value) for t, value in samples.items()):
        raise NotAffine
    return affine


def at(fitted: Any, t: Any) -> Any:
    """What `fit` says the data is at `t`, which may be a JAX value. For data with slots, `t` is their list."""
    if isinstance(fitted, Slot):
        return t[fitted.index]
    if isinstance(fitted, Affine):
        value = fitted.start + fitted.slope * (t - fitted.origin)
        return value.astype(fitted.start.dtype) if isinstance(fitted.start, np.ndarray) else value
    if isinstance(fitted, dict):
        return {key: at(value, t) for key, value in fitted.items()}
    return _like(fitted, [at(part, t) for part in fitted]) if isinstance(fitted, list | tuple) else fitted


def varies(fitted: Any) -> bool:
    return any(map(varies, fitted)) if isinstance(fitted, list | tuple) else isinstance(fitted, Affine | Slot)


def _like(sequence: Any, parts: list[Any]) -> Any:
    return getattr(type(sequence), "_make", type(sequence))(parts)
