"""A server's KV cache as both roles of the connector see it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from ...kernels.arrays import ceil_div
from ...runtime.page_transfer import STAGING_BYTES
from ..state_manager import StateManager
from .messages import Position, WorkerLayout


class ServerPages:
    """The scheduler's blocks, and where the workers have their contents.

    Attributes:
        addresses: The transfer server of each device, in the mesh's order.
        staging_bytes: How much of a device's memory is for pages on their way.
    """

    def __init__(self, manager: KVCacheManager, workers: Collection[WorkerLayout]) -> None:
        self._managers = manager.coordinator.single_type_managers
        self._page_bytes = next(iter(workers)).page_bytes
        by_device = {device: worker.address for worker in workers for device in worker.devices}
        self.addresses = [by_device[device] for device in sorted(by_device)]
        self.workers = len(workers)
        self.staging_bytes = STAGING_BYTES
        self.is_recurrent = isinstance(self._managers[-1], StateManager)

    def blocks(self, request_id: str, start: int, end: int) -> dict[Position, KVCacheBlock]:
        """A request's blocks for its tokens from `start` to `end`, and for its recurrent state after them."""
        found = {}
        for group, manager in enumerate(self._managers):
            own = manager.req_to_blocks[request_id]
            last = (end - 1) // manager.block_size
            if isinstance(manager, StateManager):
                found[group, 0] = own[last]
            elif self._page_bytes[group]:
                indices = range(start // manager.block_size, last + 1)
                found |= {(group, index): own[index] for index in indices if not own[index].is_null}
        return found

    def hold(self, blocks: dict[Position, KVCacheBlock]) -> None:
        """Keep blocks from being reused, even once their request has ended."""
        for (group, _), block in blocks.items():
            self._managers[group].block_pool.touch([block])

    def release(self, blocks: dict[Position, KVCacheBlock]) -> None:
        """Undo `hold`. A sequence's last pages are the first to be reused."""
        for (group, _), block in reversed(blocks.items()):
            self._managers[group].block_pool.free_blocks([block])

    def bytes_of(self, positions: Sequence[Position]) -> int:
        """The bytes that these positions' pages take on the first device, which is the fullest."""
        counts = Counter(group for group, _ in positions)
        return sum(ceil_div(count, len(self.addresses)) * self._page_bytes[group] for group, count in counts.items())

    def count_within(self, positions: Sequence[Position], most_bytes: int) -> int:
        """How many of the first positions fit in so many bytes, and at least one."""
        counts = range(1, len(positions) + 1)
        return max(bisect_right(counts, most_bytes, key=lambda count: self.bytes_of(positions[:count])), 1)
