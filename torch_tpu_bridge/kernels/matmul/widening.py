"""Within a kernel: rows in VMEM times some columns of a quantized matrix, which is widened on its way to the MXU."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jaxtyping import Array, Float

from ..arrays import LANES, precision_for, round_up
from ..quantized import Quantized
from .chip import MatmulTarget

# Inputs are unrolled in spans, which bound the code, and widened in pieces, which bound the spills.
_SPAN = 4096
_PIECE = 512
_SCALE_TILE = 32  # the rows in a tile of 8-bit scales or zeros


def dot(x: Array, matrix: Array, contracted: int = 0) -> Array:
    """A matmul that sums in 32 bits."""
    result = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    numbers = ((1,), (contracted,)), ((), ())
    return lax.dot_general(x, matrix, numbers, precision_for(x.dtype), preferred_element_type=result)


def multiply_quantized(x: Any, matrix: Quantized, columns: Any, target: MatmulTarget) -> Float[Array, "rows columns"]:
    """`x` times these columns of a block, in float32. `x` and the arrays of `matrix` are references."""
    inputs = x.shape[1]
    span = round_up(_SPAN, math.lcm(LANES, _SCALE_TILE * (matrix.group_size or 1)))
    if inputs < 2 * span:
        return _multiply_span(x, matrix, columns, 0, span, inputs, target)

    def add_span(index: Array, total: Array) -> Array:
        return total + _multiply_span(x, matrix, columns, index, span, span, target)

    spans, rest = divmod(inputs, span)
    total = lax.fori_loop(0, spans, add_span, jnp.zeros((x.shape[0], columns.size), jnp.float32))
    return total + _multiply_span(x, matrix, columns, spans, span, rest, target) if rest else total


def _multiply_span(
    x: Any, matrix: Quantized, columns: Any, index: Array | int, span: int, length: int, target: MatmulTarget
) -> Array:
    """The part of the result that comes from the first `length` inputs of span `index`."""
    group = matrix.group_size
    groups = _aligned(index, span // group, 0, length // group) if group else pl.ds(0, matrix.extent.groups)
    scales = _widen_scales(matrix.scales[groups, columns])
    if matrix.output_scales is not None:
        scales *= matrix.output_scales[:, columns]
    zeros = None if matrix.zeros is None else matrix.zeros[groups, columns].astype(jnp.int32).astype(jnp.float32)

    # Scaling the result is less work than scaling the matrix if there are fewer rows than a group has inputs.
    by_channel = matrix.extent.groups == 1
    scales_result = by_channel or bool(group and group % LANES == 0 and x.shape[0] <= group)
    piece = group if group and scales_result else round_up(_PIECE, math.lcm(LANES, group or 1))
    results = []
    for start in range(0, length, piece):
        inputs = _aligned(index, span, start, min(piece, length - start))
        rows = x[:, inputs]
        values = matrix.values[inputs, columns]
        own = slice(start // group, (start + inputs.size) // group) if group else slice(None)
        own_zeros = None if zeros is None else zeros[own]
        if scales_result:
            result = dot(rows, _unscaled(values, own_zeros, rows.dtype, target))
            results.append(result if by_channel else result * scales[own])
        else:
            wide = _widen_values(values, target)
            if matrix.groups is None:
                wide = _scale_runs(wide, scales[own], own_zeros)
            else:
                wide = _scale_shuffled(wide, scales, zeros, matrix.groups[:, inputs], _bfloat16_terms(matrix))
            results.append(dot(rows, wide.astype(rows.dtype)))
    total = sum(results[1:], results[0])
    return total.astype(jnp.float32) * scales if by_channel else total


def _aligned(index: Array | int, stride: int, offset: int, size: int) -> Any:
    """A slice from `index * stride + offset`. Mosaic must be told that it starts at a tile."""
    start = index * stride + offset
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, math.gcd(stride, offset)), size)


def _unscaled(values: Array, zeros: Array | None, dtype: Any, target: MatmulTarget) -> Array:
    """`values - zeros`, exactly, in a type that the MXU multiplies by `dtype`."""
    if zeros is not None:
        return (_widen_values(values, target) - zeros).astype(dtype)
    if dtype != jnp.float32 and target.multiplies(dtype, values.dtype):
        return values
    if values.dtype == jnp.float4_e2m1fn:
        values = _widen_values(values, target)
    return values.astype(dtype)


def _scale_runs(values: Array, scales: Array, zeros: Array | None) -> Array:
    """`(values - zeros) * scales`, where each row of the scales serves an equal run of inputs."""
    runs = values.reshape(len(scales), -1, values.shape[1])
    if zeros is not None:
        runs -= zeros[:, None, :]
    return (runs * scales[:, None, :]).reshape(values.shape)


def _scale_shuffled(values: Array, scales: Array, zeros: Array | None, groups: Array, terms: int) -> Array:
    """As `_scale_runs`, where `groups` gives each input's row. Mosaic has no gather across tiles, so the MXU picks.

    It does so exactly, since each scale is split into as many bfloat16 `terms` as its bits need.
    """
    is_member = lax.broadcasted_iota(jnp.int32, (len(scales), groups.shape[1]), 0) == groups
    picks = is_member.astype(jnp.float32).T.astype(jnp.bfloat16)
    if zeros is not None:
        values -= dot(picks, zeros.astype(jnp.bfloat16))
    picked = []
    for _ in range(terms):
        term = _from_bits(lax.bitcast_convert_type(scales, jnp.int32) & -(2**16))
        picked.append(dot(picks, term.astype(jnp.bfloat16)))
        scales -= term
    return values * sum(picked[1:], picked[0])


def _bfloat16_terms(matrix: Quantized) -> int:
    """How many bfloat16 numbers add up to one of its scales."""
    return {"bfloat16": 1, "int16": 2}.get(str(matrix.scales.dtype), 3) if matrix.output_scales is None else 3


def _widen_values(values: Array, target: MatmulTarget) -> Array:
    if jnp.issubdtype(values.dtype, jnp.integer):
        return values.astype(jnp.int32).astype(jnp.float32)
    if values.dtype != jnp.float4_e2m1fn or target.generation >= 7:
        return values.astype(jnp.float32)
    # Older chips do not convert fp4. Its three low bits become the end of an exponent and the start of a mantissa,
    # which is right from 1 up, and makes 0.5 and 0.75 of the subnormals 0 and 0.5.
    codes = lax.bitcast_convert_type(values, jnp.int4).astype(jnp.int32)
    normal = _from_bits(((codes & 7) << 22) + (126 << 23))
    magnitude = jnp.minimum(normal, 2 * normal - 1)
    return jnp.where(codes < 0, -magnitude, magnitude)


def _widen_scales(scales: Array) -> Array:
    """The scales in float32. Integers are the bits of the types in `SCALE_BITS`."""
    if scales.dtype == jnp.uint8:
        return _from_bits(scales.astype(jnp.int32) << 23)
    if scales.dtype != jnp.int16:
        return scales.astype(jnp.float32)
    bits = scales.astype(jnp.int32)
    unsigned = bits & 0x7FFF
    normal = _from_bits((unsigned << 13) + ((127 - 15) << 23))
    magnitude = jnp.where(unsigned < 2**10, unsigned.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits < 0, -magnitude, magnitude)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
