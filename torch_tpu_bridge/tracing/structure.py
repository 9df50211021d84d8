"""Takes nested Python objects apart into their tensors and a hashable skeleton, and puts them together again.

A pytree would not do: a model's cache is an ordinary object that a call changes in place, and identity matters.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from transformers import PreTrainedConfig


class Leaf(NamedTuple):
    """A tensor in a skeleton: its number in `Objects`, its shape and its type."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Branch(NamedTuple):
    """A container or plain object in a skeleton, with the skeletons of its items and attributes.

    An object that was met before has only its number.
    """

    number: int
    kind: type | None = None
    items: tuple[tuple[Any, "Skeleton"], ...] = ()
    attributes: tuple[tuple[str, "Skeleton"], ...] = ()


@dataclass(frozen=True)
class Atom:
    """An opaque value in a skeleton, compared by `key`. An `int` needs no atom, and stands for itself."""

    key: Hashable
    value: Any = field(compare=False)


type Skeleton = Leaf | Branch | Atom | int


class Objects:
    """A table of tensors and containers, numbered by identity. `known` is indexed by number."""

    def __init__(self, known: dict[int, Any] | None = None) -> None:
        self.known = known or {}

    def describe(self, root: object) -> Skeleton:
        """The skeleton of `root`. Its tensors and mutable containers are added to `known`."""
        numbers = {id(x): number for number, x in self.known.items()}
        unused_numbers = count(max(self.known, default=-1) + 1)
        visited: set[int] = set()

        def visit(x: object) -> Skeleton:
            attributes = _attributes_of(x)
            opaque = attributes is None or callable(x) or isinstance(x, Enum | ModuleType | PreTrainedConfig)
            if opaque and not isinstance(x, torch.Tensor | jax.Array | list | tuple | dict):
                return x if type(x) is int else atom(x)
            if isinstance(x, tuple):  # it cannot change, so its identity is of no account
                return Branch(-1, type(x), tuple(enumerate(map(visit, x))))
            if id(x) not in numbers:
                numbers[id(x)] = next(unused_numbers)
            number = numbers[id(x)]
            self.known[number] = x
            if isinstance(x, torch.Tensor | jax.Array):
                return Leaf(number, tuple(x.shape), x.dtype)  # type: ignore[arg-type]
            if number in visited:
                return Branch(number)
            visited.add(number)
            if isinstance(x, defaultdict):
                attributes = {"default_factory": x.default_factory}
            return Branch(number, type(x), visit_all(_items_of(x)), visit_all((attributes or {}).items()))

        def visit_all[K](pairs: Iterable[tuple[K, object]]) -> tuple[tuple[K, Skeleton], ...]:
            return tuple((key, visit(value)) for key, value in pairs)

        return visit(root)

    def build(self, skeleton: Skeleton) -> Any:
        """The objects that a skeleton describes. Its tensors must be known. A known container is changed in place."""
        if isinstance(skeleton, Atom):
            return skeleton.value
        if not isinstance(skeleton, Leaf | Branch):
            return skeleton
        if isinstance(skeleton, Leaf) or skeleton.kind is None:
            return self.known[skeleton.number]
        kind: Any = skeleton.kind
        if issubclass(kind, tuple):
            constructor = getattr(kind, "_make", kind)  # a named tuple takes a list through `_make`
            return constructor([self.build(value) for _, value in skeleton.items])
        instance = self.known.setdefault(skeleton.number, kind.__new__(kind))
        items = {key: self.build(value) for key, value in skeleton.items}
        if isinstance(instance, list):
            instance[:] = items.values()
        elif isinstance(instance, dict):
            instance.clear()
            for key, value in items.items():
                instance[key] = value
        getattr(instance, "__dict__", {}).clear()
        for name, value in skeleton.attributes:
            if isinstance(instance, defaultdict) or not hasattr(instance, "__dict__"):
                object.__setattr__(instance, name, self.build(value))
            else:
                vars(instance)[name] = self.build(value)
        return instance


def leaves(skeleton: Skeleton) -> list[Leaf]:
    """A skeleton's tensors, each once, in order of appearance."""
    return list(dict.fromkeys(node for node in walk(skeleton) if isinstance(node, Leaf)))


def with_shapes(skeleton: Skeleton, shapes: Iterable[tuple[int, ...]]) -> Skeleton:
    """The skeleton with these shapes for its `leaves`."""
    resized = {leaf: leaf._replace(shape=shape) for leaf, shape in zip(leaves(skeleton), shapes, strict=True)}

    def visit(x: Skeleton) -> Skeleton:
        if isinstance(x, Branch):
            items, attributes = (tuple((key, visit(child)) for key, child in part) for part in (x.items, x.attributes))
            return x._replace(items=items, attributes=attributes)
        return resized[x] if isinstance(x, Leaf) else x

    return visit(skeleton)


def walk(skeleton: Skeleton) -> Iterator[Skeleton]:
    """Every node of a skeleton, depth first."""
    yield skeleton
    if isinstance(skeleton, Branch):
        for _, child in skeleton.items + skeleton.attributes:
            yield from walk(child)


def atom(x: object) -> Atom:
    """Wrap an opaque value with a hashable key: its contents where possible, and otherwise its identity."""
    if isinstance(x, np.ndarray):
        return Atom((x.shape, x.dtype, x.tobytes()), x.copy())
    if isinstance(x, set):
        return Atom(frozenset(x), x.copy())
    if isinstance(x, float):  # NaN must equal itself, and 0.0 must not equal -0.0
        return Atom(x.hex(), x)
    by_identity = type(x).__hash__ is None or isinstance(x, PreTrainedConfig)
    return Atom((type(x), id(x) if by_identity else x), x)


def _attributes_of(x: object) -> dict[str, object] | None:
    attributes = getattr(x, "__dict__", None)
    if attributes is None and is_dataclass(x):  # it has slots
        return {each.name: getattr(x, each.name) for each in fields(x)}
    return attributes


def _items_of(x: object) -> Iterable[tuple[Hashable, object]]:
    if isinstance(x, dict):
        return x.items()
    return enumerate(x) if isinstance(x, list) else ()
