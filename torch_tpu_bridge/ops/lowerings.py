"""Which JAX function computes each ATen operator: torchax's, unless it has none or means something else.

A lowering gets arrays for tensors. The dispatcher promotes the inputs of pointwise operators and casts every result.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from ..compat import import_torchax
from ..kernels.paged import precision_for
from .tensor import jax_dtype

aten: Any = torch.ops.aten
type Lowering = Callable[..., Any]

_OURS: dict[Any, Lowering] = {}
_TORCHAX = import_torchax().ops.ops_registry.all_aten_ops
# torchax reads these as if every tensor were contiguous and owned its storage.
_DISTRUSTED = aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter


def own_lowering(op: Any) -> Lowering | None:
    return _OURS.get(op) or _OURS.get(op.overloadpacket)


def torchax_lowering(op: Any) -> Lowering | None:
    entry = _TORCHAX.get(op) or _TORCHAX.get(op.overloadpacket)
    usable = entry and entry.is_jax_function and not entry.needs_env and op.overloadpacket not in _DISTRUSTED
    return entry.func if usable else None


def _lowers(*ops: Any) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def _widen(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _filled(size: Sequence[int], value: Any, dtype: torch.dtype | None) -> Array:
    return jnp.full(size, value, jax_dtype(dtype) if dtype else None)


_lowers(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.lift_fresh, aten.lift_fresh_copy)(lambda x, **_: x)
_lowers(aten.copy.default)(lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape))
_lowers(aten.view.default, aten._unsafe_view)(jnp.reshape)
_lowers(aten.view.dtype)(lambda x, dtype: x.view(jax_dtype(dtype)))
_lowers(aten.empty, aten.zeros)(lambda size, dtype=None, **_: _filled(size, 0, dtype))
_lowers(aten.ones)(lambda size, dtype=None, **_: _filled(size, 1, dtype))
_lowers(aten.full)(lambda size, value, dtype=None, **_: _filled(size, value, dtype))
_lowers(aten.scalar_tensor)(lambda value, dtype=None, **_: _filled((), value, dtype))
_lowers(aten.zero)(jnp.zeros_like)
_lowers(aten.fill)(jnp.full_like)
_lowers(aten.masked_fill)(lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x))
_lowers(aten.add.Tensor, aten.add.Scalar)(lambda x, y, alpha=1: jnp.add(x, y if alpha == 1 else y * alpha))
_lowers(aten.sub.Tensor, aten.sub.Scalar)(lambda x, y, alpha=1: jnp.subtract(x, y if alpha == 1 else y * alpha))
_lowers(aten.pow)(lambda x, y: jnp.power(x, int(y) if isinstance(y, float) and y.is_integer() else y))
_lowers(aten.gelu)(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"))
_lowers(aten.matmul, aten.mm.default, aten.bmm.default)(lambda x, y: jnp.matmul(x, y, precision=precision_for(x.dtype)))


@_lowers(aten.arange)
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Array:
    """Always from an iota, so that traces at different lengths differ only in numbers."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(isinstance(bound, int) for bound in bounds) or dtype == torch.int64
    steps = lax.iota(jax_dtype(torch.int64 if whole else torch.float64), max(math.ceil((end - start) / step), 0))
    return steps if len(bounds) == 1 else steps * step + start


@_lowers(aten.linear)
def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.tensordot(x, weight, (-1, -1), precision=precision_for(x.dtype))
    return product if bias is None else product + bias


@_lowers(aten.addmm.default)
def _addmm(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = jnp.matmul(x, y, precision=precision_for(x.dtype))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@_lowers(aten.embedding)
def _embedding(table: Array, ids: Array, *_: Any) -> Array:
    """The other arguments bear on gradients only. An id out of range, an error in PyTorch, gives NaN."""
    numbers = lax.GatherDimensionNumbers(offset_dims=(ids.ndim,), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(table, jnp.expand_dims(ids, -1), numbers, (1, table.shape[1]), mode="fill")


@_lowers(aten.layer_norm)
def _layer_norm(
    x: Array, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Array:
    axes = tuple(range(-len(shape), 0))
    centred = _widen(x) - _widen(x).mean(axes, keepdims=True)
    normed = centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


@_lowers(aten.slice.Tensor)
def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@_lowers(aten.select.int)
def _select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@_lowers(aten.unbind.int)
def _unbind(x: Array, dim: int = 0) -> list[Array]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@_lowers(aten.split_with_sizes.default)
def _split_with_sizes(x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return [_slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@_lowers(aten.split.Tensor)
def _split(x: Array, size: int, dim: int = 0) -> list[Array]:
    return [_slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@_lowers(aten.topk.default)
def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> tuple[Array, Array]:
    flip = (lambda y: y) if largest else jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    values, indices = lax.top_k(flip(x), k, axis=dim % x.ndim)
    return flip(values), indices


def _within(x: Any, index: Array, dim: int | None) -> Array:
    """PyTorch lets an index be shorter than what it goes with, where JAX would broadcast."""
    return lax.slice(x, [0] * x.ndim, [x.shape[axis] if axis == dim else size for axis, size in enumerate(index.shape)])


@_lowers(aten.gather.default)
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return jnp.take_along_axis(_within(x, index, dim % x.ndim), index, dim, mode="fill")


@_lowers(aten.scatter.src, aten.scatter.value)
def _scatter(x: Array, dim: int, index: Array, source: Any) -> Array:
    """Along one axis with the others as batch axes, which lets the passes see that those are independent."""
    dim %= x.ndim
    others = tuple(axis for axis in range(x.ndim) if axis != dim)
    numbers = lax.ScatterDimensionNumbers((), (dim,), (dim,), others, others)
    updates = _within(source, index, None) if np.ndim(source) else jnp.full(index.shape, source, x.dtype)
    part = lax.scatter(_within(x, index, dim), jnp.expand_dims(index, -1), updates, numbers)
    return part if part.shape == x.shape else lax.dynamic_update_slice(x, part, [0] * x.ndim)


@_lowers(aten.index.Tensor)
def _index(x: Array, indices: Sequence[Any]) -> Array:
    """By default JAX would clamp an index that is out of range."""
    return _at(x, indices).get(mode="fill")


def _at(x: Array, indices: Sequence[Any]) -> Any:
    return jnp.asarray(x).at[tuple(slice(None) if index is None else index for index in indices)]


@_lowers(aten.index_put.default)
def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    first = indices[0]
    if len(indices) == 1 and first.dtype == bool and np.size(values) == 1:  # `x[mask] = value` needs no scatter
        mask = jnp.expand_dims(first, range(first.ndim, x.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    return _at(x, indices).add(values) if accumulate else _at(x, indices).set(values)
