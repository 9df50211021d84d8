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

# The entries of a matrix on one device. A smaller one is copied within the core's own cache, at next to no cost.
LARGE_MATRIX = 2**16
_FEW_ROWS = 128


def is_large_matrix(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and math.prod(shape) >= LARGE_MATRIX


def prefers_weight_first(node: Node, operands: Sequence[Any]) -> bool:
    """Whether this `dot_general` takes a few float32 rows through a linear layer on a CPU.

    The library repacks all of a matmul's second operand at each call. In bfloat16 that costs less than the narrow
    matmul that would avoid it.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    if not node.inputs[1].is_weight or not device or device.platform != "cpu":
        return False
    if not all(isinstance(x, Array) and x.dtype == jnp.float32 for x in operands):
        return False
    rows, weight = operands
    (_, contracted), (batch, _) = node.params["dimension_numbers"]
    is_linear = is_large_matrix(weight.shape) and tuple(contracted) == (1,) and not batch
    return is_linear and rows.size <= _FEW_ROWS * weight.shape[1]


def weight_first(node: Node, rows: Array, weight: Array) -> Array:
    """The result of such a node, with the weight as the first operand."""
    (contracted, _), batch = node.params["dimension_numbers"]
    transposed = lax.dot_general(weight, rows, (((1,), contracted), batch), node.params["precision"])
    transposed = lax.optimization_barrier(transposed)  # or XLA would swap the operands back
    return jnp.moveaxis(transposed, 0, -1).astype(node.outputs[0].dtype)
