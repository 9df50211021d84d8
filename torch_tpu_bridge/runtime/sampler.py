"""The sampler's host side: it keeps each sequence's sampling parameters, and runs the stages that a step needs."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from ..compile_cache.jit import Call, Jitted, XlaCompiler
from .penalties import Penalties, TokenCounts
from .sampling import LAYOUT, Logits, Logprobs, SampledTokens, add, ban, compute_logprobs, process, sample

type _Stage = tuple[Jitted, tuple[np.ndarray, ...]]  # a program, and its arguments after the logits

_ENTRIES_AT_ONCE = 1024
_MASKS_AT_ONCE = 1, 16
# Top-k costs more as k grows, and each k is a program. 20 is the most that vLLM allows by default.
_TOP_BUCKETS = 0, 20, 256, 4096
_STRONGEST_BIAS = 1e30  # it already outweighs any logit, and a stronger one could overflow float32


def top_buckets(most: int) -> list[int]:
    """The numbers of top log-probabilities that have programs, if a request may ask for up to `most`."""
    return [*(top for top in _TOP_BUCKETS if top < most), most]


def top_bucket(wanted: Iterable[int], most: int) -> int:
    """The smallest of `top_buckets` that serves all of `wanted`, in which -1 stands for `most`."""
    needed = max(most if top < 0 else top for top in wanted)
    return next((top for top in _TOP_BUCKETS if needed <= top < most), most)


def token_bits(tokens: Iterable[int], vocab_size: int, bits: np.ndarray | None = None) -> np.ndarray:
    """A set of tokens as a bitmask, lowest bit first. If `bits` are given, they are added to in place."""
    bits = np.zeros(-(-vocab_size // 8), np.uint8) if bits is None else bits
    ids = np.fromiter(tokens, np.int64)
    ids = ids[ids < vocab_size]
    np.bitwise_or.at(bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return bits


def pack_sampling_params(
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    early_min_p: float = 0.0,
    seed: int = 0,
) -> bytes:
    """A sequence's row of `SamplingArrays`, which is the same for all its tokens but for the last two fields."""
    temperature = min(temperature, 1e38)  # within float32
    top_k = min(top_k, 2**31 - 1)
    seed_high, seed_low = divmod(int(seed) % 2**64, 2**32)
    return struct.pack(LAYOUT, temperature, top_k, top_p, min_p, early_min_p, seed_high, seed_low, 0, 0)


class LogitsAdjustments(NamedTuple):
    """What the host adds to one row of logits, before any penalties.

    A bias of minus infinity is a ban. `banned`, from `token_bits`, is for more bans than that would suit.
    """

    bias: Mapping[int, float] = {}
    banned: np.ndarray | None = None


class RowsToSample(NamedTuple):
    """Rows of a step's logits, with each one's state slot and the position of the token that it gives.

    A row whose slot is `Sampler.no_slot` is only checked for a fault. `drafts` has the draft tokens that come before
    each row in its sequence, padded with -1.
    """

    rows: np.ndarray
    slots: np.ndarray
    positions: np.ndarray
    drafts: Int32[np.ndarray, "rows drafts"] | None = None


