"""The platform class that vLLM loads. It runs in the front end too, so it must not start JAX."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from .. import compat, machine
from ..errors import NO_FLOAT16, InputError, extra
from ..impl import chosen_impl
from . import audio, support
from .data_parallel import keep_replicas, take_attention_groups
from .disaggregation.settings import CONNECTOR_MODULE, is_disaggregated
from .parallel_config import KEY, ParallelConfig, additional_config, show_as_single_device

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.inputs import EngineInput
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class BridgePlatform(Platform):
    """vLLM's out-of-tree platform for JAX devices. It checks and adjusts the config, and names our worker."""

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

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        """Each KV cache group has its own block table, so a sliding-window layer can free blocks behind its window."""
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Import none: vLLM's own are for CUDA."""

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        return f"{__package__}.models.attention.BridgeAttentionBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Keep the block size that `check_and_update_config` has chosen."""

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        """Patch and extend vLLM before it parses its arguments."""
        from vllm.config import ModelConfig, VllmConfig
        from vllm.engine import arg_utils
        from vllm.model_executor.models import registry

        from .model_config import read_model_config
        from .models.registry import register_int8_cache, register_missing_architectures, register_overrides

        compat.allow_any_head_count(ModelConfig)
        compat.before_batch_defaults(arg_utils.EngineArgs, _set_batch_defaults)
        compat.before_engine_config(arg_utils.EngineArgs, _set_server_defaults)
        compat.before_headless_config(arg_utils.EngineArgs, keep_replicas)
        compat.leave_quantization_to_us(ModelConfig, VllmConfig)
        compat.leave_the_cache_unquantized(arg_utils)
        compat.read_model_configs_through(arg_utils.EngineArgs, read_model_config)
        compat.allow_adapters(ModelConfig)
        compat.always_read_configs_in_any_encoding()
        compat.inspect_models_in_process(registry)
        if parser:
            compat.accept_kv_ip(parser)
        if not find_spec("ray"):
            compat.say_how_to_get_ray(import_module("vllm.v1.executor.ray_utils"), extra("ray"))
        register_missing_architectures()
        register_overrides()
        register_int8_cache()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Turn off `torch.compile` and CUDA graphs, since XLA compiles the model."""
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Refuse what we do not support, and adjust the rest.

        vLLM calls this again on the adjusted config, so it must be idempotent.
        """
        from .isolation import isolate_requests

        if vllm_config.model_config is None:
            return
        chosen_impl()  # raises if MODEL_IMPL_TYPE is not valid
        attention_groups = take_attention_groups(vllm_config)
        audio.check_encoder_decoder(vllm_config, attention_groups)
        support.check_config(vllm_config)
        isolate_requests()
        if vllm_config.model_config.dtype == torch.float16:
            warnings.warn(NO_FLOAT16, stacklevel=1)
            vllm_config.model_config.dtype = torch.bfloat16

        _leave_out_skipped_positions(vllm_config.model_config)
        _take_over_parallelism(vllm_config, attention_groups)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.BridgeWorker"

        if vllm_config.speculative_config:  # the next draft tokens need this step's tokens on the host
            vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.lora_config:
            from vllm.v1.engine.async_llm import AsyncLLM
            from vllm.v1.engine.llm_engine import LLMEngine

            compat.load_adapters_first(LLMEngine, AsyncLLM)

        cache = vllm_config.cache_config
        cache.enable_extensible_kv_cache = False
        if cache.kv_offloading_size is not None and not vllm_config.kv_transfer_config:
            from vllm.config import KVTransferConfig

            # vLLM fills in the rest.
            vllm_config.kv_transfer_config = KVTransferConfig(kv_connector_module_path=support.OFFLOADING_MODULE)
        if vllm_config.kv_transfer_config and is_disaggregated(vllm_config):
            vllm_config.kv_transfer_config.kv_connector_module_path = CONNECTOR_MODULE
        if not cache.user_specified_block_size:
            cache.block_size = 128 if machine.expects_tpu(parallel.use_ray) else 16
        if audio.transcribes(vllm_config.model_config):
            audio.prepare_for_audio(vllm_config)
        else:
            support.limit_media(vllm_config.model_config)
        if machine.jax_has_started():  # its threads would not survive a fork
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams") -> None:
        support.check_request(processed_inputs, params)


def _leave_out_skipped_positions(model: "ModelConfig") -> None:
    """Lower the default `max_model_len` to the positions that the model can reach.

    vLLM's default length is the whole table of positions, of which some models never reach the first rows.
    """
    from ..weights.architecture import skipped_positions
    from ..weights.source import context_length

    if model.original_max_model_len in (None, -1) and skipped_positions(model.hf_text_config):
        model.max_model_len = min(model.max_model_len, context_length(model.hf_config, None))


def _set_batch_defaults(on_ray: bool) -> None:
    from vllm.engine.arg_utils import EngineArgs

    if machine.expects_tpu(on_ray):
        compat.set_batch_defaults(EngineArgs, tokens=2048, sequences=256)
    else:
        compat.set_batch_defaults(EngineArgs, tokens=512, sequences=64)


def _set_server_defaults(arguments: "EngineArgs", usage_context: "UsageContext | None") -> None:
    """Turn on background compilation for a server.

    An offline engine has no use for an early start at a lower speed.
    """
    from vllm.usage.usage_lib import UsageContext

    if usage_context == UsageContext.OPENAI_API_SERVER:
        arguments.additional_config = {"background_compile": True} | arguments.additional_config


def _take_over_parallelism(config: "VllmConfig", attention_groups: int) -> None:
    """Move the parallel sizes from vLLM's config to ours, and choose the executor. It is idempotent."""
    parallel = config.parallel_config
    if KEY not in additional_config(config) or parallel.world_size > 1:
        sizes = ParallelConfig(
            tensor_parallel=parallel.tensor_parallel_size * attention_groups,
            stages=parallel.pipeline_parallel_size,
            expert_parallel=parallel.enable_expert_parallel,
            replicas=parallel.data_parallel_size,
            device_ids=parallel.assigned_physical_gpu_ids,
            attention_groups=attention_groups,
        )
        replicas_here = parallel.data_parallel_size_local
        if sizes.device_ids and len(sizes.device_ids) != sizes.devices * replicas_here:
            needed = f"the parallel sizes call for {sizes.devices * replicas_here}"
            raise InputError(f"--device-ids names {len(sizes.device_ids)} device(s), but {needed}.")
        if parallel.distributed_executor_backend == "external_launcher":
            sizes = sizes._replace(is_launched=True, replicas=int(os.environ.get("WORLD_SIZE", 1)))
        sizes.keep_in(config)
    show_as_single_device(parallel)
    if parallel.data_parallel_size > 1:
        from .replica import ReplicaConfig

        compat.run_replicas_independently(config, ReplicaConfig)
    if parallel.use_ray:
        from .executor import SliceExecutor

        parallel.distributed_executor_backend = SliceExecutor
    else:
        parallel.distributed_executor_backend = "uni"
