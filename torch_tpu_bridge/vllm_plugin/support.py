"""What we do not support, so that it is refused at start-up or with HTTP 400, and never ignored."""

import math
from collections.abc import Iterator
from functools import reduce
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch

from .. import machine
from ..errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from ..weights.quantization.scheme import Quantization

_SPECULATIVE = """
    parallel_drafting quantization kv_cache_dtype draft_lm_head_quantization num_speculative_tokens_per_batch_size
    enable_adaptive_verification draft_load_config subfolder
"""
# A flag, the part of vLLM's config that holds it, and the values that we honour.
_SETTINGS: list[tuple[str, str, tuple[Any, ...]]] = [
    ("--default-mm-loras", "lora_config.default_mm_loras", (None,)),
    ("--enable-tower-connector-lora", "lora_config.enable_tower_connector_lora", (None, False)),
    ("The speculative method", "speculative_config.method", (None, "ngram", "ngram_gpu", "eagle3")),
    ("The speculative rejection_sample_method", "speculative_config.rejection_sample_method", (None, "standard")),
    ("The speculative draft_sample_method", "speculative_config.draft_sample_method", (None, "greedy")),
    *((f"The speculative option {name}", f"speculative_config.{name}", (None, False)) for name in _SPECULATIVE.split()),
    ("--enable-mm-embeds", "model_config.multimodal_config.enable_mm_embeds", (None, False)),
    ("--mm-processor-cache-type", "model_config.multimodal_config.mm_processor_cache_type", (None, "lru")),
    ("--mm-encoder-only", "model_config.multimodal_config.mm_encoder_only", (None, False)),
    ("--kv-transfer-config", "kv_transfer_config", (None,)),
    ("--ec-transfer-config", "ec_transfer_config", (None,)),
    ("--weight-transfer-config", "weight_transfer_config", (None,)),
    ("--watermark-config", "watermark_config", (None,)),
    ("--diffusion-config", "diffusion_config", (None,)),
    ("--profiler-config", "profiler_config.profiler", (None, "torch")),
    ("--enable-return-routed-experts", "aux_output_config.enable_return_routed_experts", (False,)),
    ("--cpu-offload-gb", "offload_config.uva.cpu_offload_gb", (0,)),
    ("--offload-group-size", "offload_config.prefetch.offload_group_size", (0,)),
    ("--enable-dbo", "parallel_config.enable_dbo", (False,)),
    ("--runner", "model_config.runner_type", ("generate", "pooling")),
    ("An encoder-decoder model", "model_config.is_encoder_decoder", (False,)),
    ("--quantization-config, or a shorthand for one,", "model_config.quantization_config", (None,)),
    ("--logits-processors", "model_config.logits_processors", (None, [])),
    ("--logprobs-mode", "model_config.logprobs_mode", ("raw_logprobs",)),
    ("--masked-token-ids", "model_config.masked_token_ids", (None, [])),
    ("--return-sampling-mask", "model_config.return_sampling_mask", (False,)),
    ("--enable-trace-replay", "model_config.enable_trace_replay", (False,)),
    ("--enable-prompt-embeds", "model_config.enable_prompt_embeds", (False,)),
    ("--enable-sleep-mode", "model_config.enable_sleep_mode", (False,)),
    ("--kv-cache-dtype-skip-layers", "cache_config.kv_cache_dtype_skip_layers", ([],)),
    ("--mamba-cache-dtype", "cache_config.mamba_cache_dtype", ("auto",)),
    ("--device-ids", "parallel_config.assigned_physical_gpu_ids", (None,)),
    ("--kv-offloading-size", "cache_config.kv_offloading_size", (None,)),
    ("--prefix-match-unit", "cache_config.prefix_match_unit", (None,)),
    ("--data-parallel-backend", "parallel_config.data_parallel_backend", ("mp",)),
    ("--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size", (1,)),
    ("--decode-context-parallel-size", "parallel_config.decode_context_parallel_size", (1,)),
    ("--nnodes", "parallel_config.nnodes", (1,)),
]
_MOST_ADAPTERS = 256  # a token's adapter travels in its hidden states, where bfloat16 must count exactly
TRANSFORMERS_FORMATS = "auto", "hf", "safetensors", "runai_streamer"  # those that read what Transformers saves
_GPU_LOAD_FORMATS = "fastsafetensors", "instanttensor", "ipc_cache", "modelexpress"
_PARAMETERS = (
    "late_chunking_params",
    "late_interaction_params",
    "logprob_token_ids",
    "prompt_logprob_start",
    "prompt_logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


def check_config(config: Any) -> None:
    for flag, path, honoured in _SETTINGS:
        if (value := reduce(lambda part, name: part and getattr(part, name), path.split("."), config)) not in honoured:
            given = f" ({value})" if type(value) in (str, int, float) else ""
            raise UnsupportedError(f"{flag}{given} is not supported by torch-tpu-bridge.")
    if (name := config.load_config.load_format) in _GPU_LOAD_FORMATS:
        raise UnsupportedError(f"--load-format ({name}) is not supported by torch-tpu-bridge, since it needs a GPU.")
    if (backend := config.parallel_config.distributed_executor_backend) not in (
        None,
        "uni",
        "mp",
        "ray",
    ) and not getattr(backend, "__module__", "").startswith(str(__package__)):
        raise UnsupportedError(f"--distributed-executor-backend ({backend}) is not supported by torch-tpu-bridge.")
    if lora := config.lora_config:
        if lora.max_loras > _MOST_ADAPTERS:
            raise InputError(f"--max-loras is {lora.max_loras}, but at most {_MOST_ADAPTERS} can share a batch.")
        if lora.lora_dtype not in ("auto", torch.float16, config.model_config.dtype):
            raise UnsupportedError(f"--lora-dtype ({lora.lora_dtype}) is not supported, unless it is the model's.")
    if config.model_config.runner_type == "pooling" and (lora or config.speculative_config):
        flag = "--enable-lora" if lora else "--speculative-config"
        raise UnsupportedError(f"{flag} is not supported with a pooling model (--runner pooling).")
    rows = 32 if quantization_of(config).cache and machine.expects_tpu() else 16  # in a tile
    if (cache := config.cache_config).user_specified_block_size and cache.block_size % rows:
        raise InputError(f"--block-size is {cache.block_size}, but it must be a multiple of {rows}.")


def limit_media(model: Any) -> None:
    """Of a multimodal model's inputs, leave only images, and those only if Transformers can encode them."""
    from vllm.config.multimodal import MultiModalConfig

    from ..weights.source import Source

    if not (media := model.multimodal_config):
        return
    sees = Source(model.model, model.revision).sees(model.hf_config) if not media.language_model_only else False
    media.language_model_only = not sees or model.skip_tokenizer_init or model.runner_type != "generate"
    none: Any = {"audio": 0, "video": 0}
    media.limit_per_prompt.update(MultiModalConfig(limit_per_prompt=none).limit_per_prompt)
    media.mm_device_do_normalize = False


def takes_images(config: Any) -> bool:
    return bool((media := config.model_config.multimodal_config) and media.get_limit_per_prompt("image"))


def quantization_of(config: Any) -> "Quantization":
    from ..weights.quantization.formats import format_of
    from ..weights.quantization.scheme import Quantization

    model, cache = config.model_config, config.cache_config.cache_dtype
    cache = None if f"torch.{cache}" == str(model.dtype) else cache
    return Quantization.of(model.quantization, cache, format_of(model.hf_config))


def check_request(inputs: Any, params: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    refused = [name for name in _PARAMETERS if getattr(params, name, None) is not None]
    if inputs["type"] not in ("token", "multimodal"):
        refused.append(f"{inputs['type']} input")
    refused += [f"{kind} input" for kind in inputs.get("mm_placeholders", ()) if kind != "image"]
    if getattr(params, "prompt_logprobs", None) is not None and not params.skip_reading_prefix_cache:
        refused.append("prompt_logprobs without skip_reading_prefix_cache")
    if refused:
        raise VLLMValidationError(f"{refused[0]} is not supported by torch-tpu-bridge.", parameter=refused[0])
    for name, wanted in _malformed(params):
        raise VLLMValidationError(f"{name} must be {wanted}.", parameter=name)


def _malformed(params: Any) -> Iterator[tuple[str, str]]:
    """The parameters that vLLM lets through and that would raise within a step, and what each should be."""
    for name in "seed", "logprobs", "prompt_logprobs":
        if not isinstance(getattr(params, name, None), Integral | None):
            yield name, "an integer"
    biases = (getattr(params, "logit_bias", None) or {}).values()
    if not all(isinstance(bias, Real) and not math.isnan(bias) for bias in biases):
        yield "logit_bias", "a number for each token, and not NaN"
