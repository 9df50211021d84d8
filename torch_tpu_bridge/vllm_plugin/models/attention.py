"""The attention back end of vLLM's layers. In a trace it records our `attention` primitive."""

from typing import Any, NoReturn

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionLayer, AttentionType

from ...compiler.primitives import attention
from ...errors import UnsupportedError
from ...kernels.attention.paged import AttentionConfig
from ...ops.dispatch import is_tracing, traced, value_of


class BridgeAttentionBackend(AttentionBackend):
    """The back end that the platform gives each of vLLM's `Attention` layers. It names `BridgeAttentionImpl`."""

    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["BridgeAttentionImpl"]:
        return BridgeAttentionImpl

    @staticmethod
    def get_builder_cls() -> NoReturn:
        raise UnsupportedError("It wraps attention in a back end of its own")


class BridgeAttentionImpl(AttentionImpl):
    """One layer's causal attention: our primitive in a trace, and a PyTorch reference implementation outside one."""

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
        **others: object,
    ) -> None:
        others["another layer's cache"] = kv_sharing_target_layer_name
        others["no causal mask"] = None if attn_type == AttentionType.DECODER else attn_type
        unknown = [name for name, given in others.items() if given is not None]
        if unknown:
            raise UnsupportedError(f"Its attention has {', '.join(unknown)}, which the kernel does not apply")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.attention_config = AttentionConfig(float(scale), sliding_window, logits_soft_cap or None)
        self.sinks = sinks
        self.slopes: Any = None if alibi_slopes is None else np.array(alibi_slopes, np.float32)

    def forward(  # type: ignore[override]
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: object,
        output: torch.Tensor,
        **_: None,
    ) -> torch.Tensor:
        """Fill `output`. vLLM's `kv_cache` and `attn_metadata` are empty, since the compiler adds our own."""
        if not is_tracing():
            return output.copy_(self._eager(query, key, value))
        sinks = None if self.sinks is None else value_of(self.sinks)
        q, k, v = map(value_of, (query, key, value))
        result = attention(q, k, v, self.attention_config, sinks=sinks, slopes=self.slopes)
        return output.copy_(traced(result, query.dtype))

    def _eager(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """What the primitive computes for one sequence with no KV cache. Each operand is `[tokens, heads, size]`."""
        config = self.attention_config
        tokens, heads, _ = query.shape
        key = key.repeat_interleave(heads // key.shape[1], 1)
        value = value.repeat_interleave(heads // value.shape[1], 1)
        distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
        scores = torch.einsum("qhd,khd->hqk", query, key) * config.scale
        if config.soft_cap:
            scores = config.soft_cap * torch.tanh(scores / config.soft_cap)
        if self.slopes is not None:
            scores -= torch.from_numpy(self.slopes)[:, None, None] * distance
        window = config.window or tokens
        scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        log_normalizer = scores.logsumexp(2, keepdim=True)
        if self.sinks is not None:
            log_normalizer = log_normalizer.logaddexp(self.sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - log_normalizer).exp(), value)
