"""Multiplies each token by the experts chosen for it. Experts that nobody chose are not read.

Rows are sorted by expert, and multiplied by JAX's Pallas kernel, megablox, on a TPU, or else by a loop over tiles.
`lax.ragged_dot` would not do: on CPUs and on every TPU but v5p, XLA multiplies each row by every expert and masks.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from .arrays import LANES, TILE, pad_axis, precision_for, round_up
from .quantized import Quantized

_MOST_ROWS = 256
# megablox sets no VMEM limit, so two of each block and the sums must fit in the 16 MiB that a kernel gets by default.
_BLOCK_BYTES = 2**21
_ROW_BYTES = 2**12


@partial(jax.jit, static_argnames="transposed")
def grouped_matmul(
    x: Float[Array, "tokens chosen in"],
    weights: Float[Array, "*layers experts out in"] | Quantized,
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"] | None = None,
    *,
    layer: Int32[Array, ""] | int | None = None,
    transposed: bool = False,
) -> Float[Array, "tokens *chosen out"]:
    """With `gates`, return each token's weighted sum over its experts. `transposed` weights are `[experts, in, out]`.

    A choice past the last expert gives zeros. With `layer`, the weights are a stack, which is read where it lies.
    """
    multiply: Any = _with_megablox if _megablox_serves(x, weights) else _with_xla
    stack, layer = (weights[None], 0) if layer is None else (weights, layer)
    count, groups, order = experts.size, stack.shape[1], jnp.argsort(experts.ravel())
    tile = min(round_up(-(-2 * count // groups), TILE), _MOST_ROWS)
    sizes = (experts.reshape(-1, 1) == jnp.arange(groups)).sum(0, dtype=jnp.int32)
    out = multiply(x.reshape(count, -1)[order], stack, layer, sizes, tile, transposed)
    out = jnp.where((experts < groups)[..., None], out[jnp.argsort(order)].reshape(*experts.shape, -1), 0)
    return out if gates is None else (out * gates[..., None].astype(jnp.float32)).sum(1).astype(x.dtype)


def stored_transposed(rows: int, columns: int) -> bool:
    """A TPU stores a matrix whichever way round needs less padding to tiles of (8, 128)."""
    return round_up(columns, 8) * round_up(rows, LANES) < round_up(rows, 8) * round_up(columns, LANES)


def _megablox_serves(x: Array, weights: Array | Quantized) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    whole = mesh.size == 1 or mesh.are_all_axes_manual  # XLA cannot partition a Mosaic call
    supported = (
        not isinstance(weights, Quantized) and x.dtype == weights.dtype and x.dtype in (jnp.bfloat16, jnp.float32)
    )
    return pltpu.is_tpu_device() and not mesh.empty and whole and supported


def _with_megablox(rows: Array, stack: Array, layer: Array | int, sizes: Array, tile: int, transposed: bool) -> Array:
    def cut(size: int, most: int) -> int:
        return size if size <= most else round_up(-(-size // -(-size // most)), LANES)

    if stored_transposed(*stack.shape[2:]):  # this swap moves nothing, and without it XLA would copy the stack
        stack, transposed = stack.swapaxes(2, 3), not transposed
    longest, entries = _ROW_BYTES // stack.dtype.itemsize, _BLOCK_BYTES // stack.dtype.itemsize
    depth = cut(rows.shape[1], longest)
    width = cut(stack.shape[3 if transposed else 2], min(entries // depth // LANES * LANES, longest))
    with jax.default_matmul_precision(precision_for(rows.dtype).name.lower()):
        return gmm(
            pad_axis(rows, 0, round_up(len(rows), tile)),
            lax.collapse(stack, 0, 2),
            sizes,
            rows.dtype,
            (tile, depth, width),
            group_offset=jnp.int32(-layer * len(sizes)),  # group `i` is multiplied by matrix `i - group_offset`
            transpose_rhs=not transposed,
        )


def _with_xla(rows: Array, stack: Any, layer: Array | int, sizes: Array, tile: int, transposed: bool) -> Array:
    rows, tiles = pad_axis(rows, 0, len(rows) + tile), -(-sizes // tile)
    first_row, tiles_through = jnp.cumsum(sizes) - sizes, jnp.cumsum(tiles)

    def one_tile(i: Array, out: Array) -> Array:
        """What runs on into the next expert's rows is overwritten by that expert's tile."""
        expert = (i >= tiles_through).sum()
        start = first_row[expert] + (i - tiles_through[expert] + tiles[expert]) * tile
        part, axes = lax.dynamic_slice_in_dim(rows, start, tile), (1, 0 if transposed else 1)
        if isinstance(matrix := stack[layer, expert], Quantized):
            product = matrix.multiply(part)
        else:
            product = jnp.tensordot(part, matrix, axes, precision=precision_for(rows.dtype))
        return lax.dynamic_update_slice_in_dim(out, product, start, 0)

    out = jnp.zeros((len(rows), stack.shape[3 if transposed else 2]), rows.dtype)
    return lax.fori_loop(0, tiles_through[-1], one_tile, out)


def batchable_grouped_matmul(x: Array, weights: Array, *choices: Array, transposed: bool) -> Array:
    """The same, except that under `vmap` all the sequences' tokens share one pass over the weights."""
    kernel = jax.custom_batching.custom_vmap(partial(grouped_matmul, transposed=transposed))

    @kernel.def_vmap
    def _(size: int, mapped: list[bool], x: Array, weights: Array, *choices: Array) -> tuple[Array, bool]:
        assert not any(jax.tree.leaves(mapped[1]))
        pairs = zip((x, *choices), (mapped[0], *mapped[2:]), strict=True)
        x, *rest = (lax.collapse(a if has_axis else lax.broadcast(a, [size]), 0, 2) for a, has_axis in pairs)
        out = grouped_matmul(x, weights, *rest, transposed=transposed)
        return out.reshape(size, -1, *out.shape[1:]), True

    return kernel(x, weights, *choices)
