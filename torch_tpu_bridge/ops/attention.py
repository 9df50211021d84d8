"""Our implementation of Transformers' `AttentionInterface`, and of the mask interface that goes with it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..errors import UnsupportedError
from ..graph.primitives import attention
from ..kernels.paged import Scoring
from .dispatch import traced, value_of

NAME = "torch_tpu_bridge"
# Eager attention, the oracle, reads none of these: the mask holds the window and the causality.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "sliding_window", "is_causal", "return_dict", "logits_to_keep"}
_WITHOUT_EFFECT |= {"output_router_logits", "output_hidden_states"}


def register() -> str:
    """Return the `attn_implementation` under which Transformers now finds us."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _Mask)
    return NAME


class _Mask:
    """Stands in for a mask tensor. It is read only by a layer that attends with it: models also make unused ones."""

    def __init__(self, mask_function: Callable[..., Any], **_: Any) -> None:
        self.rule = mask_function

    def _refuse(*_: Any, **__: Any) -> Any:
        raise UnsupportedError("The model computes with its attention mask outside the attention interface")

    __getattr__ = _refuse
    __torch_function__ = classmethod(_refuse)

    def __getitem__(self, index: Any) -> "_Mask":
        parts = index if isinstance(index, tuple) else (index,)
        return self if all(part in (slice(None), slice(0, None)) for part in parts) else self._refuse()

    def limits(self) -> dict[str, Any]:
        """Transformers builds masks from a few closures, so their code says exactly what a mask is."""
        windows, chunks, others = [], set(), []
        for term in _terms(self.rule):
            if window := _captured(term, masking_utils.sliding_window_overlay(1)):
                windows.append(window["sliding_window"])
            elif (chunk := _captured(term, masking_utils.chunked_overlay(1, torch.empty(0)))) and _all(
                chunk["left_padding"], 0
            ):
                chunks.add(chunk["chunk_size"])
            else:
                others.append(term)
        if set(others) != {masking_utils.causal_mask_function} or len(chunks) > 1:
            names = ", ".join(getattr(term, "__qualname__", repr(term)).split(".")[0] for term in others)
            raise UnsupportedError(f"The attention mask ({names}) is not causal, within a window or a chunk")
        if min(windows, default=1) < 1:
            raise UnsupportedError(f"A sliding window of {min(windows)} leaves nothing to attend to")
        return {"window": min(windows, default=None), "chunk": min(chunks, default=None)}


def _captured(rule: Any, like: Any) -> Mapping[str, Any]:
    """The variables of `rule`, if it is a closure with the code of `like`."""
    return inspect.getclosurevars(rule).nonlocals if getattr(rule, "__code__", None) is like.__code__ else {}


def _all(tensor: torch.Tensor, value: int) -> bool:
    return bool((tensor == value).all())


def _terms(rule: Any) -> list[Any]:
    """The rules that must all hold. An alternative for the tokens of images is left out if there are none."""
    if both := _captured(rule, masking_utils.and_masks()):
        return [term for part in both["mask_functions"] for term in _terms(part)]
    if either := _captured(rule, masking_utils.or_masks()):
        first, *rest = either["mask_functions"]
        blocks = [_captured(part, masking_utils.blockwise_overlay(torch.empty(0))) for part in rest]
        if all(block and _all(block["block_sequence_ids"], -1) for block in blocks):
            return _terms(first)
    return [rule]


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    others["dropout"] = dropout or None
    unknown = [name for name, given in others.items() if given is not None and given is not False]
    if unknown := [name for name in unknown if name not in _WITHOUT_EFFECT]:
        raise UnsupportedError(f"Attention was given {', '.join(unknown)}, which the kernel does not apply")
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("Attention was given no causal mask, or one that the model computed itself")
    if query.shape[0] != 1 or key.shape[2] != query.shape[2]:
        raise UnsupportedError("Attention was given keys that are not the tokens' own")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    scoring = Scoring(scale, soft_cap=softcap, **attention_mask.limits())
    q, k, v = (value_of(tensor).squeeze(0).swapaxes(0, 1) for tensor in (query, key, value))
    out = attention(q, k, v, scoring, sinks=None if s_aux is None else value_of(s_aux))
    return traced(out[None], query.dtype), None
