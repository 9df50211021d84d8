"""Causal attention as one primitive. A trace records it, and the runtime supplies the cache and the kernel."""

from typing import Any

from jax import Array
from jax.extend import core

from ..kernels.paged import Scoring

attention_p = core.Primitive("attention")


@attention_p.def_abstract_eval
def _(q: Any, k: Any, v: Any, *sinks: Any, scoring: Scoring) -> Any:
    return q.update(shape=(*q.shape[:2], v.shape[2]))


def attention(q: Array, k: Array, v: Array, sinks: Array | None, scoring: Scoring) -> Array:
    """The operands are shaped as for `ragged_paged_attention`."""
    return attention_p.bind(q, k, v, *([] if sinks is None else [sinks]), scoring=scoring)
