"""The step of the dense route. It cuts a batch into pieces that have programs, and runs like pieces together."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels.paged import pad_axis
from ..wrappers.advance import Advance
from ..wrappers.dense import DenseModel
from ..wrappers.weights import Params
from .batch import Batch, Limits
from .step import Output, Step, take

_LEAST_CAPACITY = 256
_GATHERED_TOKENS = 2**17


class _Pieces(NamedTuple):
    """For each: its first row in the batch, how many tokens came before it, its slot of state, and its pages."""

    rows: Array
    pasts: Array
    slots: Array
    tables: Array


class DenseStep(Step):
    model: DenseModel

    def __init__(self, model: DenseModel, limits: Limits) -> None:
        super().__init__(model, limits)
        self._grows = any(part.axis is not None for part in model.parts)
        placed = [array.sharding for array in model.cache_shapes(1, limits.page_size)]
        shape, dtype = (limits.max_num_batched_tokens, model.decode.hidden.shape[-1]), model.decode.hidden.dtype
        self._no_hidden = jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=self.whole)
        self._widen = jax.jit(lambda *rows: [pad_axis(x, 0, shape[0]) for x in rows], out_shardings=self.whole)
        self._advance = jax.jit(
            partial(_advance, model), static_argnums=(0, 1), donate_argnums=(3, 4), out_shardings=(placed, self.whole)
        )

    def run(self, params: Params, cache: list[Array], batch: Batch) -> tuple[Output, list[Array]]:
        hidden, tokens = self._no_hidden(), self._tokens(batch)
        for advance, capacity, pieces in self._schedule(batch):
            cache, hidden = self._advance(advance, capacity, params, cache, hidden, *tokens, pieces)
        return Output(self.logits(params, take(hidden, batch.logit_rows)), hidden), cache

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        """Of the programs for pieces of at most `tokens`, the largest."""
        advance = self.model.advance(1, tokens)
        capacity, ids = advance.pasts[-1], np.zeros(self.limits.max_num_batched_tokens, np.int32)
        pieces = self._pieces(advance, capacity, self._sizes(advance, capacity)[-1], [])
        arrays = self._abstract(pages, jax.eval_shape(self._no_hidden), ids, ids, pieces)
        return self._advance.lower(advance, capacity, *arrays)

    def rehearsals(self) -> list[Callable[[Params, list[Array]], list[Array]]]:
        tokens, longest = self._tokens(self.limits.pack([])), self.limits.max_model_len

        def rehearse(advance: Advance, capacity: int, size: int, params: Params, cache: list[Array]) -> list[Array]:
            pieces = self._pieces(advance, capacity, size, [])
            return self._advance(advance, capacity, params, cache, self._no_hidden(), *tokens, pieces)[0]

        most = min(self.limits.max_num_batched_tokens, longest - 1)
        advances = self.model.advances(most)
        rooms = {(a, self._capacity(a, 2**power)) for a in advances for power in range(longest.bit_length() + 1)}
        return [partial(rehearse, *room, size) for room in rooms for size in self._sizes(*room)]

    def _tokens(self, batch: Batch) -> list[Array]:
        """At one length for every bucket, so that the programs do not depend on it."""
        return self._widen(jax.device_put(batch.token_ids, self.whole), batch.horizons)

    def _schedule(self, batch: Batch) -> Iterator[tuple[Advance, int, _Pieces]]:
        """Each round takes every unfinished sequence one piece further."""
        starts, sequences = np.asarray(batch.sequences.query_starts), batch.sequences
        rows, ends = starts[:-1].copy(), starts[1:]
        while len(unfinished := np.flatnonzero(rows < ends)):
            alike = defaultdict(list)
            for slot in unfinished:
                left = int(ends[slot] - rows[slot])
                past = int(sequences.kv_lens[slot]) - left
                advance = self.model.advance(past, left)
                alike[advance].append((rows[slot], past, batch.state_slots[slot], sequences.page_table[slot]))
                rows[slot] += advance.tokens
            for advance, pieces in alike.items():
                pieces.sort(key=lambda piece: -piece[1])
                while pieces:
                    sizes = self._sizes(advance, capacity := self._capacity(advance, pieces[0][1]))
                    size = next((size for size in sizes if size >= len(pieces)), sizes[-1])
                    yield advance, capacity, self._pieces(advance, capacity, size, pieces[:size])
                    del pieces[:size]

    def _capacity(self, advance: Advance, past: int) -> int:
        """How many earlier tokens the program has room for."""
        capacity = _LEAST_CAPACITY
        while capacity < max(past, advance.pasts[0]):
            capacity *= 4
        return min(capacity, advance.pasts[-1]) if self._grows else advance.pasts[-1]

    def _sizes(self, advance: Advance, capacity: int) -> list[int]:
        """How many pieces a program may take. Long pasts are gathered a few at a time, which bounds the memory."""
        if advance.tokens > 1 or advance is self.model.first:
            return [1]
        most = self.limits.max_num_seqs
        if self._grows:
            most = min(most, max(_GATHERED_TOKENS // capacity, 1))
        return [*(size for size in (4, 32) if size < most), most]

    def _pieces(self, advance: Advance, capacity: int, size: int, pieces: list[tuple]) -> _Pieces:
        """Padding points past the end of each array, so that its writes are dropped."""
        width = self.limits.pages_for(capacity + advance.tokens) if self._grows else 0
        made: Any = _Pieces._make(np.full(shape, 2**30, np.int32) for shape in (size, size, size, (size, width)))
        made.pasts[:] = advance.pasts[0]
        for index, (row, past, slot, table) in enumerate(pieces):
            made.rows[index], made.pasts[index], made.slots[index] = row, past, slot
            made.tables[index, : len(table)] = table[:width]
        return made


def _advance(
    model: DenseModel,
    advance: Advance,
    capacity: int,
    params: Params,
    cache: list[Array],
    hidden: Array,
    token_ids: Array,
    horizons: Array,
    pieces: _Pieces,
) -> tuple[list[Array], Array]:
    """The model sees each sequence alone, as a batch of one, and `vmap` makes its products serve them all."""
    rows, positions = (start[:, None] + jnp.arange(advance.tokens) for start in (pieces.rows, pieces.pasts))

    def read(array: Array, axis: int | None) -> Array:
        if axis is None:
            return array.at[pieces.slots].get(mode="clip")
        pages = array.at[pieces.tables[:, : -(-capacity // array.shape[1])]].get(mode="clip")
        return jnp.moveaxis(jax.lax.collapse(pages, 1, 3)[:, :capacity], 1, axis + 1)

    def write(array: Array, axis: int | None, new: Array) -> Array:
        if axis is None:
            return array.at[pieces.slots].set(new, mode="drop")
        pages = jnp.take_along_axis(pieces.tables, positions // array.shape[1], 1)
        return array.at[pages, positions % array.shape[1]].set(jnp.moveaxis(new, axis + 1, 1), mode="drop")

    axes = [part.axis for part in model.parts]
    state = [] if advance is model.first else list(map(read, cache, axes))
    run = jax.vmap(partial(advance.run, params, capacity))
    new_hidden, kept = run(token_ids[rows], horizons[rows], state, pieces.pasts)
    return list(map(write, cache, axes, kept)), hidden.at[rows].set(new_hidden, mode="drop")
