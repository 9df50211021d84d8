"""Recurrent state: says which of the scheduler's state slots each sequence reads and writes in a step.

The scheduler lists a sequence's slots by block. The slot of the block that a step ends in takes the new state, so a
full block's slot holds the state at its end, and may be shared as a checkpoint. The slots after it are for draft
tokens. No state is ever copied: a step reads one slot and writes another.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from ...errors import InputError
from ...kernels.arrays import ceil_div, round_up
from ...runtime.batch import Batch
from ...runtime.step import Step
from ...wrappers.base import CausalModel
from ..request_state import ScheduledRequests
from ..state_manager import StateManager
from .protocol import LoadedModel, ServingFeature

_SCRATCH = 0  # vLLM gives this slot to nobody


class RecurrentState(ServingFeature):
    """The feature of a paged model that has recurrent layers. Its arrays are by the runner's slots."""

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return True

    def applies_to(self, model: CausalModel) -> bool:
        return model.has_state_table

    def load(self, loaded: LoadedModel) -> None:
        self._model = loaded.model
        if loaded.limits.drafts >= loaded.limits.page_size:
            raise InputError("With a recurrent model, num_speculative_tokens must be less than --block-size.")

    def layer_config(self, page_bytes: int) -> KVCacheLayerConfig:
        """The cache group that vLLM is told of. Without prefix caching, a sequence is one block."""
        caching = self.config.cache_config.enable_prefix_caching
        size = self.config.cache_config.block_size
        self._block_size = size if caching else round_up(self.config.model_config.max_model_len, size)
        drafts = self.config.num_speculative_tokens
        return StateManager.layer(self._model.slots, self._block_size, page_bytes, caching, drafts)

    def start(self, step: Step) -> None:
        limits = step.limits
        count = limits.max_num_seqs
        self._slot_of: dict[str, int] = {}
        self._blocks = np.zeros((count, ceil_div(limits.max_model_len, self._block_size) + limits.drafts), np.int32)
        self._block_counts = [0] * count
        # Where the last step left the state: after `_lengths` tokens, and then after each draft token.
        self._lengths = np.zeros(count, np.int32)
        self._states = np.zeros((count, 1 + limits.drafts), np.int32)
        self._drafts: dict[int, int] = {}  # how many the coming step has, by row

    def admit(self, slot: int, request: NewRequestData) -> None:
        self._slot_of[request.req_id] = slot
        self._block_counts[slot] = 0
        self._extend(slot, request.block_ids[-1])
        self._lengths[slot] = request.num_computed_tokens
        self._states[slot] = self._blocks[slot, (request.num_computed_tokens - 1) // self._block_size]

    def release(self, schedule: SchedulerOutput) -> None:
        admitted = {request.req_id for request in schedule.scheduled_new_reqs}
        for name in {*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())} - admitted:
            self._slot_of.pop(name, None)
        running = schedule.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks:
                self._extend(self._slot_of[name], blocks[-1])

    def edit_batch(self, batch: Batch, scheduled: ScheduledRequests, schedule: SchedulerOutput) -> None:
        if drafts := schedule.scheduled_spec_decode_tokens:
            self._drafts = {row: len(drafts[name]) for row, name in enumerate(scheduled.names) if drafts.get(name)}

    def feed(self, batch: Batch) -> Mapping[str, Any]:
        """Fill in the batch's state table. A sequence that is computed again goes through the scratch slot."""
        counts = np.diff(batch.sequences.query_starts)
        rows = counts.nonzero()[0]
        slots = np.asarray(batch.state_slots)[rows]
        ends = np.asarray(batch.sequences.kv_lens)[rows]
        starts = ends - counts[rows]
        accepted = starts - self._lengths[slots]
        is_replay = ends < self._lengths[slots]

        table = np.asarray(batch.state_table)
        sources = np.where(accepted < 0, _SCRATCH, self._states[slots, np.maximum(accepted, 0)])
        table[rows, 0] = np.where(starts > 0, sources, -1)
        table[rows, 1] = np.where(is_replay, _SCRATCH, self._blocks[slots, (ends - 1) // self._block_size])
        for row, count in self._drafts.items():
            table[row, 1 : count + 2] = self._slots_for_drafts(slots[row], ends[row], count)
            ends[row] -= count
        self._drafts = {}
        self._lengths[slots[~is_replay]] = ends[~is_replay]
        self._states[slots[~is_replay]] = table[rows[~is_replay], 1:]
        return {}

    def _slots_for_drafts(self, slot: int, end: int, count: int) -> np.ndarray:
        """The state slots for the state before a sequence's last `count` tokens, and after each of them.

        A state at the end of a block goes in that block's own slot.
        """
        lengths = np.arange(end - count, end + 1)
        last_block = (end - 1) // self._block_size
        columns = np.where(lengths % self._block_size, last_block + end - lengths, lengths // self._block_size - 1)
        return self._blocks[slot, columns]

    def _extend(self, slot: int, blocks: list[int]) -> None:
        count = self._block_counts[slot]
        self._blocks[slot, count : count + len(blocks)] = blocks
        self._block_counts[slot] += len(blocks)
