"""The step of the dense route. It cuts a batch into pieces that have programs, and runs like pieces together."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compile_cache.jit import Call
from ..weights.store import Params
from ..wrappers.dense.model import DenseModel
from ..wrappers.dense.page_layout import PageLayout
from ..wrappers.dense.step_program import StateSpec, StepKey
from .batch import Batch, BatchLimits
from .step import Step, StepOutput, fill_in

_LEAST_CAPACITY = 256
_GATHERED_TOKENS = 2**17


class _Pieces(NamedTuple):
    """For each: its first row in the batch, how many tokens came before it, its slot of state, and its pages."""

    rows: Array
    computed_lens: Array
    slots: Array
    tables: Array


class DenseStep(Step):
    model: DenseModel

    def __init__(self, model: DenseModel, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        self._grows = any(part.axis is not None for part in model.parts)
        self._no_hidden = self.compiler.zeros(self._hidden(limits.max_num_batched_tokens))
        self._fill_in = model.options.compiler.jit(fill_in)
        placed = self._cache_shardings, self.compiler.replicated
        self._dense_step = self.compiler.jit(_dense_step, model, static=2, donate_argnums=(3, 4), out_shardings=placed)

    def run(
        self, params: Params, cache: list[Array], batch: Batch, newest: Array | None = None
    ) -> tuple[StepOutput, list[Array]]:
        # At one length for every bucket, so that the programs do not depend on it.
        padding = 0, self.limits.max_num_batched_tokens - len(batch.token_ids)
        token_ids = self._fill_in(np.pad(batch.token_ids, padding), self._no_tokens if newest is None else newest)
        hidden, horizons = self._no_hidden(), np.pad(batch.horizons, padding)
        for step_key, capacity, pieces in self._schedule(batch):
            cache, hidden = self._dense_step(step_key, capacity, params, cache, hidden, token_ids, horizons, pieces)
        return StepOutput(self.logits(params, self.take(hidden, batch.logit_rows)), hidden), cache

    def call_for(self, tokens: int, pages: int) -> Call:
        """Of the programs for pieces of at most `tokens`, the largest."""
        step_key = self.model.step_key(1, tokens)
        return self._call(
            pages, step_key, step_key.computed_lens[-1], self._sizes(step_key, step_key.computed_lens[-1])[-1]
        )

    def _own_calls(self, pages: int) -> list[Call]:
        longest, most = self.limits.max_model_len, self.limits.max_num_batched_tokens
        step_keys, computed_lens = (
            self.model.step_keys(min(most, longest - 1)),
            [2**n for n in range(longest.bit_length() + 1)],
        )
        rooms = dict.fromkeys(
            (step_key, self._capacity(step_key, num_computed))
            for step_key in step_keys[::-1]
            for num_computed in computed_lens
        )
        slots = {self.rows, *(min(tokens, self.limits.max_num_seqs) for tokens in self.limits.buckets)}
        return [
            *(self._call(pages, *room, size) for room in rooms for size in self._sizes(*room)),
            *map(self._head_call, slots),
            *(self.take_call(most, count) for count in slots),
            Call(self._fill_in, (np.zeros(most, np.int32), self._no_tokens)),
            self._no_hidden,
        ]

    def _call(self, pages: int, step_key: StepKey, capacity: int, size: int) -> Call:
        ids, cache = (
            np.zeros(self.limits.max_num_batched_tokens, np.int32),
            self.model.cache_shapes(pages, self.limits.page_size),
        )
        arrays = self.model.param_store.shapes, cache, self._hidden(len(ids)), ids, ids
        return Call(self._dense_step, (step_key, capacity, *arrays, self._pieces(step_key, capacity, size, [])))

    def _schedule(self, batch: Batch) -> Iterator[tuple[StepKey, int, _Pieces]]:
        """Each round takes every unfinished sequence one piece further."""
        starts, sequences = np.asarray(batch.sequences.query_starts), batch.sequences
        rows, ends = starts[:-1].copy(), starts[1:]
        while len(unfinished := np.flatnonzero(rows < ends)):
            alike = defaultdict(list)
            for slot in unfinished:
                left = int(ends[slot] - rows[slot])
                num_computed = int(sequences.kv_lens[slot]) - left
                step_key = self.model.step_key(num_computed, left)
                alike[step_key].append((rows[slot], num_computed, batch.state_slots[slot], sequences.page_table[slot]))
                rows[slot] += step_key.tokens
            for step_key, pieces in alike.items():
                pieces.sort(key=lambda piece: -piece[1])
                while pieces:
                    sizes = self._sizes(step_key, capacity := self._capacity(step_key, pieces[0][1]))
                    size = next((size for size in sizes if size >= len(pieces)), sizes[-1])
                    yield step_key, capacity, self._pieces(step_key, capacity, size, pieces[:size])
                    del pieces[:size]

    def _capacity(self, step_key: StepKey, num_computed: int) -> int:
        """How many earlier tokens the program has room for."""
        capacity = _LEAST_CAPACITY
        while capacity < max(num_computed, step_key.computed_lens[0]):
            capacity *= 4
        return min(capacity, step_key.computed_lens[-1]) if self._grows else step_key.computed_lens[-1]

    def _sizes(self, step_key: StepKey, capacity: int) -> list[int]:
        """How many pieces a program may take. Long pasts are gathered a few at a time, which bounds the memory."""
        if step_key.tokens > 1 or step_key == self.model.first:
            return [1]
        most = self.limits.max_num_seqs
        if self._grows:
            most = min(most, max(_GATHERED_TOKENS // capacity, 1))
        return [*(size for size in (4, 32) if size < most), most]

    def _pieces(self, step_key: StepKey, capacity: int, size: int, pieces: list[tuple]) -> _Pieces:
        """Padding points past the end of each array, so that its writes are dropped."""
        width = self.limits.pages_for(capacity + step_key.tokens) if self._grows else 0
        made: Any = _Pieces._make(np.full(shape, 2**30, np.int32) for shape in (size, size, size, (size, width)))
        made.computed_lens[:] = step_key.computed_lens[0]
        for index, (row, num_computed, slot, table) in enumerate(pieces):
            made.rows[index], made.computed_lens[index], made.slots[index] = row, num_computed, slot
            made.tables[index, : len(table)] = table[:width]
        return made


def _dense_step(
    model: DenseModel,
    step_key: StepKey,
    capacity: int,
    params: Params,
    cache: list[Array],
    hidden: Array,
    token_ids: Array,
    horizons: Array,
    pieces: _Pieces,
) -> tuple[list[Array], Array]:
    """The model sees each sequence alone, as a batch of one, and `vmap` makes its products serve them all."""
    rows, positions = (start[:, None] + jnp.arange(step_key.tokens) for start in (pieces.rows, pieces.computed_lens))

    def read(array: Array, part: StateSpec) -> Array:
        if part.axis is None:
            return array.at[pieces.slots].get(mode="clip")
        pages = array.at[pieces.tables[:, : -(-capacity // array.shape[1])]].get(mode="clip")
        entries = PageLayout.of(part.shape, model.mesh.size).unpack(jax.lax.collapse(pages, 1, 3)[:, :capacity])
        return jnp.moveaxis(entries, 1, part.axis + 1)

    def write(array: Array, part: StateSpec, new: Array) -> Array:
        if part.axis is None:
            return array.at[pieces.slots].set(new, mode="drop")
        pages = jnp.take_along_axis(pieces.tables, positions // array.shape[1], 1)
        packed = PageLayout.of(part.shape, model.mesh.size).pack(jnp.moveaxis(new, part.axis + 1, 1))
        return array.at[pages, positions % array.shape[1]].set(packed, mode="drop")

    state = [] if step_key == model.first else list(map(read, cache, model.parts))
    run = jax.vmap(partial(model.traced(step_key).run, params, capacity))
    new_hidden, kept = run(token_ids[rows], horizons[rows], state, pieces.computed_lens)
    return list(map(write, cache, model.parts, kept)), hidden.at[rows].set(new_hidden, mode="drop")
