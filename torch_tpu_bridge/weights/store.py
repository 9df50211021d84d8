"""A model's weights on the mesh. Those that a loop reads in turn share one array, a stack."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding, PartitionSpec
from torch import Tensor

from ..compile_cache.jit import Call, Jitted, XlaCompiler, compile_all
from ..errors import UnsupportedError
from ..ops.tensor import to_numpy
from ..parallel.mesh import STAGE, stages_of
from ..parallel.pipeline import share
from ..parallel.placement import Placement
from ..progress import quiet
from .quantization.host import HostQuantized
from .quantization.placement import QuantizedPlacement

type Params = dict[str, Any]  # arrays, and `Quantized` ones


class ParamStore:
    """In `Params`, a stack goes by the name of its first weight."""

    def __init__(
        self,
        placements: Mapping[str, Placement | QuantizedPlacement],
        stacks: Sequence[Sequence[str]],
        compiler: XlaCompiler,
    ) -> None:
        self.placements, self._compiler = placements, compiler
        self.stacked = {name: (stack[0], index) for stack in stacks for index, name in enumerate(stack)}
        self.shapes = {name: placement.abstract for name, placement in placements.items() if name not in self.stacked}
        for stack in stacks:
            self.shapes[stack[0]] = jax.tree.map(partial(_stack_of, len(stack)), placements[stack[0]].abstract)
        self._setters = {
            like.sharding: compiler.jit(_set, like.sharding, donate_argnums=0, out_shardings=like.sharding)
            for like in jax.tree.leaves(self.shapes)
        }
        self._randoms: dict[NamedSharding, Jitted] = {}

    def put(self, params: Params, name: str, weight: Tensor | HostQuantized | np.ndarray) -> None:
        """Return once the devices have copies. A stack is filled in place, so it takes no more room than its parts."""
        if isinstance(placement := self.placements[name], QuantizedPlacement):
            assert not isinstance(weight, np.ndarray)
            self._keep(params, name, placement.put(name, weight))
        else:
            assert not isinstance(weight, HostQuantized)
            array = to_numpy(weight) if isinstance(weight, Tensor) else weight.astype(placement.dtype, copy=False)
            self._keep(params, name, placement.put(array))

    def get(self, params: Params, name: str) -> np.ndarray:
        """Bring a weight back to the host."""
        if isinstance(placement := self.placements[name], QuantizedPlacement):
            raise UnsupportedError(f"{name} is quantized, so it cannot be read back")
        first, index = self.stacked.get(name, (name, ...))
        held, layout = params[first], placement.layout
        array = np.asarray(held if held.is_fully_addressable else process_allgather(held, tiled=True))[index]
        return array.take(layout.owners(), layout.axis) if layout else array.copy()

    def shape_of(self, name: str) -> tuple[int, ...]:
        placement = self.placements[name]
        return (placement if isinstance(placement, Placement) else placement.plain).shape

    def put_random(self, params: Params, name: str, seed: int) -> None:
        """Small random values, each made on the device that holds it."""

        def random(like: jax.ShapeDtypeStruct, bound: float) -> Array:
            make = self._compiler.jit(_random, static=2, out_shardings=like.sharding)
            make = self._randoms.setdefault(like.sharding, make)
            return make(like.shape, like.dtype, np.uint32(seed), np.float32(bound))

        like, bounds = self.placements[name].abstract, 0.03
        if isinstance(self.placements[name], QuantizedPlacement):
            bounds = replace(jax.tree.map(lambda _: 0, like), values=6, scales=bounds / 4)
        self._keep(params, name, jax.tree.map(random, like, bounds))

    def calls(self) -> list[Call]:
        """The programs that fill the stacks."""
        firsts = dict(self.stacked.values())
        stacks = jax.tree.leaves([self.shapes[first] for first in firsts])
        entries = jax.tree.leaves([self.placements[first].abstract for first in firsts])
        setters = (Call(self._setters[s.sharding], (s, x, np.int32(0))) for s, x in zip(stacks, entries, strict=True))
        return [*map(self._compiler.zeros, stacks), *setters]

    def _keep(self, params: Params, name: str, weight: Any) -> None:
        if name in self.stacked:
            name, index = self.stacked[name]
            if not params.keys() & self.stacked.keys():
                with quiet():
                    compile_all(self.calls())
            like = self.shapes[name]
            stack = params[name] if name in params else jax.tree.map(lambda x: self._compiler.zeros(x)(), like)
            weight = jax.tree.map(lambda x, *own: self._setters[x.sharding](*own, np.int32(index)), like, stack, weight)
        params[name] = jax.block_until_ready(weight)


def _stack_of(count: int, one: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    stages = stages_of(one.sharding.mesh)
    sharding = NamedSharding(one.sharding.mesh, PartitionSpec(STAGE if stages > 1 else None, *one.sharding.spec))
    return jax.ShapeDtypeStruct((share(count, stages) * stages, *one.shape), one.dtype, sharding=sharding)


def _set(sharding: NamedSharding, stack: Array, array: Array, index: Array) -> Array:
    if sharding.spec[:1] != (STAGE,):
        return lax.dynamic_update_index_in_dim(stack, array, index, 0)
    specs = sharding.spec, PartitionSpec(*sharding.spec[1:]), PartitionSpec()

    @partial(jax.shard_map, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False)
    def in_its_stage(stack: Array, array: Array, index: Array) -> Array:
        stage, at = jnp.divmod(index, len(stack))
        return lax.dynamic_update_index_in_dim(
            stack, jnp.where(stage == lax.axis_index(STAGE), array, stack[at]), at, 0
        )

    return in_its_stage(stack, array, index)


def _random(shape: tuple[int, ...], dtype: np.dtype, seed: Array, bound: Array) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound).astype(dtype)
