"""Decides which weights are stored quantized."""

from collections.abc import Hashable
from typing import NamedTuple

from ..ir import Program
from ..matmuls import matrices
from .options import PassOptions


class QuantizedAs(NamedTuple):
    """How a matrix is stored, and the axis of its inputs, along which scales are shared.

    It is `tiled` if the Pallas kernels are to read it.
    """

    encoding: Hashable
    axis: int
    tiled: bool


def quantize_weights(program: Program, options: PassOptions) -> Program:
    """Set `quantization` on each weight that only matmuls read, and that the options choose an encoding for."""
    if options.quantize:
        for weight, use in matrices(program).items():
            if encoding := options.quantize(weight.name, use):
                weight.quantization = QuantizedAs(encoding, use.axis, tiled=options.kernel == "pallas")
    return program