class Sampler:
    """Samples the next tokens from a step's logits, and computes their log-probabilities.

    Every bucket's logits have `rows` rows, so each stage is compiled once. What it knows of a sequence is kept by state
    slot. That includes its `newest` token, on the devices, so that neither the next step nor a penalty waits for it.

    Attributes:
        logprobs_mode: What it reports as log-probabilities, by vLLM's name for that.
    """

    logprobs_mode = "raw_logprobs"

    def __init__(
        self, compiler: XlaCompiler, slots: int, rows: int, vocab_size: int, rows_at_once: int = 16, drafts: int = 0
    ) -> None:
        self.no_slot = rows
        self.newest: Array | np.ndarray = np.zeros(rows, np.int32)
        self._rows = rows
        self._drafts = drafts
        self._logits_shape = jax.ShapeDtypeStruct((rows, vocab_size), np.float32)
        self._no_tokens = token_bits((), vocab_size)
        self._settings = np.tile(np.frombuffer(pack_sampling_params(), np.int32), (rows + 1, 1))
        self._settings[:, -1] = np.arange(rows + 1)
        self._counts = TokenCounts(compiler, slots, rows, vocab_size, rows_at_once)
        self._copy = compiler.jit(_copy)
        self._add = compiler.jit(add, donate_argnums=0)
        self._ban = compiler.jit(ban, donate_argnums=0)
        blockwise = compiler.within(rows_at_once)
        self._sample = blockwise.jit(sample, rows_at_once)
        self._logprobs = blockwise.jit(compute_logprobs, rows_at_once, static=2)
        self._process = blockwise.jit(process, rows_at_once)

    def admit(
        self,
        slot: int,
        sampling_params: bytes,
        penalties: Penalties = Penalties(),  # noqa: B008
        tokens: Sequence[int] = (),
        prompt_length: int = 0,
    ) -> None:
        """Give a state slot to a sequence that has these `tokens` so far. See `pack_sampling_params`."""
        self._settings[slot, :-1] = np.frombuffer(sampling_params, np.int32)[:-1]
        self._counts.admit(slot, penalties, tokens, prompt_length)

    def reset(self) -> None:
        """Free the devices' arrays."""
        self.newest = np.zeros(self._rows, np.int32)
        self._counts.reset()

    @property
    def reports_processed(self) -> bool:
        """Whether a sampled token's log-probability is by the distribution that it was drawn from."""
        return self.logprobs_mode.startswith("processed")

    def penalizes(self, rows: RowsToSample) -> bool:
        return len(self._counts.is_penalized[rows.slots].nonzero()[0]) > 0

    def write_settings(self, rows: RowsToSample, settings: np.ndarray) -> None:
        """Fill in the packed `SamplingArrays` of `rows`, in an array of zeros."""
        own = self._settings.take(rows.slots, 0)
        own[:, -2] = rows.positions
        settings[rows.rows] = own

    def adjust(
        self, logits: Logits, rows: RowsToSample, adjustments: Mapping[int, LogitsAdjustments], keep: bool
    ) -> Logits:
        """The logits after the `adjustments` of some rows, and the penalties. A stage that no row needs is not run.

        The stages work in place, and so consume `logits`, unless the caller would `keep` them.
        """
        stages = [*self._additions(adjustments), *self._bans(adjustments)]
        is_penalized = self.penalizes(rows)
        if keep and (stages or is_penalized):
            logits = self._copy(logits)
        for program, args in stages:
            logits = program(logits, *args)
        if is_penalized:
            drafts = np.full((self._rows, self._drafts), -1, np.int32)
            if rows.drafts is not None:
                drafts[rows.rows] = rows.drafts
            logits = self._counts.penalize(logits, self._slot_of_each_row(rows), drafts)
        return logits

    def sample(self, scores: Logits, rows: RowsToSample, noise: np.ndarray | None = None) -> SampledTokens:
        """Sample a token for each row, and count it. With drafts, the caller must `count` those that it accepts.

        `noise` has an exponential variate for each score, to use in place of those that the seeds give.
        """
        sampled = self._sample(scores, self._settings_of(rows), self.newest, noise)
        self.newest = sampled.newest
        if rows.drafts is None:
            self.count(rows, sampled.tokens)
        return sampled

    def count(self, rows: RowsToSample, tokens: Int32[Array, " rows"]) -> None:
        """Count the rows' tokens toward their sequences' penalties. A negative one was not generated."""
        if self.penalizes(rows):
            self._counts.count(self._slot_of_each_row(rows), tokens)

    def logprobs(self, logits: Logits, tokens: Array | np.ndarray, count: int, top: int = 0) -> Logprobs:
        """The log-probabilities of `tokens` and of the `top` likeliest, in the first `count` rows."""
        return self._logprobs(top, self.logprobs_mode.endswith("logprobs"), logits, tokens, np.int32(count))

    def process(self, scores: Logits, rows: RowsToSample) -> Logits:
        """Adjusted logits, after the rows' temperatures and filters."""
        return self._process(scores, self._settings_of(rows))

    def calls(self, top: int) -> list[Call]:
        """The programs to warm up, if a request may ask for up to `top` log-probabilities."""
        logits = self._logits_shape
        tokens = np.zeros(self._rows, np.int32)
        stages = [*self._additions({0: LogitsAdjustments({0: 0})})]
        for count in _MASKS_AT_ONCE:
            stages += self._bans(dict.fromkeys(range(count), LogitsAdjustments(banned=self._no_tokens)))
        settings = np.zeros((self._rows, len(LAYOUT)), np.int32)
        normalize = self.logprobs_mode.endswith("logprobs")
        if self.reports_processed:
            stages.append((self._process, (settings,)))
        return [
            Call(self._sample, (logits, settings, tokens, None)),
            *(Call(self._logprobs, (bucket, normalize, logits, tokens, np.int32(0))) for bucket in top_buckets(top)),
            *self._counts.calls(logits, self._drafts),
            *(Call(program, (logits, *args)) for program, args in stages),
            Call(self._copy, (logits,)),
        ]

    def _settings_of(self, rows: RowsToSample) -> np.ndarray:
        settings = np.zeros((self._rows, len(LAYOUT)), np.int32)
        self.write_settings(rows, settings)
        return settings

    def _slot_of_each_row(self, rows: RowsToSample) -> np.ndarray:
        slots = np.full(self._rows, self.no_slot)
        slots[rows.rows] = rows.slots
        return slots

    def _additions(self, adjustments: Mapping[int, LogitsAdjustments]) -> Iterator[_Stage]:
        """The stages that add biases, in chunks of one size, so that no number of entries needs a new program."""
        entries = [(row, token, amount) for row, each in adjustments.items() for token, amount in each.bias.items()]
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            chunk = entries[start : start + _ENTRIES_AT_ONCE]
            padded = np.zeros((_ENTRIES_AT_ONCE, 3))
            padded[: len(chunk)] = chunk
            indices = padded[:, :2].T
            amounts = padded[:, 2]
            amounts = np.where(amounts == -np.inf, -np.inf, amounts.clip(-_STRONGEST_BIAS, _STRONGEST_BIAS))
            yield self._add, (indices.astype(np.int32), amounts.astype(np.float32))

    def _bans(self, adjustments: Mapping[int, LogitsAdjustments]) -> Iterator[_Stage]:
        """The stages that apply bitmasks. Only the rows that have one are sent, with at most as much padding."""
        masks = [(row, each.banned) for row, each in adjustments.items() if each.banned is not None]
        while masks:
            size = max(size for size in _MASKS_AT_ONCE if size <= 2 * len(masks))
            rows = np.full(size, self._rows, np.int32)
            banned = np.zeros((size, len(self._no_tokens)), np.uint8)
            for index, (row, bits) in enumerate(masks[:size]):
                rows[index] = row
                banned[index] = bits
            yield self._ban, (rows, banned)
            del masks[:size]


def _copy(logits: Logits) -> Logits:
    return jnp.copy(logits)
