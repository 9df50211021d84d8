"""Array helpers that all kernels share: the TPU's tiling, padding and narrow dtypes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

LANES = 128
# Rows in one 16-bit tile: the least that a DMA or an indexed load may address.
TILE = 16


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: Array, axis: int, size: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def largest(dtype: Any) -> float:
    return float((jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).max)


def saturate(x: Array, dtype: Any) -> Array:
    """The nearest number of `dtype`. Past the range of an 8-bit type, a plain cast would give NaN or wrap round."""
    if jnp.dtype(dtype).itemsize == 1:
        x = jnp.clip(x, -largest(dtype), largest(dtype))
    return (jnp.round(x) if jnp.issubdtype(dtype, jnp.integer) else x).astype(dtype)


def precision_for(dtype: jnp.dtype) -> jax.lax.Precision:
    """By default a TPU multiplies float32 as bfloat16."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT
