"""Lowerings of the operators that make, copy and view tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.typing import ArrayLike

from ..tensor import jax_dtype
from .table import aten, lowers


def _filled(size: Sequence[int], value: ArrayLike, dtype: torch.dtype | None) -> Array:
    return jnp.full(size, value, jax_dtype(dtype) if dtype else None)


lowers(aten.alias, aten.detach, aten.clone, aten._to_copy, aten._conj, aten._neg_view)(lambda x, **_: x)
lowers(aten.lift_fresh, aten.lift_fresh_copy)(lambda x: x)
lowers(aten.copy.default)(lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape))
lowers(aten.view.default, aten._unsafe_view)(jnp.reshape)
lowers(aten.empty, aten.zeros, aten.empty_strided, aten.empty_permuted, aten._efficientzerotensor)(
    lambda size, *_, dtype=None, **__: _filled(size, 0, dtype)
)
lowers(aten.ones)(lambda size, dtype=None, **_: _filled(size, 1, dtype))
lowers(aten.full)(lambda size, value, dtype=None, **_: _filled(size, value, dtype))
lowers(aten.scalar_tensor)(lambda value, dtype=None, **_: _filled((), value, dtype))
lowers(aten.empty_like, aten.zeros_like)(lambda x, **_: jnp.zeros_like(x))
lowers(aten.full_like)(
    lambda x, value, dtype=None, **_: jnp.full(x.shape, value, jax_dtype(dtype) if dtype else x.dtype)
)
lowers(aten.zero)(jnp.zeros_like)
lowers(aten.fill)(jnp.full_like)
lowers(aten.tril)(jnp.tril)
lowers(aten.triu)(jnp.triu)


@lowers(aten.arange)
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Array:
    """`aten.arange`, as an iota wherever that is exact, so that traces at different lengths differ only in numbers."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    integral = all(isinstance(bound, int) for bound in bounds) or dtype == torch.int64
    count = max(math.ceil((end - start) / step), 0)
    held_as = jax_dtype(torch.int64 if integral else torch.float64)
    if not integral and np.asarray(step, held_as).item() != step:  # PyTorch rounds only the results to 32 bits
        return jnp.asarray(np.arange(count) * step + start, held_as)
    steps = lax.iota(held_as, count)
    return steps if len(bounds) == 1 else steps * step + start


@lowers(aten.view.dtype)
def _reinterpret(x: Array, dtype: torch.dtype) -> Array:
    if jax_dtype(dtype).itemsize != dtype.itemsize:
        raise NotImplementedError(f"{dtype} is held in 32 bits")
    return x.view(jax_dtype(dtype))


@lowers(aten.squeeze)
def _squeeze(x: Array, dims: int | Sequence[int] | None = None) -> Array:
    if dims is None:
        dims = range(x.ndim)
    axes = [dims] if isinstance(dims, int) else dims
    return lax.squeeze(x, [axis for axis in axes if x.ndim and x.shape[axis] == 1])


@lowers(aten.slice.Tensor)
def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@lowers(aten.select.int)
def _select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@lowers(aten.unbind.int)
def _unbind(x: Array, dim: int = 0) -> list[Array]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@lowers(aten.split_with_sizes.default)
def _split_with_sizes(x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return [_slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@lowers(aten.split.Tensor)
def _split(x: Array, size: int, dim: int = 0) -> list[Array]:
    return [_slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@lowers(aten.unfold.default)
def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    count = (x.shape[dim] - size) // step + 1
    indices = jnp.arange(count)[:, None] * step + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, indices, dim, mode="clip"), dim % x.ndim + 1, -1)
