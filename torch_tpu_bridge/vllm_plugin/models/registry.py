"""Lets vLLM's front end accept what only we have: more architectures, and an int8 cache."""

from functools import cache
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from ... import compat
from ...impl import chosen_impl
from ...overrides.registry import registered


class NotInVllm(torch.nn.Module):
    """Has the methods by which vLLM knows a text generator. It is never built."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        raise NotImplementedError

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    embed_input_ids = compute_logits = forward


@cache
def _missing_architectures() -> set[str]:
    return {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} - {*ModelRegistry.get_supported_archs()}


def vllm_has(architecture: str) -> bool:
    return architecture in {*ModelRegistry.get_supported_archs()} - _missing_architectures()


@cache
def register_missing_architectures() -> None:
    for architecture in {NotInVllm.__name__, *_missing_architectures()}:
        ModelRegistry.register_model(architecture, NotInVllm)
    compat.accept_any_causal_model(ModelRegistry, NotInVllm.__name__)


def register_overrides() -> None:
    if chosen_impl() == "flax_nnx":
        for architecture in registered().keys() - {*ModelRegistry.get_supported_archs()}:
            _missing_architectures().add(architecture)
            ModelRegistry.register_model(architecture, NotInVllm)


@cache
def register_int8_cache() -> None:
    @register_kv_cache_dtype("int8")
    class Int8:
        name = "int8"

        def torch_dtype(self) -> torch.dtype:
            return torch.int8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM
