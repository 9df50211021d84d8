"""Rewrites: operators that we define by others, where PyTorch has no such definition or its own reads values.

A rewrite gets tensors. It returns `NotImplemented` to leave the operator to the next in line.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from ..compiler.primitives import grouped_matmul
from ..errors import UnsupportedError
from ..kernels.arrays import precision_for
from .apply import as_strided
from .backward import BACKWARD
from .hooks.rnn import RECURRENT
from .lowerings import LoweringTable, aten
from .random import DRAWS, RANDOM
from .tensor import jax_dtype, on_host, traced, value_of

_rewrites = LoweringTable(RECURRENT | BACKWARD | RANDOM)
rewrite = _rewrites.find

_rewrites(aten.as_strided.default)(as_strided)
_rewrites(aten._reshape_alias.default)(lambda x, size, stride: x.view(size))
_rewrites(aten.detach_.default)(lambda x: x)
_rewrites(aten._nested_tensor_from_mask_left_aligned)(lambda x, mask: False)
_rewrites(aten._assert_tensor_metadata, aten._linalg_check_errors)(lambda *_, **__: None)
_rewrites(aten.take.default)(lambda x, index: aten.index(x.flatten(), [index]))
_rewrites(aten._unsafe_index.Tensor)(aten.index.Tensor)
_rewrites(aten._unsafe_index_put.default)(aten.index_put.default)
_rewrites(aten._index_put_impl_.default)(lambda *args: aten.index_put_(*args[:4]))
_rewrites(aten.bucketize.Tensor, aten.bucketize.Scalar)(
    lambda x, edges, **options: torch.searchsorted(edges, x, **options)
)


@_rewrites(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@_rewrites(aten.native_dropout.default)
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(x, 1 - p).bool()
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@_rewrites(aten.addbmm.default)
def _addbmm(x: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """`aten.addbmm` as one matmul, which contracts the batch axis too."""
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **options)


@_rewrites(aten._assert_async, aten._assert_scalar)
def _assert(condition: Tensor | bool, message: str = "An assertion on a tensor failed") -> None:
    """A compiled program cannot raise, so only what is known while tracing is checked."""
    if not _holds(condition, torch.all, unknown=True):
        raise RuntimeError(message)


def _holds(condition: Tensor | bool, reduce: Callable[[Tensor], Tensor], unknown: bool) -> bool:
    """The reduced condition if it is a constant, and otherwise `unknown`."""
    known = on_host(reduce(condition)) if torch.is_tensor(condition) else condition
    with _disable_current_modes():
        return unknown if known is None else bool(known)


_rewrites(aten._is_all_true)(lambda x: torch.tensor(_holds(x, torch.all, unknown=True)))
_rewrites(aten._is_any_true)(lambda x: torch.tensor(_holds(x, torch.any, unknown=False)))


@_rewrites(aten.index.Tensor)
def _index_by_known_masks(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Replace boolean masks that are constants by the indices of their true entries."""
    masks = [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]
    if not masks or any(on_host(mask) is None for mask in masks):
        return NotImplemented
    integer_indices: list[Tensor | None] = []
    for index in indices:
        if index is None or all(index is not mask for mask in masks):
            integer_indices.append(index)
            continue
        axis = len(integer_indices)
        if index.ndim == 0:
            x = x.unsqueeze(axis)
            index = index[None]
        if index.shape != x.shape[axis : axis + index.ndim]:
            raise IndexError(f"A mask of shape {tuple(index.shape)} does not match a tensor of shape {tuple(x.shape)}")
        integer_indices += index.nonzero().unbind(1)
    return aten.index.Tensor(x, integer_indices)


@_rewrites(aten.tensor_split.tensor_indices_or_sections)
def _tensor_split(x: Tensor, indices: Tensor, dim: int = 0) -> Sequence[Tensor]:
    return x.tensor_split(indices.clone().tolist(), dim)


