"""Our implementation of Transformers' `AttentionInterface`, and of the mask interface that goes with it."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import jax
import torch
from jax.sharding import Mesh, PartitionSpec
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ...compiler.primitives import attention
from ...compiler.primitives.sparse_attention import sparse_attention
from ...errors import UnsupportedError
from ...kernels.attention.packed import packed_attention
from ...kernels.attention.paged import UNLIMITED_WINDOW, AttentionConfig
from ..dispatch import traced, value_of
from ..tensor import TracedTensor
from .indexer import ChosenKeys, IndexerMask, StandIn
from .mla import attend_to_latents

NAME = "torch_tpu_bridge"
# Eager attention, the oracle, reads none of these: the mask holds the window and the causality.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "sliding_window", "is_causal", "return_dict", "logits_to_keep"}
_WITHOUT_EFFECT |= {"output_router_logits", "output_hidden_states", "deterministic", "mm_token_type_ids"}
# Nor does it read what a vision tower is told of its patches, and hands on to every layer.
_OF_THE_GRID = re.compile(r"(cu|max|interp)_.*|grid_thw|frame_lengths|(frame|temporal_merge|pixel_shuffle)_index")
# How far on each side of a query `_probe_band` looks.
_PROBED_DISTANCE = 2**17
# Where a mask may let tokens attend to later ones: the argument of `bidirectional_attention`.
_BIDIRECTIONAL = ContextVar("bidirectional", default="")
# What runs packed attention for tensors on the host: the argument of `packed_attention_by`.
_FOR_HOST_TENSORS = ContextVar[Callable[..., torch.Tensor] | None]("for_host_tensors", default=None)
# Stands for a mask function that is causal, but bidirectional within each image.
_WITHIN_IMAGES = "images"

type _MaskFunction = Callable[..., Any]


def register() -> str:
    """Return the `attn_implementation` under which Transformers now finds us."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _Mask)
    return NAME


@contextmanager
def bidirectional_attention(where: Literal["anywhere", "in images"]) -> Iterator[None]:
    """Within this, a mask may let tokens attend to later ones."""
    token = _BIDIRECTIONAL.set(where)
    try:
        yield
    finally:
        _BIDIRECTIONAL.reset(token)


def bidirectional_tokens(masks: Any) -> list[torch.Tensor]:
    """For each mask in which some runs of tokens attend both ways, which tokens those are."""
    terms = (term for mask in tree_leaves(masks) if isinstance(mask, _Mask) for term in _terms(mask.function))
    block_ids = (ids for term in terms for ids in _split_blockwise(term)[1])
    return [ids >= 0 for ids in block_ids if (ids >= 0).any()]


def longest_span(masks: Any) -> int | None:
    """How many tokens may attend both ways, if a mask lets them see past its window, which the kernel does not."""
    terms = (term for mask in tree_leaves(masks) if isinstance(mask, _Mask) for term in _terms(mask.function))
    bases = (base for base, block_ids in map(_split_blockwise, terms) if block_ids)
    return min(filter(None, map(_causal_window, bases)), default=None)


def _causal_window(function: _MaskFunction) -> int | None:
    """The window, if `function` is the mask of causal attention within one."""
    others = [term for term in _terms(function) if term is not masking_utils.causal_mask_function]
    if len(others) != 1 or len(_terms(function)) != 2:
        return None
    return _closure_variables(others[0], masking_utils.sliding_window_overlay(1)).get("sliding_window")


