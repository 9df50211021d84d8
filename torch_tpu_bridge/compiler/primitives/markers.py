"""Primitives that compute nothing, and tell the compiler something."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray

from ..ir import Node, Subscripts
from .record import Context, Record


class _Head(Record):
    """The identity, on the hidden states that the LM head takes."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0]

    def subscripts(self, node: Node) -> Subscripts:
        axes = range(len(node.outputs[0].shape))
        return Subscripts([axes], axes)

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        return operands[0]


class _Refusal(Record):
    """A value that cannot be computed. Tracing raises if an output depends on it."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return ShapedArray(params["shape"], params["dtype"])

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        raise AssertionError(f"A refusal was left in a program: {node.params['reason']}")


head_p = _Head("head")
refusal_p = _Refusal("refusal")


def head(hidden: Array) -> Array:
    """Say that the head begins at `hidden`, in a model whose last matmul is not its head."""
    return head_p.bind(hidden)


def refusal(operands: list[Any], shape: tuple[int, ...], dtype: Any, reason: str, missing: tuple[str, ...]) -> Array:
    """A stand-in for a value that cannot be computed from `operands`. `missing` are the operators that it lacks."""
    return refusal_p.bind(*operands, shape=shape, dtype=dtype, reason=reason, missing=missing)
