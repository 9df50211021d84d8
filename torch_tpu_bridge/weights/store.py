"""The parameter store, which puts a model's weights on the mesh. Those of a layer loop share one array, a stack."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec
from torch import Tensor

from ..compile_cache.jit import Call, Jitted, XlaCompiler, compile_all
from ..errors import UnsupportedError
from ..kernels.padded import PaddedTable
from ..kernels.quantized import Quantized
from ..ops.tensor import to_numpy
from ..parallel.mesh import STAGE, stages_of
from ..parallel.pipeline import own_stages, share
from ..parallel.placement import Placement, TablePlacement
from ..parallel.resharding import reshard
from ..progress import quiet
from .quantization.host import HostQuantized
from .quantization.placement import QuantizedPlacement

type Params = dict[str, Any]  # arrays, `Quantized` ones, and `PaddedTable`s
type WeightPlacement = Placement | QuantizedPlacement | TablePlacement

_RUNS = 16
_RUN_LENGTH = 64


class ParamStore:
    """The placement and shape of each weight, with the programs that write weights into a `Params` dict.

    In `Params`, a stack goes by the name of its first weight. `stacked` gives that name and the index for each weight
    in one. `discarded` names the weights whose values have been thrown away, until they are put again.
    """

    def __init__(
        self,
        placements: Mapping[str, WeightPlacement],
        stacks: Sequence[Sequence[str]],
        compiler: XlaCompiler,
    ) -> None:
        self.placements = placements
        self._compiler = compiler
        self._stacks = stacks
        self.stacked = {name: (stack[0], index) for stack in stacks for index, name in enumerate(stack)}
        self.shapes = {name: placement.abstract for name, placement in placements.items() if name not in self.stacked}
        for stack in stacks:
            self.shapes[stack[0]] = jax.tree.map(partial(_stack_of, len(stack)), placements[stack[0]].abstract)
        self._setters = {
            like.sharding: compiler.jit(_set, like.sharding, donate_argnums=0, out_shardings=like.sharding)
            for like in jax.tree.leaves(self.shapes)
        }
        self._randoms: dict[NamedSharding, Jitted] = {}
        self._checksums: dict[str, int] = {}
        self.discarded: set[str] = set()

    @cached_property
    def remote(self) -> set[str]:
        """The weights of the pipeline stages in which this host has no device."""
        mesh = self._compiler.mesh
        stages = stages_of(mesh)
        if stages == 1:
            return set()
        own = own_stages(mesh)
        stage_of = {name: at // share(len(stack), stages) for stack in self._stacks for at, name in enumerate(stack)}
        return {name for name, stage in stage_of.items() if stage not in own}

    def put(self, params: Params, name: str, weight: Tensor | HostQuantized | np.ndarray | Array) -> None:
        """Copy a weight to the devices, and return once they have it.

        A stack is filled in place, so it takes no more memory than its weights. The values of a `remote` weight are
        not read, but every host must launch the programs that write it.
        """
        placement = self.placements[name]
        if isinstance(weight, Array):
            assert not isinstance(placement, QuantizedPlacement)
            weight = reshard(weight, self._plain(name).arrival).astype(self._plain(name).dtype)
            self._checksums[name] = _sampled_checksum(weight)
            self._keep(params, name, placement.put(weight))
            return
        if name in self.remote:
            self._keep(params, name, jax.tree.map(_blank, placement.abstract))
            return
        if not isinstance(weight, np.ndarray):
            self._checksums[name] = _sampled_checksum(weight)
        if isinstance(placement, QuantizedPlacement):
            assert not isinstance(weight, np.ndarray)
            self._keep(params, name, placement.put(name, weight))
        else:
            assert not isinstance(weight, HostQuantized)
            dtype = self._plain(name).dtype
            array = to_numpy(weight) if isinstance(weight, Tensor) else weight.astype(dtype, copy=False)
            self._keep(params, name, placement.put(array))

    def get(self, params: Params, name: str) -> np.ndarray:
        """Bring a weight back to the host."""
        placement = self.placements[name]
        if isinstance(placement, QuantizedPlacement):
            raise UnsupportedError(f"{name} is quantized, so it cannot be read back")
        key, index = self.stacked.get(name, (name, ...))
        (sharded,) = jax.tree.leaves(params[key])
        gathered = sharded if sharded.is_fully_addressable else process_allgather(sharded, tiled=True)
        array = np.asarray(gathered)[index]
        if isinstance(placement, TablePlacement):
            array = array[:, : placement.plain.shape[1]]
        layout = self._plain(name).layout
        return array.take(layout.owners(), layout.axis) if layout else array.copy()

    def checksums(self, names: Iterable[str]) -> list[int]:
        """A checksum for each of these weights, from a sample of its entries. Every host must call this."""
        own = np.array([self._checksums.get(name, 0) for name in sorted(names)], np.uint32)
        return (own if jax.process_count() == 1 else process_allgather(own).max(0)).tolist()

    def shape_of(self, name: str) -> tuple[int, ...]:
        """A weight's shape in the PyTorch module."""
        return self._plain(name).shape

    def put_random(self, params: Params, name: str, seed: int) -> None:
        """Fill a weight with small random values, each made on the device that holds it."""

        def random(like: jax.ShapeDtypeStruct, bounds: tuple[float, float]) -> Array:
            make = self._compiler.jit(_random, static=2, out_shardings=like.sharding)
            make = self._randoms.setdefault(like.sharding, make)
            return make(like.shape, like.dtype, np.uint32(seed), np.array(bounds, np.float32))

        like = self.placements[name].abstract
        bounds = jax.tree.map(lambda _: (-0.03, 0.03), like)
        if isinstance(self.placements[name], QuantizedPlacement):
            bounds = _quantized_bounds(like)
        self._keep(params, name, jax.tree.map(random, like, bounds))

    def calls(self) -> list[Call]:
        """The programs that fill the stacks."""
        keys = dict(self.stacked.values())
        stacks = jax.tree.leaves([self.shapes[key] for key in keys])
        entries = jax.tree.leaves([self.placements[key].abstract for key in keys])
        setters = (
            Call(self._setters[stack.sharding], (stack, entry, np.int32(0)))
            for stack, entry in zip(stacks, entries, strict=True)
        )
        return [*map(self._compiler.zeros, stacks), *setters]

    def _plain(self, name: str) -> Placement:
        placement = self.placements[name]
        return placement if isinstance(placement, Placement) else placement.plain

    def _keep(self, params: Params, name: str, weight: Array | Quantized | PaddedTable) -> None:
        """Store a weight that is on the devices: under its own name, or in its stack."""
        self.discarded.discard(name)
        if name not in self.stacked:
            params[name] = jax.block_until_ready(weight)
            return
        key, index = self.stacked[name]
        if not params.keys() & self.stacked.keys():  # this is the first weight of any stack
            with quiet():
                compile_all(self.calls())

        def write(like: jax.ShapeDtypeStruct, stack: Array, entry: Array) -> Array:
            return self._setters[like.sharding](stack, entry, np.int32(index))

        shapes = self.shapes[key]
        stack = params[key] if key in params else jax.tree.map(lambda like: self._compiler.zeros(like)(), shapes)
        params[key] = jax.block_until_ready(jax.tree.map(write, shapes, stack, weight))


