"""Puts a weight on the mesh. Each device is sent its own part and nothing else."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from .layout import Layout, partition_spec


@dataclass(frozen=True)
class Placement:
    """`shape` is the weight's own. The array on the mesh is the devices' parts laid end to end."""

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Layout | None
    mesh: Mesh

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        shape = list(self.shape)
        if self.layout:
            shape[self.layout.axis] = self.layout.index.size
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=NamedSharding(self.mesh, partition_spec(self.layout)))

    def put(self, array: np.ndarray) -> Array:
        """Return once the devices have copies, so that the host's can go."""

        def part(where: Any) -> np.ndarray:
            if self.layout is None:
                return array.copy()  # a CPU device would keep the original, and with it a mapped file
            return array.take(self.layout.index.ravel()[where[self.layout.axis]], self.layout.axis)

        abstract = self.abstract
        return jax.make_array_from_callback(abstract.shape, abstract.sharding, part).block_until_ready()
