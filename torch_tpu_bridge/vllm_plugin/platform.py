"""What vLLM asks of a platform. This runs in the front end too, so it must not start JAX."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from .. import compat, machine
from ..errors import NO_FLOAT16, extra
from ..impl import chosen_impl
from . import support
from .parallel_config import KEY, ParallelConfig, show_as_single_device

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class BridgePlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"  # where PyTorch sees its tensors
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    ray_device_key = "TPU"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "JAX device"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """JAX has no current device."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are for CUDA."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        return f"{__package__}.models.attention.BridgeAttentionBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """`check_and_update_config` has chosen it."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.config import ModelConfig, VllmConfig
        from vllm.engine import arg_utils
        from vllm.model_executor.models import registry

        from .model_config import read_model_config
        from .models.registry import register_int8_cache, register_missing_architectures, register_overrides

        compat.allow_any_head_count(ModelConfig)
        compat.set_batch_defaults(arg_utils.EngineArgs, *((2048, 256) if machine.expects_tpu() else (512, 64)))
        compat.leave_quantization_to_us(ModelConfig, VllmConfig)
        compat.leave_the_cache_unquantized(arg_utils)
        compat.read_model_configs_through(arg_utils.EngineArgs, read_model_config)
        compat.allow_adapters(ModelConfig)
        compat.always_read_configs_in_any_encoding()
        compat.inspect_models_in_process(registry)
        if not find_spec("ray"):
            compat.say_how_to_get_ray(import_module("vllm.v1.executor.ray_utils"), extra("ray"))
        register_missing_architectures()
        register_overrides()
        register_int8_cache()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """vLLM calls this again on the config that it returns, so it must be idempotent."""
        from .isolation import isolate_requests

        if vllm_config.model_config is None:
            return
        chosen_impl()
        support.check_config(vllm_config)
        isolate_requests()
        if vllm_config.model_config.dtype == torch.float16:
            warnings.warn(NO_FLOAT16, stacklevel=1)
            vllm_config.model_config.dtype = torch.bfloat16

        take_over(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.BridgeWorker"

        if vllm_config.speculative_config:  # the next guesses need this step's tokens on the host
            vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.lora_config:
            from vllm.v1.engine.async_llm import AsyncLLM
            from vllm.v1.engine.llm_engine import LLMEngine

            compat.load_adapters_first(LLMEngine, AsyncLLM)

        cache = vllm_config.cache_config
        cache.enable_extensible_kv_cache = False
        if not cache.user_specified_block_size:
            cache.block_size = 128 if machine.expects_tpu() else 16
        support.limit_media(vllm_config.model_config)
        if machine.jax_has_started():  # its threads would not survive a fork
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        support.check_request(processed_inputs, params)


def take_over(config: Any) -> None:
    """It is called again on the config that it has changed."""
    parallel = config.parallel_config
    if KEY not in config.additional_config or parallel.world_size > 1:
        sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        ParallelConfig(*sizes, parallel.enable_expert_parallel, parallel.data_parallel_size).keep_in(config)
    show_as_single_device(parallel)
    if parallel.data_parallel_size > 1:
        from .replica import ReplicaConfig

        config.model_config.__class__, parallel.is_moe_model = ReplicaConfig, False
    if parallel.use_ray:
        from .executor import SliceExecutor

        parallel.distributed_executor_backend = SliceExecutor
    else:
        parallel.distributed_executor_backend = "uni"
