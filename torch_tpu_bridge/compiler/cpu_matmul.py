"""Matmuls by plain weights on a CPU, where a small step takes as long as its passes over the weights.

XLA hands a matmul to a library, which cannot read a slice of a stack. A loop would copy each layer's weights out, and
read them twice. So a CPU keeps large matrices unstacked, and a `switch` picks the matmul of the loop's current round.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .ir import Node
from .primitives.record import Context, Stacked

# The entries of a matrix on one device. A smaller one is copied within the core's own cache, at next to no cost.
LARGE_MATRIX = 2**16
_FEW_ROWS = 128


def is_large_matrix(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and math.prod(shape) >= LARGE_MATRIX


def prefers_weight_first(node: Node, operands: Sequence[Any]) -> bool:
    """Whether `node` takes a few float32 rows through a linear layer on a CPU.

    The library repacks all of a matmul's second operand at each call. In bfloat16 that costs less than the narrow
    matmul that would avoid it.
    """
    return 0 < _rows_through_linear(node, operands, jnp.float32) <= _FEW_ROWS


def prefers_row_by_row(node: Node, operands: Sequence[Any], context: Context) -> bool:
    """Whether `node` takes a step of two bfloat16 tokens, of which one is often padding, through a linear layer."""
    is_small_step = context.tokens == 2 and context.live_tokens is not None
    if not is_small_step or _rows_through_linear(node, operands, jnp.bfloat16) != 2:
        return False
    return node.inputs[0].token_axis is not None and _contracted(node) == operands[0].ndim - 1


def weight_first(node: Node, rows: Array, weight: Array) -> Array:
    """The result of a node that `prefers_weight_first`, with the weight as the first operand."""
    (contracted, _), batch = node.params["dimension_numbers"]
    transposed = lax.dot_general(weight, rows, (((1,), contracted), batch), node.params["precision"])
    transposed = lax.optimization_barrier(transposed)  # or XLA would swap the operands back
    return jnp.moveaxis(transposed, 0, -1).astype(node.outputs[0].dtype)


def row_by_row(node: Node, rows: Array, weight: Array | Stacked, live: Any) -> Array:
    """The result of a node that `prefers_row_by_row`: a multiply and a sum for each `live` row, with no repacking."""
    flat = rows.reshape(2, -1).astype(jnp.float32)

    def one_row(index: Array, out: Array) -> Array:
        row = flat[index]

        def multiply(matrix: Array) -> Array:
            return (matrix.astype(jnp.float32) * row).sum(1)

        if isinstance(weight, Stacked):
            return out.at[index].set(weight.switch(multiply))
        # Outside a branch, XLA would convert the whole weight to float32 before the loop.
        return out.at[index].set(lax.cond(index < live, lambda: multiply(weight), lambda: out[index]))

    out = lax.fori_loop(0, live, one_row, jnp.zeros((2, len(_matrix(weight))), jnp.float32))
    return out.reshape(*rows.shape[:-1], -1).astype(node.outputs[0].dtype)


def _rows_through_linear(node: Node, operands: Sequence[Any], dtype: Any) -> int:
    """How many rows of that type a CPU multiplies by a large weight `[out, in]` here. It is 0 for any other node."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if node.name != "dot_general" or not node.inputs[1].is_weight or not device or device.platform != "cpu":
        return 0
    rows = operands[0]
    weight = _matrix(operands[1])
    if not all(isinstance(x, Array) and x.dtype == dtype for x in (rows, weight)):
        return 0
    (_, contracted), (batch, _) = node.params["dimension_numbers"]
    is_linear = is_large_matrix(weight.shape) and tuple(contracted) == (1,) and not batch
    return rows.size // weight.shape[1] if is_linear else 0


def _matrix(weight: Any) -> Any:
    """The weight, or one of its like if it is an entry of a tuple."""
    return weight.stack[0] if isinstance(weight, Stacked) and weight.is_tuple else weight


def _contracted(node: Node) -> int:
    return node.params["dimension_numbers"][0][0][0]
