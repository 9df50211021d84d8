"""Operations that a trace records whole, since the passes could not see through their implementations."""

from typing import Any

import jax
from jax import Array
from jax.extend import core

from ..kernels.attention.paged import AttentionConfig

attention_p = core.Primitive("attention")
grouped_matmul_p = core.Primitive("grouped_matmul")
refusal_p = core.Primitive("refusal")


def attention(q: Array, k: Array, v: Array, attention_config: AttentionConfig, **per_head: Array | None) -> Array:
    """As `ragged_paged_attention`, for which the runtime supplies the cache. `per_head` are its sinks or slopes."""
    given = {name: array for name, array in per_head.items() if array is not None}
    return attention_p.bind(q, k, v, *given.values(), attention_config=attention_config, per_head=tuple(given))


def grouped_matmul(x: Array, weights: Array, experts: Array, gates: Array | None, transposed: bool) -> Array:
    """As the kernel of the same name."""
    return grouped_matmul_p.bind(x, weights, experts, *([] if gates is None else [gates]), transposed=transposed)


def refusal(operands: list[Any], shape: tuple[int, ...], dtype: Any, reason: str) -> Array:
    """Stands for a value that cannot be computed. That is an error only if a result depends on it."""
    return refusal_p.bind(*operands, shape=shape, dtype=dtype, reason=reason)


@refusal_p.def_abstract_eval
def _refusal_result(*_: Any, shape: tuple[int, ...], dtype: Any, reason: str) -> Any:
    return jax.core.ShapedArray(shape, dtype)


@attention_p.def_abstract_eval
def _attention_result(
    q: Any, k: Any, v: Any, *others: Any, attention_config: AttentionConfig, per_head: tuple[str, ...]
) -> Any:
    return q.update(shape=(*q.shape[:2], v.shape[2]))


@grouped_matmul_p.def_abstract_eval
def _grouped_matmul_result(x: Any, weights: Any, experts: Any, *gates: Any, transposed: bool) -> Any:
    return x.update(shape=(*x.shape[: 1 if gates else 2], weights.shape[2 if transposed else 1]))
