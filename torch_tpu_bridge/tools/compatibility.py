"""Whether a model can be traced, and on which route. It needs only the config."""

import os
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..compile_cache.jit import XlaCompiler
from ..errors import UnsupportedError, cause_of
from ..parallel.mesh import make_mesh
from ..runtime.config import EngineConfig
from ..weights.source import Source
from ..wrappers.base import CausalModel
from ..wrappers.options import CompileOptions


@dataclass(frozen=True)
class Compatibility:
    """The verdict on whether the bridge can run a model. It is true if the model has a `route`.

    `reasons` say why it has that route, or none. `missing_operators` are those that have no JAX lowering.
    """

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
    try:
        if isinstance(config, PreTrainedConfig):
            name = str(config.name_or_path) if trust_remote_code else ""
            source = Source(name, revision, trust_remote_code)
        else:
            source = Source.at(model, revision, trust_remote_code)
            config = source.config()
        engine_config = EngineConfig(source, torch.float32, max_model_len)
        options = CompileOptions(XlaCompiler(make_mesh(1)))
        choice, _ = engine_config.choose(config, options)
    except UnsupportedError as error:
        return refused(error)
    return accepted(choice.model)


def accepted(model: CausalModel) -> Compatibility:
    """The verdict on a model that was built."""
    return Compatibility(model.route, model.route_reasons())


def refused(error: UnsupportedError) -> Compatibility:
    """The verdict on a model whose build raised `error`."""
    return Compatibility(None, (f"{cause_of(error)}.",), _missing_operators(error))


def _missing_operators(error: BaseException | None) -> tuple[str, ...]:
    """The missing operators of the first error in the chain of causes that names any."""
    while isinstance(error, UnsupportedError):
        if error.missing_operators:
            return error.missing_operators
        error = error.__cause__
    return ()
