"""Lowerings of matmuls, convolutions, norms and FFTs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.typing import DTypeLike

from ...kernels.arrays import precision_for
from ..tensor import jax_dtype
from .table import aten, lowers, per_axis, widen

lowers(aten.matmul, aten.mm.default, aten.bmm.default)(lambda x, y: jnp.matmul(x, y, precision=precision_for(x.dtype)))


def _accumulator_dtype(x: Array) -> DTypeLike | None:
    """The type of a matmul's result before its bias is added, or None for that of `x`.

    PyTorch adds a bias before it rounds. Language models, traced in 32 bits, round first, for small all-reduces.
    """
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4
    return jnp.float32 if narrow and jax_dtype(torch.float64) == jnp.float64 else None


@lowers(aten.linear)
def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    accumulator = None if bias is None else _accumulator_dtype(x)
    out = jnp.tensordot(x, weight, (-1, -1), precision=precision_for(x.dtype), preferred_element_type=accumulator)
    return out if bias is None else out + bias


@lowers(aten.addmm.default)
def _addmm(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    out = jnp.matmul(x, y, precision=precision_for(x.dtype), preferred_element_type=_accumulator_dtype(x))
    if jnp.issubdtype(x.dtype, jnp.integer):
        beta = int(beta)
        alpha = int(alpha)
    if alpha != 1:
        out = out * alpha
    if beta == 0:
        return out
    return out + (bias if beta == 1 else bias * beta)


@lowers(aten.layer_norm)
def _layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    _: bool = True,
) -> Array:
    axes = tuple(range(-len(shape), 0))
    centred = widen(x) - widen(x).mean(axes, keepdims=True)
    normed = centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


@lowers(aten.convolution.default)
def _convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    out = convolve(x, weight, options, _accumulator_dtype(x))
    return out if bias is None else out + jnp.expand_dims(bias, (0, *range(2, x.ndim)))


def convolve(x: Array, weight: Array, options: Sequence[Any], accumulator: DTypeLike | None = None) -> Array:
    """`aten.convolution` without its bias."""
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(each, rank) for each in (stride, padding, dilation, output_padding)
    )
    widths = [(width, width) for width in padding]
    input_dilation = None
    if transposed:  # an ordinary convolution of the dilated input, with the kernel reversed
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, x.ndim))
        widths = []
        for step, size, width, extra in zip(dilation, weight.shape[2:], padding, output_padding, strict=True):
            low = step * (size - 1) - width
            widths.append((low, low + extra))
        input_dilation = stride
        stride = (1,) * rank
    return lax.conv_general_dilated(
        x,
        weight,
        stride,
        widths,
        input_dilation,
        dilation,
        feature_group_count=groups,
        preferred_element_type=accumulator,
    )


@lowers(aten._fft_c2r.default)
def _inverse_real_fft(x: Array, dims: Sequence[int], normalization: int, last: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last]
    norm = ("forward", "ortho", "backward")[normalization]
    return jnp.fft.irfftn(x, sizes, dims, norm)
