"""The batch that one step takes, and the limits that fix its shapes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int32

from ..kernels.attention.paged import RaggedMetadata
from .sampling import LAYOUT

_SPARE_CHANGES = 64  # to the page table in one step, beside a page for each sequence


class Chunk(NamedTuple):
    """The next tokens of one sequence, after `num_computed` that are in the cache already.

    Attributes:
        pages: Its row of the page table. See `BatchLimits.table_widths`.
        horizon: The length of its prompt.
        state_slot: A number below `max_num_seqs` that no other sequence under way has.
    """

    token_ids: Sequence[int]
    num_computed: int
    pages: Sequence[int] | np.ndarray
    horizon: int = 0
    state_slot: int = 0


class PageTableRow:
    """One sequence's `row` of the page table, which is filled in place. See `BatchLimits.table_widths`."""

    def __init__(self, row: np.ndarray, widths: Sequence[int]) -> None:
        self.row = row
        self._rings = [row[start:end] for start, end in pairwise(accumulate(widths, initial=0))]
        self._counts = [0] * len(widths)

    def extend(self, pages: Sequence[Sequence[int]]) -> None:
        """Add the sequence's next pages in each cache group. A last group that has no pages is passed over."""
        for group, (ring, new) in enumerate(zip(self._rings, pages, strict=False)):
            for index, page in enumerate(new, self._counts[group]):
                ring[index % len(ring)] = page
            self._counts[group] += len(new)


def free_slot(taken: Iterable[int]) -> int:
    """The lowest state slot that is not `taken`."""
    taken = set(taken)
    return min({*range(len(taken) + 1)} - taken)


class Batch(NamedTuple):
    """Chunks laid end to end and padded to a bucket. `logit_rows` names each slot's token whose logits are wanted.

    A token id of `-1 - slot` stands for the token last sampled for that state slot, which may still be on the device.

    A row of `state_table` has the state slot that a sequence starts from, or -1 for none. Then come the one for its
    state before any draft tokens, and one for each of those. The rest is -1. Without recurrent mixers it is empty.

    With `samples_in_step`, `sampling` has a packed `SamplingArrays` for each row of logits. The page table itself is
    not sent, but the `table_changes` to the devices' copy. See `DevicePageTable`.
    """

    token_ids: Int32[Array, " tokens"]
    positions: Int32[Array, " tokens"]
    horizons: Int32[Array, " tokens"]
    logit_rows: Int32[Array, " rows"]
    state_slots: Int32[Array, " slots"]
    state_table: Int32[Array, "slots columns"]
    sampling: Int32[Array, "rows settings"]
    table_changes: Int32[Array, "2 changes"]
    sequences: RaggedMetadata

    def chunks(self) -> Iterator[tuple[int, int, slice]]:
        """For each sequence: its state slot, the position of its first token here, and its rows."""
        for slot, (start, end) in enumerate(pairwise(self.sequences.query_starts.tolist())):
            if start < end:
                yield int(self.state_slots[slot]), int(self.positions[start]), slice(start, end)

    def joined(self) -> np.ndarray:
        """The one array of which all but the page table are views. It reaches a device in one transfer."""
        return cast(np.ndarray, self.token_ids).base  # type: ignore[return-value]


