"""Sizes and makes the KV cache."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from ..errors import InputError
from ..kernels.paged import Cache
from ..wrappers.paged import PagedModel
from .batch import Limits

_CPU_TOKENS = 8192


class Memory(NamedTuple):
    """Bytes on each device."""

    total: int
    free: int


def device_memory(mesh: Mesh) -> Memory:
    """CPU devices share the host's."""
    if mesh.devices.flat[0].platform == "cpu":
        host = psutil.virtual_memory()
        return Memory(host.total // mesh.size, host.available // mesh.size)
    stats = [device.memory_stats() for device in mesh.local_devices]
    return Memory(min(s["bytes_limit"] for s in stats), min(s["bytes_limit"] - s["bytes_in_use"] for s in stats))


def _bytes_on_each_device(arrays: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def check_fit(model: PagedModel, room: int) -> None:
    """Raise unless each device's share of the weights fits in `room` bytes."""
    needed = _bytes_on_each_device(placement.abstract for placement in model.placements.values())
    if needed > room:
        raise InputError(
            f"The weights need {_size(needed)} on each of {model.mesh.size} device(s), where {_size(max(room, 0))} is "
            f"available: {_size(needed - room)} too much. Use more devices, or bfloat16 if the model is in float32."
        )


def check_cache_fit(model: PagedModel, pages: int, page_size: int) -> None:
    needed, free = pages * page_bytes(model, page_size), device_memory(model.mesh).free
    if needed > free:
        tokens = f"{pages * page_size:,} tokens"
        raise InputError(f"A cache of {tokens} needs {_size(needed)} on each device, where {_size(free)} is free.")


def page_bytes(model: PagedModel, page_size: int) -> int:
    """On each device, over all layers."""
    return _bytes_on_each_device(model.cache_shapes(1, page_size))


def pages_within(room: int, model: PagedModel, limits: Limits) -> int:
    """How many pages to make in `room` bytes on each device. A CPU's memory has other users, so it gets few."""
    pages = max(room, 0) // max(page_bytes(model, limits.page_size), 1)
    if model.mesh.devices.flat[0].platform != "cpu":
        return pages
    return min(pages, limits.pages_for(max(limits.max_model_len, _CPU_TOKENS)))


def make_cache(model: PagedModel, pages: int, page_size: int) -> list[Cache]:
    return [jnp.zeros(pool.shape, pool.dtype, device=pool.sharding) for pool in model.cache_shapes(pages, page_size)]


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.2f} MiB"
