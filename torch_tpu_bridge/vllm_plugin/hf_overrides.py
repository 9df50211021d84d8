"""The handling of `--hf-overrides`, for Transformers' config as well as vLLM's."""

import copy

from transformers import PreTrainedConfig
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_config

from ..weights.rope_settings import complete_rope


def overridden(settings: ModelConfig, original: PreTrainedConfig) -> PreTrainedConfig:
    """Transformers' config with the overrides, which are applied in the way that vLLM applies them to its own."""
    if not settings.hf_overrides:
        return original
    config = copy.deepcopy(original)
    if callable(settings.hf_overrides):
        config = settings.hf_overrides(config)
    else:
        overrides = copy.deepcopy(settings.hf_overrides)
        nested = {name: value for name, value in overrides.items() if isinstance(value, dict)}
        flat = {name: value for name, value in overrides.items() if name not in nested}
        config.update(flat)
        settings._apply_dict_overrides(config, nested)
    complete_rope(config, original)
    return config


def complete_vllms_rope(settings: ModelConfig) -> None:
    """Fill in the RoPE parameters that the overrides left out, in the config that vLLM's class is built from."""
    if not settings.hf_overrides or getattr(settings.hf_text_config, "rope_parameters", False) is False:
        return
    original = get_config(
        settings.hf_config_path or settings.model,
        settings.trust_remote_code,
        settings.revision,
        settings.code_revision,
        config_format=settings.config_format,
        token=settings.hf_token,
    )
    complete_rope(settings.hf_config, original)
