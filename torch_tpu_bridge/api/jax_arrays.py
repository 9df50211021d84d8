"""Calls of a compiled module on JAX arrays and torchax tensors, whose results are of the same kind."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import Sharding
from torch.utils import _pytree as pytree
from transformers import Cache

from ..compat import without_torchax_modes
from ..errors import UnsupportedError
from ..ops.jax_calls import torch_dtype
from ..parallel.resharding import replicated_like, reshard
from ..runtime.device_copies import NO_TRACERS, DeviceCopies, in_caches, keeping_results
from ..runtime.device_tensor import DeviceTensor, DeviceValue
from ..runtime.torchax_tensors import base_array, is_torchax, torchax_like, write_torchax
from ..tracing.structure import Leaf, Objects, leaves

type _Args = tuple[Any, ...]
type _Kwargs = dict[str, Any]


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """Within this, the caller's torchax modes, JAX trace and mesh are set aside. Weights may be sent to the devices."""
    with (
        without_torchax_modes(),
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.transfer_guard_host_to_device("allow"),
    ):
        yield


class ArrayArguments:
    """The arguments of one call, among which may be JAX arrays and torchax tensors."""

    def __init__(self, args: _Args, kwargs: _Kwargs, copies: DeviceCopies) -> None:
        self._arguments = args, kwargs
        self._theirs = Objects()
        self._given = self._theirs.describe((args, kwargs))
        self._arrays = {number: x for number, x in self._theirs.known.items() if _holds_array(x)}
        self._kind = _ArrayKind.of(self._arrays.values(), copies) if self._arrays else None
        self._ours = Objects()

    @contextmanager
    def as_tensors(self, trained: Iterable[torch.Tensor]) -> Iterator[tuple[_Args, _Kwargs]]:
        """The arguments with a `DeviceTensor` for each array, in copies of their containers. Make the call within this.

        `trained` are the parameters for which the caller may expect gradients.
        """
        if self._kind is None:
            yield self._arguments
            return
        tensors = {number: x for number, x in self._theirs.known.items() if isinstance(x, torch.Tensor)}
        if is_torchax(self._kind.example):
            _refuse_gradients([*tensors.values(), *trained])
        self._ours.known = tensors | {number: self._kind.to_tensor(x) for number, x in self._arrays.items()}
        self._arguments = self._ours.build(self._given)
        with keeping_results(), torch.no_grad():
            yield self._arguments

    def finish(self, result: Any) -> Any:
        """The call's result in the arguments' kind. What it changed in the copies is changed in the originals."""
        if self._kind is None:
            return result
        after = self._ours.describe((self._arguments, result))
        cached = in_caches(after)
        known = self._theirs.known
        for leaf in leaves(after):
            tensor = self._ours.known[leaf.number]
            if leaf.number not in known:
                stays = leaf.number in cached or _holds_array(tensor)
                known[leaf.number] = tensor if stays else self._kind.from_tensor(tensor)
            elif leaf.number in self._arrays and tensor._version:
                known[leaf.number] = self._kind.write(self._arrays[leaf.number], tensor, self._arrays.values())
        return self._theirs.build(after)[1]


def _refuse_gradients(tensors: Iterable[torch.Tensor]) -> None:
    """Raise if any of the tensors needs a gradient.

    Autograd would take the results for constants. JAX arrays need no such check, since it never sees those.
    """
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise UnsupportedError(
            "A module from ttb.compile computes no gradients for a call on torchax tensors. Use torch.no_grad(), "
            "tensors on the CPU with gradients=True, or ttb.to_jax."
        )


def generate_on_arrays(generate: Callable[..., Any], args: _Args, kwargs: _Kwargs, copies: DeviceCopies) -> Any:
    """Call `generate`, whose loop runs on the host, and give its results the kind of its inputs."""
    arrays = list(filter(_holds_array, pytree.tree_leaves((args, kwargs), _is_cache)))
    if not arrays:
        return generate(*args, **kwargs)
    kind = _ArrayKind.of(arrays, copies)
    args, kwargs = pytree.tree_map_only(_holds_array, kind.to_tensor, (args, kwargs), _is_cache)
    return pytree.tree_map_only(torch.Tensor, kind.from_tensor, generate(*args, **kwargs), _is_cache)


@dataclass(frozen=True)
class _ArrayKind:
    """Converts a call's arrays to tensors, and its results to what `example` is, with the given sharding."""

    example: Any
    sharding: Sharding
    x64: bool
    copies: DeviceCopies

    @staticmethod
    def of(arguments: Iterable[Any], copies: DeviceCopies) -> "_ArrayKind":
        """The kind of a call's results: torchax tensors if any argument is, replicated on the widest's devices."""
        arguments = list(arguments)
        arrays = [base_array(x) if is_torchax(x) else x for x in arguments]
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise UnsupportedError(NO_TRACERS)
        widest = max(arrays, key=lambda x: (len(x.sharding.device_set), x.committed))
        example = next(filter(is_torchax, arguments), arguments[0])
        return _ArrayKind(example, replicated_like(widest.sharding), jax.enable_x64.value, copies)

    def to_tensor(self, x: Any) -> torch.Tensor:
        array = x.jax() if is_torchax(x) else x
        return DeviceTensor(DeviceValue(array), array.shape, torch_dtype(array.dtype, self.x64))

    def from_tensor(self, tensor: torch.Tensor) -> Any:
        array = reshard(self._array(tensor), self.sharding)
        return torchax_like(self.example, array) if is_torchax(self.example) else array

    def write(self, argument: Any, tensor: torch.Tensor, others: Iterable[Any]) -> Any:
        """Carry a write to `tensor` back to the argument that it stands for. It returns what has the new value."""
        if is_torchax(argument):
            write_torchax(argument, self._array(tensor), others)
            return argument
        warnings.warn(
            "The module writes to an argument that is a JAX array, which cannot change, so it wrote to a copy.",
            stacklevel=5,
        )
        return reshard(self._array(tensor), self.sharding)

    def _array(self, tensor: torch.Tensor) -> Array:
        """The tensor's values with no padding, in the type that the caller's JAX has for them."""
        with jax.enable_x64(True):
            array = self.copies.argument(tensor, Leaf(0, tuple(tensor.shape), tensor.dtype))
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == array.dtype:
            return array
        with jax.enable_x64(True), jax.transfer_guard_device_to_host("allow"):
            narrowed, is_exact = _narrow(array, dtype)
            if dtype.kind in "iu" and not is_exact:
                raise UnsupportedError("A result holds integers that do not fit in 32 bits. Turn on jax_enable_x64.")
        return narrowed


@jax.jit(static_argnums=1)
def _narrow(array: Array, dtype: np.dtype) -> tuple[Array, Array]:
    narrowed = array.astype(dtype)
    return narrowed, (narrowed == array).all()


def _holds_array(x: object) -> bool:
    return isinstance(x, Array) or is_torchax(x)


def _is_cache(x: object) -> bool:
    return isinstance(x, Cache)
