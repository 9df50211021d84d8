"""Puts a quantized matrix on the mesh, with the scales that each device's shard needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from ...errors import CheckpointError
from ...kernels.quantized import Quantized
from ...parallel.layout import Layout, even
from ...parallel.mesh import AXIS
from ...parallel.placement import Placement
from .host import Encoding, HostQuantized, encode

_SHORTEST_RUN = 16  # a scale for fewer inputs than this would cost more than the values save


@dataclass(frozen=True)
class QuantizedPlacement:
    """The placement of a quantized matrix's values, scales and zero points.

    `plain` is where the weight would lie unquantized, and `axis` is that of its inputs.
    """

    plain: Placement
    encoding: Encoding
    axis: int
    int8_inputs: bool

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
        if not weight.scales.isfinite().all():
            raise CheckpointError(f"The weight {name} holds NaN or infinity.")
        groups = self._groups[:, None] if weight.groups is None else weight.groups[..., :1].numpy()
        if weight.groups is not None and (weight.groups != weight.groups[..., :1]).any():
            raise CheckpointError(f"The parts of the weight {name} have their inputs grouped in different orders.")
        rows = slice(None) if self._runs is None else self._runs
        values = weight.values.contiguous().numpy()
        dtype = parts.values.dtype
        arrays = {
            "values": values.astype(dtype) if self.encoding.dtype == "int4" else values.view(dtype),
            "scales": weight.scales.float().numpy().astype(parts.scales.dtype)[..., rows, :],
            "zeros": None if weight.zeros is None else weight.zeros.numpy()[..., rows, :],
            "groups": parts.groups and np.broadcast_to(groups, parts.groups.shape).astype(np.int32),
        }
        return jax.tree.map(Placement.put, parts, replace(parts, **arrays))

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
        regular = not self.encoding.shuffled and run_length >= min(_SHORTEST_RUN, self.encoding.group or 0)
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

        def part(rows: int, columns: int, dtype: str, layout: Layout | None) -> Any:
            return Placement((*stack, rows, columns), jnp.dtype(dtype), layout, mesh)

        return Quantized(
            values=part(inputs, outputs, self.encoding.dtype, self._layout),
            scales=part(scale_rows, outputs, self.encoding.scale_dtype, scale_layout),
            zeros=part(scale_rows, outputs, "int8", scale_layout) if self.encoding.zeros else None,
            groups=part(inputs, 1, "int32", group_layout) if needs_groups else None,
            dtype=self.plain.dtype,
            transposed=self.axis == -1,
            int8_inputs=self.int8_inputs,
        )
