"""Puts a quantized matrix on the mesh, with the scales that each device's shard needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from ...errors import CheckpointError
from ...kernels.quantized import SCALE_BITS, SUBLANES, Quantized
from ...parallel.layout import Layout, even, local_shape
from ...parallel.mesh import AXIS
from ...parallel.placement import Placement
from .host import Encoding, HostQuantized, encode

_SHORTEST_RUN = 16  # a scale for fewer inputs than this would cost more than the values save


@dataclass(frozen=True)
class QuantizedPlacement:
    """The placement of a quantized matrix's values, scales and zero points.

    `plain` is where the weight would lie unquantized, and `axis` is that of its inputs. If `tiled`, each
    device's shards are padded for the Pallas kernels.
    """

    plain: Placement
    encoding: Encoding
    axis: int
    int8_inputs: bool
    tiled: bool = False

    @property
    def abstract(self) -> Any:
        return jax.tree.map(lambda part: part.abstract, self._parts)

    def put(self, name: str, weight: Tensor | HostQuantized) -> Quantized:
        """Send each device its shard. A weight that is not yet quantized is rounded first."""
        if isinstance(weight, Tensor):
            weight = encode(weight.detach().swapaxes(self.axis, -1), self.encoding).swapped()
        elif (weight.encoding, weight.axis) != (self.encoding, self.axis):
            raise CheckpointError(f"The weight {name} is not quantized along its inputs, or not alike in its parts.")
        elif weight.axis == -1:
            weight = weight.swapped()
        parts: Any = self._parts
        if not all(part.isfinite().all() for part in (weight.scales, weight.output_scales) if part is not None):
            raise CheckpointError(f"The weight {name} holds NaN or infinity.")
        groups = self._groups[None] if weight.groups is None else weight.groups[..., :1].mT.numpy()
        if weight.groups is not None and (weight.groups != weight.groups[..., :1]).any():
            raise CheckpointError(f"The parts of the weight {name} have their inputs grouped in different orders.")
        rows = slice(None) if self._runs is None else self._runs
        values = weight.values.contiguous().numpy()
        dtype = parts.values.dtype
        scales = weight.scales.float().numpy().astype(jnp.dtype(self.encoding.scale_dtype))
        arrays = {
            "values": values.astype(dtype) if self.encoding.dtype == "int4" else values.view(dtype),
            "scales": scales.view(parts.scales.dtype)[..., rows, :],
            "zeros": None if weight.zeros is None else weight.zeros.numpy()[..., rows, :],
            "groups": parts.groups and np.broadcast_to(groups, (*values.shape[:-2], *groups.shape[-2:])).astype("i"),
            "output_scales": None if weight.output_scales is None else weight.output_scales.numpy(),
        }
        return jax.tree.map(_put_padded, parts, replace(parts, **arrays))

    @cached_property
    def _groups(self) -> np.ndarray:
        """The group of each input, where groups are contiguous."""
        size = self.plain.shape[self.axis]
        return np.arange(size) // (self.encoding.group or size)

    @cached_property
    def _layout(self) -> Layout | None:
        """The layout of the values, whose last axes are the inputs and the outputs."""
        layout = self.plain.layout
        rank = len(self.plain.shape)
        if layout and layout.axis >= rank - 2:
            shards_inputs = layout.axis == rank + self.axis
            return layout.on(rank - 2 if shards_inputs else rank - 1)
        return layout

    def _is_sharded(self, axis: int) -> bool:
        """Whether the values are partitioned along their inputs (-2) or their outputs (-1)."""
        return self._layout is not None and self._layout.axis == len(self.plain.shape) + axis

    @cached_property
    def _runs(self) -> np.ndarray | None:
        """The group of each run, if the inputs as the devices hold them fall into equal runs that each lie in one."""
        by_device = self._groups[self._layout.index] if self._layout and self._is_sharded(-2) else self._groups[None]
        boundaries = np.flatnonzero(np.diff(by_device).any(0)) + 1
        run_length = np.gcd.reduce([by_device.shape[1], *boundaries])
        if self.tiled:  # the kernels scale whole sublanes at a time, or else all of a device's inputs
            is_long = run_length % SUBLANES == 0 or run_length == by_device.shape[1]
        else:
            is_long = run_length >= min(_SHORTEST_RUN, self.encoding.group or 0)
        regular = is_long and not self.encoding.shuffled
        return by_device[:, ::run_length].ravel() if regular and by_device.any() else None

    @cached_property
    def _parts(self) -> Quantized:
        """A `Quantized` with a `Placement` in place of each array."""
        *stack, inputs, outputs = self.plain.shape
        if self.axis != -2:
            inputs, outputs = outputs, inputs
        mesh = self.plain.mesh
        scale_rows = int(self._groups[-1]) + 1 if self._runs is None else len(self._runs)
        if not self._is_sharded(-2):
            scale_layout = self._layout
        elif self._runs is None:
            scale_layout = None  # replicated, since any device may need any group's scale
        else:
            scale_layout = even(len(stack), scale_rows, mesh.shape[AXIS])
        needs_groups = self._runs is None and scale_rows > 1
        group_layout = None if self._is_sharded(-1) else self._layout
        if group_layout and self._is_sharded(-2):
            group_layout = group_layout.on(len(stack) + 1)
        output_layout = None if self._is_sharded(-2) else self._layout
        scale_dtype = SCALE_BITS.get(self.encoding.scale_dtype, self.encoding.scale_dtype)

        def part(rows: int, columns: int, dtype: str, layout: Layout | None) -> Any:
            return Placement((*stack, rows, columns), jnp.dtype(dtype), layout, mesh)

        parts = Quantized(
            values=part(inputs, outputs, self.encoding.dtype, self._layout),
            scales=part(scale_rows, outputs, scale_dtype, scale_layout),
            zeros=part(scale_rows, outputs, "int8", scale_layout) if self.encoding.zeros else None,
            groups=part(1, inputs, "int32", group_layout) if needs_groups else None,
            output_scales=part(1, outputs, "float32", output_layout) if self.encoding.output_scales else None,
            dtype=self.plain.dtype,
            transposed=self.axis == -1,
            int8_inputs=self.int8_inputs,
        )
        return _tiled(parts) if self.tiled else parts


def _tiled(parts: Any) -> Quantized:
    """The placements of a `Quantized`, with each device's shards padded to whole tiles."""
    local = jax.tree.map(lambda part: jax.ShapeDtypeStruct(local_shape(part.shape, part.layout), part.dtype), parts)
    padded = {name: _padded(getattr(parts, name), sizes) for name, sizes in local.tiled_shapes().items()}
    return replace(parts, **padded, unpadded=local.extent)


def _padded(part: Placement, sizes: tuple[int, int]) -> Placement:
    """A placement whose shards end in these sizes. Along a partitioned axis, each repeats its last entry."""
    shape = [*part.shape[:-2], *sizes]
    layout = part.layout
    if layout and layout.axis >= len(shape) - 2:
        padding = shape[layout.axis] - layout.index.shape[1]
        shape[layout.axis] = layout.size
        layout = replace(layout, index=np.pad(layout.index, [(0, 0), (0, padding)], "edge"))
    return replace(part, shape=tuple(shape), layout=layout)


def _put_padded(part: Placement, array: np.ndarray) -> jax.Array:
    if array.shape != part.shape:
        padded = np.zeros(part.shape, array.dtype)
        padded[..., : array.shape[-2], : array.shape[-1]] = array
        array = padded
    return part.put(array)
