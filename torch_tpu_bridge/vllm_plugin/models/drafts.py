"""The loading of a draft that runs as Transformers' class: its checkpoint, its compile options and its weights."""

from collections.abc import Callable

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, VllmConfig

from ...errors import UnsupportedError
from ...runtime.cache import check_fit
from ...weights.checkpoint import Checkpoint
from ...weights.quantization.formats import format_of
from ...weights.quantization.scheme import Quantization
from ...weights.store import Params
from ...wrappers.base import CausalModel
from ...wrappers.options import CompileOptions
from ..support import CHECKPOINT_FORMATS
from .weight_files import weight_source


def draft_checkpoint(
    config: VllmConfig, settings: ModelConfig, saved: PreTrainedConfig, rename: Callable[[str], str | None] = str
) -> Checkpoint | None:
    """The files of the model that `settings` describes and whose config is `saved`. Dummy weights have none."""
    load_format = config.load_config.load_format
    if load_format == "dummy":
        return None
    if load_format not in CHECKPOINT_FORMATS:
        raise UnsupportedError(f"--load-format ({load_format}) is not supported with mtp or draft_model.")
    return Checkpoint(weight_source(config, settings), saved, rename)


def draft_options(
    target: CausalModel, quantization: str | None, saved: PreTrainedConfig, checkpoint: Checkpoint | None
) -> CompileOptions:
    """The target's options, with the draft's own `quantization`, no adapters, and a KV cache in the model's dtype."""
    asked = Quantization.of(quantization, None, format_of(saved))
    return target.options._replace(quantization=checkpoint.quantization(asked) if checkpoint else asked, adapters=None)


def draft_weights(draft: CausalModel, checkpoint: Checkpoint | None, free_bytes: int, wanted: bool) -> Params:
    """The draft's weights, if they fit. They are random with no checkpoint, and empty unless they are `wanted`."""
    check_fit(draft, free_bytes)
    if not wanted:
        return {}
    return draft.load_weights(checkpoint.stream(draft.module)) if checkpoint else draft.random_weights()
