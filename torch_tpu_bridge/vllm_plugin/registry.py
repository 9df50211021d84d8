"""Lets vLLM's front end accept the architectures that only Transformers has."""

from functools import cache
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry


class NotInVllm(torch.nn.Module):
    """Has the methods by which vLLM knows a text generator. It is never built."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        raise NotImplementedError

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    embed_input_ids = compute_logits = forward


@cache
def missing_architectures() -> set[str]:
    return {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} - {*ModelRegistry.get_supported_archs()}


def register_missing_architectures() -> None:
    for architecture in missing_architectures() - {*ModelRegistry.get_supported_archs()}:
        ModelRegistry.register_model(architecture, NotInVllm)
