"""How the dense route's pages hold a token's entry: as one row, of which each device has whole lanes.

A TPU stores an array with a narrow last axis transposed, and would copy all of a cache to gather from it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...compiler.weight_sharding import dividing
from ...kernels.arrays import LANES, pad_axis, round_up


class PageLayout(NamedTuple):
    """The row for entries of `shape`, partitioned along `axis` into `shares`. Two axes come before each entry."""

    shape: tuple[int, ...]
    axis: int
    shares: int

    @staticmethod
    def of(shape: tuple[int, ...], devices: int) -> "PageLayout":
        layout = dividing(shape, devices, range(len(shape) - 1))
        return PageLayout(shape, layout.axis, devices) if layout else PageLayout(shape, 0, 1)

    @property
    def width(self) -> int:
        return round_up(math.prod(self.shape), LANES * self.shares)

    def pack(self, entries: Array) -> Array:
        shares = entries.reshape(*entries.shape[:2], *self.shape[: self.axis], self.shares, -1)
        shares = lax.collapse(jnp.moveaxis(shares, 2 + self.axis, 2), 3)
        return lax.collapse(pad_axis(shares, 3, self.width // self.shares), 2)

    def unpack(self, rows: Array) -> Array:
        shares = rows.reshape(*rows.shape[:2], self.shares, -1)[..., : math.prod(self.shape) // self.shares]
        shares = shares.reshape(*shares.shape[:3], *self.shape[: self.axis], -1)
        return jnp.moveaxis(shares, 2, 2 + self.axis).reshape(*rows.shape[:2], *self.shape)
