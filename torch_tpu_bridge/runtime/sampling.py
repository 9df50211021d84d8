"""The sampler's stages on the device. Every option is an array, so one program serves any mix of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, UInt8, UInt32

from ..kernels.arrays import pad_axis

type Logits = Float[Array, "slots vocab"]


class SamplingArrays(NamedTuple):
    """The sampling parameters of a batch, with an entry for each row.

    A temperature of 0 is greedy, and a `top_k` of 0 is no limit. `early_min_p` comes before `top_p`. A row's random
    numbers depend on its seed and its token's position alone, and not on the rest of the batch. A position of 0 marks a
    row that is not in use. `slot` is the state slot whose newest token the row gives, if it is in range.
    """

    temperature: Float[Array, " slots"]
    top_k: Int32[Array, " slots"]
    top_p: Float[Array, " slots"]
    min_p: Float[Array, " slots"]
    early_min_p: Float[Array, " slots"]
    seed_high: UInt32[Array, " slots"]
    seed_low: UInt32[Array, " slots"]
    position: Int32[Array, " slots"]
    slot: Int32[Array, " slots"]


LAYOUT = "fifffIIii"  # of `SamplingArrays`, as `struct` spells it
# The faults of a row that has no answer: a score is NaN or +inf, or every score is -inf.
NOT_FINITE = -2
NO_TOKEN = -3


class SampledTokens(NamedTuple):
    """The token sampled for each row, or its fault, and its log-probability by the scores that it was sampled from.

    `newest` has the token last sampled for each state slot. Those are always in the vocabulary.
    """

    tokens: Int32[Array, " rows"]
    logprobs: Float[Array, " rows"] | None
    newest: Int32[Array, " rows"]


class Logprobs(NamedTuple):
    """Log-probabilities for each row: column 0 is of a given token, and the rest are of the likeliest tokens.

    `ranks` are those of the given tokens, and the likeliest of all has rank 1. The log-probabilities of a row are all
    NaN if its logits hold NaN or +inf, or nothing but -inf.
    """

    token_ids: Int32[Array, "rows 1+top"]
    logprobs: Float[Array, "rows 1+top"]
    ranks: Int32[Array, " rows"]


def add(scores: Logits, where: Int32[Array, "2 entries"], amounts: Float[Array, " entries"]) -> Logits:
    """Add `amounts` to the logits at the rows and tokens in `where`."""
    return scores.at[where[0], where[1]].add(amounts, mode="drop")


def ban(scores: Logits, rows: Int32[Array, " masks"], banned: UInt8[Array, "masks bytes"]) -> Logits:
    """Rule out tokens in some rows, each of which has a bit for each token."""
    bits = jnp.unpackbits(banned, 1, count=scores.shape[1], bitorder="little")
    return scores.at[rows].add(jnp.where(bits, -jnp.inf, 0), mode="drop")  # a score of NaN or +inf is not hidden


def sample(
    rows_at_once: int,
    scores: Logits,
    settings: Int32[Array, "slots settings"],
    newest: Int32[Array, " rows"],
    noise: Logits | None = None,
) -> SampledTokens:
    """Sample a token for each row. Each row of `settings` is a packed `SamplingArrays`. See `Sampler.sample`."""
    sampling = _unpacked(settings)

    def one_block(scores: Array, sampling: SamplingArrays, noise: Array | None) -> tuple[Array, Array]:
        best = jnp.where(jnp.isnan(scores), jnp.inf, scores).max(1)  # not every back end's maximum keeps NaN
        is_random = (sampling.temperature > 0) & jnp.isfinite(best)
        centered = scores - best[:, None]

        def mixed() -> Array:
            return jnp.where(is_random[:, None], _perturbed(centered, sampling, noise), centered)

        tokens = _argmax(lax.cond(is_random.any(), mixed, lambda: centered))
        logprobs = jnp.take_along_axis(scores, tokens[:, None], 1, "clip")[:, 0] - best
        logprobs -= jnp.log(jnp.exp(centered).sum(1))
        fault = jnp.where(best > 0, NOT_FINITE, NO_TOKEN)
        return jnp.where(jnp.isfinite(best), tokens, fault), jnp.where(jnp.isfinite(best), logprobs, jnp.nan)

    tokens, logprobs = _by_blocks(one_block, rows_at_once, _rows_in_use(sampling), scores, sampling, noise)
    slots = jnp.where(sampling.position > 0, sampling.slot, len(newest))
    newest = newest.at[slots].set(jnp.maximum(tokens, 0), mode="drop")
    return SampledTokens(pad_axis(tokens, 0, len(newest)), logprobs, newest)


def process(rows_at_once: int, scores: Logits, settings: Int32[Array, "slots settings"]) -> Logits:
    """The logits that `sample` draws from: after the temperature, and with -inf where a filter rules a token out."""
    sampling = _unpacked(settings)

    def one_block(scores: Array, sampling: SamplingArrays) -> Array:
        temperature = jnp.maximum(sampling.temperature, 1e-30)[:, None]
        is_filtered = (sampling.top_k > 0) | (sampling.top_p < 1) | (sampling.min_p + sampling.early_min_p > 0)
        allowed = _allowed((scores - scores.max(1, keepdims=True)) / temperature, sampling) | ~is_filtered[:, None]
        return jnp.where(sampling.temperature[:, None] > 0, jnp.where(allowed, scores / temperature, -jnp.inf), scores)

    return _by_blocks(one_block, rows_at_once, _rows_in_use(sampling), scores, sampling)


def compute_logprobs(
    rows_at_once: int,
    top: int,
    normalize: bool,
    logits: Logits,
    tokens: Int32[Array, " slots"],
    count: Int32[Array, ""],
) -> Logprobs:
    """The log-probabilities of `tokens` and of the `top` likeliest, in the first `count` rows, or else their logits."""

    def one_block(logits: Array, tokens: Array) -> Logprobs:
        tokens = jnp.maximum(tokens, 0)
        ids = jnp.concatenate([tokens[:, None], lax.top_k(logits, top)[1]], 1) if top else tokens[:, None]
        chosen = jnp.take_along_axis(logits, ids, 1)
        total = jax.nn.logsumexp(logits, 1, keepdims=True)
        logprobs = jnp.where(jnp.isfinite(total), chosen - total if normalize else chosen, jnp.nan)
        return Logprobs(ids, logprobs, (logits >= chosen[:, :1]).sum(1))

    return _by_blocks(one_block, rows_at_once, count, logits, tokens)


def _unpacked(settings: Int32[Array, "slots settings"]) -> SamplingArrays:
    return SamplingArrays._make(column.view(kind) for column, kind in zip(settings.T, LAYOUT, strict=True))


def _rows_in_use(sampling: SamplingArrays) -> Array:
    """How many rows there are up to the last one in use."""
    return (jnp.arange(1, len(sampling.position) + 1) * (sampling.position > 0)).max()


def _by_blocks[T](function: Callable[..., T], rows_at_once: int, count: Array, *args: Any) -> T:
    """Apply `function` to at least `count` rows, so that one program's cost follows the size of any batch."""
    rows = len(args[0])
    size = min(rows_at_once, rows)

    @jax.jit  # so that it is traced once
    def block(i: Array) -> T:
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * size, size), args))

    def fill(i: Array, out: T) -> T:
        return jax.tree.map(lambda full, new: lax.dynamic_update_slice_in_dim(full, new, i * size, 0), out, block(i))

    blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), jax.eval_shape(block, count))
    return lax.fori_loop(0, (count + size - 1) // size, fill, blank)


def _perturbed(centered: Array, sampling: SamplingArrays, noise: Array | None) -> Array:
    """Scores whose argmax is a sample, by the Gumbel-max trick, after the temperature and the filters."""
    scores = centered / jnp.maximum(sampling.temperature, 1e-30)[:, None]

    def gumbel_noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, scores.shape[1:])

    seeds = jnp.stack([sampling.seed_high, sampling.seed_low], 1)
    gumbel = jax.vmap(gumbel_noise)(seeds, sampling.position) if noise is None else -jnp.log(noise)
    return jnp.where(_allowed(scores, sampling), scores + gumbel, -jnp.inf)


def _allowed(scores: Array, sampling: SamplingArrays) -> Array:
    """Which tokens pass the filters. The `scores` have had the temperature applied, and the best of a row is 0."""
    odds = jnp.exp(scores)  # relative to the likeliest token
    odds = jnp.where(odds >= sampling.early_min_p[:, None], odds, 0)
    odds = _keep_likeliest(odds, jnp.ones_like(odds), sampling.top_k, sampling.top_k > 0)
    odds = _keep_likeliest(odds, odds, sampling.top_p * odds.sum(1), sampling.top_p < 1)
    return (odds > 0) & (odds >= sampling.min_p[:, None])


def _argmax(scores: Array) -> Array:
    """The first column of each row that is not below its maximum. XLA does not vectorize its own argmax on a CPU."""
    return jnp.where(scores < scores.max(1, keepdims=True), scores.shape[1], jnp.arange(scores.shape[1])).min(1)


def _keep_likeliest(odds: Array, weights: Array, target: Array, wanted: Array) -> Array:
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
