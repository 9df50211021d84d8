"""Lowerings of pooling and antialiased resizing, over the last axes of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...kernels.arrays import ceil_div
from .table import aten, lowers, per_axis, widen

type _PerAxis = int | Sequence[int]


class _Window(NamedTuple):
    """A pooling window along one axis, which has `length` entries."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def extent(self) -> int:
        """How many entries the dilated window spans."""
        return self.dilation * (self.size - 1) + 1

    @property
    def outputs(self) -> int:
        """The number of windows. With `ceil_mode` the last may hang over the end, but cannot start in the padding."""
        slack = self.length + 2 * self.padding - self.extent
        if not self.ceil_mode:
            return slack // self.stride + 1
        count = ceil_div(slack, self.stride) + 1
        starts_in_padding = (count - 1) * self.stride >= self.length + self.padding
        return count - 1 if starts_in_padding else count

    @property
    def pad_widths(self) -> tuple[int, int]:
        """The padding before and after the axis that gives `outputs` windows."""
        after = (self.outputs - 1) * self.stride + self.extent - self.length - self.padding
        return self.padding, max(after, 0)

    def indices(self) -> Array:
        """A row for each window, with the indices of its entries. Those in the padding are out of range."""
        starts = jnp.arange(self.outputs)[:, None] * self.stride - self.padding
        return starts + jnp.arange(self.size) * self.dilation


def _windows(
    x: Array, rank: int, size: _PerAxis, stride: _PerAxis, padding: _PerAxis, dilation: _PerAxis, ceil: bool
) -> list[_Window]:
    """The window along each of the last `rank` axes."""
    options = (per_axis(each, rank) for each in (size, stride or size, padding, dilation))
    return [_Window._make((*numbers, ceil)) for numbers in zip(x.shape[-rank:], *options, strict=True)]


def _reduce_windows(x: Array, initial: float, combine: Callable[..., Array], windows: Sequence[_Window]) -> Array:
    batch = [_Window(length, 1, 1, 0, 1, False) for length in x.shape[: -len(windows)]]
    windows = [*batch, *windows]
    return lax.reduce_window(
        x,
        np.array(initial, x.dtype),
        combine,
        [window.size for window in windows],
        [window.stride for window in windows],
        [window.pad_widths for window in windows],
        window_dilation=[window.dilation for window in windows],
    )


def _lowest(x: Array) -> float:
    return -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min


def _max_at(x: Array, indices: Sequence[Array]) -> tuple[Array, Array]:
    """The first largest entry and its flat index. `indices` has, for each axis, the entries of each window."""
    plane = x.shape[-len(indices) :]
    index = jnp.broadcast_to(jnp.arange(math.prod(plane), dtype="int32").reshape(plane), x.shape)
    for axis, where in zip(range(x.ndim - 1, -1, -1), reversed(indices), strict=False):
        x, index = (jnp.take(each, where, axis) for each in (x, index))
        best = jnp.argmax(x, axis + 1, keepdims=True)
        x, index = (jnp.take_along_axis(each, best, axis + 1).squeeze(axis + 1) for each in (x, index))
    return x, index


def _max_pool(
    rank: int,
    x: Array,
    size: _PerAxis,
    stride: _PerAxis = (),
    padding: _PerAxis = 0,
    dilation: _PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    def inside(window: _Window) -> Array:
        """`indices`, with each one in the padding replaced by the window's first that is not."""
        indices = window.indices()
        first = jnp.where(indices < 0, window.length - 1, indices).min(1, keepdims=True)
        return jnp.where((indices < 0) | (indices >= window.length), first, indices)

    windows = _windows(x, rank, size, stride, padding, dilation, ceil_mode)
    values = _reduce_windows(x, _lowest(x), lax.max, windows)
    _, argmax = _max_at(x, [inside(window) for window in windows])
    return values, argmax


def _avg_pool(
    rank: int,
    x: Array,
    size: _PerAxis,
    stride: _PerAxis = (),
    padding: _PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    windows = _windows(x, rank, size, stride, padding, 1, ceil_mode)
    counts = jnp.ones((), x.dtype)
    for window in windows:
        indices = window.indices()
        margin = window.padding if count_include_pad else 0
        counted = (indices >= -margin) & (indices < window.length + margin)
        counts = counts[..., None] * counted.sum(1, x.dtype)
    total = _reduce_windows(x, 0, lax.add, windows)
    return lax.div(total, jnp.full(total.shape, divisor_override or counts, x.dtype))


def _adaptive_windows(length: int, count: int) -> tuple[Array, Array]:
    """The entries of each window, with the last repeated to fill a row, and which of them are no repeats."""
    starts = jnp.arange(count)[:, None] * length // count
    ends = ceil_div(jnp.arange(1, count + 1)[:, None] * length, count)
    indices = starts + jnp.arange(length // count + 2 * (length % count > 0))
    return jnp.minimum(indices, ends - 1), indices < ends


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_avg_pool(x: Array, counts: Sequence[int]) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        indices, real = _adaptive_windows(x.shape[axis], count)
        real = jnp.expand_dims(real, range(2, x.ndim - axis + 1))
        x = jnp.take(widen(x), indices, axis).mean(axis + 1, where=real)
    return x


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(x: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    return _max_at(x, [_adaptive_windows(*pair)[0] for pair in zip(x.shape[-len(counts) :], counts, strict=True)])


def _resize(
    kernel: Callable[[Array], Array], x: Array, sizes: Sequence[int], corners: bool, *scales: float | None
) -> Array:
    """Resize height and width with antialiasing: the kernel is stretched when shrinking, so every input counts."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError("the CPU resizes integers in fixed point")
    for axis, size, scale in zip((2, 3), sizes, (*scales, None, None), strict=False):
        length = x.shape[axis]
        if corners:
            step = (length - 1) / (size - 1) if size > 1 else 0.0
        elif scale:
            step = 1 / scale
        else:
            step = length / size
        input_centres = jnp.arange(length, dtype="float32") + 0.5
        output_centres = step * (jnp.arange(size, dtype="float32")[:, None] + 0.5)
        weights = kernel(jnp.abs(input_centres - output_centres) / max(step, 1))
        weights /= weights.sum(1, keepdims=True)
        x = jnp.moveaxis(jnp.tensordot(weights, widen(x), (1, axis)), 0, axis)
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
