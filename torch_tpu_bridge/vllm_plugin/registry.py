"""Lets vLLM's front end accept the architectures that only Transformers has, or that a checkpoint brings."""

from functools import cache
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry

from .. import compat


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
