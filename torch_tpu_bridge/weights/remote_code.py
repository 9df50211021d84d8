"""A checkpoint's remote code (`trust_remote_code`), and the Transformers classes that can stand in for it."""

from functools import cache
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

_ENTRY_POINTS = "AutoConfig", "AutoModelForCausalLM"


def has_own_code(config: PreTrainedConfig) -> bool:
    return any(key.startswith("AutoModel") for key in getattr(config, "auto_map", None) or ())


def own_classes(saved: dict[str, Any]) -> dict[str, str]:
    """The names of the config and model classes that a `config.json` brings, by their auto classes."""
    entries = saved.get("auto_map") or {}
    return {key: entries[key].rpartition(".")[2] for key in _ENTRY_POINTS if key in entries}


def transformers_name(name: str) -> str | None:
    """Transformers' name for a class. It sometimes changes the case or adds an underscore as it takes a model in."""
    exported = _exported()
    return exported.get(name) or exported.get(_normalized(name))


def standing_in(saved: dict[str, Any]) -> str | None:
    """The model type under which Transformers has the classes of a `config.json`, if it has them all."""
    names = {key: transformers_name(name) for key, name in own_classes(saved).items()}
    if not all(names.values()):
        return None
    if saved.get("model_type") in CONFIG_MAPPING_NAMES:
        return saved["model_type"]
    if len(names) < len(_ENTRY_POINTS):
        return None
    return next((model_type for model_type, name in CONFIG_MAPPING_NAMES.items() if name == names["AutoConfig"]), None)


def failure_of(name: str, saved_with: object, cause: str) -> str:
    """What to say of a checkpoint whose own code has failed. `saved_with` is its `transformers_version`."""
    version = transformers.__version__
    origin = "If it was written for Transformers 4, that is the likely cause"
    if str(saved_with).startswith(("3.", "4.")):
        origin = f"It was written for Transformers {saved_with}, which is the likely cause"
    return f"The own code of {name} fails under Transformers {version}. {cause}. {origin}."


def _normalized(name: str) -> str:
    return name.replace("_", "").lower()


@cache
def _exported() -> dict[str, str]:
    """The names of Transformers' classes, by themselves and by their normalized forms. None is imported."""
    return {key: name for name in dir(transformers) if name[0].isupper() for key in (_normalized(name), name)}
