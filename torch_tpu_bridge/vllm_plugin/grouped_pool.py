"""vLLM's block pool, partitioned by attention group: block `b` is in group `b % groups`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from vllm.v1.core.block_pool import BlockHashToBlockMap, BlockPool
from vllm.v1.core.kv_cache_utils import BlockHashWithGroupId, FreeKVCacheBlockQueue, KVCacheBlock


class PoolPartition:
    """Gives a new `pool` a free queue and a prefix cache for each group.

    A block goes back to its own group at any time. Blocks are taken and looked up within `only` alone.
    """

    def __init__(self, pool: BlockPool, groups: int) -> None:
        self.groups = groups
        self.current: int | None = None
        pool.free_block_queue = cast(Any, _FreeQueues(self, pool.blocks))
        pool.cached_block_hash_to_block = cast(Any, _PrefixCaches(self, pool.blocks))

    @contextmanager
    def only(self, group: int) -> Iterator[None]:
        """Within this, the pool's free and cached blocks are those of one group."""
        outer = self.current
        self.current = group
        try:
            yield
        finally:
            self.current = outer

    def of_current[T](self, by_group: list[T]) -> T:
        assert self.current is not None, "vLLM has asked for blocks outside any request's attention group."
        return by_group[self.current]

    def of_block[T](self, by_group: list[T], block_id: int) -> T:
        return by_group[block_id % self.groups]


class _FreeQueues:
    """What the pool uses of a `FreeKVCacheBlockQueue`, over one for each group."""

    def __init__(self, partition: PoolPartition, blocks: list[KVCacheBlock]) -> None:
        self._partition = partition
        groups = partition.groups
        usable = ([block for block in blocks[group::groups] if not block.is_null] for group in range(groups))
        self._queues = list(map(FreeKVCacheBlockQueue, usable))

    @property
    def num_free_blocks(self) -> int:
        if self._partition.current is None:
            return sum(queue.num_free_blocks for queue in self._queues)
        return self._partition.of_current(self._queues).num_free_blocks

    def popleft_n(self, n: int) -> list[KVCacheBlock]:
        return self._partition.of_current(self._queues).popleft_n(n)

    def remove(self, block: KVCacheBlock) -> None:
        self._partition.of_block(self._queues, block.block_id).remove(block)

    def prepend_n(self, blocks: list[KVCacheBlock]) -> None:
        for queue, own in self._by_queue(blocks).items():
            queue.prepend_n(own)

    def append_n(self, blocks: list[KVCacheBlock]) -> None:
        for queue, own in self._by_queue(blocks).items():
            queue.append_n(own)

    def insert_before_cached(self, blocks: list[KVCacheBlock]) -> None:
        for queue, own in self._by_queue(blocks).items():
            queue.insert_before_cached(own)

    def reset_cached_head(self) -> None:
        for queue in self._queues:
            queue.reset_cached_head()

    def _by_queue(self, blocks: list[KVCacheBlock]) -> dict[FreeKVCacheBlockQueue, list[KVCacheBlock]]:
        found = defaultdict(list)
        for block in blocks:
            found[self._partition.of_block(self._queues, block.block_id)].append(block)
        return found


class _PrefixCaches:
    """A `BlockHashToBlockMap`, as one for each group."""

    def __init__(self, partition: PoolPartition, blocks: list[KVCacheBlock]) -> None:
        self._partition = partition
        self._maps = [BlockHashToBlockMap(blocks) for _ in range(partition.groups)]

    def get_one_block(self, key: BlockHashWithGroupId) -> KVCacheBlock | None:
        return self._partition.of_current(self._maps).get_one_block(key)

    def contain(self, key: BlockHashWithGroupId, block_id: int) -> bool:
        return self._partition.of_block(self._maps, block_id).contain(key, block_id)

    def insert(self, key: BlockHashWithGroupId, block: KVCacheBlock) -> None:
        self._partition.of_block(self._maps, block.block_id).insert(key, block)

    def pop(self, key: BlockHashWithGroupId, block_id: int) -> KVCacheBlock | None:
        return self._partition.of_block(self._maps, block_id).pop(key, block_id)

    def clear(self) -> None:
        for each in self._maps:
            each.clear()

    def __len__(self) -> int:
        return sum(map(len, self._maps))
