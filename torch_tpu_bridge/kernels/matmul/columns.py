"""A stack of matrices as a kernel reads it: in blocks of whole columns, which need no sums carried between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jaxtyping import Array, Float

from ..arrays import LANES, ceil_div, pad_axis, round_up, stored_transposed
from ..quantized import SUBLANES, Quantized, round_rows
from .chip import MatmulTarget
from .widening import dot, multiply_quantized

# A block of this size makes a DMA long enough to hide a grid step's overhead, and leaves several to overlap.
STREAMED_BYTES = 2 * 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrices:
    """Weights `[*layers, experts, out, in]`, or `[*layers, experts, in, out]` if `transposed`.

    With `layer`, they are a stack of layers, which is read in place.
    """

    weights: Array | Quantized
    layer: Array | int | None = None
    transposed: bool = jax.tree.static(default=False)

    @property
    def count(self) -> int:
        return self.weights.shape[-3]

    @property
    def outputs(self) -> int:
        return self.weights.shape[-1 if self.transposed else -2]

    @property
    def int8_inputs(self) -> bool:
        return isinstance(self.weights, Quantized) and self.weights.int8_inputs

    def suits_kernels(self, dtype: Any) -> bool:
        """Whether the kernels can multiply them by activations of this type."""
        return bool(self.weights.unpadded) if isinstance(self.weights, Quantized) else self.weights.dtype == dtype


@dataclass(frozen=True)
class ColumnBlocks:
    """`Matrices` cut into blocks. A block is one DMA for each array, and is multiplied a chunk of columns at a time.

    Attributes:
        stack: `[layers, experts, ...]`, in the order in which a TPU stores it.
        by_output: Whether that is `[out, in]`.
        inputs: The width of the rows that it takes, with any padding.
        chunk: The columns in a chunk.
        chunks: The chunks in a matrix, of which the last may hold junk beyond the outputs.
        per_block: The chunks in a block.
    """

    stack: Any
    layer: Array
    by_output: bool
    inputs: int
    chunk: int
    chunks: int
    per_block: int
    target: MatmulTarget

    @staticmethod
    def of(matrices: Matrices, target: MatmulTarget) -> "ColumnBlocks":
        """The matrices in the smallest blocks, of one chunk each."""
        stack: Any = matrices.weights
        layer = matrices.layer
        if layer is not None and target.interpret:  # the interpreter copies every operand, so it is handed one layer
            stack = jax.tree.map(lambda part: part[layer], stack)
            layer = None
        if layer is None:
            stack = jax.tree.map(lambda part: part[None], stack)
            layer = 0
        if isinstance(stack, Quantized):
            by_output = False
            inputs = stack.values.shape[2]
        else:
            by_output = not matrices.transposed
            if stored_transposed(*stack.shape[2:]):  # this swap moves nothing, and without it XLA would copy the stack
                stack = stack.swapaxes(2, 3)
                by_output = not by_output
            inputs = stack.shape[3 if by_output else 2]
        columns = round_up(matrices.outputs, LANES)
        chunk = target.mxu if columns % target.mxu == 0 or columns > 4 * target.mxu else LANES
        within = jnp.clip(jnp.int32(layer), 0, stack.shape[0] - 1)
        return ColumnBlocks(stack, within, by_output, inputs, chunk, ceil_div(columns, chunk), 1, target)

    @property
    def count(self) -> int:
        """How many blocks a matrix has."""
        return ceil_div(self.chunks, self.per_block)

    @property
    def width(self) -> int:
        """The columns in a block."""
        return self.per_block * self.chunk

    @property
    def block_bytes(self) -> int:
        def size(part: Array, spec: Any) -> int:
            *_, rows, columns = spec.block_shape
            return round_up(rows, SUBLANES) * round_up(columns, LANES) * jax.dtypes.itemsize_bits(part.dtype) // 8

        return sum(map(size, jax.tree.leaves(self.stack), jax.tree.leaves(self.specs(lambda: ()))))

    def within(self, size: int, least_blocks: int = 1) -> "ColumnBlocks":
        """The matrices in the fewest equal blocks of at most `size` bytes, or else in the smallest."""
        most = max(size // replace(self, per_block=1).block_bytes, 1)
        return replace(self, per_block=ceil_div(self.chunks, max(ceil_div(self.chunks, most), least_blocks)))

    def specs(self, locate: Callable[..., tuple[Any, ...]]) -> Any:
        """The `BlockSpec`s of `stack`. `locate` is an index map that gives a layer, an expert and a block."""

        def in_columns(part: Array) -> pl.BlockSpec:
            def index(*grid: Any) -> tuple[Any, ...]:
                layer, expert, block = locate(*grid)
                return (layer, expert, block, 0) if self.by_output else (layer, expert, 0, block)

            sizes = (self.width, part.shape[3]) if self.by_output else (part.shape[2], self.width)
            return pl.BlockSpec((None, None, *sizes), index)

        specs = jax.tree.map(in_columns, self.stack)
        if isinstance(specs, Quantized) and specs.groups is not None:
            whole: Any = pl.BlockSpec((None, None, 1, self.inputs), lambda *grid: (*locate(*grid)[:2], 0, 0))
            specs = replace(specs, groups=whole)
        return specs

    def prepare(self, x: Float[Array, "rows in"], rows: int) -> tuple[Array, Array | None]:
        """`x` as a kernel takes it, padded to `rows`, and each row's scale if the matrix has `int8_inputs`."""
        x = pad_axis(pad_axis(x, 0, rows), 1, self.inputs)
        if not (isinstance(self.stack, Quantized) and self.stack.int8_inputs):
            return x, None
        rounded, scales = round_rows(x)
        return rounded if self.target.multiplies(jnp.int8, jnp.int8) else rounded.astype(jnp.bfloat16), scales

    def multiply(self, x: Any, block: Any, index: Array, emit: Callable[[Any, Any, Array], None]) -> None:
        """Within a kernel, multiply `x` by `block`, which is the matrix's block `index`.

        `emit` gets each chunk's columns in the block, its columns in the matrix, and its result in float32.
        """
        first = index * self.per_block

        def columns(chunk: Array) -> Any:
            return pl.ds(pl.multiple_of(chunk * self.chunk, self.chunk), self.chunk)

        @pl.loop(0, jnp.minimum(self.per_block, self.chunks - first))
        def _(chunk: Array) -> None:
            own = columns(chunk)
            if isinstance(block, Quantized):
                result = multiply_quantized(x, block, own, self.target)
            else:
                result = dot(x[...], block[own, :], 1) if self.by_output else dot(x[...], block[:, own])
            emit(own, columns(first + chunk), result)


def cost(blocks: list[ColumnBlocks], rows: int, reads: int) -> pl.CostEstimate:
    """The cost, for XLA's scheduler, of `rows` rows through each matrix, which is read `reads` times."""
    flops = sum(2 * rows * each.inputs * each.chunks * each.chunk for each in blocks)
    moved = sum(reads * each.block_bytes * each.count for each in blocks)
    return pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)


def row_tiles(rows: int, most: int, least: int) -> list[int]:
    """The heights that a tile of `rows` rows may have, the tallest first. Each makes equal tiles."""
    limits = [most >> halvings for halvings in range((most // least).bit_length())]
    return [*dict.fromkeys(round_up(ceil_div(rows, ceil_div(rows, limit)), least) for limit in limits)]
