"""The record that one step takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from ..kernels.paged import Sequences


class Chunk(NamedTuple):
    """The next tokens of one sequence, after `past` that are in the cache already.

    `horizon` is the length of its prompt. No other sequence that is under way has its `state_slot`.
    """

    token_ids: Sequence[int]
    past: int
    pages: Sequence[int]
    horizon: int = 0
    state_slot: int = 0


def free_slot(taken: Iterable[int]) -> int:
    taken = set(taken)
    return min({*range(len(taken) + 1)} - taken)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Chunks laid end to end and padded to a bucket. `logit_rows` names each slot's token whose logits are wanted."""

    token_ids: Int32[Array, " tokens"]
    positions: Int32[Array, " tokens"]
    sequences: Sequences
    logit_rows: Int32[Array, " slots"]
    horizons: Int32[Array, " tokens"]
    state_slots: Int32[Array, " slots"]


@dataclass(frozen=True)
class Limits:
    """What fixes the shapes of a model's steps, and so how many programs are compiled."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int

    @property
    def buckets(self) -> list[int]:
        """Small steps are bound by reading the weights, so padding costs little and their buckets are far apart."""
        sizes = [16, 64, *(2**power for power in range(8, self.max_num_batched_tokens.bit_length()))]
        return [*(size for size in sizes if size < self.max_num_batched_tokens), self.max_num_batched_tokens]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pack(self, chunks: Sequence[Chunk], at_least: int = 0) -> Batch:
        """Lay `chunks` out in the smallest bucket that holds them."""
        lengths = [len(chunk.token_ids) for chunk in chunks]
        tokens = next(size for size in self.buckets if size >= max(sum(lengths), at_least))
        slots = min(tokens, self.max_num_seqs)
        starts: Any = np.cumsum([0, *lengths, *[0] * (slots - len(chunks))], dtype=np.int32)
        shapes = tokens, tokens, tokens, slots, slots, (slots, self.pages_for(self.max_model_len))
        arrays: list[Any] = [np.zeros(shape, np.int32) for shape in shapes]
        token_ids, positions, horizons, kv_lens, state_slots, page_table = arrays
        for slot, (chunk, length) in enumerate(zip(chunks, lengths, strict=True)):
            at = slice(starts[slot], starts[slot + 1])
            token_ids[at], positions[at] = chunk.token_ids, np.arange(chunk.past, chunk.past + length)
            horizons[at] = np.maximum(positions[at] + 1, chunk.horizon)
            kv_lens[slot], state_slots[slot] = chunk.past + length, chunk.state_slot
            page_table[slot, : len(chunk.pages)] = chunk.pages
        sequences, last_rows = Sequences(page_table, kv_lens, starts), np.maximum(starts[1:] - 1, 0)
        return Batch(token_ids, positions, sequences, last_rows, horizons, state_slots)