@_rewrites(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(repeats.dtype)


@_rewrites(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    index = index.long().reshape([-1 if axis == dim % x.ndim else 1 for axis in range(source.ndim)])
    return x.scatter_reduce(dim, index.expand_as(source), source, reduce, include_self=include_self)


@_rewrites(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def _ranked(x: Tensor, dim: int, keepdim: bool, rank: Tensor) -> tuple[Tensor, ...]:
    """The value and the index of the entry that has `rank` in a stable sort."""
    parts = (part.gather(dim, rank) for part in x.sort(dim=dim, stable=True))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


@_rewrites(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    if not 0 < k <= (x.shape[dim] if x.ndim else 1):
        raise RuntimeError(f"kthvalue: {k} is out of range")
    rank = torch.full_like(x.sum(dim, True), k - 1, dtype=torch.int64)
    return _ranked(x, dim, keepdim, rank)


@_rewrites(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    not_nan = (x == x).sum(dim, True)
    return _ranked(x, dim, keepdim, (not_nan - 1).clamp(min=0) // 2)


@_rewrites(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The median. NaN sorts last, and the first NaN is the median."""
    not_nan = (x == x).sum(dim, True)
    has_nan = (x != x).any(dim, True).bool()
    return _ranked(x, dim, keepdim, torch.where(has_nan, not_nan, (not_nan - 1) // 2))


_rewrites(aten.median.default)(lambda x: _median(x.flatten(), 0)[0] if x.numel() else NotImplemented)
_rewrites(aten.nanmedian.default)(lambda x: _nanmedian(x.flatten(), 0)[0] if x.numel() else NotImplemented)


@_rewrites(aten.linspace.default, aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _linspace_of_integers(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Which way each entry is rounded depends on the last bit of a float64, so only PyTorch's own kernel can say."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    numbers: Any = [x.item() if torch.is_tensor(x) else x for x in args]
    with _disable_current_modes():
        real = torch.linspace(*numbers, dtype=dtype)
    return real.clone()


def _loss_in_float32(op: OpOverload, x: Tensor, target: Tensor, weight: Tensor | None, *options: int) -> Any:
    if x.itemsize >= 4:
        return NotImplemented
    results = op(x.float(), target, None if weight is None else weight.float(), *options)
    return tuple(result.to(x.dtype) for result in results)


_rewrites(aten.nll_loss_forward.default)(partial(_loss_in_float32, aten.nll_loss_forward.default))
_rewrites(aten.nll_loss2d_forward.default)(partial(_loss_in_float32, aten.nll_loss2d_forward.default))


@_rewrites(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low == high or x.itemsize < 4:
        return NotImplemented
    x = x.flatten()
    bin_ids = ((x - low) * bins).div(high - low, rounding_mode="trunc").long().clamp(0, bins - 1)
    counts = torch.zeros(bins, dtype=torch.int64)
    in_range = (x >= low) & (x <= high)
    return counts.index_add(0, bin_ids, in_range.long()).to(x.dtype)


@_rewrites(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@_rewrites(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@_rewrites(aten.rrelu_with_noise.default)
def _rrelu(x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    return NotImplemented if training else F.leaky_relu(x, (lower + upper) / 2)


@_rewrites(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor | None, ...]:
    """The pooled embeddings. The other results serve only the backward pass. Padding goes to a spare bag."""
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(offsets.long(), torch.arange(len(ids)), right=True) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(ids == padding_idx % len(table), count)
    rows = F.embedding(ids, table).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights[:, None]
    out = rows.new_zeros(count + 1, table.shape[1])
    reduction = ("sum", "mean", "amax")[mode]
    out = out.scatter_reduce(0, bags[:, None].expand_as(rows), rows, reduction, include_self=False)
    return out[:count].to(table.dtype), None, None, None


@_rewrites(aten._grouped_mm.default)
def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor | None = None, *others: Any) -> Any:
    """A grouped matmul. The rows of `x` lie in groups, one for each matrix, which stop at `ends`."""
    if x.ndim != 2 or ends is None or any(other is not None for other in others):
        return NotImplemented
    if weights.ndim == 2:
        return _matmul_for_each_group(x, weights, ends)
    groups = (torch.arange(len(x))[:, None] >= ends[:-1]).sum(1, True).int()
    out = grouped_matmul(value_of(x[:, None]), value_of(weights), value_of(groups), None, True)
    return traced(out, x.dtype)[:, 0]


def _matmul_for_each_group(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """Here the groups divide the contracted axis. This is the gradient of a grouped matmul's weights."""
    sizes = jnp.diff(value_of(ends), prepend=0).astype(jnp.int32)
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    precision = precision_for(jax_dtype(x.dtype))
    return traced(lax.ragged_dot_general(value_of(x.T), value_of(y), sizes, numbers, precision), x.dtype)


@_rewrites(aten.scaled_dot_product_attention.default)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention written out, in at least float32."""
    if dropout_p > 0:
        raise UnsupportedError(f"scaled_dot_product_attention {DRAWS} for dropout. Call the module's eval()")
    if is_causal and mask is not None:
        raise RuntimeError("scaled_dot_product_attention was given both attn_mask and is_causal")
    fused = _is_fused(q, k, v, mask, is_causal, enable_gqa)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1] or 1)
    scores = q.to(wide) @ k.to(wide).mT * scale
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = torch.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), scores, -math.inf)
    weights = scores.softmax(-1)
    if mask is not None:  # a row that may attend to nothing gives zeros
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    out = (weights @ v.to(wide)).to(q.dtype)
    return torch.empty_like(q).copy_(out) if fused else out


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether the CPU would use its fused kernel, which lays the result out like the query. Models `view` that."""
    with _disable_current_modes():
        blanks = [x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in (q, k, v, mask)]
        choice = aten._fused_sdp_choice(*blanks, is_causal=is_causal, enable_gqa=enable_gqa)
    return choice == SDPBackend.FLASH_ATTENTION.value
