"""Scales for an 8-bit cache: the checkpoint's where it has them, and else 1 for fp8, or measured ones for int8."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..compiler.compiled import ModelSpec, scales_name
from ..errors import CheckpointError
from ..kernels.arrays import largest
from ..kernels.attention.paged import RaggedMetadata
from ..parallel.layout import Layout
from ..parallel.mesh import AXIS
from ..parallel.placement import Placement
from ..weights.store import Params

_SEQUENCES, _LENGTH = 8, 32
_HEADROOM = 1.5  # for text that is larger than the trial's


def scale_placements(model_spec: ModelSpec, mesh: Mesh) -> dict[str, Placement]:
    """For each pool, `[layers, kv_heads, 3]`, with its heads dealt out as the cache has them."""
    placements = {}
    for index, (pool, layers) in enumerate(model_spec.pools.items()):
        layout = Layout(1, pool.kv_heads, np.arange(pool.kv_heads).reshape(mesh.shape[AXIS], -1))
        placements[scales_name(index)] = Placement((layers, pool.kv_heads, 3), np.dtype(np.float32), layout, mesh)
    return placements


def needs_measuring(model_spec: ModelSpec, saved: Mapping[int, Mapping[str, np.ndarray]]) -> bool:
    """A float has the same precision at any scale. An integer has almost none at the wrong one."""
    integers = any(pool.dtype == jnp.int8 for pool in model_spec.pools)
    return integers and not all({"k", "v"} <= {*saved.get(site.number, ())} for site in model_spec.sites)


def measure(forward: Callable[..., Any], model_spec: ModelSpec, params: Params) -> list[Array]:
    """The largest entry in each lane of each head, `[layers, kv_heads, width]`, over a fixed set of random tokens."""
    token_ids = np.random.default_rng(0).integers(model_spec.vocab_size, size=_SEQUENCES * _LENGTH, dtype=np.int32)
    slots, positions = jnp.arange(_SEQUENCES + 1), jnp.arange(len(token_ids)) % _LENGTH
    sequences = RaggedMetadata(slots[:-1, None], jnp.full(_SEQUENCES, _LENGTH), slots * _LENGTH)
    dtypes = {site.pool: site.dtype for site in model_spec.sites}
    cache = [
        jnp.zeros((layers, _SEQUENCES, pool.kv_heads, _LENGTH, pool.width), dtypes[index])
        for index, (pool, layers) in enumerate(model_spec.pools.items())
    ]
    _, cache = forward(params, cache, token_ids, positions, sequences)
    # A token that gives NaN must fail only the requests that have it.
    return [jnp.where(jnp.isfinite(each), jnp.abs(each), 0).max((1, 3)).astype(jnp.float32) for each in cache]


def scale_tables(
    model_spec: ModelSpec, saved: Mapping[int, Mapping[str, np.ndarray]], measured: Sequence[Array] | None
) -> list[np.ndarray]:
    """For `scale_placements`. Query heads that share a KV head share the largest of their scales."""
    numbers = {site.number for site in model_spec.sites}
    if strangers := [n for n in saved.keys() - numbers if n < max(numbers)]:  # later ones belong to a draft model
        raise CheckpointError(f"Layer {min(strangers)} has scales for its cache, and no attention to take them.")
    tables = [
        np.tile(np.array([0, 1, 1], np.float32), (layers, pool.kv_heads, 1))
        for pool, layers in model_spec.pools.items()
    ]
    measured, dtypes = jax.device_get(measured), [pool.dtype for pool in model_spec.pools]
    for site in model_spec.sites:
        rows, heads = tables[site.pool][site.layer], max(site.heads) + 1
        if measured:
            lanes = measured[site.pool][site.layer] * (_HEADROOM / largest(dtypes[site.pool]))
            rows[:, 1], rows[:, 2] = lanes[:, : site.key_size].max(1), lanes[:, site.key_size :].max(1, initial=0)
            rows[:, 1:] = np.maximum(rows[:, 1:], 1e-20)
        for kind, scales in saved.get(site.number, {}).items():
            if len(scales) > 1 and (len(scales) % heads if kind == "q" else len(scales) != heads):
                raise CheckpointError(f"Layer {site.number} has {len(scales)} {kind} scales for {heads} KV heads.")
            by_head = scales.repeat(heads) if len(scales) == 1 else scales.reshape(heads, -1).max(1)
            rows[:, "qkv".index(kind)] = by_head[list(site.heads)]
        if site.key_size == list(model_spec.pools)[site.pool].width:  # a latent value is part of its key
            rows[:, 2] = rows[:, 1]
    return tables
