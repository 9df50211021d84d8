"""Chooses each sequence's next token on the device. Every option is an array, so one program serves any mix of them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, UInt8, UInt32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 is no limit.

    A draw depends on the seed and the token's position alone, and not on the rest of the batch.
    """

    temperature: Float[Array, " slots"]
    top_k: Int32[Array, " slots"]
    top_p: Float[Array, " slots"]
    min_p: Float[Array, " slots"]
    seed: UInt32[Array, "slots 2"]
    position: Int32[Array, " slots"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Repetition:
    """`seen` has a bit for each token of the vocabulary, as from `numpy.packbits`."""

    penalty: Float[Array, " slots"]
    seen: UInt8[Array, "slots bytes"]


def log_probabilities(logits: Float[Array, "rows vocab"], tokens: Int32[Array, " rows"]) -> Float[Array, " rows"]:
    return jnp.take_along_axis(jax.nn.log_softmax(logits.astype(jnp.float32)), tokens[:, None], 1)[:, 0]


@jax.jit
def sample(
    logits: Float[Array, "slots vocab"], sampling: Sampling, repetition: Repetition | None = None
) -> tuple[Int32[Array, " slots"], Float[Array, " slots"]]:
    """Return the tokens, and their log-probabilities under the model's own distribution."""
    scores = logits.astype(jnp.float32)
    if repetition is not None:
        seen, penalty = jnp.unpackbits(repetition.seen, 1, count=scores.shape[1]), repetition.penalty[:, None]
        scores = jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    greedy, random = scores.argmax(1), sampling.temperature > 0
    tokens = lax.cond(random.any(), lambda: jnp.where(random, _draw(scores, sampling), greedy), lambda: greedy)
    return tokens, log_probabilities(logits, tokens)


def _draw(scores: Array, sampling: Sampling) -> Array:
    """Apply temperature, top-k, top-p and min-p, in Transformers' order, and draw by the Gumbel-max trick."""
    scores = (scores - scores.max(1, keepdims=True)) / jnp.maximum(sampling.temperature, 1e-30)[:, None]
    odds = jnp.exp(scores)  # relative to the likeliest token
    odds = _likeliest(odds, jnp.ones_like(odds), sampling.top_k, sampling.top_k > 0)
    odds = _likeliest(odds, odds, sampling.top_p * odds.sum(1), sampling.top_p < 1)

    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, scores.shape[1:])

    allowed = (odds > 0) & (odds >= sampling.min_p[:, None])
    return jnp.where(allowed, scores + jax.vmap(noise)(sampling.seed, sampling.position), -jnp.inf).argmax(1)


def _likeliest(odds: Array, weights: Array, target: Array, wanted: Array) -> Array:
    """In the `wanted` rows, keep the fewest likeliest tokens whose weights reach `target`, and any that tie with them.

    A TPU sorts slowly. Floats from 0 to 1 are ordered like their 30 low bits, so the cut-off is found bit by bit.
    """
    bits = lax.bitcast_convert_type(odds, jnp.int32)
    best = bits.max(1)

    def refine(i: Array, floor: Array) -> Array:
        higher = floor | (1 << (29 - i))
        enough = jnp.where(bits >= higher[:, None], weights, 0).sum(1) >= target
        return jnp.where(wanted & enough & (higher <= best), higher, floor)

    floor = lax.fori_loop(0, jnp.where(wanted.any(), 30, 0), refine, jnp.zeros_like(best))
    return jnp.where(bits >= floor[:, None], odds, 0)
