"""Strided memory: a storage as the flat array that it is in eager PyTorch, for views that only strides describe."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax


def cast(array: Any, dtype: np.dtype) -> Array:
    """Convert to `dtype` as C does. XLA would saturate a float on its way to a small integer."""
    if jnp.iscomplexobj(array) and np.dtype(dtype).kind not in "cb":
        array = array.real
    if jnp.issubdtype(array.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        array = array.astype(jnp.int32)
    if dtype == jnp.float8_e4m3fn and array.dtype != dtype:  # it has no infinity, so PyTorch saturates it
        array = jnp.clip(array.astype(jnp.float32), -448, 448)
    return array.astype(dtype)


class Strided(NamedTuple):
    """Where a tensor's entries lie in its storage. Strides and offset count entries, not bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Strided":
        return Strided(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        """One past the address of the last entry, or 0 if there is none."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last + 1 if all(self.shape) else 0

    def may_overlap(self) -> bool:
        """Whether two entries may have the same address."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return all(self.shape)
            reach += (size - 1) * stride
        return False

    def addresses(self) -> Array:
        """Each entry's index in the flat storage."""
        steps = (lax.broadcasted_iota("int32", self.shape, axis) * stride for axis, stride in enumerate(self.strides))
        return sum(steps, jnp.full(self.shape, self.offset, "int32"))


class Memory(NamedTuple):
    """Access to a storage by address. Its value, `base`, is that of the tensor it was made for, which has `layout`."""

    layout: Strided

    def read(self, base: Array, part: Strided, dtype: np.dtype) -> Array:
        flat = self._flatten(base).view(dtype)
        if part.end > flat.size:
            raise RuntimeError(f"A view that ends at {part.end} is out of bounds for a storage of {flat.size}")
        return flat[part.addresses()] if part.end else jnp.zeros(part.shape, dtype)

    def write(self, base: Array, part: Strided, values: Array) -> Array:
        """The storage's value once `values` are written to `part`."""
        flat = self._flatten(base).view(values.dtype)
        flat = flat.at[part.addresses()].set(values).view(base.dtype)
        order = self._order()
        if order is None:
            return flat[self.layout.addresses()]
        return flat.reshape([base.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def _flatten(self, base: Array) -> Array:
        order = self._order()
        if order is None:
            return jnp.zeros(self.layout.end, base.dtype).at[self.layout.addresses()].set(base)
        return jnp.transpose(base, order).ravel()

    def _order(self) -> list[int] | None:
        """The axes from slowest to fastest, if the entries fill the memory."""
        shape, strides, _ = self.layout
        dense = self.layout.end == math.prod(shape) and not self.layout.may_overlap()
        return sorted(range(len(shape)), key=lambda axis: -strides[axis]) if dense else None
