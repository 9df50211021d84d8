"""Array helpers that all kernels share: the TPU's tiling, padding and narrow dtypes."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

LANES = 128
# Rows in one 16-bit tile: the least that a DMA or an indexed load may address.
TILE = 16


def ceil_div[T: (int, Array)](size: T, divisor: int) -> T:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def stored_transposed(rows: int, columns: int) -> bool:
    """Whether a TPU stores such a matrix transposed. It picks the way that needs less padding to tiles of (8, 128)."""
    return round_up(columns, 8) * round_up(rows, LANES) < round_up(rows, 8) * round_up(columns, LANES)


def pad_axis(array: Array, axis: int, size: int) -> Array:
    """Append zeros along `axis` until it has `size` entries."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def largest(dtype: DTypeLike) -> float:
    """The largest finite value of an integer or floating-point type."""
    limits = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return float(limits.max)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """The nearest number of `dtype`. Past the range of an 8-bit type, a plain cast would give NaN or wrap round."""
    if jnp.dtype(dtype).itemsize == 1:
        x = jnp.clip(x, -largest(dtype), largest(dtype))
    if jnp.issubdtype(dtype, jnp.integer):
        x = jnp.round(x)
    return x.astype(dtype)


def precision_for(dtype: jnp.dtype) -> jax.lax.Precision:
    """The matmul precision that keeps all the bits of `dtype`. By default a TPU multiplies float32 as bfloat16."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT
