"""The checks of vLLM's settings and request parameters.

What we do not support is refused at start-up or with HTTP 400, and never ignored.
"""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError
from vllm import envs

from .. import machine
from ..errors import InputError, UnsupportedError, cause_of
from .audio import check_audio
from .disaggregation.settings import CONNECTOR, CONNECTOR_MODULE, TransferSettings, is_disaggregated
from .parallel_config import KEY, ParallelConfig, additional_config

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import ModelConfig, VllmConfig
    from vllm.inputs import EngineInput

    from ..weights.quantization.scheme import Quantization

OFFLOADING_MODULE = f"{__package__}.offloading"
_DRAFT_METHODS = "eagle3", "mtp", "draft_model"  # those whose draft has a KV cache
_UNSUPPORTED_SPECULATIVE_OPTIONS = """
    parallel_drafting kv_cache_dtype draft_lm_head_quantization num_speculative_tokens_per_batch_size
    enable_adaptive_verification draft_load_config subfolder index_share_for_mtp_iteration
"""
# A flag, the part of vLLM's config that holds it, and the values that we honour.
_SETTINGS: list[tuple[str, str, tuple[Any, ...]]] = [
    ("--default-mm-loras", "lora_config.default_mm_loras", (None,)),
    ("--enable-tower-connector-lora", "lora_config.enable_tower_connector_lora", (None, False)),
    ("The speculative method", "speculative_config.method", (None, "ngram", "ngram_gpu", *_DRAFT_METHODS)),
    ("The speculative rejection_sample_method", "speculative_config.rejection_sample_method", (None, "standard")),
    ("The speculative draft_sample_method", "speculative_config.draft_sample_method", (None, "greedy")),
    *(
        (f"The speculative option {name}", f"speculative_config.{name}", (None, False))
        for name in _UNSUPPORTED_SPECULATIVE_OPTIONS.split()
    ),
    ("--enable-mm-embeds", "model_config.multimodal_config.enable_mm_embeds", (None, False)),
    ("--mm-processor-cache-type", "model_config.multimodal_config.mm_processor_cache_type", (None, "lru")),
    ("--mm-encoder-only", "model_config.multimodal_config.mm_encoder_only", (None, False)),
    ("--video-pruning-rate", "model_config.multimodal_config.video_pruning_rate", (None, 0)),
    ("--ec-transfer-config", "ec_transfer_config", (None,)),
    ("--watermark-config", "watermark_config", (None,)),
    ("--diffusion-config", "diffusion_config", (None,)),
    ("--profiler-config", "profiler_config.profiler", (None, "torch")),
    ("--enable-return-routed-experts", "aux_output_config.enable_return_routed_experts", (False,)),
    ("--cpu-offload-gb", "offload_config.uva.cpu_offload_gb", (0,)),
    ("--offload-group-size", "offload_config.prefetch.offload_group_size", (0,)),
    ("--enable-dbo", "parallel_config.enable_dbo", (False,)),
    ("--runner", "model_config.runner_type", ("generate", "pooling")),
    ("--quantization-config, or a shorthand for one,", "model_config.quantization_config", (None,)),
    ("--logits-processors", "model_config.logits_processors", (None, [])),
    ("--masked-token-ids", "model_config.masked_token_ids", (None, [])),
    ("--return-sampling-mask", "model_config.return_sampling_mask", (False,)),
    ("--enable-trace-replay", "model_config.enable_trace_replay", (False,)),
    ("--checkpoint-prepare-on-startup", "model_config.checkpoint_prepare_on_startup", (False,)),
    ("--kv-cache-dtype-skip-layers", "cache_config.kv_cache_dtype_skip_layers", ([],)),
    ("--mamba-cache-dtype", "cache_config.mamba_cache_dtype", ("auto",)),
    ("--kv-offloading-backend", "cache_config.kv_offloading_backend", ("native",)),
    ("--prefix-match-unit", "cache_config.prefix_match_unit", (None,)),
    ("--data-parallel-backend", "parallel_config.data_parallel_backend", ("mp",)),
    ("--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size", (1,)),
    ("--decode-context-parallel-size", "parallel_config.decode_context_parallel_size", (1,)),
    ("--nnodes", "parallel_config.nnodes", (1,)),
]
CHECKPOINT_FORMATS = "auto", "hf", "safetensors"  # those whose files `Checkpoint` can read in place of vLLM's loader
TRANSFORMERS_FORMATS = *CHECKPOINT_FORMATS, "runai_streamer"  # those that read what Transformers saves
_GPU_LOAD_FORMATS = "fastsafetensors", "instanttensor", "ipc_cache", "modelexpress"
_EXECUTOR_BACKENDS = None, "uni", "mp", "ray", "external_launcher"
_UNSUPPORTED_PARAMETERS = (
    "late_chunking_params",
    "late_interaction_params",
    "logprob_token_ids",
    "prompt_logprob_start",
    "prompt_logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


def check_config(config: "VllmConfig") -> None:
    """Raise if the config asks for something that we do not support."""
    _check_settings(config)
    _check_load_format(config)
    _check_executor(config)
    _check_features(config)
    _check_kv_transfer(config)
    _check_offloading(config)
    _check_block_size(config)


def _check_settings(config: "VllmConfig") -> None:
    for flag, path, honoured in _SETTINGS:
        value = _setting_at(config, path)
        if value not in honoured:
            given = f" ({value})" if type(value) in (str, int, float) else ""
            raise UnsupportedError(f"{flag}{given} is not supported by torch-tpu-bridge.")


def _setting_at(config: "VllmConfig", path: str) -> Any:
    """The value at a dotted path, or None if a part of the config on the way there is None."""
    value: Any = config
    for name in path.split("."):
        if value is None:
            break
        value = getattr(value, name)
    return value


def _check_load_format(config: "VllmConfig") -> None:
    name = config.load_config.load_format
    if name in _GPU_LOAD_FORMATS:
        raise UnsupportedError(f"--load-format ({name}) is not supported by torch-tpu-bridge, since it needs a GPU.")


def _check_executor(config: "VllmConfig") -> None:
    backend = config.parallel_config.distributed_executor_backend
    is_ours = getattr(backend, "__module__", "").startswith(str(__package__))
    if backend not in _EXECUTOR_BACKENDS and not is_ours:
        raise UnsupportedError(f"--distributed-executor-backend ({backend}) is not supported by torch-tpu-bridge.")
    parallel = config.parallel_config
    if backend == "external_launcher" and parallel.data_parallel_size > 1:
        raise UnsupportedError("--data-parallel-size is not supported with external_launcher. Each rank is a replica.")
    if parallel.use_ray and parallel.assigned_physical_gpu_ids and KEY not in additional_config(config):
        raise UnsupportedError("--device-ids is not supported with Ray, which gives each worker a whole host.")
    if machine.Machine.here().is_proxied and (parallel.use_ray or parallel.data_parallel_size > 1):
        flag = "--distributed-executor-backend ray" if parallel.use_ray else "--data-parallel-size"
        raise UnsupportedError(f"{flag} is not supported on Pathways, where one process drives all the devices.")


def _check_features(config: "VllmConfig") -> None:
    lora = config.lora_config
    if lora and lora.lora_dtype not in ("auto", torch.float16, config.model_config.dtype):
        raise UnsupportedError(f"--lora-dtype ({lora.lora_dtype}) is not supported, unless it is the model's.")
    if config.model_config.runner_type == "pooling" and (lora or config.speculative_config):
        flag = "--enable-lora" if lora else "--speculative-config"
        raise UnsupportedError(f"{flag} is not supported with a pooling model (--runner pooling).")
    speculative = config.speculative_config
    if speculative and speculative.quantization and speculative.method not in ("mtp", "draft_model"):
        raise UnsupportedError(f"The speculative option quantization is not supported with {speculative.method}.")


def _check_kv_transfer(config: "VllmConfig") -> None:
    transfer = config.kv_transfer_config
    if not transfer or transfer.kv_connector_module_path == OFFLOADING_MODULE:
        return
    if not is_disaggregated(config) or transfer.kv_connector_module_path not in (None, CONNECTOR_MODULE):
        raise UnsupportedError(f"--kv-transfer-config is not supported with {transfer.kv_connector}. Use {CONNECTOR}.")
    TransferSettings.of(config)
    others = _without_movable_pages(config) | {
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "Pathways": machine.Machine.here().is_proxied,
    }
    for other in filter(others.get, others):
        raise UnsupportedError(f"{CONNECTOR} is not supported with {other}.")


def _without_movable_pages(config: "VllmConfig") -> dict[str, Any]:
    """The settings under which a request needs more than the model's own pages, and whether each is on."""
    method = _setting_at(config, "speculative_config.method")
    return {
        "a pooling model (--runner pooling)": config.model_config.runner_type == "pooling",
        f"the speculative method {method}": method in _DRAFT_METHODS,
    }


def _check_offloading(config: "VllmConfig") -> None:
    size = config.cache_config.kv_offloading_size
    if size is None:
        return
    if not 0 < size < math.inf:
        raise InputError(f"--kv-offloading-size is {size}, but it must be a number of GiB above 0.")
    others = _without_movable_pages(config) | {
        "--no-enable-prefix-caching": not config.cache_config.enable_prefix_caching,
        "VLLM_USE_SIMPLE_KV_OFFLOAD": envs.VLLM_USE_SIMPLE_KV_OFFLOAD,
    }
    for other in filter(others.get, others):
        raise UnsupportedError(f"--kv-offloading-size is not supported with {other}.")


def _check_block_size(config: "VllmConfig") -> None:
    cache = config.cache_config
    tile_rows = 32 if quantization_of(config).cache and machine.expects_tpu(config.parallel_config.use_ray) else 16
    if cache.user_specified_block_size and cache.block_size % tile_rows:
        raise InputError(f"--block-size is {cache.block_size}, but it must be a multiple of {tile_rows}.")


def cause_of_refusal(error: BaseException) -> str:
    """Why vLLM refuses a config, in the form of `cause_of`.

    Its configs are Pydantic's, whose message for an error would also print every argument and a link.
    """
    if not isinstance(error, ValidationError):
        return cause_of(error)
    causes = []
    for problem in error.errors():
        message = str(problem.get("ctx", {}).get("error", problem["msg"]))
        field = ".".join(map(str, problem["loc"]))
        cause = f"{field}: {message}" if field else message
        causes.append(" ".join(cause.split()).removesuffix("."))
    return ". ".join(causes)


def limit_media(model: "ModelConfig") -> None:
    """Of a multimodal model's inputs, leave only images and videos, and those only if Transformers can encode them."""
    from vllm.config.multimodal import MultiModalConfig

    from ..weights.source import Source, takes_videos

    media = model.multimodal_config
    if not media:
        return
    encodes_images = not media.language_model_only and Source(model.model, model.revision).has_image_processor(
        model.hf_config
    )
    media.language_model_only = not encodes_images or model.skip_tokenizer_init or model.runner_type != "generate"
    no_other_media: Any = {"audio": 0} if takes_videos(model.hf_config) else {"audio": 0, "video": 0}
    media.limit_per_prompt.update(MultiModalConfig(limit_per_prompt=no_other_media).limit_per_prompt)
    media.mm_device_do_normalize = False


def serves_a_trainer(config: "VllmConfig") -> bool:
    """Whether the config has a flag that RL frameworks set."""
    is_launched = ParallelConfig.of(config).is_launched
    return bool(is_launched or config.model_config.enable_sleep_mode or config.weight_transfer_config)


def takes_images(config: "VllmConfig") -> bool:
    """Whether a prompt may hold an image or a video."""
    media = config.model_config.multimodal_config
    return bool(media and any(map(media.get_limit_per_prompt, ("image", "video"))))


def quantization_of(config: "VllmConfig") -> "Quantization":
    """What `--quantization` and `--kv-cache-dtype` ask for."""
    from ..weights.quantization.formats import format_of
    from ..weights.quantization.scheme import Quantization

    model = config.model_config
    cache_dtype: str | None = config.cache_config.cache_dtype
    if f"torch.{cache_dtype}" == str(model.dtype):
        cache_dtype = None
    return Quantization.of(model.quantization, cache_dtype, format_of(model.hf_config))


def check_request(inputs: "EngineInput", params: "SamplingParams | PoolingParams") -> None:
    """Raise vLLM's error for HTTP 400 if the request asks for what we do not support, or would fail within a step."""
    from vllm.exceptions import VLLMValidationError

    for name in _unsupported(inputs, params):
        raise VLLMValidationError(f"{name} is not supported by torch-tpu-bridge.", parameter=name)
    for name, expected in _malformed(params):
        raise VLLMValidationError(f"{name} must be {expected}.", parameter=name)
    if inputs["type"] == "enc_dec":
        check_audio(inputs["decoder_prompt"])


def _unsupported(inputs: "EngineInput", params: "SamplingParams | PoolingParams") -> Iterator[str]:
    """The parameters and inputs of a request that we do not support."""
    for name in _UNSUPPORTED_PARAMETERS:
        if getattr(params, name, None) is not None:
            yield name
    if inputs["type"] == "multimodal":
        for modality in inputs["mm_placeholders"]:
            if modality not in ("image", "video"):
                yield f"{modality} input"
    elif inputs["type"] == "embeds":
        if getattr(params, "prompt_logprobs", None) is not None:
            yield "prompt_logprobs with prompt_embeds"
    elif inputs["type"] not in ("token", "enc_dec"):
        yield f"{inputs['type']} input"
    if getattr(params, "prompt_logprobs", None) is not None and not params.skip_reading_prefix_cache:
        yield "prompt_logprobs without skip_reading_prefix_cache"


def _malformed(params: "SamplingParams | PoolingParams") -> Iterator[tuple[str, str]]:
    """The parameters that vLLM lets through and that would raise within a step, and what each should be."""
    for name in "seed", "logprobs", "prompt_logprobs":
        if not isinstance(getattr(params, name, None), Integral | None):
            yield name, "an integer"
    biases = getattr(params, "logit_bias", None) or {}
    if not all(isinstance(bias, Real) and not math.isnan(bias) for bias in biases.values()):
        yield "logit_bias", "a number for each token, and not NaN"
    if not isinstance((getattr(params, "extra_args", None) or {}).get("kv_transfer_params"), dict | None):
        yield "kv_transfer_params", "an object"
