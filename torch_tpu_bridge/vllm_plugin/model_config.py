"""Has vLLM's front end read a checkpoint's config as `load` does. It runs there, so it must not start JAX."""

from collections.abc import Callable
from typing import Any

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from vllm.transformers_utils.repo_utils import file_or_path_exists

from ..blame import delegates
from ..weights.own_code import has_own_code
from ..weights.source import Source
from .support import TRANSFORMERS_FORMATS


@delegates
def read_model_config(arguments: Any, read: Callable[[Any], Any]) -> Any:
    """`read` is vLLM's way from its engine's `arguments` to a model config."""
    try:
        settings = read(arguments)
    except (AttributeError, ImportError, KeyError, TypeError):  # as code for Transformers 4 fails
        if not (arguments.trust_remote_code and _own_config_gives_way(arguments)):
            raise
        arguments.trust_remote_code = False
        settings = read(arguments)
    if (
        arguments.config_format == "auto"
        and arguments.load_format in (*TRANSFORMERS_FORMATS, "dummy")
        and _has_two_layouts(settings)
    ):
        arguments.config_format = "hf"
        settings = read(arguments)
    return settings


def _own_config_gives_way(arguments: Any) -> bool:
    """Whether the checkpoint's config class fails, and Transformers has one for it. If it has none, this raises."""
    where = arguments.hf_config_path or arguments.model
    source = Source(where, arguments.revision, True, arguments.code_revision, arguments.hf_token)
    return source.has_own_config() and not has_own_code(source.unchecked_config())


def _has_two_layouts(settings: Any) -> bool:
    """Mistral publishes its own layout beside Transformers', and vLLM would take that."""

    def has(name: str) -> bool:
        return file_or_path_exists(settings.model, name, settings.revision)

    return has("params.json") and has(CONFIG_NAME) and (has(SAFE_WEIGHTS_NAME) or has(SAFE_WEIGHTS_INDEX_NAME))
