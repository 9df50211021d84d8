"""Lets a trace see what a call changed in a module's attributes, and undo it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..ops.tensor import TracedTensor
from .attributes import Address, attributes, parts, within

type _Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

ONE_TRACE_AT_A_TIME = threading.RLock()


class Snapshot:
    """A record of a module's attributes at one moment, against which later changes are found."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._recorded = {address: _flatten(value) for address, value in attributes(root)}

    def changes(self) -> dict[Address, Any]:
        """The attributes, buffers and parameters that have been set or written to, with their new values."""
        return {
            address: value
            for address, value in attributes(self._root)
            if not _same(self._recorded.get(address, []), _flatten(value))
        }

    def claim(self, wanted: Callable[[torch.nn.Module, str, Any], bool]) -> dict[Address, Any]:
        """The changes that the caller undertakes to carry on to the next call. They no longer count as changes."""
        claimed = {address: value for address, value in self.changes().items() if wanted(*address, value)}
        self._recorded |= {address: _flatten(value) for address, value in claimed.items()}
        return claimed


class SavedState:
    """The contents, at one moment, of every submodule's `__dict__` and of the `containers` reachable from it."""

    def __init__(self, root: torch.nn.Module, with_configs: bool = False) -> None:
        tables = [vars(module) for module in root.modules()]
        if with_configs:
            tables += [vars(x) for table in tables for x in table.values() if isinstance(x, PreTrainedConfig)]
        reachable = (x for table in tables for value in table.values() for _, x in within(value))
        by_identity = {id(x): x for x in (*tables, *reachable) if isinstance(x, dict | list | set | deque)}
        self.containers: list[Any] = list(by_identity.values())
        self._contents = list(map(_contents, self.containers))

    def restore(self) -> None:
        _restore(self.containers, self._contents)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within this, the module is as it was. Afterwards it is as it is now."""
        with ONE_TRACE_AT_A_TIME:
            present = list(map(_contents, self.containers))
            self.restore()
            try:
                yield
            finally:
                _restore(self.containers, present)


@contextmanager
def undoing(root: torch.nn.Module) -> Iterator[list[Any]]:
    """Restore the module's `SavedState` on exit. Yields its containers."""
    state = SavedState(root)
    try:
        yield state.containers
    finally:
        state.restore()


def _restore(containers: list[_Container], saved: list[list[object]]) -> None:
    for container, old in zip(containers, saved, strict=True):
        if [*map(id, _contents(container))] != [*map(id, old)]:
            _refill(container, old)


def _refill(container: _Container, contents: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _contents(container: _Container) -> list[object]:
    """A container's items. A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [x for pair in container.items() for x in pair]
    return list(container)


def _same(old: list[object], new: list[object]) -> bool:
    return len(old) == len(new) and all(map(_same_item, old, new))


def _same_item(a: object, b: object) -> bool:
    """Numbers and strings compare by value, and all else by identity."""
    if a is b:
        return True
    return type(a) is type(b) and type(a) in (int, float, str) and a == b


def _flatten(value: object) -> list[object]:
    """Everything nested in `value`, with a container's type for the container, and a traced tensor's current array."""
    items = (x if parts(x) is None else type(x) for _, x in within(value))
    return [x.read() if isinstance(x, TracedTensor) else x for x in items]
