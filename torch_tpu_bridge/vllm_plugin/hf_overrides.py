"""`--hf-overrides`, for Transformers' config as well as vLLM's."""

import copy
from typing import Any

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
        config.update({name: value for name, value in overrides.items() if name not in nested})
        settings._apply_dict_overrides(config, nested)
    complete_rope(config, original)
    return config


def complete_vllms_rope(settings: ModelConfig) -> None:
    """Do the same for the config that vLLM's class is built from."""
    if settings.hf_overrides and getattr(settings.hf_text_config, "rope_parameters", False) is not False:
        where = settings.hf_config_path or settings.model
        options: Any = {"config_format": settings.config_format, "token": settings.hf_token}
        original = get_config(where, settings.trust_remote_code, settings.revision, settings.code_revision, **options)
        complete_rope(settings.hf_config, original)
