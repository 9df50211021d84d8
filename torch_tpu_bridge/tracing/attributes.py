"""What a module holds in its attributes, and a key that changes whenever that does."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig

from .checksum import checksum
from .structure import atom

type Address = tuple[torch.nn.Module, str]

_MACHINERY = {*vars(torch.nn.Module())} - {"training"}
# Their objects are not looked into. They hold locks, process groups and tokenizers, and no state of a model's.
_LIBRARIES = {*sys.stdlib_module_names, "jax", "numpy", "torch", "torch_tpu_bridge", "transformers", "vllm"}
_PLAIN = {bool, int, float, str, type(None)}
_DEPTH = 6


def attributes(root: torch.nn.Module) -> Iterator[tuple[Address, Any]]:
    for module in root.modules():
        for table in module._parameters, module._buffers, vars(module):
            yield from (((module, name), value) for name, value in table.items() if name not in _MACHINERY)


def within(value: Any, holder: Any = None, depth: int = _DEPTH) -> Iterator[tuple[Any, Any]]:
    """`value` and whatever containers and plain objects in it hold, each after the container that it is in."""
    yield holder, value
    for part in (depth and parts(value)) or ():
        yield from within(part, value, depth - 1)


def parts(x: Any) -> Iterable[Any] | None:
    if type(x) in _PLAIN or isinstance(x, torch.Tensor | torch.nn.Module | PreTrainedConfig | type):
        return None
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, list | tuple | set | deque):
        return x
    own = isinstance(x, SimpleNamespace) or type(x).__module__.partition(".")[0] not in _LIBRARIES
    return [vars(x)] if own and isinstance(getattr(x, "__dict__", None), dict) else None


def settings(root: torch.nn.Module, root_hooks: bool = True) -> tuple[Any, ...]:
    """It covers parts, hooks, plain values, ties between weights, and tensors that a trace takes for constants."""
    values, numbers, configs = [value for _, value in attributes(root)], dict[int, int](), set[int]()
    for value in values:
        if isinstance(value, torch.Tensor):
            numbers.setdefault(id(value), len(numbers))

    def setting(holder: Any, x: Any) -> Any:
        if type(x) in _PLAIN:
            return repr(x)
        if isinstance(x, torch.Tensor):
            replaced = id(x) in numbers and (holder is None or isinstance(holder, list | dict))
            return (numbers[id(x)], x.shape, x.dtype) if replaced else stamp(x)
        if isinstance(x, PreTrainedConfig) and id(x) not in configs:
            configs.add(id(x))
            return tuple(setting(*each) for each in within(vars(x)))
        return atom(x) if parts(x) is None else (type(x), len(x) if isinstance(x, list | tuple | dict) else id(x))

    hooks = [(id(module), *module._forward_pre_hooks, *module._forward_hooks) for module in root.modules()]
    hooks = hooks if root_hooks else hooks[1:]
    return *hooks, *(setting(*each) for value in values for each in within(value))


def stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A value that changes whenever the tensor does."""
    version = None if tensor.is_inference() else tensor._version
    # `data_ptr` would count as a write.
    address = tensor.const_data_ptr()  # type: ignore[attr-defined]
    return version, address, tensor.shape, tensor.stride(), tensor.dtype, checksum(tensor)
