"""The primitive that marks a gradient in a joint program, where autograd passes it from one node to the next."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from ..ir import Node
from .record import Context, Record


class _Gradient(Record):
    """Its first operand, or zeros if it has none. The other operands are the gradients that it follows from."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0].update(weak_type=False)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        return operands[0] if operands else jnp.zeros(node.outputs[0].shape, node.outputs[0].dtype)


gradient_p = _Gradient("gradient")


def gradient(value: Array, *causes: Array) -> Array:
    """Say that autograd computes `value` only if it has one of `causes`."""
    return gradient_p.bind(value, *causes)
