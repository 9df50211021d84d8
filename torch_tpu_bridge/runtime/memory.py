"""How much memory the devices have, and how much of it is free."""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax
import psutil
from jax.sharding import Mesh

from ..chips import CHIPS, chip_of
from ..errors import UnsupportedError
from ..machine import Machine


class DeviceMemory(NamedTuple):
    """The memory of one device, in bytes."""

    total: int
    free: int


def device_memory(mesh: Mesh) -> DeviceMemory:
    """The memory of the mesh's fullest device. CPU devices share the host's."""
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        host = psutil.virtual_memory()
        return DeviceMemory(host.total // mesh.size, host.available // mesh.size)
    if Machine.here().is_proxied:  # Pathways has no `memory_stats`
        total = _published_bytes(device.device_kind)
        used = live_bytes()
        return DeviceMemory(total, total - max(used[each.id] for each in mesh.devices.flat))
    stats = [each.memory_stats() for each in mesh.local_devices]
    return DeviceMemory(min(s["bytes_limit"] for s in stats), min(s["bytes_limit"] - s["bytes_in_use"] for s in stats))


def bytes_on_each_device(arrays: Any) -> int:
    """The bytes that a pytree of sharded arrays, or of their shapes, takes on one device."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) for x in leaves) // 8


def live_bytes() -> Counter[int]:
    """What this process's arrays take on each device, by its id."""
    arrays = [x for x in jax.live_arrays() if x.sharding.memory_kind in (None, "device")]
    # A shard that has been looked at is listed as an array of its own.
    shards = {id(shard.data) for x in arrays for shard in x.addressable_shards if shard.data is not x}
    used: Counter[int] = Counter()
    for array in arrays:
        if id(array) not in shards:
            used.update({device.id: bytes_on_each_device(array) for device in array.sharding.device_set})
    return used


def _published_bytes(kind: str) -> int:
    chip = chip_of(kind)
    if not chip:
        known = ", ".join(each.kind for each in CHIPS.values())
        raise UnsupportedError(f"Pathways reports no memory, and we know that of {known}, but not {kind}.")
    return chip.memory_bytes
