"""`torchax.interop` on our tensors, by which a module calls JAX functions and Pallas kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.overrides import TorchFunctionMode

from ..blame import delegates
from ..compat import import_torchax, keep_constants, redirected_interop
from ..errors import UnsupportedError
from .tensor import jax_dtype, to_torch, traced, value_of

_DTYPES = import_torchax().ops.mappings
_DOUBLES = torch.float64, torch.complex128


def torch_dtype(dtype: Any, x64: bool) -> torch.dtype:
    """The type that PyTorch code sees for an array's. Without `x64`, int32 is what JAX has in place of int64."""
    found = _DTYPES.JAX_DTYPE_TO_TORCH.get(dtype)
    if found is None or _DTYPES.t2j_dtype(found) != dtype:
        raise UnsupportedError(f"PyTorch has no type for JAX's {dtype}")
    return torch.int64 if found == torch.int32 and not x64 else found


@contextmanager
def jax_calls() -> Iterator[None]:
    """Within this and a trace, what `call_jax` computes is part of the trace, and the device "jax" is the trace's."""
    with _Interop(traced).installed(), _JaxDeviceMode() if hasattr(torch, "jax") else nullcontext():
        yield


def jax_calls_on_host(tracing: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Within this, `call_jax` takes and returns ordinary tensors. PyTorch code that it calls runs under `tracing`."""
    return _Interop(to_torch, tracing, torch_x64=True).installed()


@dataclass(frozen=True)
class _Interop:
    """The four functions of `torchax.interop` on which the rest is built.

    A compiled module is traced with 64-bit types. A JAX function is not written for those, and Mosaic has none, so it
    runs under the process's own setting, as it would in torchax.
    """

    tensor_of: Callable[[Array, torch.dtype], torch.Tensor]
    tracing: Callable[[], AbstractContextManager[None]] = nullcontext
    torch_x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    jax_x64: bool = field(default_factory=jax.enable_x64.get_global)

    def installed(self) -> AbstractContextManager[None]:
        return redirected_interop(
            call_jax=self.call_jax, call_torch=self.call_torch, jax_view=self.jax_view, torch_view=self.torch_view
        )

    @delegates
    def call_jax(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        x64 = self.jax_x64 or (self.torch_x64 and any(x.dtype in _DOUBLES for x in tensors))
        args, kwargs = jax.tree.map(self.jax_view, (args, kwargs))
        with jax.enable_x64(x64):
            args, kwargs = jax.tree.map(_narrowed, (args, kwargs))
            result = function(*args, **kwargs)
        return jax.tree.map(self.torch_view, result)

    @delegates
    def call_torch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        keep_constants()  # this may be a trace of its own, as of a loop's body
        inner = _Interop(traced, torch_x64=self.torch_x64)
        with jax.enable_x64(self.torch_x64), self.tracing():
            args, kwargs = jax.tree.map(inner.torch_view, (args, kwargs))
            result = jax.tree.map(inner.jax_view, function(*args, **kwargs))
        return jax.tree.map(_narrowed, result)

    def jax_view(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            with jax.enable_x64(self.torch_x64):
                return jnp.asarray(value_of(x))
        if isinstance(x, torch.dtype):
            return _DTYPES.t2j_dtype(x)
        if callable(x) and not isinstance(x, torch.nn.Module):
            return partial(import_torchax().interop.call_torch, x)
        return x

    def torch_view(self, x: Any) -> Any:
        if isinstance(x, Array):
            dtype = torch_dtype(x.dtype, self.jax_x64)
            with jax.enable_x64(self.torch_x64):
                return self.tensor_of(jnp.asarray(x, jax_dtype(dtype)), dtype)
        if isinstance(x, np.dtype):
            return torch_dtype(x, self.jax_x64)
        return partial(import_torchax().interop.call_jax, x) if callable(x) else x


class _JaxDeviceMode(TorchFunctionMode):
    """The function mode that puts the CPU, where traced tensors say that they are, in place of torchax's device."""

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": _cpu_for_jax(kwargs["device"])}
        if function is torch.Tensor.to:
            args = map(_cpu_for_jax, args)
        return function(*args, **kwargs)


def _cpu_for_jax(x: object) -> object:
    return "cpu" if isinstance(x, str | torch.device) and str(x).partition(":")[0] == "jax" else x


def _narrowed(x: Any) -> Any:
    """An array in the type that JAX now has for its own."""
    if isinstance(x, Array) and x.dtype in (np.int64, np.uint64, np.float64, np.complex128):
        return jax.lax.convert_element_type(x, jax.dtypes.canonicalize_dtype(x.dtype))
    return x
