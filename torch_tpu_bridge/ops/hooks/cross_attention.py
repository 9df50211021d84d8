"""Our `AttentionInterface` for an encoder-decoder model, whose encoder and cross-attention have no mask."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ...compiler.primitives.cross_attention import cross_attention, encoder_attention
from ...errors import UnsupportedError
from ..dispatch import traced, value_of
from .attention import NAME, _attend, _Mask, _refuse_unknown

_NAME = f"{NAME}_encoder_decoder"


def register_encoder_decoder() -> str:
    """Register our attention for encoder-decoder models, and return its `attn_implementation`."""
    AttentionInterface.register(_NAME, _attend_across)
    AttentionMaskInterface.register(_NAME, _Mask)
    return _NAME


def _attend_across(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The `AttentionInterface` function: causal with a mask, and else the encoder's attention or cross-attention.

    The lengths tell the two unmasked kinds apart. If the decoder's tokens are keys of either, the proof fails.
    """
    if attention_mask is not None:
        return _attend(module, query, key, value, attention_mask, scaling=scaling, **others)
    _refuse_unknown(others)
    if query.shape[0] != 1:
        raise UnsupportedError("Attention was given a batch of the model's own making")
    q, k, v = (value_of(tensor).squeeze(0).swapaxes(0, 1) for tensor in (query, key, value))
    attend = encoder_attention if len(q) == len(k) else cross_attention
    out = attend(q, k, v, query.shape[-1] ** -0.5 if scaling is None else float(scaling))
    return traced(out[None], query.dtype), None
