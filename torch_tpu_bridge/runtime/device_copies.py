"""Moves a compiled module's weights and arguments to the devices, and its results back."""

import numpy as np
import torch
from jax import Array
from jax.sharding import Mesh
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError, UnsupportedError
from ..ops.memory import Strided
from ..ops.tensor import jax_dtype, to_numpy, to_torch
from ..parallel.layout import Layout
from ..parallel.placement import Placement
from ..tracing.attributes import stamp
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Leaf, Objects
from .gradients import guarded


class DeviceCopies:
    """The devices' copies of tensors, each kept until its tensor changes or goes."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._on_devices = WeakIdKeyDictionary()  # a tensor's copy, and the state of the tensor when that was made

    def release(self) -> None:
        self._on_devices = WeakIdKeyDictionary()

    def weight(self, name: str, tensor: torch.Tensor, layout: Layout | None) -> Array:
        if tensor.is_meta:
            raise InputError(f"The weight {name} is on the meta device, and so has no values.")
        if tensor not in self._on_devices or self._on_devices[tensor][0] != stamp(tensor):
            self._on_devices.pop(tensor, None)  # the devices may not have room for both
            placement = Placement(tuple(tensor.shape), jax_dtype(tensor.dtype), layout, self.mesh)
            array = placement.put(to_numpy(tensor))
            self._on_devices[tensor] = stamp(tensor), array
        return self._on_devices[tensor][1]

    def argument(self, tensor: torch.Tensor, leaf: Leaf) -> Array:
        old, array = self._on_devices.get(tensor, (None, None))
        if old and array.shape == leaf.shape and array.is_fully_replicated and old == stamp(tensor):
            return array
        values = to_numpy(tensor)
        padded = np.zeros(leaf.shape, values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        return Placement(padded.shape, padded.dtype, None, self.mesh).put(padded)

    def deliver(self, objects: Objects, leaf: Leaf, array: Array, sources: list[torch.Tensor], keep: bool) -> None:
        """With `keep`, the next call need not send it again: a cache's part for the encoder comes back unchanged."""
        tensor = to_torch(np.asarray(array)[tuple(map(slice, leaf.shape))], leaf.dtype)
        tensor = guarded(tensor, sources)
        if (written := objects.known.setdefault(leaf.number, tensor)) is not tensor:
            others = (x for x in objects.known.values() if isinstance(x, torch.Tensor) and x is not written)
            if any(x.untyped_storage()._cdata == written.untyped_storage()._cdata for x in others):
                raise UnsupportedError("The module writes to an argument that shares its memory with another.")
            _overwrite(written, tensor)
        elif keep and array.shape == leaf.shape:
            self._on_devices[tensor] = stamp(tensor), array


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.set_grad_enabled(source.requires_grad):
        if target.shape == source.shape:
            target.copy_(source)
        else:
            target.resize_as_(source).copy_(source)


def store_buffer(module: torch.nn.Module, name: str, tensor: torch.Tensor, weights: NamedWeights) -> None:
    old = module._buffers.get(name)
    if old is not None and any(_overlap(old, other) for other in weights.tensors.values() if other is not old):
        raise UnsupportedError(f"The module writes to its buffer {name}, which shares its memory with another.")
    if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
        _overwrite(old, tensor)
    else:
        module._buffers[name] = tensor


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.untyped_storage()._cdata != other.untyped_storage()._cdata:
        return False
    starts, ends = zip(
        *((x.storage_offset() * x.itemsize, Strided.of(x).end * x.itemsize) for x in (one, other)), strict=True
    )
    return max(starts) < min(ends)
