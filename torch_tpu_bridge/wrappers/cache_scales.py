"""Scales for an 8-bit KV cache: the checkpoint's where it has them, and else 1 for fp8, or measured ones for int8."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..compile_cache.jit import Call
from ..compiler.graph import ModelSpec, scales_name
from ..compiler.passes.kv_cache import AttentionLayerSpec, CacheArraySpec
from ..errors import CheckpointError
from ..kernels.arrays import largest
from ..kernels.attention.paged import RaggedMetadata
from ..parallel.layout import Layout
from ..parallel.mesh import AXIS
from ..parallel.placement import Placement
from ..weights.store import Params
from .base import CausalModel

type SavedScales = Mapping[int, Mapping[str, np.ndarray]]  # by a layer's number, and then by "q", "k" or "v"

_SEQUENCES = 8
_LENGTH = 32
_HEADROOM = 1.5  # for text whose keys and values are larger than the calibration's


class CacheScales:
    """The scales of a model's 8-bit cache arrays, each `[layers, kv_heads, 3]`. They join its `ParamStore`'s shapes."""

    def __init__(self, model: CausalModel, spec: ModelSpec, forward: Callable[..., Any]) -> None:
        self._spec = spec
        self._saved = model.options.quantization.cache_scales
        self._calibration = None
        if _needs_calibration(spec, self._saved):
            self._calibration = Call(model.compiler.jit(_calibrate, forward, spec), (dict(model.param_store.shapes),))
        self._placements = {
            scales_name(at): _placement(array, model.mesh)
            for at, array in enumerate(spec.cache_arrays)
            if array.dtype.itemsize == 1
        }
        model.param_store.shapes |= {name: placement.abstract for name, placement in self._placements.items()}

    def calls(self) -> list[Call]:
        return [self._calibration] if self._calibration else []

    def arrays(self, params: Params) -> Params:
        """The scales for these weights, on the devices."""
        weights = {name: array for name, array in params.items() if name not in self._placements}
        measured = jax.device_get(self._calibration.function(weights)) if self._calibration else None
        tables = {scales_name(at): table for at, table in enumerate(_tables(self._spec, self._saved, measured))}
        return {name: placement.put(tables[name]) for name, placement in self._placements.items()}


def _placement(array: CacheArraySpec, mesh: Mesh) -> Placement:
    """The placement of a cache array's scales: partitioned by KV head, as the cache is."""
    layout = Layout(1, array.kv_heads, np.arange(array.kv_heads).reshape(mesh.shape[AXIS], -1))
    return Placement((array.layers, array.kv_heads, 3), np.dtype(np.float32), layout, mesh)


def _needs_calibration(spec: ModelSpec, saved: SavedScales) -> bool:
    """Whether an int8 cache lacks saved scales for any layer.

    A float has the same precision at any scale. An integer has almost none at the wrong one.
    """
    integers = any(array.dtype == jnp.int8 for array in spec.cache_arrays)
    return integers and not all({"k", "v"} <= {*saved.get(layer.number, ())} for layer in spec.cache_layers)


def _calibrate(forward: Callable[..., Any], spec: ModelSpec, params: Params) -> list[Array]:
    """The largest entry in each lane of each head, `[layers, kv_heads, width]`, over a fixed set of random tokens."""
    token_ids = np.random.default_rng(0).integers(spec.vocab_size, size=_SEQUENCES * _LENGTH, dtype=np.int32)
    positions = jnp.arange(len(token_ids)) % _LENGTH
    slots = jnp.arange(_SEQUENCES + 1)
    sequences = RaggedMetadata(slots[:-1, None], jnp.full(_SEQUENCES, _LENGTH), slots * _LENGTH)
    dtypes = {layer.array: layer.dtype for layer in spec.cache_layers}
    cache = [
        jnp.zeros((array.layers, _SEQUENCES, array.kv_heads, _LENGTH, array.width), dtypes[index])
        for index, array in enumerate(spec.cache_arrays)
    ]
    _, cache = forward(params, cache, token_ids, positions, sequences)
    # A token that gives NaN must fail only the requests that have it.
    return [jnp.where(jnp.isfinite(each), jnp.abs(each), 0).max((1, 3)).astype(jnp.float32) for each in cache]


def _tables(spec: ModelSpec, saved: SavedScales, measured: Sequence[np.ndarray] | None) -> list[np.ndarray]:
    numbers = {layer.number for layer in spec.cache_layers}
    if unmatched := [n for n in saved.keys() - numbers if n < max(numbers)]:  # later ones belong to a draft model
        raise CheckpointError(f"Layer {min(unmatched)} has scales for its cache, and no attention to take them.")
    tables = [np.tile(np.array([0, 1, 1], np.float32), (x.layers, x.kv_heads, 1)) for x in spec.cache_arrays]
    for layer in spec.cache_layers:
        array = spec.cache_arrays[layer.array]
        if array.dtype.itemsize > 1:  # an indexer's keys are not quantized
            continue
        rows = tables[layer.array][layer.layer]
        if measured:
            lanes = _over_copies(measured[layer.array][layer.layer], layer) * (_HEADROOM / largest(array.dtype))
            rows[:, 1] = lanes[:, : layer.key_size].max(1)
            rows[:, 2] = lanes[:, layer.key_size :].max(1, initial=0)
            rows[:, 1:] = np.maximum(rows[:, 1:], 1e-20)
        for kind, scales in saved.get(layer.number, {}).items():
            rows[:, "qkv".index(kind)] = _by_kv_head(layer, kind, scales)
        if layer.key_size == array.width:  # in MLA, a value is part of its key
            rows[:, 2] = rows[:, 1]
    return tables


def _over_copies(lanes: np.ndarray, layer: AttentionLayerSpec) -> np.ndarray:
    """Give every copy of a KV head the largest of all. Each attention group has measured only its own sequences."""
    heads = np.array(layer.heads)
    return np.stack([lanes[heads == head].max(0) for head in heads])


def _by_kv_head(layer: AttentionLayerSpec, kind: str, scales: np.ndarray) -> np.ndarray:
    """A scale for each of the layer's KV heads. Query heads that share one share the largest of their scales."""
    heads = max(layer.heads) + 1
    if len(scales) > 1 and (len(scales) % heads if kind == "q" else len(scales) != heads):
        raise CheckpointError(f"Layer {layer.number} has {len(scales)} {kind} scales for {heads} KV heads.")
    by_head = scales.repeat(heads) if len(scales) == 1 else scales.reshape(heads, -1).max(1)
    return by_head[list(layer.heads)]
