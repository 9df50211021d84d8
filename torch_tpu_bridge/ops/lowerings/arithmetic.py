"""Lowerings of pointwise operators, reductions and sorts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .table import aten, lowers

type _Axes = int | Sequence[int] | None

lowers(aten.masked_fill)(lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x))
lowers(aten.add.Tensor, aten.add.Scalar)(lambda x, y, alpha=1: jnp.add(x, y if alpha == 1 else y * alpha))
lowers(aten.sub.Tensor, aten.sub.Scalar)(lambda x, y, alpha=1: jnp.subtract(x, y if alpha == 1 else y * alpha))
lowers(aten.mul.Tensor, aten.mul.Scalar)(jnp.multiply)
lowers(aten.neg)(jnp.negative)
lowers(aten.fmod)(jnp.fmod)
lowers(aten.lgamma)(lax.lgamma)
lowers(aten.complex)(lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)))
lowers(aten.angle)(lambda x: jnp.angle(x) if jnp.iscomplexobj(x) else jnp.where(x != x, x, (x < 0) * np.pi))
lowers(aten.sign)(lambda x: x if x.dtype == bool else jnp.where(x != x, 0, jnp.sign(x)))
lowers(aten.digamma)(lambda x: jnp.where(x == 0, jnp.copysign(np.inf, -x), lax.digamma(x)))
lowers(aten.special_log_ndtr)(jax.scipy.special.log_ndtr)
lowers(aten.gelu)(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"))


@lowers(aten.pow)
def _pow(x: ArrayLike, y: Any) -> Array:
    if isinstance(y, np.floating | np.integer) and float(y).is_integer() and abs(y) < 2**31:
        return jnp.power(x, int(y))
    if not jnp.issubdtype(y.dtype, jnp.signedinteger):
        return jnp.power(x, y)
    # JAX reads only an exponent's low six bits. Past them, and below zero, only 0, 1 and -1 do not overflow or vanish.
    vanishes = (y < 0) & (jnp.abs(x) != 1)
    exponent = jnp.where(y > 63, 62 + y % 2, jnp.abs(y))
    return jnp.where(vanishes, 0, jnp.power(x, exponent))


def _quotient(x: Array, y: Array) -> Array:
    """`x / y`, with the divisor hidden from XLA.

    XLA multiplies by the reciprocal of a divisor that it can see is uniform, so that 41 / 41 falls short of 1.
    """
    return jnp.true_divide(x, jnp.where(x != x, x, y))


@lowers(aten.div)
def _div(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return _quotient(x, y)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.floor_divide(x, y) if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(x, y))
    if rounding_mode == "floor":
        return jnp.where(y == 0, jnp.true_divide(x, y), jnp.floor_divide(x, y))
    return jnp.trunc(_quotient(x, y))


lowers(aten.floor_divide)(partial(_div, rounding_mode="floor"))


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    """Give a JAX reduction PyTorch's arguments. No axes means all of them, and a tensor with none takes 0 or -1."""

    def reduce(x: Array, dim: _Axes = None, keepdim: bool = False, dtype: object = None, **options: Any) -> Array:
        axes = None if dim == [] or not x.ndim else dim
        return function(x, axes, keepdims=keepdim, **options)

    return reduce


lowers(aten.sum)(_reduction(jnp.sum))
lowers(aten.prod)(_reduction(jnp.prod))
lowers(aten.mean)(_reduction(jnp.mean))
lowers(aten.amax)(_reduction(jnp.max))
lowers(aten.amin)(_reduction(jnp.min))
lowers(aten.any)(lambda x, dim=None, keepdim=False: jnp.any(x, dim if x.ndim else None, keepdims=keepdim))
lowers(aten.all)(lambda x, dim=None, keepdim=False: jnp.all(x, dim if x.ndim else None, keepdims=keepdim))


@lowers(aten.var.correction)
@_reduction
def _var(x: Array, axes: _Axes, keepdims: bool, correction: float | None = None) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    squares = jnp.square(jnp.abs(x - x.mean(axes, keepdims=True))).sum(axes, keepdims=keepdims)
    count = x.size // max(squares.size, 1)
    degrees_of_freedom = count - (1 if correction is None else correction)
    return squares / max(degrees_of_freedom, 0)


def _cumulative(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim, dtype=None: function(x, dim % x.ndim) if x.ndim else x


lowers(aten.cumsum)(_cumulative(jnp.cumsum))
lowers(aten.cumprod)(_cumulative(jnp.cumprod))
lowers(aten.logcumsumexp)(_cumulative(lax.cumlogsumexp))


def _cumulative_extreme(function: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    """The values and indices of `cummax` or `cummin`. Of equal entries, the last gives the index."""
    if not x.ndim:
        return x, jnp.zeros((), int)
    dim %= x.ndim
    values = function(x.astype(jnp.int8) if x.dtype == bool else x, dim)
    is_extreme = (x == values) | (x != x)
    indices = jnp.where(is_extreme, lax.broadcasted_iota("int32", x.shape, dim), 0)
    return values, lax.cummax(indices, dim)


lowers(aten.cummax)(partial(_cumulative_extreme, lax.cummax))
lowers(aten.cummin)(partial(_cumulative_extreme, lax.cummin))


@lowers(aten.sort)
def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    """`aten.sort`, which is always stable here, as on the CPU."""
    if not x.ndim:
        return x, jnp.zeros((), int)
    return jnp.sort(x, dim, descending=descending), jnp.argsort(x, dim, stable=True, descending=descending)


@lowers(aten.topk.default)
def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> tuple[Array, Array]:
    if not x.ndim:
        return x, jnp.zeros((), int)
    if largest:
        values, indices = lax.top_k(x, k, axis=dim % x.ndim)
        return values, indices
    reverse_order = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    values, indices = lax.top_k(reverse_order(x), k, axis=dim % x.ndim)
    return reverse_order(values), indices


@lowers(aten.searchsorted)
def _searchsorted(
    edges: Array, x: ArrayLike, right: bool = False, side: str | None = None, sorter: Array | None = None, **_: Any
) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    search: Callable[..., Array] = partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _axis in range(edges.ndim - 1):
        search = jax.vmap(search)
    return search(edges, x)
