"""`BridgeConnector`: vLLM's connector interface, over a producer and a consumer."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ... import compat
from .consumer import Consumer
from .messages import TransferOrders, TransferReport
from .pages import ServerPages
from .producer import Producer
from .settings import TransferSettings

logger = init_logger("vllm.torch_tpu_bridge")


class BridgeConnector(KVConnectorBase_V1, SupportsHMA):
    """The scheduler's connector for disaggregated prefill and decode. No worker has one."""

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        compat.let_connectors_settle(Scheduler)
        self._recomputes = self._kv_transfer_config.kv_load_failure_policy == "recompute"
        self._producer: Producer | None = None
        self._refused: dict[str, RequestError] = {}

    def set_xfer_handshake_metadata(self, metadata: dict[int, Any]) -> None:
        """Start, now that the workers have said where they are. Each replica takes the next port."""
        if hasattr(self, "_consumer"):  # they say so again after a sleep
            return
        assert self._kv_cache_manager
        pages = ServerPages(self._kv_cache_manager, metadata.values())
        settings = TransferSettings.of(self._vllm_config)
        self._consumer = Consumer(pages, settings)
        if self._kv_transfer_config.is_kv_producer:
            port = self._kv_transfer_config.kv_port
            replica = self._vllm_config.parallel_config.data_parallel_index
            self._producer = Producer(pages, settings, port and port + replica)
            logger.info("Serving KV transfers on %s, port %d.", *self._producer.server.server_address[:2])

    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params or {}
        wants_ticket = params.get("do_remote_decode")
        has_ticket = params.get("do_remote_prefill")
        if (wants_ticket and not self._producer) or (has_ticket and not self._kv_transfer_config.is_kv_consumer):
            cause = f"This server's kv_role is {self._kv_transfer_config.kv_role}"
            self._refused[request.request_id] = RequestError(
                "validation_error", f"{cause}, which this request is not for."
            )
        elif has_ticket:
            self._consumer.add(request)
        elif wants_ticket and self._producer:
            self._producer.add(request)
            hash_block_size = self._kv_cache_config.hash_block_size
            assert hash_block_size
            request.truncate_block_hashes(hash_block_size, self._vllm_config.num_hash_lookahead_tokens)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        if request.request_id in self._refused or request.request_id in self._consumer.errors:
            return None, False
        count = self._consumer.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._consumer.start(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> TransferOrders:
        orders = TransferOrders()
        self._consumer.order(orders)
        if self._producer:
            self._producer.order(scheduler_output, orders)
        return orders

    def settle(self, output: KVConnectorOutput | None) -> tuple[KVConnectorOutput, dict[str, RequestError]]:
        """From the workers' report of a step, the transfers that have ended, and the requests that must fail."""
        consumer = self._consumer
        report = output and output.kv_connector_worker_meta
        if isinstance(report, TransferReport):
            consumer.hear(report)
            if self._producer:
                self._producer.hear(report)
        ended = KVConnectorOutput(
            finished_recving=consumer.ended, failed_recving=consumer.ended & consumer.errors.keys()
        )
        errors = self._refused
        for name, cause in consumer.errors.items():
            message = f"The KV cache cannot be transferred, since {cause}."
            logger.warning("Request %s %s. %s", name, "is recomputed" if self._recomputes else "has failed", message)
            if not self._recomputes:
                errors[name] = RequestError("kv_transfer_failed", message)
        consumer.ended = set()
        consumer.errors = {}
        self._refused = {}
        return ended, errors

    def cancel_all(self) -> KVConnectorOutput:
        """Let go of every block, and end every transfer at once. Its request must compute its own prompt."""
        self.void_tickets()
        return KVConnectorOutput(finished_recving=self._consumer.cancel_all())

    def void_tickets(self) -> None:
        if self._producer:
            self._producer.void_tickets()

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether to delay freeing the request's blocks, and its ticket if it has one.

        No free is delayed, since a producer has its own references to the blocks.
        """
        self._consumer.finish(request)
        return False, self._producer.finish(request) if self._producer else None

    def has_pending_push_work(self) -> bool:
        return self._consumer.is_busy or bool(self._producer and self._producer.is_busy)

    def shutdown(self) -> None:
        if hasattr(self, "_consumer"):
            self._consumer.close()
        if self._producer:
            self._producer.server.close()

    def _for_workers(self, *args: Any, **kwargs: Any) -> None:
        raise AssertionError("Our workers have no connector.")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _for_workers
