"""Moves a compiled module's weights and arguments to the devices, and its results back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import NamedSharding
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from ..compile_cache.jit import XlaCompiler
from ..errors import InputError, UnsupportedError
from ..ops.memory import Strided
from ..ops.tensor import jax_dtype, to_numpy
from ..parallel.layout import Layout
from ..parallel.placement import Placement
from ..parallel.resharding import reshard
from ..tracing.attributes import stamp
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Branch, Leaf, Objects, Skeleton, leaves, walk
from .device_tensor import DeviceTensor, DeviceValue, is_on_devices, move_to_devices
from .gradients import guarded
from .torchax_tensors import base_array, is_torchax, write_torchax

NO_TRACERS = (
    "A module from ttb.compile cannot run under jax.jit, jax.grad or jax.vmap, since it is not a pure function. "
    "ttb.to_jax(module) gives one."
)
_KEEP_ALL = ContextVar("keep_all_results", default=False)


@contextmanager
def keeping_results() -> Iterator[None]:
    """Within this, every result is a `DeviceTensor`, and not only those in a cache."""
    token = _KEEP_ALL.set(True)
    try:
        yield
    finally:
        _KEEP_ALL.reset(token)


def in_caches(skeleton: Skeleton) -> set[int]:
    """The numbers of the tensors that lie within a Transformers `Cache`."""
    caches = [x for x in walk(skeleton) if isinstance(x, Branch) and x.kind and issubclass(x.kind, Cache)]
    return {leaf.number for cache in caches for leaf in leaves(cache)}


class DeviceCopies:
    """Moves tensors to and from the devices. A weight's copy there is kept until the weight changes or goes."""

    def __init__(self, compiler: XlaCompiler) -> None:
        self.mesh = compiler.mesh
        self._replicated = compiler.replicated
        self._on_devices = WeakIdKeyDictionary()  # a tensor's state when it was copied, the copy, and its placement
        self._resize = cache(lambda sharding: compiler.jit(_resize, static=2, out_shardings=sharding))

    def release(self) -> None:
        self._on_devices = WeakIdKeyDictionary()

    def weight(self, name: str, tensor: torch.Tensor, layout: Layout | None) -> Array:
        """The tensor on the devices. It has that layout, unless it is there already in other even shards."""
        if is_torchax(tensor):
            return self._torchax_weight(tensor, layout)
        wanted = Placement(tuple(tensor.shape), jax_dtype(tensor.dtype), layout, self.mesh)
        return self._copy(name, tensor, wanted, lambda held: _is_in_order(held) and held.dtype == wanted.dtype)

    def placed(self, name: str, tensor: torch.Tensor, wanted: Any) -> Any:
        """The tensor on the devices, exactly as a model's placement has it. A copy placed otherwise is replaced."""

        def serves(held: Any) -> bool:
            if not (_is_in_order(held) and _is_in_order(wanted) and held.dtype == wanted.dtype):
                return held == wanted
            return held.abstract.sharding.is_equivalent_to(wanted.abstract.sharding, tensor.ndim)

        return self._copy(name, tensor, wanted, serves)

    def _copy(self, name: str, tensor: torch.Tensor, wanted: Any, serves: Callable[[Any], bool]) -> Any:
        if tensor.is_meta:
            raise InputError(f"The weight {name} is on the meta device, and so has no values.")
        state, array, held = self._on_devices.get(tensor, (None, None, None))
        if held is None or state != stamp(tensor) or not serves(held):
            del array
            self._on_devices.pop(tensor, None)  # the devices may not have room for both
            array = wanted.put(to_numpy(tensor))
            self._on_devices[tensor] = stamp(tensor), array, wanted
        return array

    def _torchax_weight(self, tensor: Any, layout: Layout | None) -> Array:
        """A torchax tensor's array on the mesh. Such a tensor changes only by taking another array."""
        base = base_array(tensor)
        if isinstance(base, jax.core.Tracer):
            raise UnsupportedError(NO_TRACERS)
        if tensor not in self._on_devices or self._on_devices[tensor][0] is not base:
            self._on_devices.pop(tensor, None)
            placement = Placement(tuple(tensor.shape), base.dtype, layout, self.mesh)
            self._on_devices[tensor] = base, reshard(tensor.jax(), placement.abstract.sharding)
        return self._on_devices[tensor][1]

    def argument(self, tensor: torch.Tensor, leaf: Leaf, sharding: NamedSharding | None = None) -> Array:
        """The tensor on the devices, padded to the leaf's shape. It is replicated unless `sharding` says otherwise."""
        sharding = sharding or self._replicated
        if is_on_devices(tensor):
            tensor.on_devices = DeviceValue(self._resized(tensor.on_devices, leaf, sharding))
            return tensor.on_devices.array
        padded = torch.zeros(leaf.shape, dtype=tensor.dtype, device="cpu")
        padded[tuple(map(slice, tensor.shape))] = tensor.detach()
        values = to_numpy(padded)  # not of the tensor itself, whose storage NumPy would pin for good
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def _resized(self, value: DeviceValue, leaf: Leaf, sharding: NamedSharding) -> Array:
        """A value on the devices, padded or cut to the leaf's shape. The program depends only on the padded shapes."""
        array = value.array if value.array.sharding == sharding else reshard(value.array, self._replicated)
        resize = self._resize(sharding)
        dtype = jax_dtype(leaf.dtype)
        if value.rows is not None:
            rows = np.pad(value.rows, (0, leaf.shape[0] - len(value.rows)))
            return resize(leaf.shape, dtype, array, rows)
        if (array.shape, array.dtype) != (leaf.shape, dtype):
            return resize(leaf.shape, dtype, array)
        return reshard(array, sharding)

    def deliver(self, objects: Objects, leaf: Leaf, array: Array, sources: list[torch.Tensor], keep: bool) -> None:
        """Make a result, cut to the leaf's shape, or write it to the argument that it is the new value of.

        With `keep`, it stays on the devices until its values are needed.
        """
        value = DeviceValue(array)
        written = objects.known.get(leaf.number)
        if written is None:
            if (keep or _KEEP_ALL.get()) and not sources:
                objects.known[leaf.number] = DeviceTensor(value, leaf.shape, leaf.dtype)
            else:
                objects.known[leaf.number] = guarded(value.fetch(leaf.shape, leaf.dtype), sources)
            return
        may_stay = (keep or is_on_devices(written)) and not sources
        if may_stay and move_to_devices(written, value, leaf.shape):
            return
        write_argument(objects, leaf, guarded(value.fetch(leaf.shape, leaf.dtype), sources))


