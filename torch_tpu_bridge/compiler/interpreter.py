"""Runs one device's share of a planned program, under `shard_map`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..kernels.quantized import Quantized, widened
from ..parallel.layout import Layout, local_shape, mine, move, without_copies
from ..parallel.mesh import AXIS
from ..parallel.pipeline import LoopCarry, in_stages
from .axes import rebind
from .ir import Node, Program, Value
from .passes.loops import Loop
from .passes.sharding import ShardingPlan
from .sharding_rules import NodeSharding

type Attend = Callable[[Node, Sequence[Array], Any], tuple[Array, Any]]


class Stacked(NamedTuple):
    """A weight that is one entry of a stack."""

    stack: Any
    at: Array | int

    def entry(self) -> Any:
        if isinstance(self.stack, Quantized):
            return self.stack[self.at]
        return lax.dynamic_index_in_dim(self.stack, self.at, keepdims=False, allow_negative_indices=False)


def execute(
    program: Program,
    plan: ShardingPlan,
    weights: Mapping[Value, Array | Stacked],
    data: Mapping[Value, Array],
    loops: Sequence[Loop] = (),
    attend: Attend | None = None,
    state: Any = None,
    stages: int = 1,
) -> tuple[list[Array], Any]:
    """`weights` are this device's parts. `data` and the results are whole, with any number of tokens.

    `attend` runs each attention. It takes `state`, and returns the new one beside its result.
    """
    first, array = next(iter(data.items()))
    assert first.token_axis is not None
    layouts = {**plan.layouts, **dict.fromkeys(data)}
    tokens = first.shape[first.token_axis], array.shape[first.token_axis]
    frame = _Frame(plan.splits, layouts, {**weights, **data}, tokens, attend, state)
    starts = {loop.rounds[0][0]: loop for loop in loops}
    rolled = {node for loop in loops for nodes in loop.rounds for node in nodes}
    for node in program.nodes:
        if node in starts:
            frame.repeat(starts[node], stages)
        elif node not in rolled:
            with node.named():
                frame.apply(node)
    return [frame.read(value, None) for value in program.outputs], frame.state


@dataclass
class _Frame:
    splits: Mapping[Node, NodeSharding]
    layouts: Mapping[Value, Layout | None]
    arrays: dict[Value, Any]
    tokens: tuple[int, int]  # in the trace, and now
    attend: Attend | None
    state: Any

    def read(self, value: Value, layout: Layout | None) -> Any:
        if isinstance(array := self.arrays.get(value, value.constant), Stacked):
            array = array.entry()
        return array if (held := self.layouts.get(value)) == layout else move(widened(array), held, layout)

    def shape(self, value: Value) -> tuple[int, ...]:
        traced, tokens = self.tokens
        sizes = [size * tokens // traced if axis == value.token_axis else size for axis, size in enumerate(value.shape)]
        return local_shape(sizes, self.layouts.get(value))

    def apply(self, node: Node) -> None:
        split, options = self.splits[node], {}
        operands = [self.read(value, layout) for value, layout in zip(node.inputs, split.operands, strict=True)]
        held = node.name == "grouped_matmul" and self.arrays.get(node.inputs[1])
        if isinstance(held, Stacked) and self.layouts.get(node.inputs[1]) == split.operands[1]:
            operands[1], options = held.stack, {"layer": held.at}  # XLA would copy a slice, with every expert
        if self.attend and node.name == "attention":
            self.arrays[node.outputs[0]], self.state = self.attend(node, operands, self.state)
        else:
            results = _run(node, split, operands, self.shape(node.outputs[0]), options)
            self.arrays.update(zip(node.outputs, results, strict=True))

    def repeat(self, loop: Loop, stages: int) -> None:
        made = [*(made for _, made in loop.carried.values())]
        start = [jnp.asarray(self.read(first, self.layouts.get(made))) for first, made in loop.carried.values()]
        for value in loop.results.values():
            if value not in made:
                made.append(value)
                start.append(jnp.zeros(self.shape(value), value.dtype))

        def one_round(index: Array, own: Array, carry: LoopCarry) -> LoopCarry:
            arrays = self.arrays | dict(zip(loop.carried, carry[0], strict=False))
            arrays |= {value: Stacked(self.arrays[value].stack, own) for value in loop.weights}
            for value, column in loop.constants.items():
                arrays[value] = Stacked(jnp.asarray(np.array([x.constant for x in column], value.dtype)), index)
            frame = replace(self, arrays=arrays, state=carry[1])
            for node in loop.body:
                with replace(node, scope=re.sub(r"\.\d+\b", ".*", node.scope, count=1)).named():
                    frame.apply(node)
            return [arrays[value] for value in made], frame.state

        with jax.named_scope(f"repeat_{len(loop.rounds)}"):  # a plan counts collectives by their scopes
            last, self.state = in_stages(len(loop.rounds), stages, one_round, (start, self.state))
        self.arrays |= {value: last[made.index(counterpart)] for value, counterpart in loop.results.items()}


def _run(
    node: Node, split: NodeSharding, operands: list[Array], shape: tuple[int, ...], options: dict[str, Any]
) -> list[Array]:
    apply = partial(rebind, node, operands, shape, **options)
    if split.columns and split.result:
        return [lax.slice_in_dim(operands[0], *split.columns, axis=split.result.axis)]
    if node.name == "grouped_matmul" and (layout := split.operands[1]) and layout.axis == 0:
        operands[2] = _own_experts(layout, operands[2])
        return [lax.psum(apply()[0], AXIS)] if split.summed else apply()
    if not split.summed:
        return apply()
    # Copies must count once. They are masked in the tokens' operand, since masking a weight would copy it.
    parts = [(side, layout) for side, layout in enumerate(split.operands) if layout]
    side, layout = min(parts, key=lambda part: node.inputs[part[0]].token_axis is None)
    if node.name == "gather":
        with jax.named_scope("lookup"):
            return [lax.psum(_own_rows(node, layout, *operands, shape=shape), AXIS)]
    operands[side] = without_copies(widened(operands[side]), layout)
    return [lax.psum(apply()[0], AXIS)]


def _own_experts(layout: Layout, experts: Array) -> Array:
    """This device's numbers for the experts that it owns, and one past its last for the rest, which then give zeros."""
    own, count = experts - mine(layout.index[:, 0]), layout.index.shape[1]
    return jnp.where((own >= count - mine(layout.owned().sum(1))) & (own < count), own, count)


def _own_rows(node: Node, layout: Layout, table: Array, ids: Array, *others: Array, shape: tuple[int, ...]) -> Array:
    """Look up the ids whose rows this device owns, and give zeros for those that another does."""
    ends = np.cumsum(layout.owned().sum(1))
    first, end = mine(np.append(0, ends[:-1])), mine(ends)
    (rows,) = rebind(node, [table, ids - mine(layout.index[:, 0]), *others], shape)
    elsewhere = ((ids >= 0) & (ids < first)) | ((ids >= end) & (ids < layout.size))
    elsewhere = jnp.expand_dims(elsewhere[..., 0], node.params["dimension_numbers"].offset_dims)
    return jnp.where(elsewhere, jnp.zeros((), rows.dtype), rows)
