"""Sleep mode's work on the weights: they leave the devices for pinned host memory, or are discarded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..compile_cache.jit import Call, Jitted
from ..weights.store import Params
from ..wrappers.base import CausalModel


class SleepingWeights:
    """Moves a model's `params`, and those of any drafts, off the devices and back. The dicts change in place."""

    def __init__(self, model: CausalModel, params: Params, drafts: Sequence[Params]) -> None:
        self._model = model
        self._params = params
        self._all = [params, *drafts]
        self._fillers: dict[Any, Jitted] = {}
        store = model.param_store
        trained = store.placements.keys() & model.weights.trained
        key_of = {name: store.stacked.get(name, (name,))[0] for name in store.placements}
        kept = {key for name, key in key_of.items() if name not in trained}
        self._discardable = {name: key_of[name] for name in trained if key_of[name] not in kept}

    def calls(self) -> list[Call]:
        """The programs that `wake_up` runs after a discard."""
        shapes = [self._model.param_store.shapes[key] for key in set(self._discardable.values())]
        return list(map(self._filler, jax.tree.leaves(shapes)))

    def sleep(self, discard: bool) -> None:
        """With `discard`, only what no update would bring back is kept: buffers, adapters, scales and drafts."""
        if discard:
            self._model.param_store.discarded |= self._discardable.keys()
            for key in set(self._discardable.values()):
                del self._params[key]
        self._move("pinned_host")

    def wake_up(self) -> None:
        """A discarded weight comes back as NaN, so that a part of it which no update fills cannot pass unseen."""
        self._move("device")
        for key in sorted(set(self._discardable.values()) - self._params.keys()):
            self._params[key] = jax.tree.map(lambda like: self._filler(like)(), self._model.param_store.shapes[key])

    def _move(self, memory_kind: str) -> None:
        """An array that a draft shares with its target stays one array."""
        arrays = {id(array): array for array in jax.tree.leaves(self._all)}
        moved = {key: jax.device_put(x, x.sharding.with_memory_kind(memory_kind)) for key, x in arrays.items()}
        jax.block_until_ready(moved)
        for params in self._all:
            params |= jax.tree.map(lambda array: moved[id(array)], params)

    def _filler(self, like: jax.ShapeDtypeStruct) -> Call:
        if like.sharding not in self._fillers:
            compiler = self._model.options.compiler
            self._fillers[like.sharding] = compiler.jit(_no_values, static=2, out_shardings=like.sharding)
        return Call(self._fillers[like.sharding], (like.shape, like.dtype))


def _no_values(shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 0, dtype)
