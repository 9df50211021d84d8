"""The checks of a speech-to-text model's settings and requests. They run in the front end, so must not start JAX."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .. import compat
from ..errors import InputError, UnsupportedError, extra

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

FEATURES = "input_features"
# The encoder-decoder models that are served, and the setting that has the length of each one's encoder output.
_ENCODER_LENGTHS = {"WhisperForConditionalGeneration": "max_source_positions"}
_AUDIO_PACKAGES = "av", "soundfile"


def transcribes(model: "ModelConfig") -> bool:
    """Whether it is a speech-to-text model that we serve."""
    return model.is_encoder_decoder and model.architecture in _ENCODER_LENGTHS


def check_encoder_decoder(config: "VllmConfig", attention_groups: int) -> None:
    """Raise if the model is an encoder-decoder that cannot be served, or not with these settings."""
    model = config.model_config
    if not model.is_encoder_decoder:
        return
    if not transcribes(model):
        raise UnsupportedError(
            f"An encoder-decoder model ({model.architecture}) is not supported by torch-tpu-bridge, unless it is "
            f"{' or '.join(_ENCODER_LENGTHS)}."
        )
    media = model.multimodal_config
    others = {
        "--runner pooling": model.runner_type != "generate",
        "--enable-lora": config.lora_config,
        "--speculative-config": config.speculative_config,
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-cache-dtype": f"torch.{config.cache_config.cache_dtype}" not in ("torch.auto", str(model.dtype)),
        "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "Data-parallel attention (attention_groups)": attention_groups > 1,
        "--disable-hybrid-kv-cache-manager": config.scheduler_config.disable_hybrid_kv_cache_manager,
        "torch-tpu-bridge precompile": config.parallel_config.worker_cls.startswith(f"{__package__}.precompile."),
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "--language-model-only, or a limit of no audio,": not (media and media.get_limit_per_prompt("audio")),
    }
    for other in filter(others.get, others):
        raise UnsupportedError(f"{other} is not supported with an encoder-decoder model.")
    positions = model.hf_config.max_target_positions
    if model.max_model_len > positions:
        raise InputError(f"--max-model-len is {model.max_model_len}, but the decoder has only {positions} positions.")
    if missing := [name for name in _AUDIO_PACKAGES if not find_spec(name)]:
        raise UnsupportedError(f"Reading audio needs {' and '.join(missing)}. {extra('audio')}.")


def prepare_for_audio(config: "VllmConfig") -> None:
    """Give the encoder a budget apart from the decoder's, and have each clip's length checked. It is idempotent."""
    from vllm.config.multimodal import MultiModalConfig
    from vllm.exceptions import VLLMValidationError
    from vllm.model_executor.models.whisper import WhisperMultiModalProcessor

    model = config.model_config
    length = getattr(model.hf_config, _ENCODER_LENGTHS[model.architecture])
    scheduler = config.scheduler_config
    scheduler.disable_chunked_mm_input = False  # or the decoder's batches would need room for the encoder's tokens
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_batched_tokens, length)
    scheduler.encoder_cache_size = scheduler.max_num_seqs * length  # nothing is kept there, so it must never be full
    no_other_media: Any = {"image": 0, "video": 0}
    model.get_multimodal_config().limit_per_prompt.update(
        MultiModalConfig(limit_per_prompt=no_other_media).limit_per_prompt
    )
    compat.check_audio_lengths(WhisperMultiModalProcessor, VLLMValidationError)


def check_audio(prompt: Mapping[str, Any]) -> None:
    """Raise vLLM's error for HTTP 400 unless the decoder's prompt comes with one clip of finite samples."""
    from vllm.exceptions import VLLMValidationError

    clips = prompt.get("mm_kwargs", {}).get("audio", ())
    if len(clips) != 1:
        raise VLLMValidationError(f"This model takes one audio clip in a prompt, not {len(clips)}.", parameter="audio")
    if not clips[0][FEATURES].data.isfinite().all():
        raise VLLMValidationError("The audio has samples that are NaN, infinite or far too large.", parameter="audio")
