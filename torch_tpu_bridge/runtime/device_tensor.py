"""A CPU tensor whose values stay on the devices until something on the host needs them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import torch
from jax import Array
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..ops.tensor import to_torch

_PROPERTIES = """
    device dtype grad_fn is_cpu is_cuda is_leaf is_meta is_nested is_sparse itemsize layout nbytes ndim requires_grad
    shape _version
""".split()  # noqa: SIM905
_METHODS = "__len__ dim element_size is_complex is_floating_point nelement numel size".split()  # noqa: SIM905
_NEEDS_NO_VALUES = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_NEEDS_NO_VALUES |= {getattr(torch.Tensor, name) for name in _METHODS}
_ONE_SWAP_AT_A_TIME = threading.RLock()


class DeviceValue(NamedTuple):
    """A tensor's values on the devices. Each axis of `array` may end in padding of any value.

    With `rows`, the tensor is `array[rows]`. Beam search reorders a cache so, and the next call does the gather.
    """

    array: Array
    rows: np.ndarray | None = None

    def fetch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An ordinary tensor, without the padding."""
        values = np.asarray(self.array)
        if self.rows is not None:
            values = values[self.rows]
        return to_torch(values[tuple(map(slice, shape))], dtype)


class DeviceTensor(torch.Tensor):
    """A tensor that lives on the devices. At the first use of its values it turns into an ordinary one, in place.

    Until then it has no views, so that a call which writes to it has only to replace its value.
    """

    on_devices: DeviceValue
    on_host: torch.Tensor | None  # its values from their first use on, if PyTorch could not yet swap them in

    @staticmethod
    def __new__(cls: type[Self], value: DeviceValue, shape: Sequence[int], dtype: torch.dtype) -> Self:
        with _plain_pytorch():
            self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.on_devices = value
        self.on_host = None
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES and is_on_devices(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func in (torch.index_select, torch.Tensor.index_select) and not kwargs and _selects_rows(*args):
            return _select_rows(args[0], args[2])
        args, kwargs = tree_map_only(cls, _make_ordinary, (args, kwargs or {}))
        if _are_plain(types):
            with torch._C.DisableTorchFunctionSubclass():  # one may lie where the pytree does not look, as in a slice
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run on host copies where PyTorch skips `__torch_function__`. C++ holds the tensor, which bars a swap."""
        args, kwargs = tree_map_only(cls, _host_copy, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_on_devices(x: object) -> TypeGuard[DeviceTensor]:
    return isinstance(x, DeviceTensor) and x.on_host is None


def move_to_devices(tensor: torch.Tensor, value: DeviceValue, shape: Sequence[int]) -> bool:
    """Write `value` to a tensor by making it a `DeviceTensor`. False if another might be looking at its memory."""
    with _ONE_SWAP_AT_A_TIME:
        if is_on_devices(tensor) and tensor.shape == tuple(shape):
            tensor.on_devices = value
        elif not (_owns_its_memory(tensor) and _swap(tensor, DeviceTensor(value, shape, tensor.dtype))):
            return False
        with _plain_pytorch():
            torch.autograd.graph.increment_version(tensor)
        return True


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_shared():
        return False
    storage = tensor.untyped_storage()  # NumPy's and a file's cannot be resized
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor's and this one


def _are_plain(types: Sequence[type]) -> bool:
    return set(types) <= {DeviceTensor, torch.Tensor}


def _selects_rows(tensor: Any, axis: Any, index: Any) -> bool:
    """Whether this `index_select` is valid, and along the first axis. PyTorch deals with the rest."""
    if not (is_on_devices(tensor) and tensor.ndim and axis == 0 and type(index) is torch.Tensor):
        return False
    is_index = index.ndim == 1 and index.is_cpu and index.dtype in (torch.int32, torch.int64)
    return is_index and all(0 <= row < len(tensor) for row in index.tolist())


def _select_rows(tensor: DeviceTensor, index: torch.Tensor) -> DeviceTensor:
    array, earlier = tensor.on_devices
    rows = np.array(index.tolist(), np.int32)
    value = DeviceValue(array, rows if earlier is None else earlier[rows])
    return DeviceTensor(value, (len(rows), *tensor.shape[1:]), tensor.dtype)


def _host_copy(tensor: DeviceTensor) -> torch.Tensor:
    with _ONE_SWAP_AT_A_TIME, _plain_pytorch():
        if tensor.on_host is None:
            tensor.on_host = tensor.on_devices.fetch(tensor.shape, tensor.dtype)
            del tensor.on_devices
            if tensor._version:
                torch.autograd.graph.increment_version(tensor.on_host)
        return tensor.on_host


def _make_ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, made ordinary. Where PyTorch refuses that, a tensor that stands for it from now on."""
    with _ONE_SWAP_AT_A_TIME:
        if not isinstance(tensor, DeviceTensor):  # it is given twice, or another thread came first
            return tensor
        is_unseen = tensor.on_host is None
        copy = _host_copy(tensor)
        if is_unseen and _swap(tensor, copy):
            del tensor.on_host
            return tensor
        return copy


def _swap(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Make `tensor` what `other` is, and keep its attributes. PyTorch refuses if either is held elsewhere."""
    with _plain_pytorch(), suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, other)
        tensor.__dict__ = vars(other) | vars(tensor)
        vars(other).clear()
        return True
    return False


@contextmanager
def _plain_pytorch() -> Iterator[None]:
    """Turn off every PyTorch mode.

    A tensor's first use may come under any mode, and must not leave a mark of that on it.
    """
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        yield
