"""Applies one of JAX's own primitives to arrays."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..kernels.arrays import pad_axis
from ..kernels.matmul.dense import quantized_matmul
from ..kernels.padded import PaddedTable
from ..kernels.quantized import Quantized, widened
from .axes import is_lookup
from .cpu_matmul import prefers_weight_first, weight_first
from .ir import Node
from .primitives.record import Stacked


def resized_params(node: Node, operands: Sequence[Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The node's parameters for operands whose labelled axes have changed in length, and a result of `shape`."""

    def resized(sizes: Sequence[int]) -> tuple[int, ...]:
        triples = zip(sizes, node.inputs[0].shape, operands[0].shape, strict=True)
        return tuple(new if size == old else size for size, old, new in triples)

    match node.name:
        case "reshape":
            return node.params | {"new_sizes": shape}
        case "broadcast_in_dim" | "empty" | "iota":
            return node.params | {"shape": shape}
        case "dynamic_slice" | "gather":
            return node.params | {"slice_sizes": resized(node.params["slice_sizes"])}
        case "slice":
            return node.params | {"limit_indices": resized(node.params["limit_indices"])}
    return node.params


def bind(node: Node, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Apply the node's primitive to `operands`.

    A quantized weight stays so for a plain matmul, as does a padded table for that and for a lookup.
    """
    if is_lookup(node) and isinstance(operands[0], PaddedTable):
        return [_look_up(node, params, *operands)]
    if node.name == "dot_general" and isinstance(operands[1], PaddedTable):
        table = operands[1]
        (left, right), batch = params["dimension_numbers"]
        if tuple(right) == (1,) and not batch[0]:  # a tied head
            operands = [pad_axis(widened(operands[0]), left[0], table.rows.shape[1]), table.rows]
    if node.name == "dot_general":
        if isinstance(operands[1], Stacked) and operands[1].is_tuple:
            return operands[1].switch(lambda entry: bind(node, [operands[0], entry], params))
        if prefers_weight_first(node, operands):
            return [weight_first(node, *operands)]
        matrix, layer = operands[1] if isinstance(operands[1], Stacked) else (operands[1], None)
        if isinstance(matrix, Quantized) and _is_linear(node, matrix):
            inputs = jnp.moveaxis(widened(operands[0]), params["dimension_numbers"][0][0][0], -1)
            out = quantized_matmul(inputs, matrix, layer) if matrix.unpadded else matrix.multiply(inputs)
            return [out.astype(node.outputs[0].dtype)]
    results = node.primitive.bind(*map(widened, operands), **node.primitive.get_bind_params(params))
    return results if node.primitive.multiple_results else [results]


def reads_stack(node: Node, side: int, weight: Stacked) -> bool:
    """Whether `bind` takes this operand as a `Stacked`, to read the weight where it lies."""
    if node.name != "dot_general" or side != 1:
        return False
    is_tiled = isinstance(weight.stack, Quantized) and weight.stack.unpadded is not None
    return weight.is_tuple or (is_tiled and _is_linear(node, weight.stack))


def _is_linear(matmul: Node, matrix: Quantized) -> bool:
    """Whether it contracts the inputs of one matrix, and nothing else."""
    (_, right), (batch, _) = matmul.params["dimension_numbers"]
    return len(matmul.inputs[1].shape) == 2 and not batch and tuple(right) == (int(matrix.transposed),)


def _look_up(node: Node, params: dict[str, Any], table: PaddedTable, ids: Array) -> Array:
    rows = node.primitive.bind(table.rows, ids, **params | {"slice_sizes": (1, table.rows.shape[1])})
    return lax.slice_in_dim(rows, 0, table.width, axis=params["dimension_numbers"].offset_dims[0])
