"""The step of the dense route. It cuts a batch into pieces that have programs, and runs like pieces together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compile_cache.jit import Call
from ..compiler.graph import HiddenStates
from ..kernels.arrays import ceil_div, round_up
from ..weights.store import Params
from ..wrappers.dense.model import DenseModel
from ..wrappers.dense.step_program import StepKey
from .batch import Batch, BatchLimits
from .cache import page_bytes, state_bytes
from .step import Step, StepOutput, fill_in

_LEAST_CAPACITY = 256
_NOWHERE = 2**30  # an index past the end of any array
_GATHERED_BYTES = 2**30  # on each device, in one call, unless a single sequence has more


class _Pieces(NamedTuple):
    """Pieces that run together: each one's first row in the batch, its new and computed tokens, slot and pages."""

    rows: Array
    counts: Array
    computed_lens: Array
    slots: Array
    tables: Array


class DenseStep(Step):
    """The step of the dense route: a program for each chunk length, context capacity and number of sequences."""

    model: DenseModel

    def __init__(self, model: DenseModel, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        self._grows = any(spec.axis is not None for spec in model.state_specs)
        self._page_bytes = page_bytes(model, limits.page_size)
        self._slot_bytes = state_bytes(model) // model.slots
        self._no_hidden = self.compiler.zeros(model.hidden.last.for_tokens(limits.max_num_batched_tokens))
        self._fill_in = model.options.compiler.jit(fill_in)
        placed = self._cache_shardings, self.compiler.replicated
        self._dense_step = self.compiler.jit(
            _dense_step, model, limits.page_size, static=2, donate_argnums=(3, 4), out_shardings=placed
        )

    def run(
        self,
        params: Params,
        cache: list[Array],
        batch: Batch,
        token_inputs: Mapping[str, Any] = {},
        spare_logits: Array | None = None,
    ) -> tuple[StepOutput, list[Array]]:
        assert not token_inputs, "The dense route takes none."
        # At one length for every bucket, so that the programs do not depend on it.
        padding = 0, self.limits.max_num_batched_tokens - len(batch.token_ids)
        token_ids = self._fill_in(np.pad(batch.token_ids, padding), self.sampler.newest)
        horizons = np.pad(batch.horizons, padding)
        hidden = self._no_hidden()
        for step_key, capacity, pieces in self._schedule(batch):
            cache, hidden = self._dense_step(step_key, capacity, params, cache, hidden, token_ids, horizons, pieces)
        states = HiddenStates(hidden, {})
        return StepOutput(self.logits(params, self.take(states, batch.logit_rows)), states), cache

    def call_for(self, tokens: int, pages: int) -> Call:
        """Of the programs for pieces of at most `tokens`, the largest."""
        step_key = self.model.step_key(1, tokens)
        capacity = step_key.computed_lens[-1]
        return self._call(pages, step_key, capacity, self._sizes(step_key, capacity)[-1])

    def _own_calls(self, pages: int) -> list[Call]:
        longest = self.limits.max_model_len
        most = self.limits.max_num_batched_tokens
        step_keys = self.model.step_keys(min(most, longest - 1))
        computed_lens = [2**n for n in range(longest.bit_length() + 1)]
        shapes = dict.fromkeys(
            (step_key, self._capacity(step_key, num_computed))
            for step_key in step_keys[::-1]
            for num_computed in computed_lens
        )
        slots = {self.rows, *(min(tokens, self.limits.max_num_seqs) for tokens in self.limits.buckets)}
        return [
            *(self._call(pages, *shape, size) for shape in shapes for size in self._sizes(*shape)),
            *map(self._head_call, slots),
            *(self.take_call(most, count) for count in slots),
            Call(self._fill_in, (np.zeros(most, np.int32), self._no_tokens)),
            self._no_hidden,
        ]

    def _call(self, pages: int, step_key: StepKey, capacity: int, size: int) -> Call:
        ids = np.zeros(self.limits.max_num_batched_tokens, np.int32)
        cache = self.model.cache_shapes(pages, self.limits.page_size)
        arrays = self.model.param_store.shapes, cache, self.model.hidden.last.for_tokens(len(ids)), ids, ids
        return Call(self._dense_step, (step_key, capacity, *arrays, self._pieces(step_key, capacity, size, [])))

    def _schedule(self, batch: Batch) -> Iterator[tuple[StepKey, int, _Pieces]]:
        """Cut a batch into calls of programs. Each round takes every unfinished sequence one piece further."""
        sequences = batch.sequences
        starts = np.asarray(sequences.query_starts)
        rows = starts[:-1].copy()
        ends = starts[1:]
        while (rows < ends).any():
            alike = defaultdict(list)
            for slot in np.flatnonzero(rows < ends):
                left = int(ends[slot] - rows[slot])
                num_computed = int(sequences.kv_lens[slot]) - left
                step_key = self.model.step_key(num_computed, left)
                count = min(left, step_key.tokens - num_computed % self.model.period)
                table = sequences.page_table[slot]
                alike[step_key].append((rows[slot], num_computed, count, batch.state_slots[slot], table))
                rows[slot] += count
            for step_key, pieces in alike.items():
                pieces.sort(key=lambda piece: -piece[1])
                while pieces:
                    capacity = self._capacity(step_key, pieces[0][1])
                    sizes = self._sizes(step_key, capacity)
                    size = next((size for size in sizes if size >= len(pieces)), sizes[-1])
                    yield step_key, capacity, self._pieces(step_key, capacity, size, pieces[:size])
                    del pieces[:size]

    def _capacity(self, step_key: StepKey, num_computed: int) -> int:
        """How many earlier tokens the program has room for."""
        capacity = _LEAST_CAPACITY
        while capacity < max(num_computed, step_key.computed_lens[0]):
            capacity *= 4
        capacity = round_up(capacity, self.model.period)
        return min(capacity, step_key.computed_lens[-1]) if self._grows else step_key.computed_lens[-1]

    def _sizes(self, step_key: StepKey, capacity: int) -> list[int]:
        """How many pieces a program may take. Large states are gathered a few at a time, which bounds the memory."""
        if step_key.tokens > 1 or step_key == self.model.first:
            return [1]
        gathered = self._slot_bytes + self._page_bytes * self.limits.pages_for(capacity)
        most = min(self.limits.max_num_seqs, max(_GATHERED_BYTES // gathered, 1))
        return [*(size for size in (4, 32, 256) if size < most), most]

    def _pieces(self, step_key: StepKey, capacity: int, size: int, pieces: list[tuple]) -> _Pieces:
        """The pieces as arrays of `size`. Padding points past the end of each array, so that its writes are dropped."""
        width = self.limits.pages_for(capacity + step_key.tokens) if self._grows else 0
        made: Any = _Pieces._make(np.full(shape, _NOWHERE, np.int32) for shape in (*[size] * 4, (size, width)))
        made.computed_lens[:] = step_key.computed_lens[0]
        for index, (row, num_computed, count, slot, table) in enumerate(pieces):
            made.rows[index] = row
            made.counts[index] = count
            made.computed_lens[index] = num_computed
            made.slots[index] = slot
            made.tables[index, : len(table)] = table[:width]
        return made


def _dense_step(
    model: DenseModel,
    page_size: int,
    step_key: StepKey,
    capacity: int,
    params: Params,
    cache: list[Array],
    hidden: Array,
    token_ids: Array,
    horizons: Array,
    pieces: _Pieces,
) -> tuple[list[Array], Array]:
    """Run one call's pieces, and return the new cache and hidden states.

    The model sees each sequence alone, as a batch of one, and `vmap` makes its matmuls serve them all.
    """
    offsets = pieces.computed_lens % model.period
    starts = pieces.computed_lens - offsets
    steps = jnp.arange(step_key.tokens) - offsets[:, None]  # from each piece's first new token
    rows = pieces.rows[:, None] + jnp.minimum(steps, pieces.counts[:, None] - 1)  # the last one repeats, as padding
    inputs = [token_ids[rows], horizons[rows]]
    arrays = cache
    if model.period > 1:
        arrays = cache[: -len(inputs)]
        unfinished = [array.at[pieces.slots].get(mode="clip") for array in cache[len(arrays) :]]
        inputs = [jnp.where(steps < 0, old, new) for old, new in zip(unfinished, inputs, strict=True)]

    read = partial(_read, model, page_size, capacity, pieces)
    state = [] if step_key == model.first else [read(index, array) for index, array in enumerate(arrays)]
    run = jax.vmap(partial(model.traced(step_key).run, params, capacity))
    new_hidden, kept = run(inputs[0], inputs[1], state, starts)
    # XLA copies a whole array to write to it, unless every read of it is bound to come first.
    new_hidden, kept, inputs = jax.lax.optimization_barrier((new_hidden, kept, inputs))

    is_whole = offsets + pieces.counts == step_key.tokens  # a state that has taken in padding is dropped
    slots = jnp.where(is_whole, pieces.slots, _NOWHERE)
    tables = jnp.where(is_whole[:, None], pieces.tables, _NOWHERE)
    write = partial(_write, model, page_size, pieces._replace(computed_lens=starts, slots=slots, tables=tables))
    new_cache = [write(index, array, kept[index]) for index, array in enumerate(arrays)]
    for array, new in zip(cache[len(arrays) :], inputs, strict=False):
        new_cache.append(array.at[pieces.slots].set(new, mode="drop"))
    is_new = (steps >= 0) & (steps < pieces.counts[:, None])
    return new_cache, hidden.at[jnp.where(is_new, rows, _NOWHERE)].set(new_hidden, mode="drop")


def _read(model: DenseModel, page_size: int, capacity: int, pieces: _Pieces, index: int, array: Array) -> Array:
    """Each piece's tensor of the state, from its array of the cache. One that grows has room for `capacity` tokens."""
    spec = model.state_specs[index]
    if spec.axis is None:
        return array.at[pieces.slots].get(mode="clip")
    if page_size % spec.stride:
        positions = jnp.arange(0, capacity, spec.stride)[None]
        rows = array.at[_locate(pieces.tables, positions, page_size, spec.stride)].get(mode="clip")
    else:
        pages = array.at[pieces.tables[:, : ceil_div(capacity, page_size)]].get(mode="clip")
        rows = jax.lax.collapse(pages, 1, 3)[:, : capacity // spec.stride]
    return jnp.moveaxis(model.kv_group.layouts[index].unpack(rows), 1, spec.axis + 1)


def _write(model: DenseModel, page_size: int, pieces: _Pieces, index: int, array: Array, new: Array) -> Array:
    """The array with each piece's new state. Of a tensor that grows, `new` is the entries after the computed tokens."""
    spec = model.state_specs[index]
    if spec.axis is None:
        return array.at[pieces.slots].set(new, mode="drop")
    rows = model.kv_group.layouts[index].pack(jnp.moveaxis(new, spec.axis + 1, 1))
    positions = pieces.computed_lens[:, None] + spec.stride * jnp.arange(rows.shape[1])
    return array.at[_locate(pieces.tables, positions, page_size, spec.stride)].set(rows, mode="drop")


def _locate(tables: Array, positions: Array, page_size: int, stride: int) -> tuple[Array, Array]:
    """The pages and rows of the entries that begin at `positions`. An entry is in the page of its first token."""
    return jnp.take_along_axis(tables, positions // page_size, 1), positions % page_size // stride
