"""RoPE for the Flax decoder. Transformers computes the fixed frequencies, and we those that follow the length."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import UnsupportedError
from .inputs import AttentionMetadata

type Tables = tuple[Float[Array, "tokens 1 rotated"], Float[Array, "tokens 1 rotated"]]


def tables(
    config: PreTrainedConfig, head_size: int, partial: bool, metadata: AttentionMetadata, dtype: DTypeLike
) -> Tables:
    """Each token's cosines and sines. Unless the family is `partial`, default RoPE rotates the whole of a head."""
    settings = config.rope_parameters
    horizons = metadata.horizons[:, None]
    rope_type = settings.get("rope_type")
    if rope_type == "default":
        size = int(head_size * (settings.get("partial_rotary_factor", 1) if partial else 1))
        frequencies = 1 / settings["rope_theta"] ** (np.arange(0, size, 2, np.float32) / size)
        factor = 1.0
    elif rope_type in ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn"):
        fixed, factor = ROPE_INIT_FUNCTIONS[rope_type](config)
        frequencies = fixed.numpy()
        size = 2 * len(fixed)
    else:
        raise UnsupportedError(f"It has no rotary embedding of the type {rope_type}")
    if rope_type == "longrope":
        original_length = settings["original_max_position_embeddings"]
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=original_length + 1)
        frequencies = jnp.where(horizons > original_length, long_frequencies.numpy(), frequencies)
    elif rope_type == "dynamic":  # the base grows with the length
        stretch = 1 + settings["factor"] * jnp.maximum(horizons / config.max_position_embeddings - 1, 0)
        frequencies = frequencies / stretch ** (np.arange(0, size, 2, np.float32) / (size - 2))
    angles = metadata.positions[:, None].astype(jnp.float32) * frequencies
    angles = jnp.concatenate([angles, angles], 1)[:, None]
    return (jnp.cos(angles) * factor).astype(dtype), (jnp.sin(angles) * factor).astype(dtype)


def rotate(x: Float[Array, "tokens heads size"], cos: Array, sin: Array) -> Float[Array, "tokens heads size"]:
    """Apply RoPE to as many of each head's first entries as the tables have."""
    size = cos.shape[2]
    rotated = x[..., :size] * cos
    rotated += jnp.concatenate([-x[..., size // 2 : size], x[..., : size // 2]], 2) * sin
    return rotated if size == x.shape[2] else jnp.concatenate([rotated, x[..., size:]], 2)
