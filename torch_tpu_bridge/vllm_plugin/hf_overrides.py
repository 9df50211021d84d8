"""`--hf-overrides`, for Transformers' config as well as vLLM's."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_config

from ..errors import InputError

# The RoPE settings that belong to one way of scaling. The rest, such as `rope_theta`, belong to the model.
_SCALING = re.compile(
    r"(rope_)?type|factor|original_max_position_embeddings|beta_(fast|slow)|mscale\w*|truncate"
    r"|(attention|short|long|low_freq|high_freq)_factor"
)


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
    _complete_rope(config, original)
    return config


def complete_vllms_rope(settings: ModelConfig) -> None:
    """Do the same for the config that vLLM's class is built from."""
    if settings.hf_overrides and getattr(settings.hf_text_config, "rope_parameters", False) is not False:
        where = settings.hf_config_path or settings.model
        options: Any = {"config_format": settings.config_format, "token": settings.hf_token}
        original = get_config(where, settings.trust_remote_code, settings.revision, settings.code_revision, **options)
        _complete_rope(settings.hf_config, original)


def _complete_rope(config: PreTrainedConfig, original: PreTrainedConfig) -> None:
    """Give overridden RoPE settings what they left out.

    Model cards say to override `rope_scaling` or `rope_theta`, which Transformers 4 kept apart. Now both are in
    `rope_parameters`, so setting the first loses the second, and setting the second has no effect.
    """
    text = config.get_text_config()
    if not (old := getattr(original.get_text_config(), "rope_parameters", None)):
        return

    def changed(name: str) -> Any:
        pairs = (config, original), (text, original.get_text_config())
        return next(
            (vars(now).get(name) or {} for now, was in pairs if vars(now).get(name) != vars(was).get(name)), None
        )

    new = changed("rope_parameters")
    theta = changed("rope_theta")
    if new is None and not theta:
        return
    if not _by_layer_type(old):
        text.rope_parameters = _completed(new, old, theta)
    elif new and _by_layer_type(new):
        text.rope_parameters = old | {kind: _completed(each, old.get(kind) or {}, None) for kind, each in new.items()}
    elif "full_attention" in old:
        text.rope_parameters = old | {"full_attention": _completed(new, old["full_attention"], theta)}
    else:
        raise InputError(f"--hf-overrides must give rope_parameters for each of {', '.join(old)}.")
    text.standardize_rope_params()


def _by_layer_type(parameters: dict[str, Any]) -> bool:
    return any(isinstance(each, dict) for each in parameters.values())


def _completed(new: dict[str, Any] | None, old: dict[str, Any], theta: float | None) -> dict[str, Any]:
    base = old if new is None else {name: value for name, value in old.items() if not _SCALING.fullmatch(name)}
    given = {name: value for name, value in (new or {}).items() if value is not None}
    return base | given | ({"rope_theta": theta} if theta else {})
