"""Sizes and makes the KV cache."""

import math

import jax.numpy as jnp

from ..kernels.paged import Cache
from ..wrappers.paged import PagedModel
from .batch import Limits

_CPU_TOKENS = 8192


def default_pages(model: PagedModel, limits: Limits) -> int:
    """Half of the devices' free memory, but no more than the batch can use. A CPU, which reports none, gets little."""
    useful = limits.pages_for(limits.max_model_len) * limits.max_num_seqs
    stats = [device.memory_stats() for device in model.mesh.local_devices]
    if not all(stat and "bytes_limit" in stat for stat in stats):
        return min(useful, limits.pages_for(max(limits.max_model_len, _CPU_TOKENS)))
    free = min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
    page = sum(math.prod(pool.shape) * pool.dtype.itemsize for pool in model.cache_shapes(1, limits.page_size))
    return min(useful, free // 2 * model.mesh.size // max(page, 1))


def make_cache(model: PagedModel, pages: int, page_size: int) -> list[Cache]:
    return [jnp.zeros(pool.shape, pool.dtype, device=pool.sharding) for pool in model.cache_shapes(pages, page_size)]
