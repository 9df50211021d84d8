"""Latent attention, with the cache kept compressed.

Transformers expands each token's latent vector to keys and values for all heads. Both are linear in it, so the
expansion can move to the queries and to the result, and all heads attend to the latent vector itself.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import jax.numpy as jnp
import torch
from jax import Array

from ...blame import delegates
from ...compiler.primitives import attention
from ...kernels.arrays import LANES, precision_for
from ...kernels.attention.paged import AttentionConfig
from ..dispatch import value_of

_LAST = ContextVar[Any]("expansion", default=None)


@contextmanager
def watching_expansions(root: torch.nn.Module) -> Iterator[None]:
    """Only the modules whose `expand_kv` is the very code that `attend_to_latents` undoes."""

    @delegates
    def expand(module: Any, *latents: torch.Tensor) -> Any:
        expanded = type(module).expand_kv(module, *latents)
        _LAST.set((module, [*map(value_of, latents)], [*map(value_of, expanded)]))
        return expanded

    with ExitStack() as stack:
        stack.callback(_LAST.set, None)
        for module in root.modules():
            if hasattr(module, "expand_kv") and _expands_as_usual(module):
                stack.enter_context(mock.patch.object(module, "expand_kv", partial(expand, module)))
        yield


def _expands_as_usual(module: Any) -> bool:
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as usual

    ours, theirs = module.expand_kv.__code__, usual.DeepseekV3Attention.expand_kv.__code__
    same = (ours.co_code, ours.co_names, ours.co_consts[1:]) == (theirs.co_code, theirs.co_names, theirs.co_consts[1:])
    return same and type(module.kv_b_proj) is torch.nn.Linear and module.kv_b_proj.bias is None


def attend_to_latents(
    q: Array, key: torch.Tensor, value: torch.Tensor, attention_config: AttentionConfig, sinks: Any
) -> Array | None:
    """None unless `key` and `value` are just as the last expansion made them. `q` is `[tokens, heads, size]`."""
    if not _LAST.get() or any(x is not value_of(y) for x, y in zip(_LAST.get()[2], (key, value), strict=True)):
        return None
    module, latents, _ = _LAST.get()
    latent, rotary = (x.reshape(len(q), 1, -1) for x in latents)
    weight, plain = value_of(module.kv_b_proj.weight).reshape(q.shape[1], -1, latent.shape[2]), module.qk_nope_head_dim
    einsum = partial(jnp.einsum, precision=precision_for(q.dtype))

    def row(rotary: Array, latent: Array) -> Array:
        """The latent vector has the last lanes, where the kernel looks for a value."""
        return jnp.pad(
            jnp.concatenate([rotary, latent], 2), [(0, 0), (0, 0), (-(rotary.shape[2] + latent.shape[2]) % LANES, 0)]
        )

    q = row(q[..., plain:], einsum("thd,hdr->thr", q[..., :plain], weight[:, :plain]))
    mixed = attention(q, row(rotary, latent), latent, replace(attention_config, latent=True), sinks=sinks)
    return einsum("thr,hdr->thd", mixed, weight[:, plain:])
