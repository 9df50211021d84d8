"""Puts a quantized matrix on the mesh, with the scales that each device's part of it needs."""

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
    """`plain` is where the weight would lie unquantized, and `axis` is that of its inputs."""

    plain: Placement
    encoding: Encoding
    axis: int
    int8_inputs: bool

    @property
    def abstract(self) -> Any:
        return jax.tree.map(lambda part: part.abstract, self._parts)

    def put(self, name: str, weight: Tensor | HostQuantized) -> Quantized:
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
        values, dtype = weight.values.contiguous().numpy(), parts.values.dtype
        arrays = {
            "values": values.astype(dtype) if self.encoding.dtype == "int4" else values.view(dtype),
            "scales": weight.scales.float().numpy().astype(parts.scales.dtype)[..., rows, :],
            "zeros": None if weight.zeros is None else weight.zeros.numpy()[..., rows, :],
            "groups": parts.groups and np.broadcast_to(groups, parts.groups.shape).astype(np.int32),
        }
        return jax.tree.map(Placement.put, parts, replace(parts, **arrays))

    @cached_property
    def _groups(self) -> np.ndarray:
        size = self.plain.shape[self.axis]
        return np.arange(size) // (self.encoding.group or size)

    @cached_property
    def _layout(self) -> Layout | None:
        """For the values, whose last axes are the inputs and the outputs."""
        layout, rank = self.plain.layout, len(self.plain.shape)
        if layout and layout.axis >= rank - 2:
            return layout.on(rank - 2 if layout.axis == rank + self.axis else rank - 1)
        return layout

    def _cuts(self, axis: int) -> bool:
        return self._layout is not None and self._layout.axis == len(self.plain.shape) + axis

    @cached_property
    def _runs(self) -> np.ndarray | None:
        """The group of each run, if the inputs as the devices hold them fall into equal runs that each lie in one."""
        held = self._groups[self._layout.index] if self._layout and self._cuts(-2) else self._groups[None]
        run = np.gcd.reduce([held.shape[1], *np.flatnonzero(np.diff(held).any(0)) + 1])
        regular = not self.encoding.shuffled and run >= min(_SHORTEST_RUN, self.encoding.group or 0)
        return held[:, ::run].ravel() if regular and held.any() else None

    @cached_property
    def _parts(self) -> Quantized:
        *stack, inputs, outputs = self.plain.shape
        inputs, outputs = (inputs, outputs) if self.axis == -2 else (outputs, inputs)
        layout, mesh, runs = self._layout, self.plain.mesh, self._runs
        count = int(self._groups[-1]) + 1 if runs is None else len(runs)
        for_scales = (
            layout if not self._cuts(-2) else None if runs is None else even(len(stack), count, mesh.shape[AXIS])
        )

        def part(rows: int, columns: int, dtype: str, layout: Layout | None) -> Any:
            return Placement((*stack, rows, columns), jnp.dtype(dtype), layout, mesh)

        return Quantized(
            part(inputs, outputs, self.encoding.dtype, layout),
            part(count, outputs, self.encoding.scale_dtype, for_scales),
            part(count, outputs, "int8", for_scales) if self.encoding.zeros else None,
            part(inputs, 1, "int32", None if self._cuts(-1) else layout) if runs is None and count > 1 else None,
            self.plain.dtype,
            self.axis == -1,
            self.int8_inputs,
        )