def _sampled_checksum(weight: Tensor | HostQuantized | Array) -> int:
    """A CRC of a sample of a weight's entries. They lie in a few runs, since a mapped file is read by the page."""
    checksum = 0
    for part in weight.parts.values() if isinstance(weight, HostQuantized) else [weight]:
        if count := math.prod(part.shape):
            entries = (np.arange(_RUNS)[:, None] * count // _RUNS + np.arange(_RUN_LENGTH)) % count
            if isinstance(part, Tensor):
                sample = part.detach().take(torch.from_numpy(entries)).double().numpy()
            else:
                sample = jax.device_get(_take(part, np.unravel_index(entries, part.shape or (1,)))).astype(np.float64)
            checksum = zlib.crc32(sample, checksum)
    return checksum


@jax.jit
def _take(array: Array, index: tuple[Array, ...]) -> Array:
    return jnp.atleast_1d(array)[index]


def _stack_of(count: int, one: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape of a stack of `count` weights like `one`, padded to divide evenly among the pipeline stages."""
    stages = stages_of(one.sharding.mesh)
    sharding = NamedSharding(one.sharding.mesh, PartitionSpec(STAGE if stages > 1 else None, *one.sharding.spec))
    return jax.ShapeDtypeStruct((share(count, stages) * stages, *one.shape), one.dtype, sharding=sharding)


def _blank(like: jax.ShapeDtypeStruct) -> Array:
    """An array whose shards on this host are zeros. It launches no program, which other hosts would have to join."""
    zeros = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: zeros)


def _set(sharding: NamedSharding, stack: Array, array: Array, index: Array) -> Array:
    """Write `array` at `index` of a stack. If the stack is partitioned by pipeline stage, only its owner writes."""
    if sharding.spec[:1] != (STAGE,):
        return lax.dynamic_update_index_in_dim(stack, array, index, 0)
    specs = sharding.spec, PartitionSpec(*sharding.spec[1:]), PartitionSpec()

    @partial(jax.shard_map, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False)
    def in_its_stage(stack: Array, array: Array, index: Array) -> Array:
        stage, local_index = jnp.divmod(index, len(stack))
        entry = jnp.where(stage == lax.axis_index(STAGE), array, stack[local_index])
        return lax.dynamic_update_index_in_dim(stack, entry, local_index, 0)

    return in_its_stage(stack, array, index)


def _quantized_bounds(like: Any) -> Quantized:
    """The range of each array of a random quantized weight. Scales are about 2 ** -8, and some are held as bits."""
    scales = {"uint8": (118, 121), "int16": (6 << 10, 8 << 10)}.get(str(like.scales.dtype), (-0.03 / 4, 0.03 / 4))
    bounds: dict[str, Any] = {"values": (-6, 6), "scales": scales, "output_scales": like.output_scales and (1, 1)}
    return replace(jax.tree.map(lambda _: (0, 0), like), **bounds)


def _random(shape: tuple[int, ...], dtype: np.dtype, seed: Array, bounds: Array) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, bounds[0], bounds[1]).astype(dtype)
