"""Lets a trace see what a call changed in a module's attributes, and undo it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..ops.tensor import TracedTensor
from .attributes import Address, attributes, parts, within


class Snapshot:
    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._marks = {address: _marks(value) for address, value in attributes(root)}

    def changes(self) -> dict[Address, Any]:
        """The attributes, buffers and parameters that have been set or written to, with their new values."""
        return {at: x for at, x in attributes(self._root) if not _same(self._marks.get(at, []), _marks(x))}

    def claim(self, wanted: Callable[[torch.nn.Module, str, Any], bool]) -> dict[Address, Any]:
        """The changes that the caller undertakes to carry on to the next call. They no longer count as changes."""
        claimed = {at: value for at, value in self.changes().items() if wanted(*at, value)}
        self._marks |= {at: _marks(value) for at, value in claimed.items()}
        return claimed


@contextmanager
def undoing(root: torch.nn.Module) -> Iterator[list[Any]]:
    """Give the module's tables, and the dicts, lists and such that those lead to. Their contents are put back after."""
    tables = [vars(module) for module in root.modules()]
    found = (x for table in tables for value in table.values() for _, x in within(value))
    containers = [*{id(x): x for x in (*tables, *found) if isinstance(x, dict | list | set | deque)}.values()]
    contents = list(map(_contents, containers))
    try:
        yield containers
    finally:
        for container, old in zip(containers, contents, strict=True):
            if [*map(id, _contents(container))] != [*map(id, old)]:
                _refill(container, old)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _contents(container: Any) -> list[Any]:
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _same(old: list[Any], new: list[Any]) -> bool:
    plain = int, float, str
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(a is b or (type(a) is type(b) in plain and a == b) for a, b in pairs)


def _marks(value: Any) -> list[Any]:
    found = (x if parts(x) is None else type(x) for _, x in within(value))
    return [x.read() if isinstance(x, TracedTensor) else x for x in found]
