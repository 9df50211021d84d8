"""The interpreter: runs a program node by node, as JAX operations that `jax.jit` then compiles.

It follows whatever the passes have annotated. With shardings it runs one device's share, under `shard_map`. With token
axes it takes any number of tokens, with loops it emits each body once, and with dynamic forms it takes any context
length. A program with no annotations runs as it was traced.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from ..kernels.arrays import ceil_div
from ..kernels.quantized import widened
from ..parallel.layout import Layout, local_shape, mine, move, without_copies
from ..parallel.mesh import AXIS
from ..parallel.pipeline import LoopCarry, Round, in_stages
from .affine import at
from .binding import bind, reads_stack, resized_params
from .cpu_matmul import prefers_row_by_row, row_by_row
from .dynamic_shapes import run_at_capacity
from .ir import Loop, Node, Program, Value
from .microbatches import join, shared_by_rounds, split
from .primitives.record import Context, Stacked, record_of, with_entries

type _LoopResults = tuple[dict[Value, Array], list[Array]]  # the last round's values, and the cache


def evaluate(program: Program, inputs: Mapping[Value, Any], context: Context | None = None) -> list[Array]:
    """The program's outputs, replicated. Its weights are given as this device's shards, and other inputs replicated."""
    replicated = {value for value in inputs if not value.is_weight}
    frame = _Frame(program.tokens, dict(inputs), replicated, context or Context())
    for statement in program.statements():
        if isinstance(statement, Loop):
            frame.run_loop(statement)
        else:
            with statement.named():
                frame.run(statement)
    return [frame.read(value, None) for value in program.outputs]


@dataclass
class _Frame:
    """The arrays computed so far. Those in `replicated` are replicated whatever their values' layouts say."""

    traced_tokens: int
    arrays: dict[Value, Any]
    replicated: set[Value]
    context: Context

    def run(self, node: Node) -> None:
        operands = self._operands(node)
        pinned = self.context.auto_mesh and _is_partitioned_wrongly(node)
        if pinned:
            operands = self._pin(operands)
        results = self._results(node, operands)
        if node.sharding and node.sharding.all_reduce:
            with jax.named_scope(node.sharding.scope):
                results = [lax.psum(results[0], AXIS)]
        if pinned:
            results = self._pin(results)
        self.arrays.update(zip(node.outputs, results, strict=True))

    def run_loop(self, loop: Loop) -> None:
        carried = [following for _, following in loop.carried.values()]
        start = [jnp.asarray(self.read(first, following.layout)) for first, following in loop.carried.values()]
        for value in loop.results.values():
            if value not in carried:
                carried.append(value)
                start.append(jnp.zeros(self._shape(value), value.dtype))

        with jax.named_scope(f"repeat_{len(loop.rounds)}"):  # `plan` counts collectives by their scopes
            run = self._run_in_stages if self.context.stages > 1 else self._run_in_order
            last, self.context.cache = run(loop, carried, start)
        self.arrays |= {value: last[counterpart] for value, counterpart in loop.results.items()}

    def _run_in_order(self, loop: Loop, carried: list[Value], start: list[Array]) -> _LoopResults:
        def one_round(index: Array, carry: LoopCarry) -> LoopCarry:
            return self._run_round(loop, carried, index, index, carry)

        last, cache = lax.fori_loop(0, len(loop.rounds), one_round, (start, self.context.cache))
        return dict(zip(carried, last, strict=True)), cache

    def _run_in_stages(self, loop: Loop, carried: list[Value], start: list[Array]) -> _LoopResults:
        context = self.context
        assert context.microbatches
        assert context.tokens
        assert context.live_tokens is not None
        cut, context_of = context.microbatches
        firsts = [split(array, value, context.tokens, cut) for value, array in zip(carried, start, strict=True)]
        shared = {value: split(self.arrays[value], value, context.tokens, cut) for value in shared_by_rounds(loop)}

        def microbatch(index: Array) -> tuple[list[Array], Round]:
            arrays = self.arrays | {value: array[index] for value, array in shared.items()}
            frame = replace(self, arrays=arrays, context=context_of(index))
            return [array[index] for array in firsts], partial(frame._run_round, loop, carried)

        results = list(dict.fromkeys(loop.results.values()))
        indices = [carried.index(value) for value in results]
        live = ceil_div(context.live_tokens, cut.size)
        last, cache = in_stages(len(loop.rounds), context.stages, cut.number, live, microbatch, indices, context.cache)
        return {value: join(x, value, self._shape(value)) for value, x in zip(results, last, strict=True)}, cache

    def _run_round(
        self, loop: Loop, carried: list[Value], index: Array, index_in_stage: Array, carry: LoopCarry
    ) -> LoopCarry:
        values, cache = carry
        arrays = self.arrays | dict(zip(loop.carried, values, strict=False))
        for value in loop.weights:
            arrays[value] = Stacked(self.arrays[value].stack, index_in_stage)
        for value, column in loop.constants.items():
            arrays[value] = Stacked(jnp.asarray(np.array([x.constant for x in column], value.dtype)), index)
        frame = replace(self, arrays=arrays, context=replace(self.context, cache=list(cache)))
        for node in loop.body:
            with replace(node, scope=re.sub(r"\.\d+\b", ".*", node.scope, count=1)).named():
                frame.run(node)
        return [arrays[value] for value in carried], frame.context.cache

    def read(self, value: Value, layout: Layout | None) -> Any:
        """The value's array, resharded to `layout` if it lies otherwise."""
        if value in self.arrays:
            array = self.arrays[value]
        else:
            array = value.constant if value.fitted is None else at(value.fitted, self.context.length)
        if isinstance(array, Stacked):
            array = array.entry()
        held = None if value in self.replicated else value.layout
        return array if held == layout else move(widened(array), held, layout)

    def _operands(self, node: Node) -> list[Any]:
        layouts = node.sharding.operands if node.sharding else [None] * len(node.inputs)
        record = record_of(node)

        def operand(side: int, value: Value) -> Any:
            weight = self.arrays.get(value)
            if isinstance(weight, Stacked) and value.layout == layouts[side]:
                in_place = side in record.matrix_operands(node) if record else reads_stack(node, side, weight)
                if in_place:
                    return weight
            return self.read(value, layouts[side])

        return [operand(side, value) for side, value in enumerate(node.inputs)]

    def _results(self, node: Node, operands: list[Any]) -> list[Any]:
        if node.dynamic:
            return run_at_capacity(node, operands, self.context, self._bind)
        sharding = node.sharding
        if sharding and sharding.columns and sharding.result:
            return [lax.slice_in_dim(operands[0], *sharding.columns, axis=sharding.result.axis)]
        if sharding and sharding.partial:
            # An entry that two devices hold must count once. The activations are masked, since masking copies.
            shards = [(side, layout) for side, layout in enumerate(sharding.operands) if layout]
            side, layout = min(shards, key=lambda shard: node.inputs[shard[0]].token_axis is None)
            if node.name == "gather":
                return [self._look_up_own_rows(node, layout, *operands)]
            operands[side] = without_copies(widened(operands[side]), layout)
        return self._bind_resized(node, operands)

    def _look_up_own_rows(self, node: Node, layout: Layout, table: Array, ids: Array) -> Array:
        """Look up the ids whose rows this device owns, and give zeros for those that another does."""
        ends = np.cumsum(layout.owned().sum(1))
        first = mine(np.append(0, ends[:-1]))
        end = mine(ends)
        (rows,) = self._bind_resized(node, [table, ids - mine(layout.index[:, 0])])
        elsewhere = ((ids >= 0) & (ids < first)) | ((ids >= end) & (ids < layout.size))
        elsewhere = jnp.expand_dims(elsewhere[..., 0], node.params["dimension_numbers"].offset_dims)
        return jnp.where(elsewhere, jnp.zeros((), rows.dtype), rows)

    def _bind_resized(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        return self._bind(node, operands, resized_params(node, operands, self._shape(node.outputs[0])))

    def _bind(self, node: Node, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        if record := record_of(node):
            return [with_entries(operands, lambda arrays: record.run(node, arrays, self.context))]
        if prefers_row_by_row(node, operands, self.context):
            return [row_by_row(node, operands[0], operands[1], self.context.live_tokens)]
        mesh = self.context.auto_mesh
        if mesh and mesh.size > 1 and _has_kernel(node.name, params):
            replicated: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
            return jax.shard_map(lambda *arrays: bind(node, arrays, params), mesh=mesh, **replicated)(*operands)
        return bind(node, operands, params)

    def _shape(self, value: Value) -> tuple[int, ...]:
        """The shape of this device's shard of a value, for this run's number of tokens."""
        sizes = list(value.shape)
        if value.token_axis is not None and self.context.tokens is not None:
            sizes[value.token_axis] = sizes[value.token_axis] * self.context.tokens // self.traced_tokens
        return local_shape(sizes, value.layout)

    def _pin(self, arrays: list[Any]) -> list[Any]:
        """Constrain the arrays to be replicated."""
        assert self.context.auto_mesh
        return lax.with_sharding_constraint(arrays, NamedSharding(self.context.auto_mesh, PartitionSpec()))


def _has_kernel(primitive: str, params: dict[str, Any]) -> bool:
    """Whether it calls a Pallas kernel outside a `shard_map`. XLA cannot partition one, so each device runs all."""
    bodies = () if primitive == "shard_map" else core.jaxprs_in_params(params)
    inner = (equation for body in bodies for equation in body.eqns)
    return primitive == "pallas_call" or any(_has_kernel(x.primitive.name, x.params) for x in inner)


def _is_partitioned_wrongly(node: Node) -> bool:
    """Whether it is a grouped convolution that XLA's partitioner would get wrong.

    XLA takes a convolution that does not slide for a matmul, and partitions it with no regard to its groups.
    """
    if node.name != "conv_general_dilated" or node.params["feature_group_count"] == 1:
        return False
    numbers = node.params["dimension_numbers"]
    kernel_sizes = [node.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:]]
    result_sizes = [node.outputs[0].shape[axis] for axis in numbers.out_spec[2:]]
    return all(1 in sizes for sizes in zip(kernel_sizes, result_sizes, strict=True))
