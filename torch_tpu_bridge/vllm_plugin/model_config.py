"""The reader of a checkpoint's config for vLLM, which reads it as `load` does.

It runs in vLLM's front end, so it must not start JAX.
"""

from collections.abc import Callable

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import file_or_path_exists

from ..blame import delegates
from ..weights.remote_code import has_own_code
from ..weights.source import Source
from .support import TRANSFORMERS_FORMATS


@delegates
def read_model_config(arguments: EngineArgs, read: Callable[[EngineArgs], ModelConfig]) -> ModelConfig:
    """The model config for `arguments`. `read` is vLLM's own reader, which is run again where `load` would differ."""
    try:
        settings = read(arguments)
    except (AttributeError, ImportError, KeyError, TypeError):  # as code for Transformers 4 fails
        if not (arguments.trust_remote_code and _can_replace_remote_config(arguments)):
            raise
        arguments.trust_remote_code = False
        settings = read(arguments)
    loads_transformers_layout = arguments.load_format in (*TRANSFORMERS_FORMATS, "dummy")
    if arguments.config_format == "auto" and loads_transformers_layout and _has_two_layouts(settings):
        arguments.config_format = "hf"
        settings = read(arguments)
    return settings


def _can_replace_remote_config(arguments: EngineArgs) -> bool:
    """Whether the checkpoint's config class fails, and Transformers has one for it. If it has none, this raises."""
    source = Source(
        arguments.hf_config_path or arguments.model,
        arguments.revision,
        trust_remote_code=True,
        code_revision=arguments.code_revision,
        token=arguments.hf_token,
    )
    return source.has_own_config() and not has_own_code(source.unchecked_config())


def _has_two_layouts(settings: ModelConfig) -> bool:
    """Whether the checkpoint has Mistral's layout beside Transformers'. vLLM would take Mistral's."""

    def has(name: str) -> bool:
        return file_or_path_exists(settings.model, name, settings.revision)

    return has("params.json") and has(CONFIG_NAME) and (has(SAFE_WEIGHTS_NAME) or has(SAFE_WEIGHTS_INDEX_NAME))