def write_argument(objects: Objects, leaf: Leaf, tensor: torch.Tensor) -> None:
    """Give the argument that `leaf` stands for the value of `tensor`."""
    written = objects.known[leaf.number]
    others = (x for x in objects.known.values() if isinstance(x, torch.Tensor) and x is not written)
    if any(not is_on_devices(x) and _share_storage(x, written) for x in others):
        raise UnsupportedError("The module writes to an argument that shares its memory with another.")
    _overwrite(written, tensor)


def _is_in_order(placement: Any) -> bool:
    """Whether its array is the tensor itself, with nothing padded, repeated or permuted."""
    if not isinstance(placement, Placement):
        return False
    return placement.layout is None or np.array_equal(placement.layout.index.ravel(), range(placement.layout.size))


def _resize(shape: tuple[int, ...], dtype: np.dtype, array: Array, rows: Array | None = None) -> Array:
    """Take the given rows, and pad or cut the end of each axis."""
    if rows is not None:
        array = array.at[rows].get(mode="promise_in_bounds")
    widths = [(0, new - old, 0) for new, old in zip(shape, array.shape, strict=True)]
    return lax.pad(array.astype(dtype), np.zeros((), dtype), widths)


def _share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.set_grad_enabled(source.requires_grad):
        if target.shape == source.shape:
            target.copy_(source)
        else:
            target.resize_as_(source).copy_(source)


def store_buffer(
    module: torch.nn.Module, name: str, array: Array, shape: tuple[int, ...], dtype: torch.dtype, weights: NamedWeights
) -> None:
    """Give a buffer the value of `array`, cut to `shape`."""
    old = module._buffers.get(name)
    if is_torchax(old):
        write_torchax(old, lax.slice(array, [0] * array.ndim, shape), weights.tensors.values())
        return
    store_tensor(module, name, DeviceValue(array).fetch(shape, dtype), weights)


def store_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor, weights: NamedWeights) -> None:
    """Give a buffer on the host the value of `tensor`."""
    old = module._buffers.get(name)
    if old is not None and any(_overlap(old, other) for other in weights.tensors.values() if other is not old):
        raise UnsupportedError(f"The module writes to its buffer {name}, which shares its memory with another.")
    if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
        _overwrite(old, tensor)
    else:
        module._buffers[name] = tensor


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not _share_storage(one, other):
        return False
    starts, ends = zip(
        *((x.storage_offset() * x.itemsize, Strided.of(x).end * x.itemsize) for x in (one, other)), strict=True
    )
    return max(starts) < min(ends)
