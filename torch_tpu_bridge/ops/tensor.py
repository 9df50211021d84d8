"""The tensor that stands in for a JAX value while PyTorch code is traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ..compat import constant_value, import_torchax
from ..errors import UnsupportedError

_DTYPES = import_torchax().ops.mappings


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """A TPU only emulates 64-bit arithmetic, so int64 and float64 are held in 32 bits, unless under `jax.enable_x64`."""
    return jax.dtypes.canonicalize_dtype(_DTYPES.t2j_dtype(dtype))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return _DTYPES.j2t_dtype(dtype)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """By way of bytes, since `Tensor.numpy` knows neither bfloat16 nor the 8-bit floats."""
    raw = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten().view(torch.uint8).numpy()
    array = raw.view(_DTYPES.t2j_dtype(tensor.dtype)).reshape(tensor.shape)
    held = array.astype(jax_dtype(tensor.dtype), copy=False)
    if array.dtype.kind in "iu" and held is not array and not np.array_equal(held, array):
        raise UnsupportedError("A tensor holds integers that do not fit in 32 bits")
    return held


def to_torch(array: Any, dtype: torch.dtype) -> torch.Tensor:
    """A copy on the host."""
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    raw = np.ascontiguousarray(array, _DTYPES.t2j_dtype(dtype)).ravel().view(np.uint8)
    tensor.view(-1).view(torch.uint8).numpy()[:] = raw
    return tensor


@dataclass
class Storage:
    """The value that a tensor and all its views share. If `borrowed`, it is a copy of a real tensor's."""

    array: Any
    borrowed: bool = False


class TracedTensor(torch.Tensor):
    """Has the shape, strides and dtype that eager PyTorch would give, and a JAX value in place of data.

    A view keeps the function from its storage's value to its own, so that it sees later writes, and so that a write
    to it can be carried back.
    """

    shared: Storage
    viewer: Callable[[Array], Array] | None
    _seen: tuple[Array, Array]  # the storage's value when this tensor was last read, and what was read

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(
        array: Any, like: torch.Tensor, shared: Storage | None = None, viewer: Callable[[Array], Array] | None = None
    ) -> "TracedTensor":
        self = torch.Tensor._make_wrapper_subclass(TracedTensor, like.shape, like.stride(), dtype=like.dtype)
        self.shared, self.viewer = shared or Storage(array), viewer
        self._seen = self.shared.array, array
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a tensor that outlived its trace.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return self.known().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.known()

    def known(self) -> np.ndarray:
        """The value, for Python code that wants it. That can be had only if it depends on no input or weight."""
        if (value := constant_value(self.read())) is None:
            raise UnsupportedError("Python code depends on the value of a tensor, which a compiled program cannot do")
        return np.asarray(value).astype(_DTYPES.t2j_dtype(self.dtype))

    def jax(self) -> Array:
        """Transformers looks for this method, and then skips the shortcuts that would depend on a mask's values."""
        return self.read()

    def read(self) -> Array:
        whole = self.shared.array
        if self._seen[0] is not whole:
            self._seen = whole, self.viewer(whole) if self.viewer else whole
        return self._seen[1]

    def write(self, array: Array) -> None:
        """A view only selects and rearranges, so its transpose puts each entry back where it came from."""
        whole = self.shared.array
        if self.viewer is None:
            self.shared.array = array
            return
        dtype = jnp.int8 if whole.dtype == bool else whole.dtype
        put_back = jax.linear_transpose(self.viewer, jax.ShapeDtypeStruct(whole.shape, dtype))
        values = put_back(array.astype(dtype))[0].astype(whole.dtype)
        if array.size < whole.size:
            values = jnp.where(put_back(jnp.ones(array.shape, dtype))[0] != 0, values, whole)
        self.shared.array = values
        self._seen = values, array
