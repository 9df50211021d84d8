"""Checks named tensors against a module's weights, and sends each to its shards."""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ..compat import without_torchax_modes
from ..errors import CheckpointError
from ..ops.tensor import to_numpy, to_torch
from ..parallel.placement import Placement, TablePlacement
from ..parallel.resharding import reshard
from ..tracing.named_weights import NamedWeights
from .conversion import Named
from .quantization.host import HostQuantized
from .quantization.placement import QuantizedPlacement
from .store import Params, ParamStore
from .stream import without_values

_MISMATCH = "Check that the config and the weights are of the same model, or download them again."


class WeightLoader:
    """Fills a `ParamStore` with a module's weights, one at a time. Names are as in the module's `state_dict`."""

    def __init__(self, weights: NamedWeights, store: ParamStore) -> None:
        self._weights = weights
        self._store = store

    @without_torchax_modes()
    def load(self, stream: Iterable[Named]) -> Params:
        """Send every weight of `stream` to the devices. It raises if any is missing."""
        params: Params = {}
        placed = set()
        for name, tensor in self._checked(stream):
            self._put(params, name, tensor)
            placed.add(name)
        self.check_complete(placed)
        return self.with_computed(params, placed)

    @without_torchax_modes()
    def update(self, params: Params, stream: Callable[[], Iterable[Named]]) -> None:
        """Change `params` in place, once a first pass over `stream()` has found every weight valid."""
        deque(self._checked(stream()), maxlen=0)
        for name, tensor in self._checked(stream()):
            self._put(params, name, tensor)

    def random(self) -> Params:
        """Random weights, made on the devices."""
        tensors = self._weights.tensors
        params: Params = {}
        trained = [name for name in self._store.placements if isinstance(tensors.get(name), torch.nn.Parameter)]
        for seed, name in enumerate(trained):
            self._store.put_random(params, name, seed)
        for name in self._weights.on_host:
            if tensors[name].is_meta:
                values = torch.rand(tensors[name].shape, generator=torch.Generator())
                self._put({}, name, values.to(tensors[name].dtype) * 0.03)
        return self.with_computed(params, trained)

    def check_complete(self, given: Iterable[str]) -> None:
        """Raise if a weight that a checkpoint should have is not among the `given` names."""
        weights = self._weights
        lacking = weights.module.state_dict().keys() - map(weights.names.get, given)
        if missing := [name for name in (*self._store.placements, *weights.on_host) if name in lacking]:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise CheckpointError(f"Weights are missing: {', '.join(missing[:5])}{more}. {_MISMATCH}")

    def with_computed(self, params: Params, placed: Iterable[str]) -> Params:
        """Add the buffers that the module computed for itself, such as RoPE frequencies, and zeros for adapters."""
        tensors = self._weights.tensors
        for name in sorted(self._store.placements.keys() - placed):
            self._store.put(params, name, tensors[name] if name in tensors else np.zeros(self._store.shape_of(name)))
        return params

    def _checked(self, stream: Iterable[Named]) -> Iterator[Named]:
        """Each tensor under its own name and in its own dtype. Those with no effect on the output are skipped.

        Of the weights that only other hosts hold, nothing is looked at but the shape and the dtype.
        """
        weights = self._weights
        aliases = Counter(weights.names.values())
        checksums: dict[str, int] = {}
        on_devices: dict[str, Any] = {}
        remote = self._store.remote.difference(weights.on_host)
        unwanted = {given for given, name in weights.names.items() if name in remote}
        for given, tensor in without_values(stream, unwanted):
            name = weights.names.get(given)
            if name is None:
                raise CheckpointError(f"{type(weights.module).__name__} has no weight named {given}.")
            placement = self._store.placements.get(name)
            like = weights.tensors[name]
            if name in on_devices:
                if not _equals(on_devices[name], tensor):
                    raise CheckpointError(f"The weight {given} is tied to another, but their values differ.")
                continue
            if isinstance(tensor, jax.Array):
                if self._takes_on_devices(name, tensor):
                    on_devices[name] = tensor
                    yield name, tensor
                    continue
                tensor = to_torch(jax.device_get(tensor), getattr(torch, tensor.dtype.name))
            is_wanted = given not in unwanted
            if is_wanted and isinstance(tensor, HostQuantized) and not isinstance(placement, QuantizedPlacement):
                tensor = tensor.to(like.dtype)  # the model does more than multiply by it
            if tensor.shape != like.shape:
                shapes = f"{tuple(tensor.shape)}, not {tuple(like.shape)}"
                raise CheckpointError(f"The weight {given} has shape {shapes}. {_MISMATCH}")
            if not (placement or name in weights.on_host):
                continue
            checksum = 0
            if isinstance(tensor, torch.Tensor):
                if like.is_floating_point() and (not tensor.is_floating_point() or tensor.itemsize < 2):
                    kind = str(tensor.dtype).removeprefix("torch.")
                    raise CheckpointError(f"The weight {given} is stored as {kind}, which means nothing unscaled.")
                tensor = tensor.to(like.dtype) if is_wanted else tensor
                if is_wanted and aliases[name] > 1:
                    checksum = zlib.crc32(to_numpy(tensor).ravel().view(np.uint8))
            if checksums.setdefault(name, checksum) != checksum:
                raise CheckpointError(f"The weight {given} is tied to another, but their values differ.")
            yield name, tensor

    def _takes_on_devices(self, name: str, array: jax.Array) -> bool:
        """Whether it needs nothing that only the host does, such as quantizing, or saying what is wrong with it."""
        is_plain = isinstance(self._store.placements.get(name), Placement | TablePlacement)
        matches = array.shape == self._weights.tensors[name].shape and array.dtype.itemsize > 1
        return is_plain and matches and jnp.issubdtype(array.dtype, jnp.floating) and name not in self._weights.on_host

    def _put(self, params: Params, name: str, tensor: torch.Tensor | HostQuantized) -> None:
        if name in self._store.placements:
            self._store.put(params, name, tensor)
        if name in self._weights.on_host:
            own = self._weights.tensors[name]
            tensor = tensor.to(own.dtype)
            if own.is_meta:
                torch.utils.swap_tensors(own, torch.nn.Parameter(tensor.clone(), requires_grad=False))
            else:
                own.detach().copy_(tensor)


def _equals(array: jax.Array, other: Any) -> bool:
    if other.shape != array.shape:
        return False
    other = reshard(other, array.sharding) if isinstance(other, jax.Array) else to_numpy(other)
    return bool(jax.device_get(jnp.array_equal(array, other)))
