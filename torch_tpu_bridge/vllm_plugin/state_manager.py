"""The scheduler's manager of recurrent state: vLLM's own, over a pool of state slots apart from the KV cache's pages.

vLLM lays states over the bytes of pages, which typed arrays cannot do. So a block id of this group is a state slot.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig, MambaSpec


class StateManager(MambaManager):
    """Gives a sequence a state slot for its last block and for each draft token, and caches those of full blocks."""

    @dataclass(frozen=True, slots=True)
    class Params(MambaManager.Params):
        """The manager's settings, with the size of its pool."""

        slots: int = 0

    @classmethod
    def layer(cls, slots: int, block_size: int, page_bytes: int, caching: bool, drafts: int) -> KVCacheLayerConfig:
        """The group, as a layer to vLLM. It claims the `page_bytes` of the others, so that vLLM's sums stay right."""
        spec = MambaSpec(block_size=block_size, shapes=((page_bytes,),), dtypes=(torch.uint8,))
        return cls.layer_config(spec, slots=slots, enable_prefix_caching=caching, num_speculative_blocks=drafts)

    @classmethod
    def max_allocated_blocks_per_request(cls, *_: Any, **__: Any) -> int:
        """The most blocks that a request takes from the KV cache's pool for this group: none."""
        return 0

    def __init__(self, kv_cache_group: KVCacheGroup, block_pool: BlockPool, **options: Any) -> None:
        params = kv_cache_group.manager_config.params
        assert isinstance(params, self.Params)
        own_pool = BlockPool(
            num_gpu_blocks=params.slots,
            enable_caching=block_pool.enable_caching,
            hash_block_size=block_pool.hash_block_size,
            num_hash_lookahead_tokens=block_pool.num_hash_lookahead_tokens,
        )
        super().__init__(kv_cache_group, own_pool, **options)
        self._too_many = block_pool.num_gpu_blocks + 1
        # With prefix caching, a sequence also holds the state at its last block boundary.
        self._most_requests = (params.slots - 1) // (1 + params.num_speculative_blocks + self.prefix_caching)
        self._requests: set[str] = set()

    def get_num_blocks_to_allocate(self, request_id: str, *args: Any, **kwargs: Any) -> int:
        """The blocks needed of the KV cache's pool: none, or more than it has if the request must wait for slots."""
        needed = super().get_num_blocks_to_allocate(request_id, *args, **kwargs)
        is_admitted = request_id in self._requests or len(self._requests) < self._most_requests
        return 0 if is_admitted and needed <= self.block_pool.get_num_free_blocks() else self._too_many

    def allocate_new_blocks(self, request_id: str, *args: Any, **kwargs: Any) -> Any:
        self._requests.add(request_id)
        return super().allocate_new_blocks(request_id, *args, **kwargs)

    def pop_blocks_for_free(self, request_id: str) -> Any:
        self._requests.discard(request_id)
        return super().pop_blocks_for_free(request_id)
