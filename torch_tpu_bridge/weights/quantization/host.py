"""A quantized matrix on the host, whether it was saved so or is rounded as it loads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_LARGEST_VALUE = {"int8": 127, "int4": 7, "float8_e4m3fn": 448}


class Encoding(NamedTuple):
    """How a matrix is quantized: the type of its values, and how they share scales.

    `dtype` is JAX's name for that type. A `group` of inputs shares a scale, or all of them if it is None. With `zeros`,
    there are zero points. If `shuffled`, a group's inputs are not neighbours, as with GPTQ's act-order. With
    `output_scales`, each output's scales are scaled once more, as in NVFP4.
    """

    dtype: str
    group: int | None = None
    zeros: bool = False
    shuffled: bool = False
    scale_dtype: str = "float32"
    output_scales: bool = False


@dataclass(frozen=True)
class HostQuantized:
    """A quantized matrix in PyTorch tensors, which stands for `(values - zeros) * (scales * output_scales)`.

    `values` has a byte for each entry: an integer, or a float's bits. The scales have an entry for each group along
    `axis`, and the values' sizes otherwise. `groups` has the values' shape, and says which group each is in. If
    `by_output`, the matrix is `[out, in]` whichever way its module has it.
    """

    encoding: Encoding
    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None
    output_scales: Tensor | None = None
    axis: int = -1
    by_output: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def parts(self) -> dict[str, Tensor]:
        """Its tensors, by field name."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def numel(self) -> int:
        return self.values.numel()

    def swapped(self) -> "HostQuantized":
        """Its transpose."""
        parts: dict[str, Any] = {name: part.mT for name, part in self.parts.items()}
        return HostQuantized(self.encoding, **parts, axis=-3 - self.axis)

    def to(self, dtype: torch.dtype) -> Tensor:
        """Dequantize."""
        if self.axis != -1:
            return self.swapped().to(dtype).mT
        values = self.values
        inputs = self.shape[-1]
        if self.encoding.dtype == "float4_e2m1fn":
            values = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)])[values.int()]
        elif self.encoding.dtype.startswith("float8"):
            values = values.view(getattr(torch, self.encoding.dtype))
        groups = torch.arange(inputs) // (self.encoding.group or inputs) if self.groups is None else self.groups
        groups = groups.long().expand(self.shape)
        zeros = 0 if self.zeros is None else self.zeros.gather(-1, groups)
        scales = self.scales if self.output_scales is None else self.scales * self.output_scales
        return ((values.float() - zeros) * scales.gather(-1, groups)).to(dtype)


def encode(matrix: Tensor, encoding: Encoding) -> HostQuantized:
    """Quantize by rounding to nearest, with groups along the last axis. One expert is widened to float32 at a time."""
    if matrix.ndim > 2:
        experts = [encode(expert, encoding).parts for expert in matrix]
        parts: dict[str, Any] = {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}
        return HostQuantized(encoding, **parts)
    inputs = matrix.shape[1]
    group_size = encoding.group or inputs
    padding = -inputs % group_size
    grouped = torch.nn.functional.pad(matrix, (0, padding)).float().unflatten(1, (-1, group_size))

    q_max = _LARGEST_VALUE[encoding.dtype]
    q_min = -q_max - 1  # of an integer type
    low = grouped.amin(2, keepdim=True).clamp(max=0)
    high = grouped.amax(2, keepdim=True).clamp(min=0)
    scales = (high - low) / (q_max - q_min) if encoding.zeros else torch.maximum(high, -low) / q_max
    scale_dtype = getattr(torch, encoding.scale_dtype)
    scales = scales.clamp(min=max(1e-30, torch.finfo(scale_dtype).tiny)).to(scale_dtype).float()
    zeros = (q_min - low / scales).round().clamp(q_min, q_max) if encoding.zeros else None

    grouped = grouped / scales
    if encoding.dtype.startswith("float"):
        values = grouped.clamp_(-q_max, q_max).to(getattr(torch, encoding.dtype)).view(torch.int8)
    else:
        if zeros is not None:
            grouped.add_(zeros)
        values = grouped.round_().clamp_(q_min, q_max).to(torch.int8)
    if zeros is not None:
        zeros = zeros[..., 0].to(torch.int8)
    return HostQuantized(encoding, values.flatten(1)[:, :inputs], scales[..., 0], zeros)
