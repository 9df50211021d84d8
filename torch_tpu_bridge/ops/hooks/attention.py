"""Our implementation of Transformers' `AttentionInterface`, and of the mask interface that goes with it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import jax
import torch
from jax.sharding import Mesh, PartitionSpec
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ...compiler.primitives import attention
from ...errors import UnsupportedError
from ...kernels.attention.packed import packed_attention
from ...kernels.attention.paged import UNLIMITED_WINDOW, AttentionConfig
from ..dispatch import traced, value_of
from .mla import attend_to_latents

NAME = "torch_tpu_bridge"
# Eager attention, the oracle, reads none of these: the mask holds the window and the causality.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "sliding_window", "is_causal", "return_dict", "logits_to_keep"}
_WITHOUT_EFFECT |= {"output_router_logits", "output_hidden_states", "deterministic"}
_FARTHEST = 2**17
_AHEAD, _IN_PICTURES = ContextVar("ahead", default=""), "pictures"


def register() -> str:
    """Return the `attn_implementation` under which Transformers now finds us."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _Mask)
    return NAME


@contextmanager
def bidirectional_attention(where: Literal["anywhere", "in pictures"]) -> Iterator[None]:
    """Within this, a mask may let tokens attend to later ones."""
    token = _AHEAD.set(where)
    try:
        yield
    finally:
        _AHEAD.reset(token)


def bidirectional_tokens(masks: Any) -> list[torch.Tensor]:
    """For each mask in which some runs of tokens attend both ways, which tokens those are."""
    terms = (term for mask in tree_leaves(masks) if isinstance(mask, _Mask) for term in _terms(mask.rule))
    return [ids >= 0 for term in terms for ids in _blocks(term)[1] if (ids >= 0).any()]


def register_packed(kernel: Callable[..., Any], mesh: Mesh) -> str:
    """For a vision tower. It tells an attention where its windows begin only if that is named as FlashAttention."""

    def attend(_: Any, *qkv: torch.Tensor, scaling: float, cu_seq_lens_q: torch.Tensor, **others: Any) -> Any:
        _refuse_unknown({name: x for name, x in others.items() if not name.startswith(("cu_", "max_"))})
        if others.get("is_causal") is not False or qkv[0].shape[0] != 1:
            raise UnsupportedError("A vision tower's attention is causal, or takes a batch")
        heads = PartitionSpec(None, None if qkv[1].shape[1] % mesh.axis_sizes[-1] else mesh.axis_names[-1])
        run: Any = partial(packed_attention, kernel, AttentionConfig(float(scaling), right_window=UNLIMITED_WINDOW))
        run = jax.shard_map(run, mesh=mesh, in_specs=(*[heads] * 3, PartitionSpec()), out_specs=heads, check_vma=False)
        return traced(
            run(*(value_of(x)[0].swapaxes(0, 1) for x in qkv), value_of(cu_seq_lens_q))[None], qkv[0].dtype
        ), None

    AttentionInterface.register(
        name
        := f"{NAME}_flash_{kernel.__module__}_{'_'.join(str(x) for x in (*mesh.axis_sizes, *mesh.device_ids.flat))}",
        attend,
    )
    return name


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
        windows, chunks, others, right_window, causal = (
            [],
            set(),
            [],
            UNLIMITED_WINDOW,
            masking_utils.causal_mask_function,
        )
        for term in _terms(self.rule):
            first, blocks = _blocks(term)
            if blocks and first is causal and _AHEAD.get() == "in pictures":
                others.append(_IN_PICTURES)
            elif blocks and all(_all(ids, -1) for ids in blocks):  # there are no pictures
                return _Mask(masking_utils.and_masks(*(first if x is term else x for x in _terms(self.rule)))).limits()
            elif window := _captured(term, masking_utils.sliding_window_bidirectional_overlay(1)):
                windows.append((right_window := min(right_window, window["sliding_window"])) + 1)
            elif window := _captured(term, masking_utils.sliding_window_overlay(1)):
                windows.append(window["sliding_window"])
            elif (chunk := _captured(term, masking_utils.chunked_overlay(1, torch.empty(0)))) and _all(
                chunk["left_padding"], 0
            ):
                chunks.add(chunk["chunk_size"])
            else:
                others.append(term)
        bidirectional = {"anywhere": masking_utils.bidirectional_mask_function, "in pictures": _IN_PICTURES}.get(
            _AHEAD.get()
        )
        if _AHEAD.get() == "anywhere" and set(others) not in ({causal}, {bidirectional}) and (band := _band(self.rule)):
            return band
        if set(others) not in ({causal}, {bidirectional}) or len(chunks) > 1:
            names = ", ".join(getattr(term, "__qualname__", repr(term)).split(".")[0] for term in others)
            raise UnsupportedError(f"The attention mask ({names}) is not causal, within a window or a chunk")
        if min(windows, default=1) < 1:
            raise UnsupportedError(f"A sliding window of {min(windows)} leaves nothing to attend to")
        right_window = 0 if causal in others else right_window
        return {"window": min(windows, default=None), "chunk": min(chunks, default=None), "right_window": right_window}


