"""What each sequence asks of its next token, and the stages of the sampler that a batch of them needs."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from ..compile_cache.jit import Call, XlaCompiler
from .sampling import LAYOUT, Logprobs, SampledTokens, Scores, add, pick, report, restrict

_ENTRIES_AT_ONCE = 2048
# Top-k costs more as k grows, and each k is a program. 20 is the most that vLLM allows by default.
_TOP_BUCKETS = 0, 20, 256, 4096
# A bias or a repetition penalty this strong already outweighs any logit, and a stronger one could overflow float32.
_STRONGEST_BIAS = 1e30
_STRONGEST_PENALTY = 1e30


def top_buckets(most: int) -> list[int]:
    """The numbers of top log-probabilities that have programs, if a request may ask for up to `most`."""
    return [*(top for top in _TOP_BUCKETS if top < most), most]


def top_bucket(wanted: Iterable[int], most: int) -> int:
    """The smallest of `top_buckets` that serves all of `wanted`, in which -1 stands for `most`."""
    needed = max(most if top < 0 else top for top in wanted)
    return next((top for top in _TOP_BUCKETS if needed <= top < most), most)


def token_bits(tokens: Iterable[int], vocab_size: int, bits: np.ndarray | None = None) -> np.ndarray:
    """A set of tokens with a bit for each, lowest first. If `bits` are given, they are added to in place."""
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
    """A sequence's row of `SamplingArrays`, which is the same for all its tokens but for the position."""
    numbers = min(temperature, 1e38), min(top_k, 2**31 - 1), top_p, min_p, early_min_p
    return struct.pack(LAYOUT, *numbers, *divmod(int(seed) % 2**64, 2**32), 0)


class LogitsAdjustments(NamedTuple):
    """What is done to a sequence's logits before its draw, in this order."""

    bias: Mapping[int, float] = {}
    banned: np.ndarray | None = None
    seen: np.ndarray | None = None
    repetition_penalty: float = 1.0
    penalties: Mapping[int, float] = {}


class Sampler:
    """Every bucket's logits have `rows` rows, so each stage is compiled once."""

    def __init__(self, compiler: XlaCompiler, rows: int, vocab_size: int, rows_at_once: int = 16) -> None:
        self._scores, self._none = jax.ShapeDtypeStruct((rows, vocab_size), np.float32), token_bits((), vocab_size)
        self._add, self._restrict, compiler = compiler.jit(add), compiler.jit(restrict), compiler.within(rows_at_once)
        self._pick, self._report = compiler.jit(pick, rows_at_once), compiler.jit(report, rows_at_once, static=1)

    def choose(
        self,
        logits: Scores,
        slots: Sequence[int] | np.ndarray,
        draws: Iterable[bytes],
        positions: Sequence[int] | np.ndarray,
        adjustments: Mapping[int, LogitsAdjustments],
    ) -> Int32[Array, " rows"]:
        """The tokens of `pick`, for a caller that finds faults by the NaN in their `report`."""
        return self.pick(logits, slots, draws, positions, adjustments).tokens

    def pick(
        self,
        logits: Scores,
        slots: Sequence[int] | np.ndarray,
        draws: Iterable[bytes],
        positions: Sequence[int] | np.ndarray,
        adjustments: Mapping[int, LogitsAdjustments],
    ) -> SampledTokens:
        """The next token for each of `slots`, some of which have `adjustments`. A stage that none needs is not run."""
        for function, *args in self._stages(adjustments) if adjustments else ():
            logits = function(logits, *args)
        return self._pick(logits, self._settings(slots, draws, positions))

    def report(self, logits: Scores, tokens: Any, count: int, top: int = 0) -> Logprobs:
        return self._report(top, logits, tokens, np.int32(count))

    def calls(self, top: int) -> list[Call]:
        stages = self._stages({0: LogitsAdjustments({0: 0}, self._none)})
        tokens = np.zeros(self._scores.shape[0], np.int32)
        return [
            Call(self._pick, (self._scores, self._settings([], [], []))),
            *(Call(self._report, (bucket, self._scores, tokens, np.int32(0))) for bucket in top_buckets(top)),
            *(Call(function, (self._scores, *args)) for function, *args in stages),
        ]

    def _settings(self, slots: Any, draws: Iterable[bytes], positions: Any) -> np.ndarray:
        settings, at = np.zeros((self._scores.shape[0], len(LAYOUT)), np.int32), np.asarray(slots, int)
        settings[:, -1] = -1
        settings[at] = np.frombuffer(b"".join(draws), np.int32).reshape(-1, len(LAYOUT))
        settings[at, -1] = positions
        return settings.view(np.uint32)

    def _stages(self, adjustments: Mapping[int, LogitsAdjustments]) -> Iterable[tuple[Any, ...]]:
        yield from self._additions({slot: each.bias for slot, each in adjustments.items()})
        if any(each.banned is not None or each.seen is not None for each in adjustments.values()):
            rows = self._scores.shape[0]
            (banned, seen), penalty = np.zeros((2, rows, len(self._none)), np.uint8), np.ones(rows, np.float32)
            for slot, each in adjustments.items():
                banned[slot], seen[slot] = (0 if bits is None else bits for bits in (each.banned, each.seen))
                penalty[slot] = min(max(each.repetition_penalty, 1 / _STRONGEST_PENALTY), _STRONGEST_PENALTY)
            yield self._restrict, banned, seen, penalty
        yield from self._additions({slot: each.penalties for slot, each in adjustments.items()})

    def _additions(self, rows: Mapping[int, Mapping[int, float]]) -> Iterable[tuple[Any, ...]]:
        """In lots of one size, so that no number of entries needs a new program."""
        entries = [(slot, token, amount) for slot, row in rows.items() for token, amount in row.items()]
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            lot, part = np.zeros((_ENTRIES_AT_ONCE, 3)), entries[start : start + _ENTRIES_AT_ONCE]
            lot[: len(part)] = part
            amounts = np.where(lot[:, 2] == -np.inf, -np.inf, lot[:, 2].clip(-_STRONGEST_BIAS, _STRONGEST_BIAS))
            yield self._add, lot[:, :2].T.astype(np.int32), amounts.astype(np.float32)
