"""Finds and builds the override for a config, or says why PyTorch must serve."""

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
    """The model, or a warning. If `remote_code` is allowed, a checkpoint's own comes before our decoder."""
    if not find_spec("flax"):
        return f"{NO_FLAX}. This model runs through PyTorch."
    from .decoder import FAMILIES, Decoder
    from .model import FlaxModel

    family, theirs = FAMILIES.get(config.model_type), registered()
    names = config.architectures or [family.architecture if family else config.model_type]
    kind = next((theirs[name] for name in names if name in theirs), None)
    brought = remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if not kind and not (family and family.architecture in names and not brought):
        return f"No Flax override is registered for {names[0]}, so it runs through PyTorch."
    try:
        return FlaxModel(kind or Decoder, config, dtype, options, untie)
    except UnsupportedError as error:
        return f"The Flax override cannot serve this {names[0]}, so it runs through PyTorch. {cause_of(error)}."