@contextmanager
def packed_attention_by(run: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Within this, packed attention outside a trace calls `run` with its name, scale, [q, k, v] and sequence starts."""
    token = _FOR_HOST_TENSORS.set(run)
    try:
        yield
    finally:
        _FOR_HOST_TENSORS.reset(token)


def register_packed(kernel: Callable[..., Any], mesh: Mesh) -> str:
    """Register bidirectional attention over packed sequences, for a vision encoder, and return its name.

    The encoder tells an attention where its windows begin only if that is named as FlashAttention.
    """

    def attend(
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        *,
        scaling: float,
        cu_seq_lens_q: torch.Tensor | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        others["attention_mask"] = attention_mask
        _refuse_unknown({each: x for each, x in others.items() if not _OF_THE_GRID.fullmatch(each)})
        if others.get("is_causal", getattr(module, "is_causal", None)) is not False:
            raise UnsupportedError("A vision tower's attention is causal")
        if (for_host_tensors := _FOR_HOST_TENSORS.get()) and not isinstance(query, TracedTensor):
            return for_host_tensors(name, float(scaling), [query, key, value], cu_seq_lens_q), None
        if cu_seq_lens_q is None or query.shape[0] != 1:
            raise UnsupportedError("A vision tower's attention takes a batch")
        heads_divide = key.shape[1] % mesh.axis_sizes[-1] == 0
        by_heads = PartitionSpec(None, mesh.axis_names[-1] if heads_divide else None)
        attention_config = AttentionConfig(float(scaling), right_window=UNLIMITED_WINDOW)
        run: Callable[..., jax.Array] = jax.shard_map(
            partial(packed_attention, kernel, attention_config),
            mesh=mesh,
            in_specs=(by_heads, by_heads, by_heads, PartitionSpec()),
            out_specs=by_heads,
            check_vma=False,
        )
        q, k, v = (value_of(x)[0].swapaxes(0, 1) for x in (query, key, value))
        out = run(q, k, v, value_of(cu_seq_lens_q))
        return traced(out[None], query.dtype), None

    mesh_name = "_".join(str(x) for x in (*mesh.axis_sizes, *mesh.device_ids.flat))
    name = f"{NAME}_flash_{kernel.__module__}_{mesh_name}"
    AttentionInterface.register(name, attend)
    return name


class _Mask(StandIn):
    """A stand-in for a mask tensor, which keeps the function that Transformers would have built it from.

    It is read only by a layer that attends with it: models also make unused ones.
    """

    def __init__(self, mask_function: _MaskFunction, config: Any = None, **_: Any) -> None:
        self.function = mask_function
        self._top_k = getattr(config, "index_topk", None)

    def __getitem__(self, index: Any) -> StandIn:
        """All of it, or for an indexer, all but its axis of heads."""
        parts = index if isinstance(index, tuple) else (index,)
        cuts = {axis: part for axis, part in enumerate(parts) if part not in (slice(None), slice(0, None))}
        if not cuts:
            return self
        if cuts != {1: 0} or not self._top_k:
            return self.refuse()
        self.check_is_causal()
        return IndexerMask(self._top_k)

    def check_is_causal(self) -> None:
        if any(self.limits().values()):
            raise UnsupportedError("Sparse attention was given a mask that is not simply causal")

    def limits(self) -> dict[str, Any]:
        """The mask as arguments of `AttentionConfig`: its window, chunk and right window.

        Transformers builds masks from a few closures, so their code says exactly what a mask is.
        """
        causal = masking_utils.causal_mask_function
        allowed = _BIDIRECTIONAL.get()
        terms = _terms(self.function)
        windows: list[int] = []
        chunks: set[int] = set()
        others: list[_MaskFunction | str] = []
        right_window = UNLIMITED_WINDOW
        for term in terms:
            base, block_ids = _split_blockwise(term)
            two_sided = _closure_variables(term, masking_utils.sliding_window_bidirectional_overlay(1))
            sliding = _closure_variables(term, masking_utils.sliding_window_overlay(1))
            if block_ids and base is causal and allowed == "in images":
                others.append(_WITHIN_IMAGES)
            elif block_ids and allowed == "in images" and (window := _causal_window(base)):  # see `longest_span`
                others.append(_WITHIN_IMAGES)
                windows.append(window)
            elif block_ids and all(_all_equal(ids, -1) for ids in block_ids):  # there are no images
                without_blocks = [base if each is term else each for each in terms]
                return _Mask(masking_utils.and_masks(*without_blocks)).limits()
            elif two_sided:
                right_window = min(right_window, two_sided["sliding_window"])
                windows.append(right_window + 1)
            elif sliding:
                windows.append(sliding["sliding_window"])
            elif (chunk := _chunk_size(term)) is not None:
                chunks.add(chunk)
            else:
                others.append(term)

        bidirectional = {"anywhere": masking_utils.bidirectional_mask_function, "in images": _WITHIN_IMAGES}
        recognized = set(others) in ({causal}, {bidirectional.get(allowed)})
        if not recognized and allowed == "anywhere" and (band := _probe_band(self.function)):
            return band
        if not recognized or len(chunks) > 1:
            names = ", ".join(getattr(term, "__qualname__", repr(term)).split(".")[0] for term in others)
            raise UnsupportedError(f"The attention mask ({names}) is not causal, within a window or a chunk")
        if min(windows, default=1) < 1:
            raise UnsupportedError(f"A sliding window of {min(windows)} leaves nothing to attend to")
        return {
            "window": min(windows, default=None),
            "chunk": min(chunks, default=None),
            "right_window": 0 if causal in others else right_window,
        }


class _PreparedMask(_Mask, BlockMask):  # type: ignore[misc]
    """A `_Mask` that Transformers' functions return as it is, as they do any `BlockMask` with four axes."""

    shape: Any = (None,) * 4


def keep_mask(_: torch.nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A pre-hook for a language model whose caller has made its mask, and which would try to make one from that."""
    mask = given.get("attention_mask")
    if type(mask) is _Mask:
        prepared = _PreparedMask(mask.function)
        vars(prepared).update(vars(mask))
        given = given | {"attention_mask": prepared}
    return args, given


def _probe_band(function: _MaskFunction) -> dict[str, int] | None:
    """The limits of a mask function that a model wrote itself, if each query tried sees the same band around itself."""
    with _disable_current_modes():
        zero = torch.tensor(0)
        offsets = torch.arange(-_PROBED_DISTANCE, _PROBED_DISTANCE + 1)
        queries = torch.tensor([0, 1, 777, _PROBED_DISTANCE, 3 * _PROBED_DISTANCE + 5])[:, None]
        keys = queries + offsets
        visible = function(zero, zero, queries, keys.clamp(min=0)).expand(keys.shape)
        low, high = (int(x) for x in offsets[visible[-1] | (offsets == 0)].aminmax())
        in_band = (offsets >= low) & (offsets <= high)
        if not ((visible == in_band) | (keys < 0)).all():
            return None
    return {
        "window": UNLIMITED_WINDOW if low == -_PROBED_DISTANCE else 1 - low,
        "right_window": UNLIMITED_WINDOW if high == _PROBED_DISTANCE else high,
    }


def _closure_variables(function: _MaskFunction, like: _MaskFunction) -> Mapping[str, Any]:
    """The variables of `function`, if it is a closure with the code of `like`. If not, it is empty."""
    if getattr(function, "__code__", None) is not like.__code__:
        return {}
    return inspect.getclosurevars(function).nonlocals


def _chunk_size(function: _MaskFunction) -> int | None:
    """The chunk's size, if `function` is the mask of chunked attention without left padding."""
    chunked = _closure_variables(function, masking_utils.chunked_overlay(1, torch.empty(0)))
    return chunked["chunk_size"] if chunked and _all_equal(chunked["left_padding"], 0) else None


def _all_equal(tensor: torch.Tensor, value: int) -> bool:
    return bool((tensor == value).all())


def _terms(function: _MaskFunction) -> list[_MaskFunction]:
    """The mask functions that `function` is the conjunction of."""
    conjunction = _closure_variables(function, masking_utils.and_masks())
    if not conjunction:
        return [function]
    return [term for part in conjunction["mask_functions"] for term in _terms(part)]


def _split_blockwise(function: _MaskFunction) -> tuple[_MaskFunction, list[torch.Tensor]]:
    """Split a mask of the form "`base`, or in the same block of tokens" into `base` and the tokens' block ids.

    A mask of any other form has no ids.
    """
    disjunction = _closure_variables(function, masking_utils.or_masks())
    base, *rest = disjunction.get("mask_functions", [function])
    overlays = [_closure_variables(part, masking_utils.blockwise_overlay(torch.empty(0))) for part in rest]
    block_ids = [overlay["block_sequence_ids"] for overlay in overlays] if all(overlays) else []
    return base, block_ids


def _refuse_unknown(given: dict[str, Any]) -> None:
    """Raise if attention was given an argument that would change eager PyTorch's result."""
    given["dropout"] = given.get("dropout") or None
    unknown = [name for name, x in given.items() if x is not None and x is not False and name not in _WITHOUT_EFFECT]
    if unknown:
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
    indices: Any = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The `AttentionInterface` function, which puts the attention primitive in the trace.

    `s_aux` holds sinks, and `indices` the keys that an indexer chose.
    """
    _refuse_unknown(others | {"dropout": dropout})
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("Attention was given no causal mask, or one that the model computed itself")
    if query.shape[0] != 1 or key.shape[2] != query.shape[2]:
        raise UnsupportedError("Attention was given keys that are not the tokens' own")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    attention_config = AttentionConfig(scale, soft_cap=softcap, **attention_mask.limits())
    q, k, v = (value_of(tensor).squeeze(0).swapaxes(0, 1) for tensor in (query, key, value))
    sinks = None if s_aux is None else value_of(s_aux)
    attend = partial(attention, sinks=sinks)
    if indices is not None:
        if not isinstance(indices, ChosenKeys):
            raise UnsupportedError("Attention was given indices that are not an indexer's top-k under the causal mask")
        attention_mask.check_is_causal()
        attend = partial(sparse_attention, chosen=indices.positions, sinks=sinks)
    out = attend_to_latents(attend, q, key, value, attention_config)
    if out is None:
        out = attend(q, k, v, attention_config)
    return traced(out[None], query.dtype), None
