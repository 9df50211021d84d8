"""Our entries in vLLM's registries, for what only we have: more architectures, and an int8 KV cache."""

from collections.abc import Callable
from functools import cache

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from ... import compat
from ...errors import cause_of
from ...impl import chosen_impl
from ...overrides.registry import registered
from ...weights.remote_code import transformers_name


class NotInVllm(torch.nn.Module):
    """A placeholder for a model class that vLLM lacks, or cannot import. It is never built.

    It has the methods by which vLLM knows a text generator.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        raise NotImplementedError

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    embed_input_ids = compute_logits = forward


@cache
def _missing_architectures() -> set[str]:
    """The architectures that `NotInVllm` stands for. The first call must come before they are registered."""
    return set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()) - set(ModelRegistry.get_supported_archs())


@cache
def _import_error(importer: Callable[[], object]) -> str | None:
    """The cause of the error that `importer` raises as it imports a model's class, if it raises one."""
    try:
        importer()
    except Exception as error:  # a module that looks for a GPU may raise anything
        return cause_of(error)
    return None


def _only_transformers_imports(architecture: str) -> bool:
    """Whether vLLM and Transformers both have a class for the architecture, and vLLM's cannot be imported."""
    entry = ModelRegistry.models.get(architecture)
    if entry is None or not transformers_name(architecture):
        return False
    return _import_error(entry.inspect_model_cls) is not None  # which imports nothing once vLLM has cached its result


def why_no_class(architecture: str) -> str | None:
    """Why no class of vLLM's own can be built for the architecture, if none can."""
    entry = ModelRegistry.models.get(architecture)
    if entry is None or architecture in _missing_architectures():
        return "vLLM has no class for it"
    if error := _import_error(entry.load_model_cls):
        return f"vLLM's class cannot be imported: {error}"
    return None


@cache
def register_missing_architectures() -> None:
    """Have vLLM accept every causal language model of Transformers."""
    for architecture in {NotInVllm.__name__, *_missing_architectures()}:
        ModelRegistry.register_model(architecture, NotInVllm)
    compat.accept_any_causal_model(ModelRegistry, NotInVllm.__name__)
    compat.pass_over_model_classes(ModelRegistry, NotInVllm.__name__, _only_transformers_imports)


def register_overrides() -> None:
    """Have vLLM accept the architectures that only a Flax override has, if overrides are asked for."""
    if chosen_impl() == "flax_nnx":
        for architecture in registered().keys() - set(ModelRegistry.get_supported_archs()):
            _missing_architectures().add(architecture)
            ModelRegistry.register_model(architecture, NotInVllm)


@cache
def register_int8_cache() -> None:
    """Have vLLM accept `--kv-cache-dtype int8`."""

    @register_kv_cache_dtype("int8")
    class Int8:
        """vLLM's description of an int8 KV cache."""

        name = "int8"

        def torch_dtype(self) -> torch.dtype:
            return torch.int8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM
