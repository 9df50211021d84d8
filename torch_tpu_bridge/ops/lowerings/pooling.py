"""Pooling and antialiased resizing, over the last axes of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .table import aten, lowers, per_axis, widen


class _Window(NamedTuple):
    """Along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def outputs(self) -> int:
        """With `ceil_mode` a last window may hang over the end, but it cannot start in the padding."""
        count = (self.length + 2 * self.padding - self.reach + self.ceil_mode * (self.stride - 1)) // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= self.length + self.padding)

    def places(self) -> Array:
        return jnp.arange(self.outputs)[:, None] * self.stride - self.padding + jnp.arange(self.size) * self.dilation


def _windows(x: Array, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[_Window]:
    options = (per_axis(each, rank) for each in (size, stride or size, padding, dilation))
    return [_Window(*numbers, ceil) for numbers in zip(x.shape[-rank:], *options, strict=True)]  # type: ignore[call-arg]


def _slide(x: Array, start: Any, combine: Callable[..., Array], windows: Sequence[_Window]) -> Array:
    windows = [*(_Window(length, 1, 1, 0, 1, False) for length in x.shape[: -len(windows)]), *windows]
    widths = [(w.padding, max((w.outputs - 1) * w.stride + w.reach - w.length - w.padding, 0)) for w in windows]
    _, sizes, strides, _, dilations, _ = zip(*windows, strict=True)
    return lax.reduce_window(x, np.array(start, x.dtype), combine, sizes, strides, widths, window_dilation=dilations)


def _lowest(x: Array) -> Any:
    return -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min


def _max_at(x: Array, places: Sequence[Array]) -> tuple[Array, Array]:
    """The first largest entry and its flat index. `places` has, for each axis, the entries of each window."""
    plane = x.shape[-len(places) :]
    index = jnp.broadcast_to(jnp.arange(math.prod(plane), dtype="int32").reshape(plane), x.shape)
    for axis, where in zip(range(x.ndim - 1, -1, -1), reversed(places), strict=False):
        x, index = (jnp.take(each, where, axis) for each in (x, index))
        best = jnp.argmax(x, axis + 1, keepdims=True)
        x, index = (jnp.take_along_axis(each, best, axis + 1).squeeze(axis + 1) for each in (x, index))
    return x, index


def _max_pool(
    rank: int, x: Array, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Array, Array]:
    def inside(window: _Window) -> Array:
        """Each place in the padding is replaced by the window's first that is not."""
        places = window.places()
        first = jnp.where(places < 0, window.length - 1, places).min(1, keepdims=True)
        return jnp.where((places < 0) | (places >= window.length), first, places)

    windows = _windows(x, rank, size, stride, padding, dilation, ceil_mode)
    return _slide(x, _lowest(x), lax.max, windows), _max_at(x, [inside(window) for window in windows])[1]


def _avg_pool(
    rank: int,
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    windows, counts = _windows(x, rank, size, stride, padding, 1, ceil_mode), jnp.ones((), x.dtype)
    for window in windows:
        places, margin = window.places(), window.padding * count_include_pad
        counts = counts[..., None] * ((places >= -margin) & (places < window.length + margin)).sum(1, x.dtype)
    total = _slide(x, 0, lax.add, windows)
    return lax.div(total, jnp.full(total.shape, divisor_override or counts, x.dtype))


def _adaptive(length: int, count: int) -> tuple[Array, Array]:
    """The entries of each window, with the last repeated to fill a row, and which of them are no repeats."""
    starts, ends = jnp.arange(count)[:, None] * length // count, -(-jnp.arange(1, count + 1)[:, None] * length // count)
    places = starts + jnp.arange(length // count + 2 * (length % count > 0))
    return jnp.minimum(places, ends - 1), places < ends


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_avg_pool(x: Array, counts: Sequence[int]) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        places, real = _adaptive(x.shape[axis], count)
        x = jnp.take(widen(x), places, axis).mean(axis + 1, where=jnp.expand_dims(real, range(2, x.ndim - axis + 1)))
    return x


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(x: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    return _max_at(x, [_adaptive(*pair)[0] for pair in zip(x.shape[-len(counts) :], counts, strict=True)])


def _resize(kernel: Callable[[Array], Array], x: Array, sizes: Sequence[int], corners: bool, *scales: Any) -> Array:
    """The kernel is stretched when shrinking, so that every input counts."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError("the CPU resizes integers in fixed point")
    for axis, size, scale in zip((2, 3), sizes, (*scales, None, None), strict=False):
        length = x.shape[axis]
        step = (length - 1) / max(size - 1, 1) * (size > 1) if corners else 1 / scale if scale else length / size
        distances = (
            jnp.arange(length, dtype="float32") + 0.5 - step * (jnp.arange(size, dtype="float32")[:, None] + 0.5)
        )
        weights = kernel(jnp.abs(distances) / max(step, 1))
        x = jnp.moveaxis(jnp.tensordot(weights / weights.sum(1, keepdims=True), widen(x), (1, axis)), 0, axis)
    return x


def _cubic(d: Array) -> Array:
    """Keys's kernel with a = -1/2."""
    return jnp.where(d < 1, (1.5 * d - 2.5) * d * d + 1, jnp.where(d < 2, -0.5 * (d - 1) * (d - 2) ** 2, 0))


lowers(aten.max_pool2d_with_indices)(partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices)(partial(_max_pool, 3))
lowers(aten.avg_pool2d)(partial(_avg_pool, 2))
lowers(aten.avg_pool3d)(partial(_avg_pool, 3))
lowers(aten._upsample_bilinear2d_aa.default)(partial(_resize, lambda d: jnp.maximum(1 - d, 0)))
lowers(aten._upsample_bicubic2d_aa.default)(partial(_resize, _cubic))