@dataclass(frozen=True)
class BatchLimits:
    """The limits that fix the shapes of a model's steps, and so how many programs are compiled.

    Attributes:
        least_tokens: The smallest bucket.
        doubling_from: The first power of two from which all are buckets.
        drafts: How many draft tokens may follow a sequence's last.
        group_widths: The most pages that a sequence holds in each cache group. A `Step` sets them from its model.
        has_state_table: Whether the model's batches have one. A `Step` sets this too.
        samples_in_step: Whether the buckets that decodes fill have the sampler in their programs. That saves a launch
            in each step, and compiles the sampler once for each of them.
    """

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    least_tokens: int = 16
    doubling_from: int = 256
    drafts: int = 0
    group_widths: tuple[int, ...] = ()
    has_state_table: bool = False
    samples_in_step: bool = False

    @staticmethod
    def on(
        mesh: Mesh, length: int, sequences: int, tokens: int | None = None, page_size: int | None = None
    ) -> "BatchLimits":
        """Limits with the defaults for these devices.

        A CPU pays for padding, so it also has buckets of 2 and 128. With one token, XLA would convert each weight to
        float32.
        """
        platform = mesh.devices.flat[0].platform
        tokens = int(tokens or (2048 if platform == "tpu" else 512))
        page_size = page_size or (128 if platform == "tpu" else 32)
        limits = BatchLimits(length, int(sequences), tokens, page_size)
        return replace(limits, least_tokens=2, doubling_from=128) if platform == "cpu" else limits

    @cached_property
    def buckets(self) -> list[int]:
        """The sizes of a batch. Small steps are bound by reading the weights, so their buckets are far apart."""
        powers = (2**power for power in range(self.max_num_batched_tokens.bit_length()))
        sizes = [n for n in powers if n in (2, 16, 64) or n >= self.doubling_from]
        return [
            *(n for n in sizes if self.least_tokens <= n < self.max_num_batched_tokens),
            self.max_num_batched_tokens,
        ]

    @cached_property
    def table_widths(self) -> tuple[int, ...]:
        """The columns that each cache group has in the page table, in which the groups lie side by side.

        A group's columns are a ring: page `i` of a sequence is in column `i % width`. Only a sliding window wraps.
        """
        return self.group_widths or (self.pages_for(self.max_model_len),)

    def logit_rows(self, tokens: int) -> int:
        """How many rows of logits the bucket of `tokens` has."""
        return min(tokens, self.max_num_seqs * (1 + self.drafts))

    def bucket_samples(self, tokens: int) -> bool:
        """Whether the program of that bucket has the sampler in it."""
        return self.samples_in_step and not any(self.max_num_seqs <= smaller < tokens for smaller in self.buckets)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def columns_for(self, length: int) -> int:
        """How many of the page table's first columns a sequence of that length can have in use."""
        return self.pages_for(length + self.drafts) if len(self.table_widths) == 1 else sum(self.table_widths)

    def unrolled(self, page_table: Any) -> Any:
        """The page table with a column for every page of the longest sequence or encoder output, in each group."""
        pages = np.arange(max(self.pages_for(self.max_model_len), *self.table_widths))
        if self.table_widths == (len(pages),):
            return page_table
        starts = accumulate(self.table_widths, initial=0)
        columns = [start + pages % width for start, width in zip(starts, self.table_widths, strict=False)]
        return page_table[:, np.concatenate(columns)]

    def pack(self, chunks: Sequence[Chunk], at_least: int = 0) -> Batch:
        """Lay `chunks` out in the smallest bucket that holds them."""
        tables = np.zeros((len(chunks), sum(self.table_widths)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.pages)] = chunk.pages
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        columns = np.array([(len(c.token_ids), c.num_computed, c.horizon, c.state_slot) for c in chunks], np.int32)
        lengths, computed_lens, horizons, state_slots = columns.reshape(-1, 4).T
        return self.lay_out(token_ids, lengths, computed_lens, horizons, state_slots, tables, at_least)

    def lay_out(
        self,
        token_ids: Sequence[int] | np.ndarray,
        lengths: np.ndarray,
        computed_lens: np.ndarray,
        horizons: np.ndarray,
        state_slots: np.ndarray,
        tables: np.ndarray,
        at_least: int = 0,
    ) -> Batch:
        """As `pack`, from all the chunks' tokens, and an array for each of their other fields.

        `tables` may leave out the last columns, if they are not in use.
        """
        count = len(token_ids)
        used = len(lengths)
        ends = np.add.accumulate(lengths)
        kv_lens = computed_lens + lengths
        positions = np.arange(count) + (kv_lens - ends).repeat(lengths)

        size = next(size for size, parts in self._parts.items() if parts[0].stop >= max(count, at_least))
        batch: Any = self.split(np.zeros(size, np.int32), tables)
        batch.token_ids[:count] = token_ids
        batch.positions[:count] = positions
        batch.horizons[:count] = np.maximum(positions + 1, horizons.repeat(lengths))
        batch.logit_rows[:used] = np.maximum(ends - 1, 0)
        batch.state_slots[:used] = state_slots
        if self.has_state_table:
            batch.state_table[:] = -1
            batch.state_table[:used, 0] = np.where(computed_lens > 0, state_slots, -1)
            batch.state_table[:used, 1] = state_slots
        batch.sequences.kv_lens[:used] = kv_lens
        batch.sequences.query_starts[1:] = count
        batch.sequences.query_starts[1 : used + 1] = ends
        return batch

    def split(self, joined: Any, page_table: Any) -> Batch:
        """Undo `Batch.joined`, on the host or on a device."""
        *arrays, states, sampling, changes, kv_lens, starts = (joined[part] for part in self._parts[joined.size])
        states = states.reshape(len(kv_lens), len(states) // len(kv_lens))
        sampling = sampling.reshape(len(sampling) // len(LAYOUT), len(LAYOUT))
        sequences = RaggedMetadata(page_table, kv_lens, starts)
        return Batch._make([*arrays, states, sampling, changes.reshape(2, -1), sequences])

    @cached_property
    def _parts(self) -> dict[int, list[slice]]:
        """Where each bucket's arrays lie when they are joined, by the size that they then have."""
        found = {}
        for tokens in self.buckets:
            slots = min(tokens, self.max_num_seqs)
            rows = self.logit_rows(tokens)
            states = slots * (2 + self.drafts) * self.has_state_table
            sampling = rows * len(LAYOUT) * self.samples_in_step
            changes = 2 * (slots * len(self.table_widths) + _SPARE_CHANGES)
            sizes = tokens, tokens, tokens, rows, slots, states, sampling, changes, slots, slots + 1
            found[sum(sizes)] = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        return found
