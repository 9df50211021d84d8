"""The Pallas matmul of a linear layer whose weight is quantized."""

from typing import Any

import jax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE, ceil_div, round_up
from ..quantized import Quantized
from .chip import MatmulTarget, can_call_mosaic
from .columns import STREAMED_BYTES, ColumnBlocks, Matrices, cost, row_tiles

# The weights are read once for each tile of rows. With this many, the MXU is the limit on every chip.
_MAX_TILE_ROWS = 512


@jax.jit
def quantized_matmul(
    x: Float[Array, "*tokens in"], matrix: Quantized, layer: Int32[Array, ""] | int | None = None
) -> Float[Array, "*tokens out"]:
    """As `Quantized.multiply`. With `layer`, the matrix is a stack of layers, which is read in place.

    A tiled matrix takes the kernel, which is compiled if the current mesh is of TPUs, and interpreted if not.
    """
    if matrix.unpadded and can_call_mosaic(x.dtype) and x.size:
        rows = x.reshape(-1, x.shape[-1])
        one_expert = jax.tree.map(lambda part: part[..., None, :, :], matrix)
        least = ColumnBlocks.of(Matrices(one_expert, layer, not matrix.transposed), MatmulTarget.current())
        if plan := _choose_blocks(least, len(rows), x.dtype.itemsize):
            return _launch(rows, *plan, matrix.extent.outputs).reshape(*x.shape[:-1], -1)
    return (matrix if layer is None else matrix[layer]).multiply(x)


def _choose_blocks(least: ColumnBlocks, rows: int, itemsize: int) -> tuple[ColumnBlocks, int] | None:
    """The blocks and the tallest tile of rows that fit VMEM together, if any do."""
    target = least.target
    for tile in row_tiles(rows, _MAX_TILE_ROWS, 2 * TILE if least.stack.int8_inputs else TILE):
        for blocks in least.within(STREAMED_BYTES, target.cores), least:
            activations = tile * (round_up(blocks.inputs, LANES) + blocks.width + 2 * LANES) * itemsize
            if 2 * (blocks.block_bytes + activations) <= target.budget:
                return blocks, tile
    return None


def _launch(x: Array, blocks: ColumnBlocks, tile: int, outputs: int) -> Array:
    tiles = ceil_div(len(x), tile)
    rows, row_scales = blocks.prepare(x, tiles * tile)

    def kernel(_: Any, rows: Any, row_scales: Any, block: Quantized, out: Any) -> None:
        def emit(columns: Any, _: Any, result: Array) -> None:
            out[:, columns] = (result if row_scales is None else result * row_scales[...]).astype(out.dtype)

        blocks.multiply(rows, block, pl.program_id(1), emit)

    def by_row(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((tile, width), lambda row, step, _: (row, 0))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(tiles, blocks.count),
        in_specs=[
            by_row(blocks.inputs),
            None if row_scales is None else by_row(1),
            blocks.specs(lambda row, step, layer: (layer[0], 0, step)),
        ],
        out_specs=pl.BlockSpec((tile, blocks.width), lambda row, step, _: (row, step)),
    )
    out = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(rows), round_up(outputs, LANES)), x.dtype),
        grid_spec=grid,
        cost_estimate=cost([blocks], len(rows), tiles),
        **blocks.target.options("quantized_matmul", "parallel", "parallel"),
    )(blocks.layer[None], rows, row_scales, blocks.stack)
    return out[: len(x), :outputs]
