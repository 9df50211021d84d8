"""Quantized weights, and the XLA reference of their matmul. `matmul/` has the Pallas kernels."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.pallas import tpu as pltpu
from jax.tree import static
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Int32, Num

from .arrays import LANES, precision_for, round_up, saturate
from .padded import PaddedTable

SUBLANES = 8
# Mosaic cannot load these types on every chip, so scales of them are stored as their bits.
SCALE_BITS = {"float8_e8m0fnu": "uint8", "float16": "int16"}


class Extent(NamedTuple):
    """The size of a quantized matrix on one device: its inputs, its outputs and its groups."""

    inputs: int
    outputs: int
    groups: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A quantized matrix, or a stack of them: `(values - zeros) * scales` in `dtype`, transposed if `transposed`.

    Equal groups of consecutive inputs share a scale, unless `groups` gives each input's group. Inputs come before
    outputs, since a TPU splits and merges that axis for free. With `int8_inputs`, the activations are quantized too,
    token by token, and integers are multiplied. `output_scales` scale the scales, as in NVFP4.

    With `unpadded`, it is *tiled*: each device's part of each array is padded to whole tiles with finite numbers. XLA
    then has no reason to store one in another order, and the Pallas kernels read it where it lies.
    """

    values: Num[Array, "*stack in out"]
    scales: Num[Array, "*stack groups out"]
    zeros: Int8[Array, "*stack groups out"] | None
    groups: Int32[Array, "*stack 1 in"] | None
    output_scales: Float[Array, "*stack 1 out"] | None
    dtype: DTypeLike = static()  # noqa: RUF009
    transposed: bool = static()
    int8_inputs: bool = static()
    unpadded: Extent | None = static(default=None)  # noqa: RUF009

    @property
    def extent(self) -> Extent:
        return self.unpadded or Extent(self.values.shape[-2], self.values.shape[-1], self.scales.shape[-2])

    @property
    def shape(self) -> tuple[int, ...]:
        inputs, outputs, _ = self.extent
        return *self.values.shape[:-2], *((outputs, inputs) if self.transposed else (inputs, outputs))

    @property
    def group_size(self) -> int | None:
        """How many consecutive inputs share a scale. None if all do, or if `groups` says which."""
        inputs, _, groups = self.extent
        return inputs // groups if groups > 1 and self.groups is None else None

    def __getitem__(self, index: Array | int | tuple[Array | int | None, ...] | None) -> "Quantized":
        """Index the leading axes of a stack."""
        stack = self
        if not pltpu.is_tpu_device():  # a CPU would dequantize all of a stack ahead of the loop that reads it
            stack, index = lax.optimization_barrier((stack, index))
        return jax.tree.map(lambda part: part[index], stack)

    def tiled_shapes(self) -> dict[str, tuple[int, int]]:
        """The last two sizes of each of its arrays once it is tiled, by field. Padded inputs make whole groups."""
        inputs, outputs, groups = self.extent
        step = LANES if self.groups is not None else math.lcm(_tile_rows(self.values.dtype), self.group_size or 1)
        rows = round_up(inputs, step)
        groups = rows // self.group_size if self.group_size else groups
        columns = round_up(outputs, LANES)
        shapes = {"values": (rows, columns), "groups": (1, rows), "output_scales": (1, columns)}
        for name in "scales", "zeros":
            if (part := getattr(self, name)) is not None:
                shapes[name] = _padded_rows(groups, part.dtype), columns
        return {name: shape for name, shape in shapes.items() if getattr(self, name) is not None}

    def tiled(self) -> "Quantized":
        """The tiled form of a matrix that is in NumPy arrays, for one device."""
        parts: dict[str, Any] = {}
        for name, shape in self.tiled_shapes().items():
            part = getattr(self, name)
            parts[name] = np.zeros((*part.shape[:-2], *shape), part.dtype)
            parts[name][..., : part.shape[-2], : part.shape[-1]] = part
        return replace(self, **parts, unpadded=self.extent)

    def trimmed(self) -> "Quantized":
        """The same matrix, not tiled."""
        if not self.unpadded:
            return self
        inputs, outputs, groups = self.unpadded

        def trim(part: Array | None, rows: int, columns: int) -> Any:
            return None if part is None else part[..., :rows, :columns]

        return replace(
            self,
            values=trim(self.values, inputs, outputs),
            scales=trim(self.scales, groups, outputs),
            zeros=trim(self.zeros, groups, outputs),
            groups=trim(self.groups, 1, inputs),
            output_scales=trim(self.output_scales, 1, outputs),
            unpadded=None,
        )

    def widened(self) -> Array:
        """The dequantized array, of shape `shape`."""
        matrix = self.trimmed()._dequantize()
        return matrix.swapaxes(-1, -2) if self.transposed else matrix

    def multiply(self, x: Float[Array, "*tokens in"]) -> Float[Array, "*tokens out"]:
        """`x` times this matrix. Symmetric per-channel scales are applied to the result, and others to the matrix."""
        if self.unpadded:
            return self.trimmed().multiply(x)
        precision = precision_for(x.dtype)
        if self.scales.shape[0] > 1 or self.zeros is not None:
            return jnp.tensordot(x, self._dequantize(), 1, precision=precision)
        scales = self._float_scales()[0]
        if self.int8_inputs:
            x_int8, x_scale = round_rows(x)
            out = jnp.tensordot(x_int8, self.values, 1, preferred_element_type=jnp.int32)
            return (out * x_scale * scales).astype(x.dtype)
        values = self.values.astype(x.dtype)  # exact
        out = jnp.tensordot(x, values, 1, precision=precision, preferred_element_type=jnp.float32)
        return (out * scales).astype(x.dtype)

    def _float_scales(self) -> Float[Array, "*stack groups out"]:
        scales = self.scales
        for name, bits in SCALE_BITS.items():
            if scales.dtype == bits:
                scales = lax.bitcast_convert_type(scales, jnp.dtype(name))
        scales = scales.astype(jnp.float32)
        return scales if self.output_scales is None else scales * self.output_scales

    def _dequantize(self) -> Float[Array, "*stack in out"]:
        values = self.values
        per_group = self._float_scales(), self.zeros
        if self.groups is None:
            values = values.reshape(*self.scales.shape[:-1], -1, values.shape[-1])
            scales, zeros = jax.tree.map(lambda part: part[..., None, :], per_group)
        else:
            groups = self.groups.swapaxes(-1, -2)
            scales, zeros = jax.tree.map(lambda part: jnp.take_along_axis(part, groups, -2, "clip"), per_group)
        values = values.astype(jnp.float32)
        if zeros is not None:
            values = values - zeros
        return (values * scales).astype(self.dtype).reshape(self.values.shape)


def round_rows(x: Float[Array, "*rows in"]) -> tuple[Int8[Array, "*rows in"], Float[Array, "*rows 1"]]:
    """Each row as int8, and its scale."""
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / 127
    return saturate(x / scale, jnp.int8), scale


def widened(x: Any) -> Any:
    """A weight as the model has it, if it is stored quantized or padded. Anything else passes through."""
    return x.widened() if isinstance(x, Quantized | PaddedTable) else x


def _tile_rows(dtype: DTypeLike) -> int:
    """The rows in a tile, which has eight sublanes of 32 bits."""
    return SUBLANES * 32 // jax.dtypes.itemsize_bits(dtype)


def _padded_rows(rows: int, dtype: DTypeLike) -> int:
    """The rows once they are padded to whole tiles. An array of few rows has smaller tiles: of 1, 2 or 4 sublanes."""
    whole = _tile_rows(dtype)
    tile = min(max(1 << (rows - 1).bit_length(), whole // SUBLANES), whole)
    return round_up(rows, tile)
