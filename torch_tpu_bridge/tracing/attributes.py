"""Walks a module's attributes, and derives from them a cache key that changes whenever they do."""

import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig

from .checksum import checksum
from .structure import atom

type Address = tuple[torch.nn.Module, str]  # an attribute's owner, and its name

_MODULE_INTERNALS = {*vars(torch.nn.Module())} - {"training"}
# Their objects are not looked into. They hold locks, process groups and tokenizers, and no state of a model's.
_OPAQUE_LIBRARIES = {*sys.stdlib_module_names, "jax", "numpy", "torch", "torch_tpu_bridge", "transformers", "vllm"}
_SCALARS = {bool, int, float, str, type(None)}
_MAX_DEPTH = 6


def attributes(root: torch.nn.Module) -> Iterator[tuple[Address, Any]]:
    """Every parameter, buffer and plain attribute of `root` and its submodules."""
    for module in root.modules():
        for table in module._parameters, module._buffers, vars(module):
            for name, value in table.items():
                if name not in _MODULE_INTERNALS:
                    yield (module, name), value


def configs(root: torch.nn.Module) -> list[PreTrainedConfig]:
    """The distinct `config` attributes of `root` and its submodules."""
    found = (vars(module).get("config") for module in root.modules())
    return [*{id(x): x for x in found if isinstance(x, PreTrainedConfig)}.values()]


def within(value: object, holder: object = None, depth: int = _MAX_DEPTH) -> Iterator[tuple[object, object]]:
    """`(container, item)` for `value` and for everything nested in it, depth first."""
    yield holder, value
    if depth:
        for child in parts(value) or ():
            yield from within(child, value, depth - 1)


def parts(x: object) -> Iterable[object] | None:
    """The children of a container or a plain object, or None if `x` is a leaf."""
    if type(x) in _SCALARS or isinstance(x, torch.Tensor | torch.nn.Module | PreTrainedConfig | type):
        return None
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, list | tuple | set | deque):
        return x
    package = type(x).__module__.partition(".")[0]
    if package in _OPAQUE_LIBRARIES and not isinstance(x, SimpleNamespace):
        return None
    return [vars(x)] if isinstance(getattr(x, "__dict__", None), dict) else None


def settings(root: torch.nn.Module, root_hooks: bool = True) -> tuple[object, ...]:
    """A cache key for everything in a module that a trace depends on.

    It covers submodules, hooks, plain values, ties between weights, and tensors that a trace takes for constants.
    """
    values = [value for _, value in attributes(root)]
    weight_numbers: dict[int, int] = {}
    for value in values:
        if isinstance(value, torch.Tensor):
            weight_numbers.setdefault(id(value), len(weight_numbers))
    seen_configs: set[int] = set()

    def key_of(holder: object, x: object) -> object:
        if type(x) in _SCALARS:
            return repr(x)
        if isinstance(x, torch.Tensor):
            is_argument = id(x) in weight_numbers and (holder is None or isinstance(holder, list | dict))
            return (weight_numbers[id(x)], x.shape, x.dtype) if is_argument else stamp(x)
        if isinstance(x, PreTrainedConfig) and id(x) not in seen_configs:
            seen_configs.add(id(x))
            return tuple(key_of(*pair) for pair in within(vars(x)))
        if parts(x) is None:
            return atom(x)
        return type(x), len(x) if isinstance(x, list | tuple | dict) else id(x)

    hooks = [(id(module), *module._forward_pre_hooks, *module._forward_hooks) for module in root.modules()]
    if not root_hooks:
        hooks = hooks[1:]
    return *hooks, *(key_of(*pair) for value in values for pair in within(value))


def stamp(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """A value that changes whenever the tensor does."""
    version = None if tensor.is_inference() else tensor._version
    # `data_ptr` would count as a write.
    address = tensor.const_data_ptr()  # type: ignore[attr-defined]
    return version, address, tensor.shape, tensor.stride(), tensor.dtype, checksum(tensor)
