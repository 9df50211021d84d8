"""Rotary embeddings. Transformers works out the fixed frequencies, and those that follow the length are ours."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import UnsupportedError
from .inputs import AttentionMetadata

type Tables = tuple[Float[Array, "tokens 1 rotated"], Float[Array, "tokens 1 rotated"]]


def tables(config: Any, head_size: int, partial: bool, metadata: AttentionMetadata, dtype: Any) -> Tables:
    """Cosines and sines. Unless the family is `partial`, plain rotation turns the whole of a head."""
    settings, horizons = config.rope_parameters, metadata.horizons[:, None]
    if (kind := settings.get("rope_type")) == "default":
        size = int(head_size * (settings.get("partial_rotary_factor", 1) if partial else 1))
        frequencies, factor = 1 / settings["rope_theta"] ** (np.arange(0, size, 2, np.float32) / size), 1.0
    elif kind in ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn"):
        fixed, factor = ROPE_INIT_FUNCTIONS[kind](config)
        frequencies, size = fixed.numpy(), 2 * len(fixed)
    else:
        raise UnsupportedError(f"It has no rotary embedding of the type {kind}")
    if kind == "longrope":
        short = settings["original_max_position_embeddings"]
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short + 1)
        frequencies = jnp.where(horizons > short, long.numpy(), frequencies)
    elif kind == "dynamic":  # the base grows with the length
        stretch = 1 + settings["factor"] * jnp.maximum(horizons / config.max_position_embeddings - 1, 0)
        frequencies = frequencies / stretch ** (np.arange(0, size, 2, np.float32) / (size - 2))
    angles = metadata.positions[:, None].astype(jnp.float32) * frequencies
    angles = jnp.concatenate([angles, angles], 1)[:, None]
    return (jnp.cos(angles) * factor).astype(dtype), (jnp.sin(angles) * factor).astype(dtype)


def rotate(x: Float[Array, "tokens heads size"], cos: Array, sin: Array) -> Float[Array, "tokens heads size"]:
    size = cos.shape[2]
    turned = x[..., :size] * cos + jnp.concatenate([-x[..., size // 2 : size], x[..., : size // 2]], 2) * sin
    return turned if size == x.shape[2] else jnp.concatenate([turned, x[..., size:]], 2)
