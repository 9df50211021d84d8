"""RoPE settings as model cards tell users to change them.

Transformers 4 kept `rope_scaling` and `rope_theta` apart. Now both are in `rope_parameters`, so setting the first loses
the second, and setting the second has no effect.
"""

import re
import warnings
from typing import Any

from transformers import PreTrainedConfig

from ..errors import InputError

# The RoPE settings that belong to one way of scaling. The rest, such as `rope_theta`, belong to the model.
_SCALING = re.compile(
    r"(rope_)?type|factor|original_max_position_embeddings|beta_(fast|slow)|mscale\w*|truncate"
    r"|(attention|short|long|low_freq|high_freq)_factor"
)
# Settings that Transformers 4 kept at a config's top level, and their names in `rope_parameters`.
_TOP_LEVEL_NAMES = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}


def keep_saved_theta(config: PreTrainedConfig, saved: dict[str, Any]) -> None:
    """Keep `rope_theta` and the like where `rope_scaling` was added to a `config.json` that has `rope_parameters`."""
    saved = saved.get("text_config") or saved
    old = saved.get("rope_parameters")
    scaling = saved.get("rope_scaling")
    if not (old and scaling) or _by_layer_type(old):
        return
    kept = {name: x for name, x in _completed({}, old).items() if name not in scaling and name not in saved}
    parameters: Any = config.get_text_config().rope_parameters
    if lost := [name for name, value in kept.items() if parameters.get(name) != value]:
        parameters.update(kept)
        warnings.warn(
            f"config.json has both rope_scaling and rope_parameters. The {' and '.join(lost)} of the second is kept, "
            "though Transformers would drop it. Put the scaling in rope_parameters to make them agree.",
            stacklevel=2,
        )


def complete_rope(config: PreTrainedConfig, original: PreTrainedConfig) -> None:
    """Give a config's overridden RoPE settings what they left out of the `original` ones."""
    text = config.get_text_config()
    old = getattr(original.get_text_config(), "rope_parameters", None)
    if not old:
        return

    def changed(name: str) -> Any:
        """A setting's overridden value, with `{}` for one that was cleared, or None if it is unchanged."""
        for now, was in (config, original), (text, original.get_text_config()):
            value = vars(now).get(name)
            if value != vars(was).get(name):
                return value or {}
        return None

    new = changed("rope_parameters")
    top_level = {key: changed(name) for name, key in _TOP_LEVEL_NAMES.items() if changed(name)}
    local_theta = changed("rope_local_base_freq")
    if new is None and not top_level and not local_theta:
        return
    if not _by_layer_type(old):
        parameters = _completed(new, old) | top_level
    elif new and _by_layer_type(new):
        parameters = old | {layer_type: _completed(each, old.get(layer_type) or {}) for layer_type, each in new.items()}
    elif "full_attention" in old:
        parameters = old | {"full_attention": _completed(new, old["full_attention"]) | top_level}
    else:
        raise InputError(f"--hf-overrides must give rope_parameters for each of {', '.join(old)}.")
    if local_theta and "sliding_attention" in parameters:
        parameters["sliding_attention"] = parameters["sliding_attention"] | {"rope_theta": local_theta}
    text.rope_parameters = parameters
    text.standardize_rope_params()


def _by_layer_type(parameters: dict[str, Any]) -> bool:
    """Whether there is a set of parameters for each type of layer."""
    return any(isinstance(each, dict) for each in parameters.values())


def _completed(new: dict[str, Any] | None, old: dict[str, Any]) -> dict[str, Any]:
    """`new` on top of `old`, less the scaling of `old`. If `new` is None, all of `old` stays."""
    base = old if new is None else {name: value for name, value in old.items() if not _SCALING.fullmatch(name)}
    given = {name: value for name, value in (new or {}).items() if value is not None}
    return base | given
