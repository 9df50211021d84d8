"""Cuts a flat batch into ranges of tokens, for a pipeline's stages to overlap.

To a token mixer, each microbatch is a step of chunked prefill: a stage runs them in order, so a sequence that is cut
goes on from the pages and the state that its earlier part wrote. Of sequences that share pages, the one that writes
them must come first in the batch, as it does in a scheduler's order.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from ..kernels.arrays import pad_axis
from ..kernels.attention.paged import RaggedMetadata
from ..parallel.pipeline import Microbatches, choose_microbatches
from .ir import Loop, Program, Value
from .primitives.record import record_of, token_mixers


class FlatBatch(NamedTuple):
    """What token mixers are told of a step's tokens. `state_table` is as in `Batch`."""

    token_inputs: Mapping[str, Array]
    sequences: RaggedMetadata
    state_table: Array | None

    @property
    def tokens(self) -> int:
        return len(next(iter(self.token_inputs.values())))

    def microbatch(self, cut: Microbatches, index: Array) -> "FlatBatch":
        """One range of its tokens, as a batch with the same slots. Those with no token in the range are empty."""
        if cut.number == 1:
            return self
        starts = self.sequences.query_starts
        first = index * cut.size
        bounds = jnp.clip(starts, first, first + cut.size)
        kv_lens = jnp.where(jnp.diff(bounds) > 0, self.sequences.kv_lens - (starts[1:] - bounds[1:]), 0)
        sequences = replace(self.sequences, kv_lens=kv_lens, query_starts=bounds - first)
        token_inputs = {
            name: lax.dynamic_slice_in_dim(pad_axis(rows, 0, cut.number * cut.size), first, cut.size)
            for name, rows in self.token_inputs.items()
        }
        table = self.state_table
        if table is not None and table.size:
            table = _cut_state_table(table, starts, bounds)
        return FlatBatch(token_inputs, sequences, table)


def _cut_state_table(table: Array, starts: Array, bounds: Array) -> Array:
    """The state table for each slot's tokens within `bounds`.

    A sequence that stops before its own tokens end leaves its state in their slot. Where a range begins among its draft
    tokens, the first counts as its own.
    """
    drafts_start = starts[1:] - (table[:, 2:] >= 0).sum(1)

    def column(end: Array) -> Array:
        """The column whose slot holds the state after the tokens before `end`."""
        return jnp.where(end <= starts[:-1], 0, 1 + jnp.maximum(end - drafts_start, 0))[:, None]

    written = column(bounds[:-1] + 1) + jnp.arange(table.shape[1] - 1)
    columns = jnp.concatenate([column(bounds[:-1]), written], 1)
    in_use = (jnp.diff(bounds) > 0)[:, None] & (columns <= column(bounds[1:]))
    return jnp.where(in_use, jnp.take_along_axis(table, columns, 1, mode="clip"), -1)


def microbatches_for(program: Program, tokens: int, mesh: Mesh) -> Microbatches:
    """How the program's loops take a bucket of `tokens`. It stays whole if a cut would change their results."""
    rolled = program.rolled()
    looks_ahead = any(node in rolled and mixer.is_bidirectional(node) for node, mixer in token_mixers(program))
    crossing = (value for loop in program.loops for value in _crossing(loop))
    if not rolled or looks_ahead or not all(_is_in_token_order(value, program.tokens) for value in crossing):
        return Microbatches(1, tokens)
    return choose_microbatches(tokens, mesh, _weight_share(program.loops))


def shared_by_rounds(loop: Loop) -> list[Value]:
    """The values from before a loop that every round reads and that have a token axis, such as RoPE's tables."""
    inner = {*loop.carried, *(value for node in loop.body for value in node.outputs)}
    read = dict.fromkeys(value for node in loop.body for value in node.inputs)
    return [value for value in read if value.token_axis is not None and value not in inner]


def split(array: Array, value: Value, tokens: int, cut: Microbatches) -> Array:
    """A value's array for `tokens`, with a new first axis for the microbatches. With no token axis, each has it all."""
    axis = value.token_axis
    if axis is None:
        return jnp.broadcast_to(array, (cut.number, *array.shape))
    size = array.shape[axis] * cut.size // tokens
    padded = pad_axis(array, axis, cut.number * size)
    return jnp.moveaxis(padded.reshape(*array.shape[:axis], cut.number, size, *array.shape[axis + 1 :]), axis, 0)


def join(array: Array, value: Value, shape: tuple[int, ...]) -> Array:
    """Undo `split`, to an array of `shape`."""
    axis = value.token_axis
    if axis is None:
        return array[0]
    padded = lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)
    return lax.slice_in_dim(padded, 0, shape[axis], axis=axis)


def _crossing(loop: Loop) -> list[Value]:
    """The values that enter or leave a loop, or pass between its rounds."""
    carried = (value for pair in loop.carried.values() for value in pair)
    return [*shared_by_rounds(loop), *carried, *loop.results.values()]


def _is_in_token_order(value: Value, traced_tokens: int) -> bool:
    """Whether, on each device, a range of tokens is a range of the value's token axis, if it has one."""
    axis = value.token_axis
    if axis is None:
        return True
    is_partitioned = value.layout is not None and value.layout.axis == axis
    return not is_partitioned and (value.token_run is not None or value.shape[axis] == traced_tokens)


def _weight_share(loops: list[Loop]) -> float:
    """The share of the loops' weights that one token goes through: less than 1 with experts."""
    held = used = 0.0
    for loop in loops:
        for node in loop.body:
            record = record_of(node)
            size = len(loop.rounds) * sum(math.prod(value.shape) for value in node.inputs if value.is_weight)
            held += size
            used += size * (record.weight_share(node) if record else 1)
    return used / held if held else 1
