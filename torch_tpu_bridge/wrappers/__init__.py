"""From a PyTorch module to pure functions of its weights."""

from .transformers import TransformersForCausalLM

__all__ = ["TransformersForCausalLM"]
