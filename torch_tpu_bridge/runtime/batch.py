"""The record that one step takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int32

from ..kernels.paged import Sequences


class Chunk(NamedTuple):
    """The next tokens of one sequence, after `past` that are in the cache already.

    `horizon` is the length of its prompt. No other sequence that is under way has its `state_slot`.
    """

    token_ids: Sequence[int]
    past: int
    pages: Sequence[int] | np.ndarray
    horizon: int = 0
    state_slot: int = 0


def free_slot(taken: Iterable[int]) -> int:
    taken = set(taken)
    return min({*range(len(taken) + 1)} - taken)


class Batch(NamedTuple):
    """Chunks laid end to end and padded to a bucket. `logit_rows` names each slot's token whose logits are wanted.

    A token id of `-1 - slot` stands for the token that the last step chose for that slot, which is still on the device.
    """

    token_ids: Int32[Array, " tokens"]
    positions: Int32[Array, " tokens"]
    horizons: Int32[Array, " tokens"]
    logit_rows: Int32[Array, " slots"]
    state_slots: Int32[Array, " slots"]
    sequences: Sequences

    def joined(self) -> np.ndarray:
        """As one array, which reaches a device in one transfer."""
        return np.concatenate(jax.tree.leaves(self), axis=None)


@dataclass(frozen=True)
class Limits:
    """What fixes the shapes of a model's steps, and so how many programs are compiled."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    least_tokens: int = 16

    @staticmethod
    def on(
        mesh: Mesh, length: int, sequences: int, tokens: int | None = None, page_size: int | None = None
    ) -> "Limits":
        """With the defaults for these devices.

        A CPU pays for padding, so its buckets start at 2. With a single token, XLA would convert each weight to float32.
        """
        platform = mesh.devices.flat[0].platform
        step, page = (2048, 128) if platform == "tpu" else (512, 32)
        return Limits(length, int(sequences), int(tokens or step), page_size or page, 2 if platform == "cpu" else 16)

    @cached_property
    def buckets(self) -> list[int]:
        """Small steps are bound by reading the weights, so padding costs little and their buckets are far apart."""
        sizes = [2, 16, 64, *(2**power for power in range(8, self.max_num_batched_tokens.bit_length()))]
        return [
            *(n for n in sizes if self.least_tokens <= n < self.max_num_batched_tokens),
            self.max_num_batched_tokens,
        ]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pack(self, chunks: Sequence[Chunk], at_least: int = 0) -> Batch:
        """Lay `chunks` out in the smallest bucket that holds them."""
        tables = np.zeros((len(chunks), self.pages_for(self.max_model_len)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.pages)] = chunk.pages
        facts = [(len(chunk.token_ids), chunk.past, chunk.horizon, chunk.state_slot) for chunk in chunks]
        return self.lay_out([token for chunk in chunks for token in chunk.token_ids], facts, tables, at_least)

    def lay_out(self, token_ids: Sequence[int], facts: Any, tables: np.ndarray, at_least: int = 0) -> Batch:
        """As `pack`. `facts` are each chunk's length, past, horizon and state slot, and `tables` are its pages."""
        lengths, pasts, horizons, state_slots = np.asarray(facts, np.int32).reshape(-1, 4).T
        count, used, ends = len(token_ids), len(lengths), lengths.cumsum()
        batch: Any = self._blank(next(size for size in self.buckets if size >= max(count, at_least)))
        positions = np.arange(count) + (pasts + lengths - ends).repeat(lengths)
        batch.token_ids[:count], batch.positions[:count] = token_ids, positions
        batch.horizons[:count] = np.maximum(positions + 1, horizons.repeat(lengths))
        batch.logit_rows[:used], batch.state_slots[:used] = np.maximum(ends - 1, 0), state_slots
        batch.sequences.page_table[:used], batch.sequences.kv_lens[:used] = tables, pasts + lengths
        batch.sequences.query_starts[1:], batch.sequences.query_starts[1 : used + 1] = count, ends
        return batch

    def split(self, joined: Array) -> Batch:
        """Undo `Batch.joined`."""
        blank = next(batch for batch in map(self._blank, self.buckets) if batch.joined().size == joined.size)
        likes, tree = jax.tree.flatten(blank)
        parts = lax.split(joined, [like.size for like in likes])
        return tree.unflatten(part.reshape(like.shape) for part, like in zip(parts, likes, strict=True))

    def _blank(self, tokens: int) -> Batch:
        slots = min(tokens, self.max_num_seqs)
        shapes = tokens, tokens, tokens, slots, slots, (slots, self.pages_for(self.max_model_len)), slots, slots + 1
        arrays: Any = [np.zeros(shape, np.int32) for shape in shapes]
        return Batch._make([*arrays[:5], Sequences(*arrays[5:])])
