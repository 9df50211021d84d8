"""The arguments that an override's `__call__` is given beside its token ids."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int32

from ..compiler.primitives import attention
from ..kernels.attention.paged import AttentionConfig


class AttentionMetadata(NamedTuple):
    """Per-token metadata of a step.

    A token's horizon is its sequence's length when Transformers' `generate` would come to that token.
    """

    positions: Int32[Array, " tokens"]
    horizons: Int32[Array, " tokens"]


class KVCaches:
    """An override's handle on the paged KV cache. Each call of `attend` has a layer of the cache to itself."""

    def attend(
        self,
        q: Float[Array, "tokens heads key_size"],
        k: Float[Array, "tokens kv_heads key_size"],
        v: Float[Array, "tokens kv_heads value_size"],
        *,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Float[Array, "tokens heads value_size"]:
        """Store `k` and `v`, and attend causally within each sequence. A `window` counts the query's own token."""
        if not _shapes_agree(q, k, v):
            raise ValueError(f"Queries {q.shape}, keys {k.shape} and values {v.shape} must be [tokens, heads, size]")
        if window is not None and window < 1:
            raise ValueError(f"A sliding window of {window} leaves nothing to attend to")
        scale = q.shape[2] ** -0.5 if scale is None else float(scale)
        attention_config = AttentionConfig(scale, window, soft_cap)
        return attention(q.astype(v.dtype), k.astype(v.dtype), v, attention_config, sinks=sinks)


def _shapes_agree(q: Array, k: Array, v: Array) -> bool:
    if {q.ndim, k.ndim, v.ndim} != {3}:
        return False
    return q.shape[1] % k.shape[1] == 0 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2]
