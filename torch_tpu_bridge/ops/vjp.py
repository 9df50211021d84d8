"""JAX's derivatives of functions of arrays, for the few places where PyTorch's autograd has nothing to go by."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from ..errors import UnsupportedError
from .tensor import jax_dtype, traced, value_of

type ArrayFunction = Callable[..., Sequence[Array]]


def pull_back(function: ArrayFunction, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of a function's inputs, from those of its results. An integer input gets None."""
    results, vjp = jax.vjp(lambda *arrays: list(function(*arrays)), *(jnp.asarray(value_of(x)) for x in inputs))

    def cotangent(result: Array, gradient: Tensor) -> Any:
        if not jnp.issubdtype(result.dtype, jnp.inexact):
            return jax.custom_derivatives.zero_from_primal(result)
        return jnp.conj(value_of(gradient)).astype(result.dtype)  # JAX's convention is the conjugate of PyTorch's

    arrays = vjp([cotangent(*pair) for pair in zip(results, gradients, strict=True)])
    pairs = zip(arrays, inputs, strict=True)
    return [traced(jnp.conj(array), x.dtype) if is_differentiable(x) else None for array, x in pairs]


def apply_to_arrays(
    function: ArrayFunction, inputs: Sequence[Tensor], dtype_of: Callable[[Array], torch.dtype]
) -> Sequence[Tensor]:
    """Apply a JAX function to traced tensors. Autograd, if it is recording, takes it for one operator."""
    return _ArrayCall.apply(function, dtype_of, *inputs)


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _ArrayCall(torch.autograd.Function):
    """A JAX function as a node of autograd's graph. Its `backward` runs the function again, under `jax.vjp`."""

    @staticmethod
    def forward(ctx: Any, function: ArrayFunction, dtype_of: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        arrays = function(*map(value_of, inputs))
        return tuple(traced(array.astype(jax_dtype(dtype_of(array))), dtype_of(array)) for array in arrays)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("A recurrent layer or a JAX function cannot be differentiated twice")
        return None, None, *pull_back(ctx.function, ctx.saved_tensors, gradients)
