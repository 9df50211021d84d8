"""The record that one step takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int32

from ..kernels.attention.paged import RaggedMetadata


class Chunk(NamedTuple):
    """The next tokens of one sequence, after `num_computed` that are in the cache already.

    `horizon` is the length of its prompt. No other sequence that is under way has its `state_slot`.
    """

    token_ids: Sequence[int]
    num_computed: int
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
    logit_rows: Int32[Array, " rows"]
    state_slots: Int32[Array, " slots"]
    sequences: RaggedMetadata

    def runs(self) -> Iterator[tuple[int, int, slice]]:
        """For each sequence: its state slot, the position of its first token here, and its rows."""
        for slot, (start, end) in enumerate(pairwise(self.sequences.query_starts.tolist())):
            if start < end:
                yield int(self.state_slots[slot]), int(self.positions[start]), slice(start, end)

    def joined(self) -> np.ndarray:
        """The one array of which all these are parts. It reaches a device in one transfer."""
        return cast(np.ndarray, self.token_ids).base  # type: ignore[return-value]


@dataclass(frozen=True)
class BatchLimits:
    """What fixes the shapes of a model's steps, and so how many programs are compiled."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    least_tokens: int = 16
    drafts: int = 0  # how many guessed tokens may follow a sequence's last

    @staticmethod
    def on(
        mesh: Mesh, length: int, sequences: int, tokens: int | None = None, page_size: int | None = None
    ) -> "BatchLimits":
        """With the defaults for these devices.

        A CPU pays for padding, so its buckets start at 2. With one token, XLA would convert each weight to float32.
        """
        platform = mesh.devices.flat[0].platform
        step, page = (2048, 128) if platform == "tpu" else (512, 32)
        return BatchLimits(
            length, int(sequences), int(tokens or step), page_size or page, 2 if platform == "cpu" else 16
        )

    @cached_property
    def buckets(self) -> list[int]:
        """Small steps are bound by reading the weights, so padding costs little and their buckets are far apart."""
        sizes = [2, 16, 64, *(2**power for power in range(8, self.max_num_batched_tokens.bit_length()))]
        return [
            *(n for n in sizes if self.least_tokens <= n < self.max_num_batched_tokens),
            self.max_num_batched_tokens,
        ]

    def logit_rows(self, tokens: int) -> int:
        return min(tokens, self.max_num_seqs * (1 + self.drafts))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pack(self, chunks: Sequence[Chunk], at_least: int = 0) -> Batch:
        """Lay `chunks` out in the smallest bucket that holds them."""
        tables = np.zeros((len(chunks), self.pages_for(self.max_model_len)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.pages)] = chunk.pages
        facts = np.array(
            [(len(c.token_ids), c.num_computed, c.horizon, c.state_slot) for c in chunks], np.int32
        ).reshape(-1, 4)
        return self.lay_out([token for chunk in chunks for token in chunk.token_ids], facts.T, tables, at_least)

    def lay_out(self, token_ids: Any, facts: Iterable[np.ndarray], tables: np.ndarray, at_least: int = 0) -> Batch:
        """As `pack`. `facts` are the chunks' lengths, pasts, horizons and state slots, and `tables` their pages."""
        lengths, computed_lens, horizons, state_slots = facts
        count, used, ends, kv_lens = len(token_ids), len(lengths), lengths.cumsum(), computed_lens + lengths
        size = next(size for size, parts in self._parts.items() if parts[0].stop >= max(count, at_least))
        batch: Any = self.split(np.zeros(size, np.int32))
        positions = np.arange(count) + (kv_lens - ends).repeat(lengths)
        batch.token_ids[:count], batch.positions[:count] = token_ids, positions
        batch.horizons[:count] = np.maximum(positions + 1, horizons.repeat(lengths))
        batch.logit_rows[:used], batch.state_slots[:used] = np.maximum(ends - 1, 0), state_slots
        batch.sequences.page_table[:used], batch.sequences.kv_lens[:used] = tables, kv_lens
        batch.sequences.query_starts[1:], batch.sequences.query_starts[1 : used + 1] = count, ends
        return batch

    def split(self, joined: Any) -> Batch:
        """Undo `Batch.joined`, on the host or on a device."""
        *arrays, table, kv_lens, starts = (joined[part] for part in self._parts[joined.size])
        return Batch._make([*arrays, RaggedMetadata(table.reshape(len(kv_lens), -1), kv_lens, starts)])

    @cached_property
    def _parts(self) -> dict[int, list[slice]]:
        """Where each bucket's arrays lie when they are joined, by the size that they then have."""
        found = {}
        for tokens in self.buckets:
            slots = min(tokens, self.max_num_seqs)
            table = slots * self.pages_for(self.max_model_len)
            sizes = tokens, tokens, tokens, self.logit_rows(tokens), slots, table, slots, slots + 1
            found[sum(sizes)] = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        return found
