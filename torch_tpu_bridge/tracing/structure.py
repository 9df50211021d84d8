"""Takes nested Python objects apart into their tensors and a hashable skeleton, and puts them together again.

A pytree would not do: a model's cache is an ordinary object that a call changes in place, and identity matters.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig


class Leaf(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Branch(NamedTuple):
    """An object that was met before has only its number."""

    number: int
    kind: type | None = None
    items: tuple[tuple[Any, Any], ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Atom:
    """Anything else but an `int`, which stands for itself."""

    key: Any
    value: Any = field(compare=False)


class Objects:
    """Numbers tensors and containers by identity. `known` is indexed by number."""

    def __init__(self, known: dict[int, Any] | None = None) -> None:
        self.known = known or {}

    def describe(self, root: Any) -> Any:
        numbers = {id(each): number for number, each in self.known.items()}
        fresh, met = count(max(self.known, default=-1) + 1), set()

        def visit(x: Any) -> Any:
            attributes = getattr(x, "__dict__", None)
            if attributes is None and is_dataclass(x):  # it has slots
                attributes = {each.name: getattr(x, each.name) for each in fields(x)}
            opaque = attributes is None or callable(x) or isinstance(x, Enum | ModuleType | PreTrainedConfig)
            if opaque and not isinstance(x, torch.Tensor | list | tuple | dict):
                return x if type(x) is int else atom(x)
            if isinstance(x, tuple):  # it cannot change, so its identity is of no account
                return Branch(-1, type(x), tuple(enumerate(map(visit, x))))
            if id(x) not in numbers:
                numbers[id(x)] = next(fresh)
            self.known[number := numbers[id(x)]] = x
            if isinstance(x, torch.Tensor):
                return Leaf(number, tuple(x.shape), x.dtype)
            if number in met:
                return Branch(number)
            met.add(number)
            items = x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list) else ()
            attributes = {"default_factory": x.default_factory} if isinstance(x, defaultdict) else attributes or {}
            return Branch(number, type(x), visit_all(items), visit_all(attributes.items()))

        def visit_all(pairs: Iterable[tuple[Any, Any]]) -> tuple[tuple[Any, Any], ...]:
            return tuple((key, visit(value)) for key, value in pairs)

        return visit(root)

    def build(self, skeleton: Any) -> Any:
        """Its tensors must be known. A container that is known is changed in place."""
        if not isinstance(skeleton, Leaf | Branch):
            return skeleton.value if isinstance(skeleton, Atom) else skeleton
        if isinstance(skeleton, Leaf) or skeleton.kind is None:
            return self.known[skeleton.number]
        kind: Any = skeleton.kind
        if issubclass(kind, tuple):
            return getattr(kind, "_make", kind)([self.build(value) for _, value in skeleton.items])
        made = self.known.setdefault(skeleton.number, kind.__new__(kind))
        items = {key: self.build(value) for key, value in skeleton.items}
        if isinstance(made, list):
            made[:] = items.values()
        elif isinstance(made, dict):
            made.clear()
            for key, value in items.items():
                made[key] = value
        getattr(made, "__dict__", {}).clear()
        for name, value in skeleton.attributes:
            if isinstance(made, defaultdict) or not hasattr(made, "__dict__"):
                object.__setattr__(made, name, self.build(value))
            else:
                vars(made)[name] = self.build(value)
        return made


def leaves(skeleton: Any) -> list[Leaf]:
    """Each tensor once, in order of appearance."""
    return list(dict.fromkeys(part for part in walk(skeleton) if isinstance(part, Leaf)))


def walk(skeleton: Any) -> Iterator[Any]:
    yield skeleton
    if isinstance(skeleton, Branch):
        for _, part in skeleton.items + skeleton.attributes:
            yield from walk(part)


def atom(x: Any) -> Atom:
    if isinstance(x, np.ndarray):
        return Atom((x.shape, x.dtype, x.tobytes()), x.copy())
    if isinstance(x, set):
        return Atom(frozenset(x), x.copy())
    if isinstance(x, float):  # NaN must equal itself, and 0.0 must not equal -0.0
        return Atom(x.hex(), x)
    return Atom((type(x), id(x) if type(x).__hash__ is None or isinstance(x, PreTrainedConfig) else x), x)
