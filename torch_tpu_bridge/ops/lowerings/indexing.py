"""Lowerings of gathers, scatters and indexing by integers or masks.

An index out of range, an error in PyTorch, reads NaN and writes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...compat import constant_value
from ..memory import cast
from .table import aten, lowers, widen

lowers(aten.index_select)(lambda x, dim, index: jnp.take(x, index.ravel(), dim) if x.ndim else x)


@lowers(aten.embedding)
def _embedding(table: Array, ids: Array, *_: Any) -> Array:
    """An embedding lookup.

    The other arguments bear on gradients only. An id out of range, an error in PyTorch, gives NaN.
    """
    dimensions = lax.GatherDimensionNumbers(offset_dims=(ids.ndim,), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(table, jnp.expand_dims(ids, -1), dimensions, (1, table.shape[1]), mode="fill")


def _crop_to_index(x: Array, index: Array, dim: int | None) -> Array:
    """Crop `x` to the shape of `index`, but for `dim`. PyTorch lets an index be shorter, where JAX would broadcast."""
    limits = [x.shape[axis] if axis == dim else size for axis, size in enumerate(index.shape)]
    return lax.slice(x, [0] * x.ndim, limits)


@lowers(aten.gather.default)
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    x, indices = jnp.atleast_1d(x, index)
    x = _crop_to_index(x, indices, dim % x.ndim)
    return jnp.take_along_axis(x, indices, dim, mode="fill").reshape(index.shape)


_COMBINE: dict[str | None, Callable[..., Array]] = {
    None: lax.scatter,
    "amax": lax.scatter_max,
    "amin": lax.scatter_min,
    "add": lax.scatter_add,
    "sum": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "prod": lax.scatter_mul,
}


@lowers(aten.scatter)
def _scatter(x: Array, dim: int, index: Array, source: Any, reduce: str | None = None) -> Array:
    """A scatter along one axis, with the others as batch axes, so the passes see that those are independent."""
    if not index.size:
        return x
    if not x.ndim:
        return _scatter(x[None], 0, index, source, reduce)[0]
    if reduce and x.dtype == bool:
        return _scatter(x.astype(jnp.int32), dim, index, jnp.asarray(source, bool).astype(jnp.int32), reduce) != 0
    dim %= x.ndim
    index = jnp.atleast_1d(index)
    others = tuple(axis for axis in range(x.ndim) if axis != dim)
    dimensions = lax.ScatterDimensionNumbers((), (dim,), (dim,), others, others)
    updates = _crop_to_index(source, index, None) if np.ndim(source) else jnp.full(index.shape, source, x.dtype)
    part = _COMBINE[reduce](_crop_to_index(x, index, dim), jnp.expand_dims(index, -1), updates, dimensions)
    return part if part.shape == x.shape else lax.dynamic_update_slice(x, part, [0] * x.ndim)


@lowers(aten.scatter_reduce, aten.scatter_add)
def _scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduction: str = "sum", include_self: bool = True
) -> Array:
    floating = jnp.issubdtype(x.dtype, jnp.inexact)
    if floating:
        x, source = widen(x), widen(source)
    if not include_self:  # any of the values will do to start a maximum or minimum
        initial = {"sum": 0, "mean": 0, "prod": 1}.get(reduction, source)
        x = _scatter(x, dim, index, initial)
    if reduction != "mean":
        return _scatter(x, dim, index, source, reduction)
    counts = _scatter(jnp.full(x.shape, include_self, jnp.int32), dim, index, 1, "sum")
    counts = jnp.maximum(counts, 1)
    total = _scatter(x, dim, index, source, "sum")
    return total / counts if floating else total // counts


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (bool, jnp.uint8)


def _at(x: Array, indices: Sequence[Array | None]) -> Any:
    """`x.at[...]` for ATen's indices, in which None is a full slice. A mask must be a constant."""

    def as_jax_index(index: Array | None) -> Array | np.ndarray | slice:
        if index is None:
            return slice(None)
        if not _is_mask(index):
            return index
        known = constant_value(index)
        if known is None:
            raise NotImplementedError("a mask beside other indices selects a number of entries that is not known")
        return np.asarray(known, bool)

    return x.at[tuple(map(as_jax_index, indices))]


@lowers(aten.index.Tensor)
def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    """Advanced indexing. By default JAX would clamp an index that is out of range."""
    return _at(x, indices).get(mode="fill")


@lowers(aten.index_put.default)
def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    values = cast(values, x.dtype)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if len(axes) == 1 and _is_mask(indices[axes[0]]):
        axis = axes[0]
        return _put_by_mask(x, axis, indices[axis].astype(bool), values, accumulate)
    if accumulate and x.dtype == bool:
        return _at(x.astype(jnp.int32), indices).add(values.astype(jnp.int32)) != 0
    return _at(x, indices).add(values) if accumulate else _at(x, indices).set(values)


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool = False) -> Array:
    """Assign through a mask that begins at `axis`. The nth true entry takes the nth value, so all shapes are static."""
    rank = x.ndim - mask.ndim + 1
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    if not values.size:
        return x
    if values.shape[axis] == 1:
        values = values.reshape(*values.shape[:axis], *[1] * mask.ndim, *values.shape[axis + 1 :])
    else:
        values = jnp.take(values, jnp.cumsum(mask.ravel()).reshape(mask.shape) - 1, axis)
    mask = jnp.expand_dims(mask, (*range(axis), *range(axis + mask.ndim, x.ndim)))
    return jnp.where(mask, x + values if accumulate else values, x)


@lowers(aten.masked_scatter.default)
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    return _put_by_mask(x, 0, mask, source.ravel())


@lowers(aten.nonzero_static.default)
def _nonzero_static(x: Array, size: int, fill_value: int = -1) -> Array:
    return jnp.argwhere(x, size=size, fill_value=fill_value) if x.size else jnp.full((size, x.ndim), fill_value)
