"""Gives each token mixer its place in the KV cache, or in the state arrays that follow it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...errors import InputError, UnsupportedError
from ...parallel.pipeline import share
from ..ir import Node, Program, Value
from ..matmuls import is_matmul, layer_number
from ..primitives.record import PagedMixer, RecurrentMixer, StateSpec, TokenMixer, token_mixers
from ..primitives.sparse_attention import Indexer
from .options import PassOptions


class CacheArraySpec(NamedTuple):
    """One array of the KV cache. Layers with like rows share one, so that a loop over them never slices it."""

    layers: int
    kv_heads: int
    width: int
    dtype: Any


class AttentionLayerSpec(NamedTuple):
    """One layer of the KV cache, which several token mixers may share.

    Attributes:
        array: The index of its cache array.
        layer: Its index there, over all the pipeline's stages.
        number: Its number in the model.
        heads: The KV head in each place of the array's second axis.
        dtype: That of its keys before any quantization.
        window: How far back its mixers read. None is to the start.
        in_every_stage: Whether each pipeline stage has a copy.
        encoder_length: For cross-attention, how many rows each sequence has.
    """

    array: int
    layer: int
    number: int
    heads: tuple[int, ...]
    key_size: int
    dtype: Any
    window: int | None
    in_every_stage: bool
    encoder_length: int = 0


class StateArraySpec(NamedTuple):
    """One array of recurrent state, `[layers, state slots, *state.shape]`, which mixers with like states share.

    `entries` are each mixer's layers in it: one, or one in every pipeline stage.
    """

    layers: int
    state: StateSpec
    entries: tuple[tuple[int, ...], ...]


def assign_kv_cache(program: Program, options: PassOptions) -> Program:
    """Give each token mixer the parameter `cache_array`, and its layer in that array as a last operand.

    Mixers that read the same keys and values, as in cross-layer KV sharing, get the same layer.
    """
    origins = _origins(program)
    arrays: dict[Hashable, int] = {}
    layers: dict[Hashable, int] = {}
    depths = Counter[int]()
    for node, mixer in sorted(token_mixers(program), key=lambda pair: isinstance(pair[1], RecurrentMixer)):
        kind, sources = _kind_and_sources(node, mixer, origins, options)
        array = arrays.setdefault(kind, len(arrays))
        if sources not in layers:
            layers[sources] = depths[array]
            depths[array] += 1
        node.params = node.params | {"cache_array": array}
        if _is_quantized(mixer, options) and _is_kept_as_bytes(options):
            node.params["bytes_of"] = options.cache_dtype
        node.inputs = [*node.inputs, Value((), np.dtype(np.int32), np.int32(layers[sources]))]
        if node.sharding:
            node.sharding = replace(node.sharding, operands=(*node.sharding.operands, None))
    return program


def assign_stages(program: Program, options: PassOptions) -> Program:
    """Renumber the cache's layers for pipeline parallelism, so that each stage holds an equal run of each array.

    A stage runs a share of each loop's rounds. A mixer outside any loop runs in every stage, and has a layer in each.
    """
    if options.stages == 1:
        return program
    rolled = program.rolled()
    stacked = {value for loop in program.loops for column in loop.weights.values() for value in column}
    if not rolled or any(value in stacked for node in program.nodes if node not in rolled for value in node.inputs):
        raise InputError("Pipeline parallelism needs the layer loop, and layers that repeat with their own weights.")
    mixers = [node for node, _ in token_mixers(program)]
    if len({_address(node) for node in mixers}) < len(mixers):
        raise UnsupportedError("Its layers share their keys, so they cannot be partitioned into a pipeline's stages")
    places, depths = _places_in_stages(program, options.stages)
    for node in mixers:
        stage, layer = places[node]
        node.inputs[-1].constant = np.int32(stage * depths[node.params["cache_array"]] + layer)
    return program


def describe_kv_cache(program: Program, options: PassOptions) -> tuple[list[CacheArraySpec], list[AttentionLayerSpec]]:
    """The cache that a compiled program needs."""
    rolled = program.rolled()
    layers: dict[tuple[int, int], AttentionLayerSpec] = {}
    widths = {}
    dtypes = {}
    number = -1
    for node in program.nodes:
        numbers = (layer_number(value.name) for value in node.inputs if value.is_weight and is_matmul(node))
        number = next((each for each in numbers if each is not None), number)
        if isinstance(node.primitive, PagedMixer):
            row = node.primitive.cache_row(node)
            address = _address(node)
            spec = AttentionLayerSpec(
                *address, number, row.heads, row.key_size, row.dtype, row.window, node not in rolled, row.encoder_length
            )
            first = layers.setdefault(address, spec)
            layers[address] = first._replace(window=first.window and row.window and max(first.window, row.window))
            widths[spec.array] = row.width
            quantized = "uint8" if _is_kept_as_bytes(options) else options.cache_dtype
            dtypes[spec.array] = jnp.dtype(quantized if _is_quantized(node.primitive, options) else row.dtype)

    depths = Counter(spec.array for spec in layers.values())
    if options.stages > 1:
        depths = _places_in_stages(program, options.stages)[1]
    arrays = {}
    for spec in layers.values():
        arrays[spec.array] = CacheArraySpec(
            depths[spec.array] * options.stages, len(spec.heads), widths[spec.array], dtypes[spec.array]
        )
    return list(arrays.values()), list(layers.values())


def describe_states(program: Program, options: PassOptions) -> list[StateArraySpec]:
    """The state arrays that a compiled program needs."""
    rolled = program.rolled()
    depths = _places_in_stages(program, options.stages)[1]
    arrays: dict[int, StateArraySpec] = {}
    for node, mixer in token_mixers(program):
        if isinstance(mixer, RecurrentMixer):
            array, layer = _address(node)
            layers = depths[array] * options.stages
            entries = (layer,) if node in rolled else tuple(range(layer, layers, depths[array]))
            earlier = arrays[array].entries if array in arrays else ()
            arrays[array] = StateArraySpec(layers, mixer.state(node), (*earlier, entries))
    return list(arrays.values())


def _kind_and_sources(
    node: Node, mixer: TokenMixer, origins: dict[Value, Hashable], options: PassOptions
) -> tuple[Hashable, Hashable]:
    """Keys that are equal for mixers that can share an array, and for those that can share a layer of it."""
    if isinstance(mixer, RecurrentMixer):
        return mixer.state(node), node
    assert isinstance(mixer, PagedMixer)
    row = mixer.cache_row(node)
    dtype = jnp.dtype(options.cache_dtype if _is_quantized(mixer, options) else row.dtype)
    # Nothing orders an indexer's reads before its own layer's write, so XLA would copy an array that held both.
    kind = len(row.heads), row.width, dtype, isinstance(mixer, Indexer)
    return kind, tuple(origins.get(value, value) for value in row.sources)


def _is_quantized(mixer: TokenMixer, options: PassOptions) -> bool:
    return bool(options.cache_dtype) and isinstance(mixer, PagedMixer) and not isinstance(mixer, Indexer)


def _is_kept_as_bytes(options: PassOptions) -> bool:
    """The XLA implementation holds an fp8 cache as bytes."""
    return options.kernel == "xla" and (options.cache_dtype or "").startswith("float")


def _address(node: Node) -> tuple[int, int]:
    return node.params["cache_array"], int(node.inputs[-1].constant)


def _places_in_stages(program: Program, stages: int) -> tuple[dict[Node, tuple[int, int]], Counter[int]]:
    """Each mixer's stage and its layer there, and how many layers a stage has in each cache array."""
    places: dict[Node, tuple[int, int]] = {}
    depths = Counter[int]()
    for loop in program.loops:
        each = share(len(loop.rounds), stages)
        for peers in zip(*loop.rounds, strict=True):
            if isinstance(peers[0].primitive, TokenMixer):
                array = peers[0].params["cache_array"]
                places |= {node: (at // each, depths[array] + at % each) for at, node in enumerate(peers)}
                depths[array] += each
    for node, _ in token_mixers(program):
        if node not in places:
            places[node] = 0, depths[node.params["cache_array"]]
            depths[node.params["cache_array"]] += 1
    return places, depths


def _origins(program: Program) -> dict[Value, Hashable]:
    """For each value that only rearranges another, a key that is equal for the same rearrangements of it."""
    found: dict[Value, Hashable] = {}
    for node in program.nodes:
        if node.name in ("convert_element_type", "reshape", "squeeze", "transpose"):
            found[node.outputs[0]] = found.get(node.inputs[0], node.inputs[0]), node.name, repr(node.params)
    return found
