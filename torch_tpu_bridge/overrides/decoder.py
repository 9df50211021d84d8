"""A Flax decoder for the families that differ from Llama in a few switches. Its modules have the checkpoints' names."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32
from transformers import PreTrainedConfig

from ..errors import UnsupportedError
from . import rotary
from .inputs import AttentionMetadata, KVCaches


class Family(NamedTuple):
    """How a model family differs from the others.

    A bias is a constant or the config's name for it. `windows` says which layers have a sliding window: "listed" means
    those that the config's `layer_types` name.
    """

    architecture: str
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    windows: Literal["none", "all", "listed"] = "none"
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


class _LayerFactory(NamedTuple):
    """A factory of layers for one config. Their initial values are never used, and zeros are the quickest to trace."""

    config: PreTrainedConfig
    family: Family
    rngs: nnx.Rngs

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def linear(self, inputs: int, outputs: int, bias: bool | str = False) -> nnx.Linear:
        use_bias = bool(getattr(self.config, bias) if isinstance(bias, str) else bias)
        return nnx.Linear(inputs, outputs, use_bias=use_bias, kernel_init=nnx.initializers.zeros, rngs=self.rngs)

    def norm(self, size: int | None = None) -> "_RMSNorm":
        return _RMSNorm(size or self.config.hidden_size, self.config.rms_norm_eps)


class _RMSNorm(nnx.Module):
    """RMS normalization. As PyTorch's models do, and unlike `nnx.RMSNorm`, it rounds before it scales."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.scale = nnx.Param(jnp.ones(size))
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normalized = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return self.scale[...] * normalized.astype(x.dtype)


class _FusableProjections(nnx.Module):
    """A module that begins with several projections of one input, which a checkpoint may hold fused."""

    def __init__(self, factory: _LayerFactory, fused_name: str, sizes: dict[str, int], bias: bool | str) -> None:
        self.bounds = tuple(pairwise(accumulate(sizes.values(), initial=0)))
        sizes = {fused_name: sum(sizes.values())} if factory.family.fused else sizes
        self.names = tuple(sizes)
        for name, size in sizes.items():
            setattr(self, name, factory.linear(factory.config.hidden_size, size, bias))

    def project(self, x: Array) -> list[Array]:
        """Each projection of `x`, whether or not they are fused."""
        outputs = [getattr(self, name)(x) for name in self.names]
        if len(outputs) > 1:
            return outputs
        return [outputs[0][:, start:end] for start, end in self.bounds]


class _Attention(_FusableProjections):
    """Grouped-query self-attention with RoPE, over the paged KV cache."""

    def __init__(self, factory: _LayerFactory, window: int | None) -> None:
        config = factory.config
        family = factory.family
        head_size = factory.head_size
        q_size = config.num_attention_heads * head_size
        kv_size = config.num_key_value_heads * head_size
        super().__init__(factory, "qkv_proj", {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}, family.qkv_bias)
        self.o_proj = factory.linear(q_size, config.hidden_size, family.out_bias)
        self.q_norm = factory.norm(head_size) if family.head_norms else None
        self.k_norm = factory.norm(head_size) if family.head_norms else None
        self.head_size = head_size
        self.window = window

    def __call__(self, kv_caches: KVCaches, x: Array, tables: rotary.Tables) -> Array:
        q, k, v = (each.reshape(len(x), -1, self.head_size) for each in self.project(x))
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q = rotary.rotate(q, *tables)
        k = rotary.rotate(k, *tables)
        out = kv_caches.attend(q, k, v, window=self.window)
        return self.o_proj(out.reshape(len(x), -1))


class _MLP(_FusableProjections):
    """A gated MLP. Its activation is computed in float32."""

    def __init__(self, factory: _LayerFactory) -> None:
        config = factory.config
        size = config.intermediate_size
        bias = factory.family.mlp_bias
        super().__init__(factory, "gate_up_proj", {"gate_proj": size, "up_proj": size}, bias)
        self.down_proj = factory.linear(size, config.hidden_size, bias)
        self.activation = config.hidden_act

    def __call__(self, x: Array) -> Array:
        gate, up = self.project(x)
        gate = _ACTIVATIONS[self.activation](gate.astype(jnp.float32)).astype(x.dtype)
        return self.down_proj(gate * up)


class _Layer(nnx.Module):
    """A pre-norm decoder layer."""

    def __init__(self, factory: _LayerFactory, window: int | None) -> None:
        self.input_layernorm = factory.norm()
        self.self_attn = _Attention(factory, window)
        self.post_attention_layernorm = factory.norm()
        self.mlp = _MLP(factory)

    def __call__(self, kv_caches: KVCaches, x: Array, tables: rotary.Tables) -> Array:
        x += self.self_attn(kv_caches, self.input_layernorm(x), tables)
        return x + self.mlp(self.post_attention_layernorm(x))


class _Body(nnx.Module):
    """What a checkpoint holds under `model`: everything but the LM head."""

    def __init__(self, factory: _LayerFactory) -> None:
        sizes = factory.config.vocab_size, factory.config.hidden_size
        self.embed_tokens = nnx.Embed(*sizes, embedding_init=nnx.initializers.zeros, rngs=factory.rngs)
        self.layers = nnx.List([_Layer(factory, window) for window in _windows(factory.config, factory.family)])
        self.norm = factory.norm()


class Decoder(nnx.Module):
    """The built-in override: a causal language model for each of `FAMILIES`."""

    def __init__(self, config: PreTrainedConfig, rngs: nnx.Rngs) -> None:
        _check_supported(config)
        factory = _LayerFactory(config, FAMILIES[config.model_type], rngs)
        self.model = _Body(factory)
        self.lm_head = factory.linear(config.hidden_size, config.vocab_size)
        self.tables = partial(rotary.tables, config, factory.head_size, factory.family.partial_rotary)

    def __call__(
        self, kv_caches: KVCaches, input_ids: Int32[Array, " tokens"], attention_metadata: AttentionMetadata
    ) -> Float[Array, "tokens vocab"]:
        x = self.model.embed_tokens(input_ids)
        tables = self.tables(attention_metadata, x.dtype)
        for layer in self.model.layers:
            x = layer(kv_caches, x, tables)
        return self.lm_head(self.model.norm(x))


def _check_supported(config: PreTrainedConfig) -> None:
    activation = getattr(config, "hidden_act", None)
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"It lacks the model type {config.model_type}")
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"It lacks the activation {activation}")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("It lacks attention that is not causal")
    if config.is_heterogeneous:
        raise UnsupportedError("It lacks layers with configs of their own")


def _windows(config: PreTrainedConfig, family: Family) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    if family.windows != "listed":
        window = config.sliding_window if family.windows == "all" else None
        return [window] * config.num_hidden_layers
    windows: dict[str, int | None] = {"full_attention": None}
    if config.sliding_window:
        windows["sliding_attention"] = config.sliding_window
    if unknown := {*config.layer_types} - windows.keys():
        raise UnsupportedError(f"It lacks layers of the type {min(unknown)}")
    return [windows[layer_type] for layer_type in config.layer_types[: config.num_hidden_layers]]
