"""`torchax.interop` on our tensors, by which a module calls JAX functions and Pallas kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.overrides import TorchFunctionMode

from ..blame import delegates
from ..compat import import_torchax, keep_constants, redirected_interop
from ..errors import UnsupportedError, cause_of
from .tensor import LEAVES_AUTOGRAD, jax_dtype, to_torch, traced, value_of

TORCHAX_TENSORS = import_torchax().tensor.Tensor, import_torchax().view.View
_DTYPES = import_torchax().ops.mappings
_DOUBLES = torch.float64, torch.complex128
_NO_CALLBACK_GRADIENTS = (
    "PyTorch code that a JAX function calls back cannot be differentiated. Write that part in JAX, or call it directly"
)

type _Context = AbstractContextManager[None]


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


def jax_calls_on_host(tracing: Callable[[bool], _Context], gradients: bool) -> _Context:
    """Within this, `call_jax` takes and returns ordinary tensors. PyTorch code that it calls runs under `tracing`."""
    gradients = gradients and torch.is_grad_enabled()
    return _Interop(to_torch, partial(tracing, gradients), gradients, torch_x64=True).installed()


@dataclass(frozen=True)
class _Interop:
    """The four functions of `torchax.interop` on which the rest is built.

    A compiled module is traced with 64-bit types. A JAX function is not written for those, and Mosaic has none, so it
    runs under the process's own setting, as it would in torchax.

    Attributes:
        tensor_of: Makes a tensor of an array.
        tracing: The context for PyTorch code that a JAX function calls.
        gradients: Whether a gradient that autograd is recording will be wanted.
    """

    tensor_of: Callable[[Array, torch.dtype], torch.Tensor]
    tracing: Callable[[], _Context] = nullcontext
    gradients: bool = True
    torch_x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    jax_x64: bool = field(default_factory=jax.enable_x64.get_global)

    def installed(self) -> _Context:
        return redirected_interop(
            call_jax=self.call_jax, call_torch=self.call_torch, jax_view=self.jax_view, torch_view=self.torch_view
        )

    @delegates
    def call_jax(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        has_doubles = any(isinstance(x, torch.Tensor) and x.dtype in _DOUBLES for x in leaves)
        x64 = self.jax_x64 or (self.torch_x64 and has_doubles)
        values = [self.array_of(x) if isinstance(x, torch.Tensor) else self.jax_view(x) for x in leaves]
        sources = [index for index, x in enumerate(leaves) if _is_recorded(x)]

        @delegates
        def call(*of_sources: Array) -> Any:
            changed = dict(zip(sources, of_sources, strict=True))
            leaves = [_narrowed(changed.get(index, x)) for index, x in enumerate(values)]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return function(*args, **kwargs)

        primals = [values[index] for index in sources]
        with jax.enable_x64(x64):
            result = call(*primals)
        results, result_structure = jax.tree.flatten(jax.tree.map(self.torch_view, result))
        if not sources:
            return jax.tree.unflatten(result_structure, results)

        def pull_back(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            cotangents = list(map(self.array_of, gradients))
            with self.installed(), jax.enable_x64(x64):
                arrays = _vjp(call, primals, cotangents)
            return list(map(self.torch_view, arrays))

        inexact = [index for index, x in enumerate(jax.tree.leaves(result)) if _is_inexact(x)]
        inputs = [leaves[index] for index in sources]
        recorded = _JaxCall.apply(pull_back, [results[index] for index in inexact], *inputs)
        for index, tensor in zip(inexact, recorded, strict=True):
            results[index] = tensor
        return jax.tree.unflatten(result_structure, results)

    @delegates
    def call_torch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        keep_constants()  # this may be a trace of its own, as of a loop's body
        inner = _Interop(traced, torch_x64=self.torch_x64)
        with jax.enable_x64(self.torch_x64), self.tracing():
            args, kwargs = jax.tree.map(inner.torch_view, (args, kwargs))
            result = function(*args, **kwargs)
            if any(map(_is_recorded, jax.tree.leaves(result))):  # it has read such a tensor from its closure
                raise UnsupportedError(_NO_CALLBACK_GRADIENTS)
            result = jax.tree.map(inner.jax_view, result)
        return jax.tree.map(lambda x: _without_derivative(x) if _is_inexact(x) else x, jax.tree.map(_narrowed, result))

    def array_of(self, tensor: torch.Tensor) -> Array:
        with jax.enable_x64(self.torch_x64):
            return jnp.asarray(value_of(tensor))

    def jax_view(self, x: Any) -> Any:
        if self.gradients and _is_recorded(x):
            raise UnsupportedError(LEAVES_AUTOGRAD)
        if isinstance(x, torch.Tensor):
            return self.array_of(x)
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


class _JaxCall(torch.autograd.Function):
    """A call of a JAX function, already made, as a node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, pull_back: Any, results: list[torch.Tensor], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Pass the results through.

        The results come in a list, since autograd forbids writes to an input that is returned.
        """
        ctx.pull_back = pull_back
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("A JAX function cannot be differentiated twice")
        return None, None, *ctx.pull_back(gradients)


def _vjp(function: Callable[..., Any], primals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
    """Run the function again, for the gradients of its inputs. JAX's convention is the conjugate of PyTorch's."""
    try:
        results, vjp = jax.vjp(lambda *arrays: [*filter(_is_inexact, jax.tree.leaves(function(*arrays)))], *primals)
        gradients = vjp([jnp.conj(x).astype(result.dtype) for x, result in zip(cotangents, results, strict=True)])
    except UnsupportedError:
        raise
    except Exception as error:  # a kernel or a loop with no derivative fails in many ways
        raise UnsupportedError(
            f"JAX cannot differentiate a function that the module calls. {cause_of(error)}"
        ) from error
    return list(map(jnp.conj, gradients))


@jax.custom_vjp
def _without_derivative(x: Array) -> Array:
    """The identity, whose derivative raises.

    JAX's derivative of traced PyTorch code would ignore `detach`, `no_grad` and every custom `backward`.
    """
    return x


def _refuse_derivative(*_: object) -> NoReturn:
    raise UnsupportedError(_NO_CALLBACK_GRADIENTS)


_without_derivative.defvjp(lambda x: (x, None), _refuse_derivative)


class _JaxDeviceMode(TorchFunctionMode):
    """The function mode that puts the CPU, where traced tensors say that they are, in place of torchax's device.

    It refuses a torchax tensor that would be a constant of the trace, since a change to one could not be seen.
    """

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, TORCHAX_TENSORS) for x in jax.tree.leaves((args, kwargs))):
            raise UnsupportedError("A torchax tensor must be an argument, a parameter or a buffer of a compiled module")
        if "device" in kwargs:
            kwargs = kwargs | {"device": _cpu_for_jax(kwargs["device"])}
        if function is torch.Tensor.to:
            args = map(_cpu_for_jax, args)
        return function(*args, **kwargs)


def _cpu_for_jax(x: object) -> object:
    return "cpu" if isinstance(x, str | torch.device) and str(x).partition(":")[0] == "jax" else x


def _is_recorded(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()


def _is_inexact(x: object) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _narrowed(x: Any) -> Any:
    """An array in the type that JAX now has for its own."""
    if isinstance(x, Array) and x.dtype in (np.int64, np.uint64, np.float64, np.complex128):
        return jax.lax.convert_element_type(x, jax.dtypes.canonicalize_dtype(x.dtype))
    return x
