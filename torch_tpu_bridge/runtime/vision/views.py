"""Shallow copies of a module, in which some parts have another `forward`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch


def replacing(module: Any, stand_ins: Mapping[Any, Any]) -> Any:
    """A view in which each part in `stand_ins` has that `forward`. The module itself may be traced meanwhile."""
    if module is None or stand_ins.keys().isdisjoint(module.modules()):
        return module
    view = copy.copy(module)
    view._modules = {name: replacing(child, stand_ins) for name, child in module._modules.items()}
    if module in stand_ins:
        view.forward = stand_ins[module]
    return view


def callable_parts(parts: Iterable[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """`parts`, with each list of modules unpacked."""
    for part in parts:
        yield from callable_parts(part) if isinstance(part, torch.nn.ModuleList) else [part]