def _band(rule: Any) -> dict[str, int] | None:
    """The limits of a rule that a model wrote itself, if each query that is tried sees the same run around itself."""
    with _disable_current_modes():
        zero, offsets = torch.tensor(0), torch.arange(-_FARTHEST, _FARTHEST + 1)
        queries = torch.tensor([0, 1, 777, _FARTHEST, 3 * _FARTHEST + 5])[:, None]
        seen = rule(zero, zero, queries, (queries + offsets).clamp(min=0)).expand(len(queries), len(offsets))
        low, high = (int(x) for x in offsets[seen[-1] | (offsets == 0)].aminmax())
        if not ((seen == ((offsets >= low) & (offsets <= high))) | (queries + offsets < 0)).all():
            return None
    return {
        "window": UNLIMITED_WINDOW if low == -_FARTHEST else 1 - low,
        "right_window": UNLIMITED_WINDOW if high == _FARTHEST else high,
    }


def _captured(rule: Any, like: Any) -> Mapping[str, Any]:
    """The variables of `rule`, if it is a closure with the code of `like`."""
    return inspect.getclosurevars(rule).nonlocals if getattr(rule, "__code__", None) is like.__code__ else {}


def _all(tensor: torch.Tensor, value: int) -> bool:
    return bool((tensor == value).all())


def _terms(rule: Any) -> list[Any]:
    """The rules that must all hold."""
    both = _captured(rule, masking_utils.and_masks())
    return [term for part in both["mask_functions"] for term in _terms(part)] if both else [rule]


def _blocks(rule: Any) -> tuple[Any, list[torch.Tensor]]:
    """If `rule` is another, or else being in the same run of tokens: that other, and the tokens' numbers for runs."""
    first, *rest = _captured(rule, masking_utils.or_masks()).get("mask_functions", [rule])
    blocks = [_captured(part, masking_utils.blockwise_overlay(torch.empty(0))) for part in rest]
    return first, [block["block_sequence_ids"] for block in blocks] if all(blocks) else []


def _refuse_unknown(given: dict[str, Any]) -> None:
    given["dropout"] = given.get("dropout") or None
    if unknown := [
        name for name, x in given.items() if x is not None and x is not False and name not in _WITHOUT_EFFECT
    ]:
        raise UnsupportedError(f"Attention was given {', '.join(unknown)}, which the kernel does not apply")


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
    _refuse_unknown(others | {"dropout": dropout})
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("Attention was given no causal mask, or one that the model computed itself")
    if query.shape[0] != 1 or key.shape[2] != query.shape[2]:
        raise UnsupportedError("Attention was given keys that are not the tokens' own")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    attention_config = AttentionConfig(scale, soft_cap=softcap, **attention_mask.limits())
    q, k, v = (value_of(tensor).squeeze(0).swapaxes(0, 1) for tensor in (query, key, value))
    sinks = None if s_aux is None else value_of(s_aux)
    if (out := attend_to_latents(q, key, value, attention_config, sinks)) is None:
        out = attention(q, k, v, attention_config, sinks=sinks)
    return traced(out[None], query.dtype), None
