"""The attention back end of vLLM's layers. In a trace it records our `attention` primitive."""

from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from ...compiler.primitives import attention
from ...errors import UnsupportedError
from ...kernels.attention.paged import AttentionConfig
from ...ops.dispatch import is_tracing, traced, value_of


class BridgeAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["BridgeAttentionImpl"]:
        return BridgeAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        raise UnsupportedError("It wraps attention in a back end of its own")


class BridgeAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        others["another layer's cache"] = kv_sharing_target_layer_name
        others["no causal mask"] = None if attn_type == AttentionType.DECODER else attn_type
        if unknown := [name for name, given in others.items() if given is not None]:
            raise UnsupportedError(f"Its attention has {', '.join(unknown)}, which the kernel does not apply")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.attention_config, self.sinks = (
            AttentionConfig(float(scale), sliding_window, logits_soft_cap or None),
            sinks,
        )
        self.slopes: Any = None if alibi_slopes is None else np.array(alibi_slopes, np.float32)

    def forward(  # type: ignore[override]
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: Any,
        attn_metadata: Any,
        output: torch.Tensor,
        **_: None,
    ) -> torch.Tensor:
        if not is_tracing():
            return output.copy_(self._eager(query, key, value))
        sinks = None if self.sinks is None else value_of(self.sinks)
        q, k, v = map(value_of, (query, key, value))
        return output.copy_(
            traced(attention(q, k, v, self.attention_config, sinks=sinks, slopes=self.slopes), query.dtype)
        )

    def _eager(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """What the primitive computes for one whole sequence. Each operand is `[tokens, heads, size]`."""
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
        scores = torch.einsum("qhd,khd->hqk", query, key) * self.attention_config.scale
        if cap := self.attention_config.soft_cap:
            scores = cap * torch.tanh(scores / cap)
        if self.slopes is not None:
            scores -= torch.from_numpy(self.slopes)[:, None, None] * distance
        scores.masked_fill_((distance < 0) | (distance >= (self.attention_config.window or len(query))), -torch.inf)
        total = scores.logsumexp(2, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), value)
