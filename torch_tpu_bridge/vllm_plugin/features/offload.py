"""KV cache offloading: copies the pages that vLLM's offloading manager names to host memory and back."""

import jax
from jax import Array
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
    TransferJob,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import BlockIDsLoadStoreSpec, LoadStoreSpec
from vllm.v1.outputs import KVConnectorOutput

from ...compile_cache.jit import Call, compile_all
from ...errors import UnsupportedError
from ...runtime.host_pages import HostPages
from ...runtime.step import Step
from .protocol import LoadedModel, ServingFeature


class Offload(ServingFeature):
    """The feature of `--kv-offloading-size`. Each host does all of every job, so only the first reports them."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self._stores: dict[int, TransferJob] = {}  # of pages that the step under way may still be writing
        self._done: list[int] = []
        self._pages = 0  # of the cache that `_host_pages` is for

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return config.cache_config.kv_offloading_size is not None

    def load(self, loaded: LoadedModel) -> None:
        model = loaded.model
        self._model = model
        if model.why_not_paged:
            reason = "it takes the dense route"
        elif model.has_state_table:
            reason = "it has recurrent layers"
        else:
            reason = model.why_prefixes_differ(self.config.model_config.max_model_len) or ""
        if reason:
            raise UnsupportedError(f"--kv-offloading-size is not supported for this model, since {reason}.")

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        """Compile its programs apart from `calls`, since the warm-up has no arrays to run them on."""
        self.allocate(pages)
        compile_all(self._host_pages.calls())
        return calls

    def allocate(self, pages: int) -> None:
        if pages != self._pages:
            shapes = self._model.cache_shapes(pages, self.config.cache_config.block_size)
            self._host_pages = HostPages(self._model.compiler, shapes)
            self._pages = pages

    def move_pages(self, schedule: SchedulerOutput, cache: list[Array]) -> list[Array]:
        """Run the connector's jobs. Stores come first, since a page may have been given to another request."""
        jobs = schedule.kv_connector_metadata
        assert isinstance(jobs, OffloadingConnectorMetadata)
        urgent = jobs.jobs_to_flush or ()
        stores = self._stores | {number: job for number, job in jobs.store_jobs.items() if number in urgent}
        self._stores = {number: job for number, job in jobs.store_jobs.items() if number not in urgent}
        for job in stores.values():
            self._host_pages.store(cache, _ids(job.src_spec), _ids(job.dst_spec))
        for job in jobs.load_jobs.values():
            assert job.sync
            cache = self._host_pages.load(cache, _ids(job.dst_spec), _ids(job.src_spec))
        self._done = [*stores, *jobs.load_jobs]
        return cache

    def transfers(self) -> KVConnectorOutput | None:
        if not self._done or jax.process_index():
            return None
        return KVConnectorOutput(kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys(self._done, 1)))


def _ids(spec: LoadStoreSpec) -> list[int]:
    assert isinstance(spec, BlockIDsLoadStoreSpec)
    return spec.block_ids.tolist()
