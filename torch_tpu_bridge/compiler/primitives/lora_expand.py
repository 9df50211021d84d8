"""The primitive that applies LoRA's B matrix, with each token's own adapter."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from ...kernels.arrays import precision_for
from ..ir import Node
from .record import Context, Record


class _LoRAExpand(Record):
    """Adds LoRA's update to a base result.

    Its operands are the base result, the inputs times A, B, and each token's adapter slot, counted from 1.
    A and B hold all the slots side by side, with `rank` entries each.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0]

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        base, shrunk, b, slots = operands
        slot_of_column = jnp.arange(len(b)) // node.params["rank"] + 1
        other_axes = [axis for axis in range(base.ndim - 1) if axis != node.outputs[0].token_axis]
        is_own = jnp.expand_dims(slots[:, None] == slot_of_column, other_axes)
        delta = jnp.matmul(jnp.where(is_own, shrunk, 0).astype(b.dtype), b, precision=precision_for(b.dtype))
        return base + delta.astype(base.dtype)


lora_expand_p = _LoRAExpand("lora_expand")
