"""The choice between a Flax override and the PyTorch model, for one config."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..errors import UnsupportedError, cause_of
from ..wrappers.base import CausalModel
from ..wrappers.options import CompileOptions
from .registry import NO_FLAX, registered


def try_override(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    options: CompileOptions,
    remote_code: bool,
    untie: Callable[[Any], Any],
) -> CausalModel | str:
    """Build the override for `config`, or return a warning that says why PyTorch must serve.

    If `remote_code` is allowed, a checkpoint's own code comes before our decoder.
    """
    if not find_spec("flax"):
        return f"{NO_FLAX}. This model runs through PyTorch."
    from .decoder import FAMILIES, Decoder
    from .model import FlaxModel

    family = FAMILIES.get(config.model_type)
    user_classes = registered()
    names = config.architectures or [family.architecture if family else config.model_type]
    user_class = next((user_classes[name] for name in names if name in user_classes), None)
    has_own_code = remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    decoder_fits = family and family.architecture in names and not has_own_code
    if not user_class and not decoder_fits:
        return f"No Flax override is registered for {names[0]}, so it runs through PyTorch."
    try:
        return FlaxModel(user_class or Decoder, config, dtype, options, untie)
    except UnsupportedError as error:
        return f"The Flax override cannot serve this {names[0]}, so it runs through PyTorch. {cause_of(error)}."
