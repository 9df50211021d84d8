"""Splits a program's batch over the replicas of a mesh, and leaves the rest to XLA's partitioner.

That keeps the program's meaning: a sum or a batch norm across the batch becomes a collective.
"""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..parallel.mesh import DATA
from .ir import Program, Value


def batch_size(shapes: Sequence[tuple[int, ...]]) -> int | None:
    """The size that most of the arguments' first axes have. In a tie, the largest argument decides."""
    shapes = [shape for shape in shapes if shape]
    firsts = [shape[0] for shape in shapes]
    return max(shapes, key=lambda shape: (firsts.count(shape[0]), len(shape), math.prod(shape)), default=[None])[0]


def batch_shardings(program: Program, values: Sequence[Value], mesh: Mesh) -> list[NamedSharding]:
    """For some of its arguments or outputs: each replica's own rows where that is possible, and else replicated."""
    size = batch_size([value.shape for value in program.arguments])
    is_split = DATA in mesh.shape and size and not size % mesh.shape[DATA]
    specs = (PartitionSpec(DATA) if is_split and x.shape[:1] == (size,) else PartitionSpec() for x in values)
    return [NamedSharding(mesh, spec) for spec in specs]


def split_batch(inputs: dict[Value, Array], mesh: Mesh) -> dict[Value, Array]:
    """The inputs, with the first axis of each argument that has the batch's size partitioned over the replicas.

    They need not divide it. But XLA gives up an uneven partition at a reshape, so a batch is better padded.
    """
    if DATA not in mesh.shape:
        return inputs
    arguments = [value for value in inputs if not value.is_weight]
    size = batch_size([value.shape for value in arguments])
    by_rows = NamedSharding(mesh, PartitionSpec(DATA))
    return inputs | {x: lax.with_sharding_constraint(inputs[x], by_rows) for x in arguments if x.shape[:1] == (size,)}
