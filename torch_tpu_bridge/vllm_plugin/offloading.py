"""The scheduler's side of `--kv-offloading-size`: vLLM's own connector and manager, fitted to our worker.

The worker's side is `features/offload.py`.
"""

import copy
import sys

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole, offloading_connector
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ..errors import InputError
from .parallel_config import ParallelConfig


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """vLLM's connector, under the name that it asks for, with each load queued just ahead of the step that reads it.

    So no request waits between steps with pages that a weight update would leave stale.
    """

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        config = copy.copy(vllm_config)
        config.kv_transfer_config = transfer = copy.deepcopy(vllm_config.kv_transfer_config)
        assert transfer
        settings = transfer.kv_connector_extra_config
        # vLLM knows of one device, and of that one's share of a page.
        settings["cpu_bytes_to_use"] //= ParallelConfig.of(config).devices
        settings["sync_load_budget_bytes"] = sys.maxsize
        if settings["cpu_bytes_to_use"] < 2 * kv_cache_config.kv_cache_groups[0].page_size_bytes:
            raise InputError("--kv-offloading-size has no room for two pages of the KV cache. It is in GiB.")
        super().__init__(config, role, kv_cache_config)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """How many more tokens the host's pages hold.

        As with the prefix cache, the last token's page is left out. A load that had it would take its own step.
        """
        page_size = self._vllm_config.cache_config.block_size
        most = (request.num_tokens - 1) // page_size * page_size - num_computed_tokens
        return self.scheduler.get_num_new_matched_tokens(request, num_computed_tokens, max_num_new_tokens=most)
