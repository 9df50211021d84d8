"""The placement of a weight on the mesh. Each device is sent its own shard and nothing else."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from ..kernels.arrays import LANES, round_up
from ..kernels.padded import PaddedTable
from .layout import Layout, partition_spec


@dataclass(frozen=True)
class Placement:
    """Where a weight goes: its mesh and layout.

    `shape` is the weight's own. The array on the mesh is the devices' shards laid end to end, and may be longer.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Layout | None
    mesh: Mesh

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        """The shape, dtype and sharding of the array on the mesh."""
        shape = list(self.shape)
        if self.layout:
            shape[self.layout.axis] = self.layout.index.size
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=NamedSharding(self.mesh, partition_spec(self.layout)))

    @property
    def arrival(self) -> NamedSharding:
        """The sharding in which `put` takes a JAX array: its own if the devices divide the axis in order."""
        is_even = self.layout and np.array_equal(self.layout.index.ravel(), np.arange(self.shape[self.layout.axis]))
        return NamedSharding(self.mesh, partition_spec(self.layout if is_even else None))

    def put(self, array: np.ndarray | Array) -> Array:
        """Copy `array` to the devices. It returns once they have their shards, so that the host's copy can go."""
        if isinstance(array, Array):
            return _lay_out(self, array)

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            if self.layout is None:
                return array.copy()  # a CPU device would keep the original, and with it a mapped file
            assert index is not None
            entries = self.layout.index.ravel()[index[self.layout.axis]]
            return array.take(entries, self.layout.axis)

        abstract = self.abstract
        return jax.make_array_from_callback(abstract.shape, abstract.sharding, shard).block_until_ready()


@dataclass(frozen=True)
class TablePlacement:
    """The placement of a `PaddedTable`. `plain` is how it would lie without its padding."""

    plain: Placement

    @property
    def abstract(self) -> Any:
        return PaddedTable(self._padded.abstract, self.plain.shape[1])  # type: ignore[arg-type]

    def put(self, array: np.ndarray | Array) -> PaddedTable:
        width = self.plain.shape[1]
        pad: Any = jnp.pad if isinstance(array, Array) else np.pad
        return PaddedTable(self._padded.put(pad(array, [(0, 0), (0, -width % LANES)])), width)

    @property
    def _padded(self) -> Placement:
        rows, width = self.plain.shape
        return replace(self.plain, shape=(rows, round_up(width, LANES)))


@partial(jax.jit, static_argnums=0)
def _lay_out(placement: Placement, array: Array) -> Array:
    """An array in the placement's layout. It is a copy, since the array's owner may donate it later."""
    layout = placement.layout
    if layout and placement.arrival.is_fully_replicated:
        array = array.take(layout.index.ravel(), layout.axis)
    return jax.lax.with_sharding_constraint(jnp.copy(array), placement.abstract.sharding)
