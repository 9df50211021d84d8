"""Moves an array between any two shardings without passing through the host."""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding


def reshard(array: Array, sharding: Sharding) -> Array:
    """`array` with that sharding.

    `device_put` goes through the host unless each new shard is one of the old. So it only changes the devices here,
    and programs change the partition.
    """
    if array.sharding == sharding:
        return array
    if array.sharding.is_equivalent_to(sharding, array.ndim) or len(array.sharding.device_set) == 1:
        return jax.device_put(array, sharding)
    if not array.is_fully_replicated:
        array = _repartition(array, replicated_like(array.sharding))
    array = jax.device_put(array, replicated_like(sharding))
    return array if sharding.is_fully_replicated else _repartition(array, sharding)


def replicated_like(sharding: Sharding) -> Sharding:
    """The replicated sharding over the same devices."""
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _repartition(array: Array, sharding: Sharding) -> Array:
    return jax.jit(_identity, out_shardings=sharding)(array)


def _identity(x: Any) -> Any:
    return x
