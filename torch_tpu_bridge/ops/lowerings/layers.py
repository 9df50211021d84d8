"""Matrix products, convolutions, norms and transforms."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from ...kernels.arrays import precision_for
from ..tensor import jax_dtype
from .table import aten, lowers, per_axis, widen

lowers(aten.matmul, aten.mm.default, aten.bmm.default)(lambda x, y: jnp.matmul(x, y, precision=precision_for(x.dtype)))


def _sum_type(x: Array) -> Any:
    """PyTorch adds a bias before it rounds. Language models, traced in 32 bits, round first, for small all-reduces."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4
    return jnp.float32 if narrow and jax_dtype(torch.float64) == jnp.float64 else None


@lowers(aten.linear)
def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    total = None if bias is None else _sum_type(x)
    product = jnp.tensordot(x, weight, (-1, -1), precision=precision_for(x.dtype), preferred_element_type=total)
    return product if bias is None else product + bias


@lowers(aten.addmm.default)
def _addmm(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = jnp.matmul(x, y, precision=precision_for(x.dtype), preferred_element_type=_sum_type(x))
    if jnp.issubdtype(x.dtype, jnp.integer):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@lowers(aten.layer_norm)
def _layer_norm(
    x: Array, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Array:
    axes = tuple(range(-len(shape), 0))
    centred = widen(x) - widen(x).mean(axes, keepdims=True)
    normed = centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


@lowers(aten.convolution.default)
def _convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, extra, groups = options
    rank, total = x.ndim - 2, _sum_type(x)
    stride, padding, dilation, extra = (per_axis(each, rank) for each in (stride, padding, dilation, extra))
    widths, spread = [(width, width) for width in padding], None
    if transposed:  # an ordinary convolution of the input, spread out, with the kernel reversed
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, x.ndim))
        reach = [
            step * (size - 1) - width for step, size, width in zip(dilation, weight.shape[2:], padding, strict=True)
        ]
        widths, spread, stride = (
            [(low, low + more) for low, more in zip(reach, extra, strict=True)],
            stride,
            (1,) * rank,
        )
    out = lax.conv_general_dilated(
        x, weight, stride, widths, spread, dilation, feature_group_count=groups, preferred_element_type=total
    )
    return out if bias is None else out + jnp.expand_dims(bias, (0, *range(2, x.ndim)))


@lowers(aten._fft_c2r.default)
def _inverse_real_fft(x: Array, dims: Sequence[int], normalization: int, last: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last]
    return jnp.fft.irfftn(x, sizes, dims, ("forward", "ortho", "backward")[normalization])
