"""Reads and writes torchax's tensors, which hold JAX arrays, without its dispatcher."""

from collections.abc import Iterable
from typing import Any

from jax import Array

from ..errors import UnsupportedError
from ..ops.jax_calls import TORCHAX_TENSORS
from ..parallel.resharding import replicated_like, reshard

_TENSOR, _VIEW = TORCHAX_TENSORS


def is_torchax(x: object) -> bool:
    return isinstance(x, TORCHAX_TENSORS)


def torchax_like(tensor: Any, array: Array) -> Any:
    """A torchax tensor with the value `array`, in the environment of `tensor`."""
    return _TENSOR(array, tensor._env)


def base_array(tensor: Any) -> Array:
    """The array that a tensor holds, or that a view is taken from."""
    return _base(tensor).jax()


def write_torchax(tensor: Any, array: Array, others: Iterable[object]) -> None:
    """Give a tensor a new value, on the devices where it is. `others` were read by the call that wrote it."""
    if any(is_torchax(x) and x is not tensor and _base(x) is _base(tensor) for x in others):
        raise UnsupportedError("The module writes to a torchax tensor that shares its memory with another.")
    old = base_array(tensor)
    if isinstance(tensor, _VIEW):
        tensor.update(reshard(array, replicated_like(old.sharding)))
    else:
        tensor._elem = reshard(array, old.sharding if old.shape == array.shape else replicated_like(old.sharding))


def _base(tensor: Any) -> Any:
    return _base(tensor.parent) if isinstance(tensor, _VIEW) else tensor
