"""Rewrites of the operators that only autograd calls, where PyTorch has no decomposition for them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from ..errors import UnsupportedError
from .lowerings import LoweringTable, aten
from .lowerings.layers import convolve
from .tensor import traced, value_of
from .vjp import pull_back

BACKWARD = LoweringTable()

BACKWARD(aten.hardshrink_backward.default, aten.softshrink_backward.default)(
    lambda grad, x, threshold: grad.masked_fill(x.abs() <= threshold, 0)
)


def _transposed(function: Callable[[Tensor], Tensor], shape: Sequence[int], grad: Tensor) -> Tensor:
    """The gradient of the input of a linear `function`, summed in at least float32."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    (result,) = pull_back(lambda x: [value_of(function(traced(x, wide)))], [torch.zeros(shape, dtype=wide)], [grad])
    assert result is not None
    return result.to(grad.dtype)


def _linear_backward(forward: Any, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _transposed(lambda x: forward(x, *options), x.shape, grad)


def _adaptive_backward(forward: Any, rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _transposed(lambda x: forward(x, grad.shape[-rank:]), x.shape, grad)


def _resize_backward(forward: Any, grad: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any) -> Tensor:
    return _transposed(lambda x: forward(x, size, *options), shape, grad)


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    """The gradient of a max pool. The last of the options says which entry each window took."""
    zeros = grad.new_zeros(x.shape).flatten(-rank)
    return zeros.scatter_add(-1, options[-1].flatten(-rank), grad.flatten(-rank)).view(x.shape)


def _register(names: str, rule: Callable[..., Tensor], *arguments: Any) -> None:
    for name in names.split():
        BACKWARD(getattr(aten, f"{name}_backward").default)(partial(rule, getattr(aten, name).default, *arguments))


_register("avg_pool2d avg_pool3d replication_pad1d replication_pad2d replication_pad3d", _linear_backward)
_register("_adaptive_avg_pool2d", _adaptive_backward, 2)
_register("_adaptive_avg_pool3d", _adaptive_backward, 3)
_register("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _resize_backward)
_register("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _resize_backward)
_register("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d", _resize_backward)
_register("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _resize_backward)
BACKWARD(aten.max_pool2d_with_indices_backward.default, aten.adaptive_max_pool2d_backward.default)(
    partial(_max_pool_backward, 2)
)
BACKWARD(aten.max_pool3d_with_indices_backward.default, aten.adaptive_max_pool3d_backward.default)(
    partial(_max_pool_backward, 3)
)


@BACKWARD(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> tuple[Tensor | None, ...]:
    *options, wanted = rest
    with jax.default_matmul_precision("default" if x.itemsize < 4 else "highest"):
        gradients = pull_back(lambda x, weight: [convolve(x, weight, options)], [x, weight], [grad])
    gradients.append(grad.sum([0, *range(2, grad.ndim)]))
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))


@BACKWARD(aten.grid_sampler_2d_backward.default)
def _grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> Any:
    """The gradients of `grid_sample`.

    Where a coordinate is clamped or reflected, JAX's subgradient for the grid is not PyTorch's.
    """
    if wanted[1] and padding:
        return NotImplemented

    def sample(x_array: Array, grid_array: Array) -> list[Array]:
        tensors = traced(x_array, x.dtype), traced(grid_array, grid.dtype)
        return [value_of(aten.grid_sampler_2d(*tensors, mode, padding, corners))]

    return tuple(pull_back(sample, [x, grid], [grad]))


@BACKWARD(aten.masked_scatter_backward.default)
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of `masked_scatter`'s source.

    The nth entry of the source went to the nth true entry of the mask. The rest go to a spare place.
    """
    size = math.prod(shape)
    flags = mask.expand(grad.shape).flatten()
    places = torch.where(flags, flags.cumsum(0) - 1, size)
    return grad.new_zeros(size + 1).index_put((places,), grad.flatten())[:size].reshape(shape)


@BACKWARD(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.ndim) if axis != dim]
    products = grad.to(norms.dtype) * v
    along = (products.sum(others, keepdim=True) if others else products) / norms
    return (g / norms * (grad - v * along / norms)).to(v.dtype), along.to(g.dtype)


@BACKWARD(aten._cdist_backward.default)
def _cdist_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Any:
    if not 1 <= p < math.inf:
        return NotImplemented
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    scales = (grad / distances ** (p - 1)).masked_fill(distances == 0, 0)
    return (differences.sign() * differences.abs() ** (p - 1) * scales[..., None]).sum(-2)


@BACKWARD(aten._sparse_coo_tensor_with_dims_and_tensors, aten.embedding_sparse_backward)
def _refuse_sparse(*_: Any, **__: Any) -> None:
    raise UnsupportedError("Sparse tensors, such as the gradients that sparse=True asks for, are not supported")


def _scores(q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = torch.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), scores, -math.inf)
    return scores


def _for_each_query_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Queries, keys and values in at least float32, with each KV head repeated for its group."""
    wide = torch.promote_types(q.dtype, torch.float32)
    return [x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]


@BACKWARD(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """What autograd makes of `scaled_dot_product_attention`. It keeps a number for each query, and not its scores."""
    if dropout_p:
        return NotImplemented
    queries, keys, values = _for_each_query_head(q, k, v)
    scores = _scores(queries, keys, is_causal, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
    largest = scores.amax(-1, keepdim=True)
    is_blank = largest == -math.inf  # a row that may attend to nothing gives zeros
    largest = largest.masked_fill(is_blank, 0)
    weights = (scores - largest).exp()
    totals = weights.sum(-1, keepdim=True).masked_fill(is_blank, 1)
    return torch.empty_like(q).copy_(weights @ values / totals), (largest + totals.log()).squeeze(-1)


@BACKWARD(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _flash_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    queries, keys, values = _for_each_query_head(q, k, v)
    grad = grad.to(queries.dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    weights = (_scores(queries, keys, is_causal, attn_mask, scale) - logsumexp[..., None]).exp()
    score_gradients = weights * (grad @ values.mT - (grad * out).sum(-1, keepdim=True)) * scale
    gradients = score_gradients @ keys, score_gradients.mT @ queries, weights.mT @ grad
    pairs = zip(gradients, (q, k, v), strict=True)
    return tuple(gradient.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype) for gradient, x in pairs)
