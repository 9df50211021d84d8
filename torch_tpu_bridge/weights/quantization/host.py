"""A quantized matrix on the host, whether it was saved so or is rounded as it loads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FP4 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class Encoding(NamedTuple):
    """`dtype` is JAX's name for the values' type. A `group` of inputs shares a scale, or all of them if it is None.

    If `shuffled`, a group's inputs are not neighbours.
    """

    dtype: str
    group: int | None = None
    zeros: bool = False
    shuffled: bool = False
    scale_dtype: str = "float32"


@dataclass(frozen=True)
class HostQuantized:
    """Stands for `(values - zeros) * scales`. `values` has a byte for each entry: an integer, or a float's bits.

    The scales have an entry for each group along `axis`, and the values' sizes otherwise. `groups` has the values'
    shape, and says which group each is in. If `by_output`, the matrix is `[out, in]` whichever way its module has it.
    """

    encoding: Encoding
    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None
    axis: int = -1
    by_output: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def numel(self) -> int:
        return self.values.numel()

    def swapped(self) -> "HostQuantized":
        parts: dict[str, Any] = {name: part.mT for name, part in self.parts.items()}
        return HostQuantized(self.encoding, **parts, axis=-3 - self.axis)

    def to(self, dtype: torch.dtype) -> Tensor:
        if self.axis != -1:
            return self.swapped().to(dtype).mT
        values, size = self.values, self.shape[-1]
        if self.encoding.dtype == "float4_e2m1fn":
            values = torch.tensor([*_FP4, *(-each for each in _FP4)])[values.int()]
        elif self.encoding.dtype.startswith("float8"):
            values = values.view(getattr(torch, self.encoding.dtype))
        groups = torch.arange(size) // (self.encoding.group or size) if self.groups is None else self.groups
        groups = groups.long().expand(self.shape)
        zeros = 0 if self.zeros is None else self.zeros.gather(-1, groups)
        return ((values.float() - zeros) * self.scales.gather(-1, groups)).to(dtype)


def encode(matrix: Tensor, encoding: Encoding) -> HostQuantized:
    """Round to the nearest, with groups along the last axis. One expert is widened to float32 at a time."""
    if matrix.ndim > 2:
        each = [encode(part, encoding).parts for part in matrix]
        parts: dict[str, Any] = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        return HostQuantized(encoding, **parts)
    size, group = matrix.shape[1], encoding.group or matrix.shape[1]
    runs = torch.nn.functional.pad(matrix, (0, -size % group)).float().unflatten(1, (-1, group))
    top = {"int8": 127, "int4": 7, "float8_e4m3fn": 448}[encoding.dtype]
    low, high = runs.amin(2, keepdim=True).clamp(max=0), runs.amax(2, keepdim=True).clamp(min=0)
    scales = (high - low) / (2 * top + 1) if encoding.zeros else torch.maximum(high, -low) / top
    scales = scales.clamp(min=1e-30).to(getattr(torch, encoding.scale_dtype)).float()
    zeros = (-top - 1 - low / scales).round().clamp(-top - 1, top) if encoding.zeros else None
    runs = runs / scales
    if encoding.dtype.startswith("float"):
        values = runs.clamp_(-top, top).to(getattr(torch, encoding.dtype)).view(torch.int8)
    else:
        values = (runs if zeros is None else runs.add_(zeros)).round_().clamp_(-top - 1, top).to(torch.int8)
    zeros = None if zeros is None else zeros[..., 0].to(torch.int8)
    return HostQuantized(encoding, values.flatten(1)[:, :size], scales[..., 0], zeros)
