"""Random quantized matrices and an expert's activation, for checks of the matmul kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ...kernels.arrays import largest
from ...kernels.matmul.activation import Activation, Columns, Elementwise
from ...kernels.quantized import SCALE_BITS, Quantized
from ...weights.quantization.host import Encoding


def random_quantized(
    rng: np.random.Generator, shape: tuple[int, ...], encoding: Encoding, dtype: str, int8_inputs: bool = False
) -> Quantized:
    """A tiled `[..., in, out]` matrix whose values span their type. It keeps normal inputs of order 1."""
    *stack, rows, columns = shape
    spread = largest(encoding.dtype) / 2
    values = (rng.standard_normal(shape, np.float32) * spread).clip(-2 * spread, 2 * spread)
    per_group = (*stack, rows // (encoding.group or rows), columns)
    scales = rng.uniform(0.5, 1, per_group) / spread / rows**0.5
    output_scales = None
    if encoding.output_scales:
        output_scales = rng.uniform(1, 2, (*stack, 1, columns)).astype(np.float32) / 1024
        scales /= output_scales
    scale_dtype = encoding.scale_dtype
    groups = rng.permuted(np.broadcast_to(np.arange(rows, dtype=np.int32) % per_group[-2], (*stack, 1, rows)), axis=-1)
    parts: dict[str, Any] = {
        "values": values.astype(jnp.dtype(encoding.dtype)),
        "scales": scales.astype(jnp.dtype(scale_dtype)).view(jnp.dtype(SCALE_BITS.get(scale_dtype, scale_dtype))),
        "zeros": rng.integers(-3, 4, per_group, np.int8) if encoding.zeros else None,
        "groups": groups if encoding.shuffled else None,
        "output_scales": output_scales,
    }
    return Quantized(**parts, dtype=jnp.dtype(dtype), transposed=False, int8_inputs=int8_inputs).tiled()


def dequantized(matrix: Quantized) -> np.ndarray:
    """The matrix as `[..., in, out]` in float32. NumPy computes it, so that a device's own conversions are checked."""
    matrix = matrix.trimmed()
    *stack, rows, _ = matrix.values.shape
    scales = np.asarray(matrix.scales)
    scale_dtype = {bits: name for name, bits in SCALE_BITS.items()}.get(str(scales.dtype), scales.dtype)
    scales = scales.view(jnp.dtype(scale_dtype)).astype(np.float32)
    if matrix.output_scales is not None:
        scales = scales * np.asarray(matrix.output_scales)
    groups = np.arange(rows)[None] * scales.shape[-2] // rows if matrix.groups is None else matrix.groups
    groups = np.broadcast_to(groups, (*stack, 1, rows)).swapaxes(-1, -2)
    zeros = 0 if matrix.zeros is None else np.take_along_axis(np.asarray(matrix.zeros), groups, -2)
    return (np.asarray(matrix.values).astype(np.float32) - zeros) * np.take_along_axis(scales, groups, -2)


def swiglu(width: int, dtype: str, interleaved: bool = False) -> Activation:
    """SwiGLU, from a row of `2 * width`. If its halves are `interleaved`, as gpt-oss's are, it first adds a bias."""
    if interleaved:
        before = [Elementwise("add", (0, 1), dtype)]
        halves = range(0, 2 * width, 2), range(1, 2 * width, 2)
    else:
        before = []
        halves = range(width), range(width, 2 * width)
    source = 2 * len(before)
    gate, up, sigmoid, silu = range(source + 1, source + 5)
    return Activation(
        (
            *before,
            *(Columns(source, half, dtype) for half in halves),
            Elementwise("logistic", (gate,), "float32"),
            Elementwise("mul", (gate, sigmoid), dtype),
            Elementwise("mul", (silu, up), dtype),
        )
    )
