"""The worker that vLLM's engine drives: devices, memory, warm-up and health."""

import multiprocessing
import time
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ..runtime.batch import Limits
from ..runtime.cache import check_cache_fit, device_memory, page_bytes, pages_within
from ..runtime.routes import make_step
from ..sharding.mesh import make_mesh
from .platform import DEVICES_KEY
from .runner import Runner
from .selection import load_model, logger

# How many arrays the size of a step's logits may be alive at once: this step's, the last one's, and the sampler's.
_LOGITS_COPIES = 6


class BridgeWorker(WorkerBase):
    runner: Runner

    def init_device(self) -> None:
        if multiprocessing.parent_process():  # PyTorch's thread pool does not survive a fork
            torch.set_num_threads(1)
        additional: Any = self.vllm_config.additional_config
        self.device, self._mesh = torch.device("cpu"), make_mesh(additional.get(DEVICES_KEY, 1))
        logger.info("Serving from %d %s device(s).", self._mesh.size, self._mesh.devices.flat[0].device_kind)
        if backend := self.vllm_config.attention_config.backend:  # vLLM itself sets this for some models
            logger.warning("Attention runs in torch-tpu-bridge's own kernel, and not in %s.", backend.name)
        # vLLM's layers ask for their process group, even a group of one.
        init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model, self._params = load_model(self.vllm_config, self._mesh, self._limits(), self._room())
        reason = self._model.why_prefixes_differ(self.model_config.max_model_len)
        if reason and self.cache_config.enable_prefix_caching:  # the scheduler is made after this, from the same config
            logger.info("Prefix caching is off for this model, since %s.", reason)
            self.cache_config.enable_prefix_caching = False

    def get_model(self) -> torch.nn.Module:
        return self._model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """All our layers share one page table, so to vLLM they are one layer with large pages."""
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.uint8,
            state_content_bytes=self._page_bytes() // self.cache_config.block_size,
        )
        return {"layers.0.all": FullAttentionManager.layer_config(spec)}

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        limits = self._limits()
        room = self._room() - _LOGITS_COPIES * limits.max_num_seqs * self._model.vocab_size * 4
        return (pages_within(room, self._model, limits) + 1) * self._page_bytes()  # vLLM keeps one page empty

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        check_cache_fit(self._model, kv_cache_config.num_blocks, self.cache_config.block_size)
        step, settings = make_step(self._model, self._limits()), self.model_config
        self.runner = Runner(step, self._params, kv_cache_config.num_blocks, settings.max_logprobs, settings.seed)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if not self.model_config.enforce_eager:
            self.runner.warm_up()
        return CompilationTimes(time.perf_counter() - start, 0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return self.runner.execute(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        return self.runner.sample(grammar_output)

    def probe_forward(self) -> str | None:
        try:
            self.runner.probe()
        except Exception as error:  # vLLM wants the failure as text
            return repr(error)
        return None

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def shutdown(self) -> None:
        for name in "runner", "_model", "_params":
            vars(self).pop(name, None)
        destroy_model_parallel()
        destroy_distributed_environment()

    def _room(self) -> int:
        """The bytes still to be had on each device. On a CPU, the share is of what other programs have left."""
        (total, free), share = device_memory(self._mesh), self.cache_config.resolved_gpu_memory_utilization
        return int(free * share if self._mesh.devices.flat[0].platform == "cpu" else free - total * (1 - share))

    def _page_bytes(self) -> int:
        """vLLM divides by this, and a recurrent model's pages hold nothing."""
        return max(page_bytes(self._model, self.cache_config.block_size), self.cache_config.block_size)

    def _limits(self) -> Limits:
        scheduler, length = self.scheduler_config, self.model_config.max_model_len
        tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * length)
        return Limits(length, scheduler.max_num_seqs, tokens, self.cache_config.block_size)
