"""Splits a program's batch over the replicas of a mesh, and leaves the rest to XLA's partitioner.

That keeps the program's meaning, so a sum or a batch norm across the batch becomes a collective. The replicas need not
divide the batch.
"""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..parallel.mesh import DATA
from .ir import Value


def batch_size(shapes: Sequence[tuple[int, ...]]) -> int | None:
    """The size that most of the arguments' first axes have. In a tie, the largest argument decides."""
    shapes = [shape for shape in shapes if shape]
    firsts = [shape[0] for shape in shapes]
    return max(shapes, key=lambda shape: (firsts.count(shape[0]), len(shape), math.prod(shape)), default=[None])[0]


def split_batch(inputs: dict[Value, Array], mesh: Mesh) -> dict[Value, Array]:
    """The inputs, with the first axis of each argument that has the batch's size partitioned over the replicas."""
    if DATA not in mesh.shape:
        return inputs
    arguments = [value for value in inputs if not value.is_weight]
    size = batch_size([value.shape for value in arguments])
    by_rows = NamedSharding(mesh, PartitionSpec(DATA))
    return inputs | {x: lax.with_sharding_constraint(inputs[x], by_rows) for x in arguments if x.shape[:1] == (size,)}
