"""The tensor that stands in for a JAX value while PyTorch code is traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..compat import constant_value, has_ended, import_torchax
from ..errors import UnsupportedError
from .memory import Memory, Strided, cast

_DTYPES = import_torchax().ops.mappings
BRANCHES_ON_VALUE = "Python code depends on the value of a tensor, which a compiled program cannot do"
LEAVES_AUTOGRAD = "The gradient of a tensor that is taken as a JAX array would be lost. Use torchax.interop.call_jax"
OUTLIVES = "The model writes to a tensor that outlives the call, and such state would be lost"
UNTRACKED = "A tensor that requires gradients is neither an argument nor held by the module, and so would get none"


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The JAX type that holds `dtype`.

    A TPU only emulates 64-bit arithmetic, so int64 and float64 are held in 32 bits, unless under x64.
    """
    if dtype not in _DTYPES.TORCH_DTYPE_TO_JAX:
        raise UnsupportedError(f"JAX has no type for {dtype}")
    return jax.dtypes.canonicalize_dtype(_DTYPES.t2j_dtype(dtype))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A real tensor in its `jax_dtype`. It goes by bytes, since `Tensor.numpy` knows neither bfloat16 nor fp8."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()  # one entry is contiguous at any stride
    array = raw.view(_DTYPES.t2j_dtype(tensor.dtype)).reshape(tensor.shape)
    narrowed = array.astype(jax_dtype(tensor.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed is not array and not np.array_equal(narrowed, array):
        raise UnsupportedError("A tensor holds integers that do not fit in 32 bits")
    return narrowed


def to_torch(array: Array | np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A copy of a JAX or NumPy array, as a real tensor on the host."""
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    raw = np.ascontiguousarray(array, _DTYPES.t2j_dtype(dtype)).ravel().view(np.uint8)
    if raw.size:
        tensor.view(-1).view(torch.uint8).numpy()[:] = raw
    return tensor


@dataclass
class Storage:
    """The value that a tensor and all its views share. If `borrowed`, it is a copy of a real tensor's."""

    array: Any
    layout: Strided
    borrowed: bool = False


class View(NamedTuple):
    """How a tensor views its storage: `pick` takes the storage's value to the tensor's.

    It is `plain` if it only cuts and rearranges, and `placed` if the tensor's strides and offset say where it lies.
    """

    pick: Callable[[Array], Array]
    plain: bool = True
    placed: bool = True


_IDENTITY = View(lambda base: base)


class TracedTensor(torch.Tensor):
    """A tensor with the shape, strides and dtype that eager PyTorch would give, and a JAX value in place of data.

    A view keeps the function from its storage's value to its own, so that it sees later writes, and so that a write
    to it can be carried back.
    """

    shared: Storage
    viewer: View
    _last_read: tuple[Array, Array]  # the storage's value when this tensor was last read, and what was read

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def wrap(cls, array: Any, like: torch.Tensor, shared: Storage | None = None, viewer: View = _IDENTITY) -> Self:
        """A tensor with the value `array` and the metadata of `like`. With `shared`, it is a view of that storage."""
        layout = Strided(tuple(like.shape), like.stride(), int(like.storage_offset()) if shared else 0)
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype)
        if shared:
            torch._C._set_conj(self, like.is_conj())
            torch._C._set_neg(self, like.is_neg())
        self.shared = shared or Storage(array, layout)
        self.viewer = viewer
        self._last_read = self.shared.array, array
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an operator eagerly, on this tensor's constant value.

        This is reached only outside a trace, so the model has kept the tensor, as `functools.lru_cache` does.
        """
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise UnsupportedError("A tensor that was kept while the module was traced cannot be written to")
        args, kwargs = tree_map_only(cls, lambda x: to_torch(x.known(), x.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        """A function mode sees this call, as it does that of PyTorch's own method."""
        if has_torch_function_unary(self):
            return handle_torch_function(TracedTensor.tolist, (self,), self)
        return self.known().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Its value as a NumPy array. That is read-only, since a write would not reach the tensor."""
        array = self.known()
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        """A stand-in for its address, good only for telling whether two tensors start at the same place."""
        return (id(self.shared) << 40) + int(self.storage_offset()) * self.itemsize

    def known(self) -> np.ndarray:
        """The value, for Python code that wants it. That can be had only if it depends on no input or weight."""
        value = constant_value(self.read())
        if value is None:
            raise UnsupportedError(BRANCHES_ON_VALUE)
        return np.asarray(value).astype(_DTYPES.t2j_dtype(self.dtype))

    def jax(self) -> Array:
        """Transformers looks for this method, and then skips the shortcuts that would depend on a mask's values."""
        if self.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(LEAVES_AUTOGRAD)
        return self.read()

    def stored(self) -> Array:
        """The entries as they lie in memory, before a pending conjugation or negation."""
        base = self.shared.array
        if has_ended(base):
            base = constant_value(base)
            if base is None:
                raise UnsupportedError(
                    "A tensor that was kept while the module was traced, as by a hook, has no values"
                )
            self.shared.array = base
            self.shared.borrowed = True
        last_base, value = self._last_read
        if last_base is not base or has_ended(value):
            value = self.viewer.pick(base)
            self._last_read = base, value
        return value

    def read(self) -> Array:
        """The tensor's current value."""
        return self._resolve_conj_and_neg(self.stored())

    def write(self, array: Array) -> None:
        """Set the tensor's value, and so its part of the storage.

        The transpose of a plain view puts each entry back where it came from, with no scatter.
        """
        if self.shared.borrowed:
            raise UnsupportedError(OUTLIVES)
        base = self.shared.array
        array = self._resolve_conj_and_neg(cast(array, jax_dtype(self.dtype)))
        if self.viewer is _IDENTITY:
            self.shared.array = array
        elif not self.viewer.plain:
            self.shared.array = self.memory().write(base, Strided.of(self), array)
        elif array.size:
            dtype = jnp.int8 if base.dtype == bool else base.dtype
            put_back = jax.linear_transpose(self.viewer.pick, jax.ShapeDtypeStruct(base.shape, dtype))
            values = put_back(array.astype(dtype))[0].astype(base.dtype)
            if array.size < base.size:
                written = put_back(jnp.ones(array.shape, dtype))[0] != 0
                values = jnp.where(written, values, base)
            self.shared.array = values
        self._last_read = self.shared.array, array

    def memory(self) -> Memory:
        """Access to the storage by address."""
        if self.shared.borrowed or not self.viewer.placed:
            raise UnsupportedError("as_strided, or a write by strides, meets a tensor whose place in memory is unknown")
        return Memory(self.shared.layout)

    def become(self, other: "TracedTensor") -> None:
        """Take the other's shape and storage. Earlier views of this tensor keep the old ones."""
        with no_dispatch(), torch._C.DisableTorchFunction():
            self.data = other
        self.shared = other.shared
        self.viewer = other.viewer
        self._last_read = other._last_read

    def _resolve_conj_and_neg(self, array: Array) -> Array:
        array = jnp.conj(array) if self.is_conj() else array
        return jnp.negative(array) if self.is_neg() else array


def value_of(tensor: torch.Tensor) -> Any:
    """A tensor's JAX value. A real tensor, which the model made before the trace began, gives a NumPy constant."""
    if isinstance(tensor, TracedTensor):
        return tensor.read()
    with _disable_current_modes():
        return to_numpy(tensor).copy()  # NumPy may share the memory, and change it before the trace ends


def traced(array: Array, dtype: torch.dtype) -> TracedTensor:
    """A contiguous tensor with this value."""
    with _disable_current_modes():
        return TracedTensor.wrap(array, torch.empty(array.shape, dtype=dtype, device="meta"))


def borrow(tensor: torch.Tensor) -> TracedTensor:
    """A stand-in that can be viewed. If the tensor is real, it cannot be written to."""
    if isinstance(tensor, TracedTensor):
        return tensor
    with _disable_current_modes():
        stand_in = TracedTensor.wrap(value_of(tensor), tensor)
    stand_in.shared.borrowed = True
    return stand_in


def on_host(tensor: torch.Tensor) -> torch.Tensor | None:
    """A real tensor with the same values, if they depend on no input or weight."""
    value = constant_value(value_of(tensor))
    if value is None:
        return None
    with _disable_current_modes():
        return to_torch(np.asarray(value), tensor.dtype)
