"""One decoder for the families that differ from Llama in a few switches. Its parts have the checkpoints' names."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from ..errors import UnsupportedError
from . import rotary
from .inputs import AttentionMetadata, KVCaches


class Family(NamedTuple):
    """A bias is a constant or the config's name for it. `windows` is "none", "all", or "listed" in `layer_types`."""

    architecture: str
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    windows: str = "none"
    head_norms: bool = False
    fused: bool = False
    partial_rotary: bool = False


FAMILIES = {
    "llama": Family("LlamaForCausalLM", "attention_bias", "attention_bias", "mlp_bias"),
    "mistral": Family("MistralForCausalLM", windows="all"),
    "phi3": Family("Phi3ForCausalLM", windows="all", fused=True, partial_rotary=True),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, windows="listed"),
    "qwen3": Family("Qwen3ForCausalLM", "attention_bias", "attention_bias", windows="listed", head_norms=True),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


class _Parts(NamedTuple):
    """Makes layers. Their first values are never used, and zeros are the quickest to trace."""

    config: Any
    family: Family
    rngs: nnx.Rngs

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def linear(self, inputs: int, outputs: int, bias: bool | str = False) -> nnx.Linear:
        use_bias = bool(getattr(self.config, bias) if isinstance(bias, str) else bias)
        return nnx.Linear(inputs, outputs, use_bias=use_bias, kernel_init=nnx.initializers.zeros, rngs=self.rngs)

    def norm(self, size: int | None = None) -> "_Norm":
        return _Norm(size or self.config.hidden_size, self.config.rms_norm_eps)


class _Norm(nnx.Module):
    """As PyTorch's models do, and unlike `nnx.RMSNorm`, it rounds before it scales."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.ones(size)), epsilon

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        return self.scale[...] * (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)).astype(
            x.dtype
        )


class _Branching(nnx.Module):
    """Begins with several projections of one input, which a checkpoint may hold as one."""

    def __init__(self, make: _Parts, fused_name: str, sizes: dict[str, int], bias: bool | str) -> None:
        self.bounds = tuple(pairwise(accumulate(sizes.values(), initial=0)))
        sizes = {fused_name: sum(sizes.values())} if make.family.fused else sizes
        self.names = tuple(sizes)
        for name, size in sizes.items():
            setattr(self, name, make.linear(make.config.hidden_size, size, bias))

    def project(self, x: Array) -> list[Array]:
        made = [getattr(self, name)(x) for name in self.names]
        return made if len(made) > 1 else [made[0][:, start:end] for start, end in self.bounds]


class _Attention(_Branching):
    def __init__(self, make: _Parts, window: int | None) -> None:
        config, size = make.config, make.head_size
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        super().__init__(make, "qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, make.family.qkv_bias)
        self.o_proj = make.linear(queries, config.hidden_size, make.family.out_bias)
        self.q_norm, self.k_norm = (make.norm(size) if make.family.head_norms else None for _ in range(2))
        self.head_size, self.window = size, window

    def __call__(self, kv_caches: KVCaches, x: Array, tables: rotary.Tables) -> Array:
        q, k, v = (each.reshape(len(x), -1, self.head_size) for each in self.project(x))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        out = kv_caches.attend(rotary.rotate(q, *tables), rotary.rotate(k, *tables), v, window=self.window)
        return self.o_proj(out.reshape(len(x), -1))


class _FeedForward(_Branching):
    def __init__(self, make: _Parts) -> None:
        config, size, bias = make.config, make.config.intermediate_size, make.family.mlp_bias
        super().__init__(make, "gate_up_proj", {"gate_proj": size, "up_proj": size}, bias)
        self.down_proj, self.activation = make.linear(size, config.hidden_size, bias), config.hidden_act

    def __call__(self, x: Array) -> Array:
        gate, up = self.project(x)
        return self.down_proj(_ACTIVATIONS[self.activation](gate.astype(jnp.float32)).astype(x.dtype) * up)


class _Layer(nnx.Module):
    def __init__(self, make: _Parts, window: int | None) -> None:
        self.input_layernorm, self.self_attn = make.norm(), _Attention(make, window)
        self.post_attention_layernorm, self.mlp = make.norm(), _FeedForward(make)

    def __call__(self, kv_caches: KVCaches, x: Array, tables: rotary.Tables) -> Array:
        x += self.self_attn(kv_caches, self.input_layernorm(x), tables)
        return x + self.mlp(self.post_attention_layernorm(x))


class _Body(nnx.Module):
    def __init__(self, make: _Parts) -> None:
        sizes = make.config.vocab_size, make.config.hidden_size
        self.embed_tokens = nnx.Embed(*sizes, embedding_init=nnx.initializers.zeros, rngs=make.rngs)
        self.layers = nnx.List([_Layer(make, window) for window in _windows(make.config, make.family)])
        self.norm = make.norm()


class Decoder(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        lacks = {
            f"the model type {config.model_type}": config.model_type not in FAMILIES,
            f"the activation {getattr(config, 'hidden_act', None)}": getattr(config, "hidden_act", "")
            not in _ACTIVATIONS,
            "attention that is not causal": not getattr(config, "is_causal", True),
            "layers with configs of their own": config.is_heterogeneous,
        }
        if found := [what for what, present in lacks.items() if present]:
            raise UnsupportedError(f"It lacks {found[0]}")
        make = _Parts(config, FAMILIES[config.model_type], rngs)
        self.model, self.lm_head = _Body(make), make.linear(config.hidden_size, config.vocab_size)
        self.tables = partial(rotary.tables, config, make.head_size, make.family.partial_rotary)

    def __call__(
        self, kv_caches: KVCaches, input_ids: Int32[Array, " tokens"], attention_metadata: AttentionMetadata
    ) -> Float[Array, "tokens vocab"]:
        x = self.model.embed_tokens(input_ids)
        tables = self.tables(attention_metadata, x.dtype)
        for layer in self.model.layers:
            x = layer(kv_caches, x, tables)
        return self.lm_head(self.model.norm(x))


def _windows(config: Any, family: Family) -> list[int | None]:
    if family.windows != "listed":
        return [config.sliding_window if family.windows == "all" else None] * config.num_hidden_layers
    windows = {"full_attention": None} | ({"sliding_attention": config.sliding_window} if config.sliding_window else {})
    if unknown := {*config.layer_types} - windows.keys():
        raise UnsupportedError(f"It lacks layers of the type {min(unknown)}")
    return [windows[kind] for kind in config.layer_types[: config.num_hidden_layers]]
