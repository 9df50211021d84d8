"""Whether a model can be traced, and on which route. It needs only the config."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..caching.programs import Compiler
from ..errors import UnsupportedError, cause_of
from ..loading.source import Source, context_length
from ..quantization.scheme import Quantization
from ..runtime.batch import Limits
from ..runtime.routes import wrap
from ..sharding.mesh import make_mesh
from ..wrappers.base import CausalModel, Target
from ..wrappers.transformers import build_module


@dataclass(frozen=True)
class Compatibility:
    """It is true if the model has a `route`. `reasons` say why it has that one, or none."""

    route: str | None
    reasons: tuple[str, ...]
    missing_operators: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.route is not None


def is_backend_compatible(
    model: str | os.PathLike[str] | PreTrainedConfig | PreTrainedModel,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    max_model_len: int | None = None,
) -> Compatibility:
    """Trace a causal language model with no weights, as `load` would. It takes a folder, a hub name or a config."""
    config = getattr(model, "config", model)
    if not isinstance(config, PreTrainedConfig):
        config = Source.at(model, revision, trust_remote_code).config()
    build = partial(build_module, config, torch.float32, trust_remote_code, revision=revision)
    return try_routes(build, config, max_model_len)[0]


def try_routes(
    build: Callable[[bool], Any],
    config: PreTrainedConfig,
    max_model_len: int | None,
    devices: int = 1,
    quantization: Quantization | None = None,
) -> tuple[Compatibility, CausalModel | None]:
    try:
        model = wrap(
            build,
            Target(Compiler(make_mesh(devices)), quantization=quantization or Quantization()),
            Limits(context_length(config, max_model_len), 1, 64, 16),
        )
    except UnsupportedError as error:
        missing = dict.fromkeys(re.findall(r"The operator (\S+) has no JAX lowering", str(error)))
        return Compatibility(None, (f"{cause_of(error)}.",), tuple(missing)), None
    return Compatibility(model.route, model.route_reasons()), model
