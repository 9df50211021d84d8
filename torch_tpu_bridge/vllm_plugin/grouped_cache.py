"""The scheduler's KV cache manager for attention groups: vLLM's own, over a block pool that is partitioned by group.

vLLM sizes the cache for one group. So its flags, and its check that the longest sequence fits, are for each group, as
they are for each of its own ranks.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from .grouped_pool import PoolPartition
from .parallel_config import ParallelConfig

_RANK_HEADER = "attention-group"  # among a request's trace headers: the group that it asks for
# A block of a prefix hit is worth two free ones: it takes no new block, and no prefill.
_HIT_WEIGHT = 2


def rank_as_headers(config: VllmConfig, rank: int) -> dict[str, str]:
    """The trace headers that take a request to the attention group of that rank. Empty if ranks are engines."""
    groups = ParallelConfig.of(config).attention_groups
    if groups == 1:
        return {}
    if not 0 <= rank < groups:
        raise VLLMValidationError(f"data_parallel_rank {rank} is out of range [0, {groups}).")
    return {_RANK_HEADER: str(rank)}


def cache_manager_for(scheduler: Scheduler, config: VllmConfig) -> Callable[..., KVCacheManager] | None:
    """The constructor of the scheduler's KV cache manager, or None for vLLM's own."""
    groups = ParallelConfig.of(config).attention_groups
    return partial(GroupedCacheManager, groups, lambda: scheduler.running) if groups > 1 else None


class GroupedCacheManager(KVCacheManager):
    """Gives each request an attention group, and blocks and prefix hits in that group alone.

    A request keeps its group for as long as it holds blocks. `running` gives the scheduler's list of that name.
    """

    def __init__(
        self,
        groups: int,
        running: Callable[[], list[Request]],
        kv_cache_config: KVCacheConfig,
        watermark: float = 0.0,
        **options: Any,
    ) -> None:
        whole = copy.copy(kv_cache_config)
        whole.num_blocks *= groups
        super().__init__(whole, watermark=watermark / groups, **options)
        self._partition = PoolPartition(self.block_pool, groups)
        self._running = running
        self._groups: dict[str, int] = {}

    def get_num_cached_tokens(self, request: Request) -> int:
        with self._partition.only(self._group_for(request)):
            return super().get_num_cached_tokens(request)

    def get_computed_blocks(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        with self._partition.only(self._assign(request)):
            return super().get_computed_blocks(request, *args, **kwargs)

    def get_computed_blocks_for_connector(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        with self._partition.only(self._assign(request)):
            return super().get_computed_blocks_for_connector(request, *args, **kwargs)

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> KVCacheBlocks | None:
        group = self._groups[request.request_id]
        with self._partition.only(group):
            blocks = super().allocate_slots(request, *args, **kwargs)
        if blocks is None and request.status == RequestStatus.RUNNING:
            self._offer_for_preemption(group)
        return blocks

    def free(self, request: Request) -> None:
        self._groups.pop(request.request_id, None)
        super().free(request)

    def pop_blocks_for_free(self, request: Request) -> list[KVCacheBlock]:
        self._groups.pop(request.request_id, None)
        return super().pop_blocks_for_free(request)

    def _assign(self, request: Request) -> int:
        group = self._group_for(request)
        self._groups[request.request_id] = group
        return group

    def _group_for(self, request: Request) -> int:
        """The group in which a request has blocks, or else the one that it asks for, or else the best for it."""
        if any(self.coordinator.get_blocks(request.request_id)):
            return self._groups[request.request_id]
        if request.trace_headers and _RANK_HEADER in request.trace_headers:
            return int(request.trace_headers[_RANK_HEADER])
        return max(range(self._partition.groups), key=partial(self._merit, request))

    def _merit(self, request: Request, group: int) -> tuple[bool, int, int]:
        """The key by which groups are ranked for a request: having room, then an idle prefix hit, then emptiness.

        A hit that no running request shares, as a conversation's history, is always followed. One in use, as a system
        prompt, only counts toward the free blocks. So it spreads to other groups, and does not fill one.
        """
        blocks: Any = self.empty_kv_cache_blocks.blocks
        hit = 0
        tokens = min(request.num_tokens, self.max_model_len)
        with self._partition.only(group):
            if self.prefix_cache_lookup_enabled(request):
                longest = request.get_max_cache_hit_length(None)
                blocks, hit, _ = self.coordinator.find_longest_cache_hit(request.block_hashes, longest)
            needed = self.coordinator.get_num_blocks_to_allocate(
                request.request_id, tokens, blocks, 0, hit, hit, tokens, apply_admission_cap=True
            )
            free = self.block_pool.get_num_free_blocks()
        is_idle = hit > 0 and blocks[0][-1].ref_cnt == 0
        hit_blocks = sum(not block.is_null for each in blocks for block in each)
        return needed <= free, hit * is_idle, free + _HIT_WEIGHT * hit_blocks

    def _offer_for_preemption(self, group: int) -> None:
        """Move the group's newest request to the end of the running ones, which is where the scheduler preempts.

        It is the request that is short of blocks or a later one, so the step has not yet scheduled it.
        """
        running = self._running()
        newest = max(index for index, each in enumerate(running) if self._groups[each.request_id] == group)
        running.append(running.pop(newest))
