"""Sizes and makes the KV cache."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from ..errors import InputError
from ..wrappers.base import CausalModel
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


def check_fit(model: CausalModel, room: int) -> None:
    """Raise unless each device's share of the weights fits in `room` bytes."""
    needed = _bytes_on_each_device(placement.abstract for placement in model.placements.values())
    if needed > room:
        raise InputError(
            f"The weights need {_size(needed)} on each of {model.mesh.size} device(s), where {_size(max(room, 0))} is "
            f"available: {_size(needed - room)} too much. Use more devices, or bfloat16 if the model is in float32."
        )
    if needed + state_bytes(model) > room:
        raise InputError(
            f"The sequences' recurrent state needs {_size(state_bytes(model))} on each device, where the weights leave "
            f"{_size(room - needed)}. Lower max_num_seqs."
        )


def check_cache_fit(model: CausalModel, pages: int, page_size: int) -> None:
    needed, free = _bytes_on_each_device(model.cache_shapes(pages, page_size)), device_memory(model.mesh).free
    if needed > free:
        tokens = f"{pages * page_size:,} tokens"
        raise InputError(f"A cache of {tokens} needs {_size(needed)} on each device, where {_size(free)} is free.")


def page_bytes(model: CausalModel, page_size: int) -> int:
    """On each device, over all layers."""
    return _bytes_on_each_device(model.cache_shapes(1, page_size)) - state_bytes(model)


def state_bytes(model: CausalModel) -> int:
    """What the cache takes on each device apart from its pages."""
    return _bytes_on_each_device(model.cache_shapes(0, 16))


def pages_within(room: int, model: CausalModel, limits: Limits) -> int:
    """How many pages to make in `room` bytes on each device. A CPU's memory has other users, so it gets few."""
    if not (size := page_bytes(model, limits.page_size)):  # all its state is of fixed size
        return limits.pages_for(limits.max_model_len) * limits.max_num_seqs
    pages = max(room - state_bytes(model), 0) // size
    if model.mesh.devices.flat[0].platform != "cpu":
        return pages
    return min(pages, limits.pages_for(max(limits.max_model_len, _CPU_TOKENS)))


def make_cache(model: CausalModel, pages: int, page_size: int) -> list[jax.Array]:
    return [jnp.zeros(pool.shape, pool.dtype, device=pool.sharding) for pool in model.cache_shapes(pages, page_size)]


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.2f} MiB"
