"""What a module keeps in its own attributes, so that a trace can see what a call changed there, and undo it."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..ops.tensor import TracedTensor

type Address = tuple[torch.nn.Module, str]

_CONTAINERS = dict, OrderedDict, list, set
_MACHINERY = {*vars(torch.nn.Module())} - {"training"}


class Snapshot:
    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        tables = [vars(module) for module in root.modules()]
        containers = tables + [x for table in tables for x in table.values() if type(x) in _CONTAINERS]
        self._contents = [(container, copy.copy(container)) for container in containers]
        self._marks = {address: _marks(value) for address, value in _attributes(root)}

    def changes(self) -> dict[Address, Any]:
        """The attributes, buffers and parameters that have been set or written to, with their new values."""

        def same(old: list[Any], new: list[Any]) -> bool:
            pairs = zip(old, new, strict=False)
            return len(old) == len(new) and all(a is b or (type(a) in (int, float, str) and a == b) for a, b in pairs)

        return {at: x for at, x in _attributes(self._root) if not same(self._marks.get(at, []), _marks(x))}

    def claim(self, wanted: Callable[[torch.nn.Module, str, Any], bool]) -> dict[Address, Any]:
        """The changes that the caller undertakes to carry on to the next call. They no longer count as changes."""
        claimed = {at: value for at, value in self.changes().items() if wanted(*at, value)}
        self._marks |= {at: _marks(value) for at, value in claimed.items()}
        return claimed

    def close(self) -> None:
        for container, contents in self._contents:
            container.clear()
            container.extend(contents) if isinstance(container, list) else container.update(contents)


def _attributes(root: torch.nn.Module) -> Iterator[tuple[Address, Any]]:
    for module in root.modules():
        for table in module._parameters, module._buffers, vars(module):
            yield from (((module, name), value) for name, value in table.items() if name not in _MACHINERY)


def settings(root: torch.nn.Module) -> tuple[Any, ...]:
    """A key that changes if the module is given other parts, hooks, shapes or plain values."""

    def setting(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.shape, x.dtype
        if isinstance(x, PreTrainedConfig):
            return tuple(map(setting, vars(x).values()))
        return (
            repr(x)
            if isinstance(x, int | float | str)
            else tuple(map(setting, x))
            if type(x) in (list, tuple)
            else id(x)
        )

    hooks = [(id(module), *module._forward_pre_hooks, *module._forward_hooks) for module in root.modules()]
    return *hooks, *(setting(value) for _, value in _attributes(root))


def _marks(value: Any) -> list[Any]:
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return [part.read() if isinstance(part, TracedTensor) else part for part in parts]
