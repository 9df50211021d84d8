"""A model's weights on the mesh. Those that a loop reads in turn share one array, a stack."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ..caching.programs import Call, Compiler, Jitted, compile_all
from .placement import Placement

type Params = dict[str, Array]


class Shelf:
    """In `Params`, a stack goes by the name of its first weight."""

    def __init__(
        self, placements: Mapping[str, Placement], stacks: Sequence[Sequence[str]], compiler: Compiler
    ) -> None:
        self.placements, self._compiler = placements, compiler
        self.stacked = {name: (stack[0], index) for stack in stacks for index, name in enumerate(stack)}
        self.shapes = {name: placement.abstract for name, placement in placements.items() if name not in self.stacked}
        for stack in stacks:
            one = placements[stack[0]].abstract
            sharding = NamedSharding(compiler.mesh, PartitionSpec(None, *one.sharding.spec))
            self.shapes[stack[0]] = jax.ShapeDtypeStruct((len(stack), *one.shape), one.dtype, sharding=sharding)
        self._setters = {
            like.sharding: compiler.jit(_set, donate_argnums=0, out_shardings=like.sharding)
            for like in self.shapes.values()
        }
        self._randoms: dict[NamedSharding, Jitted] = {}

    def put(self, params: Params, name: str, array: np.ndarray) -> None:
        """Return once the devices have copies. A stack is filled in place, so it takes no more room than its parts."""
        self._keep(params, name, self.placements[name].put(array))

    def put_random(self, params: Params, name: str, seed: int) -> None:
        """Small random values, each made on the device that holds it."""
        like = self.placements[name].abstract
        make = self._randoms.setdefault(
            like.sharding, self._compiler.jit(_random, static=2, out_shardings=like.sharding)
        )
        self._keep(params, name, make(like.shape, like.dtype, np.uint32(seed)))

    def calls(self) -> list[Call]:
        """The programs that fill the stacks."""
        return [call for first in dict(self.stacked.values()) for call in self._calls(first)]

    def _calls(self, first: str) -> tuple[Call, Call]:
        stack, one = self.shapes[first], self.placements[first].abstract
        return self._compiler.zeros(stack), Call(self._setters[stack.sharding], (stack, one, np.int32(0)))

    def _keep(self, params: Params, name: str, array: Array) -> None:
        if name in self.stacked:
            name, index = self.stacked[name]
            if not params.keys() & self.stacked.keys():
                compile_all(self.calls(), progress=False)
            zeros, setter = self._calls(name)
            array = setter.function(params[name] if name in params else zeros(), array, np.int32(index))
        params[name] = array.block_until_ready()


def _set(stack: Array, array: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, array, index, 0)


def _random(shape: tuple[int, ...], dtype: np.dtype, seed: Array) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -0.03, 0.03).astype(dtype)
