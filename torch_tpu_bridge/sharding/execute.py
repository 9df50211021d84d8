"""Runs one device's share of a planned program, under `shard_map`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph.axes import rebind
from ..graph.program import Node, Program, Value
from .layout import Layout, local_shape, mine, move, without_copies
from .mesh import AXIS
from .plan import Plan
from .rules import Split

type Attend = Callable[[Node, Sequence[Array]], Array]


def execute(
    program: Program,
    plan: Plan,
    weights: Mapping[Value, Array],
    data: Mapping[Value, Array],
    attend: Attend | None = None,
) -> list[Array]:
    """`weights` are this device's parts. `data` and the results are whole, with any number of tokens."""
    first, array = next(iter(data.items()))
    assert first.token_axis is not None
    traced, tokens = first.shape[first.token_axis], array.shape[first.token_axis]
    arrays = {**weights, **data}

    def read(value: Value, layout: Layout | None) -> Any:
        held = None if value in data else plan.layouts.get(value)
        return move(arrays.get(value, value.constant), held, layout)

    for node in program.nodes:
        split, result = plan.splits[node], node.outputs[0]
        operands = [read(value, layout) for value, layout in zip(node.inputs, split.operands, strict=True)]
        shape = [
            size * tokens // traced if axis == result.token_axis else size for axis, size in enumerate(result.shape)
        ]
        if attend and node.name == "attention":
            results = [attend(node, operands)]
        else:
            results = _run(node, split, operands, local_shape(shape, split.result))
        arrays.update(zip(node.outputs, results, strict=True))
    return [read(value, None) for value in program.outputs]


def _run(node: Node, split: Split, operands: list[Array], shape: tuple[int, ...]) -> list[Array]:
    if split.columns and split.result:
        return [lax.slice_in_dim(operands[0], *split.columns, axis=split.result.axis)]
    if not split.summed:
        return rebind(node, operands, shape)
    # Copies must count once. They are masked in the tokens' operand, since masking a weight would copy it.
    parts = [(side, layout) for side, layout in enumerate(split.operands) if layout]
    side, layout = min(parts, key=lambda part: node.inputs[part[0]].token_axis is None)
    if node.name == "gather":
        return [lax.psum(_own_rows(node, layout, *operands, shape=shape), AXIS)]
    operands[side] = without_copies(operands[side], layout)
    return [lax.psum(rebind(node, operands, shape)[0], AXIS)]


def _own_rows(node: Node, layout: Layout, table: Array, ids: Array, *, shape: tuple[int, ...]) -> Array:
    """Look up the ids whose rows this device owns, and give zeros for those that another does."""
    ends = np.cumsum(layout.owned().sum(1))
    first, end = mine(np.append(0, ends[:-1])), mine(ends)
    (rows,) = rebind(node, [table, ids - mine(layout.index[:, 0])], shape)
    elsewhere = ((ids >= 0) & (ids < first)) | ((ids >= end) & (ids < layout.size))
    elsewhere = jnp.expand_dims(elsewhere[..., 0], node.params["dimension_numbers"].offset_dims)
    return jnp.where(elsewhere, jnp.zeros((), rows.dtype), rows)
