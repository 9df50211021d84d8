"""The sampler's host side: it packs each sequence's sampling parameters, and runs the stages that a batch needs."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ..compile_cache.jit import Call, Jitted, XlaCompiler
from .sampling import LAYOUT, Logits, Logprobs, SampledTokens, add, compute_logprobs, restrict, sample

type _Stage = tuple[Jitted, tuple[np.ndarray, ...]]  # a program, and its arguments after the logits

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
    """A sequence's row of `SamplingArrays`, which is the same for all its tokens but for the position."""
    temperature = min(temperature, 1e38)  # within float32
    top_k = min(top_k, 2**31 - 1)
    seed_high, seed_low = divmod(int(seed) % 2**64, 2**32)
    position = 0  # filled in at each step
    return struct.pack(LAYOUT, temperature, top_k, top_p, min_p, early_min_p, seed_high, seed_low, position)


class LogitsAdjustments(NamedTuple):
    """The adjustments to one sequence's logits before it is sampled, applied in the order of these fields.

    `banned` and `seen` are from `token_bits`. The repetition penalty applies to the tokens that are `seen`.
    """

    bias: Mapping[int, float] = {}
    banned: np.ndarray | None = None
    seen: np.ndarray | None = None
    repetition_penalty: float = 1.0
    penalties: Mapping[int, float] = {}


class Sampler:
    """Samples the next tokens from a step's logits, and computes their log-probabilities.

    Every bucket's logits have `rows` rows, so each stage is compiled once.
    """

    def __init__(self, compiler: XlaCompiler, rows: int, vocab_size: int, rows_at_once: int = 16) -> None:
        self._rows = rows
        self._logits_shape = jax.ShapeDtypeStruct((rows, vocab_size), np.float32)
        self._no_tokens = token_bits((), vocab_size)
        self._add = compiler.jit(add)
        self._restrict = compiler.jit(restrict)
        blockwise = compiler.within(rows_at_once)
        self._sample = blockwise.jit(sample, rows_at_once)
        self._logprobs = blockwise.jit(compute_logprobs, rows_at_once, static=1)

    def sample(
        self,
        logits: Logits,
        slots: Sequence[int] | np.ndarray,
        sampling_params: Iterable[bytes],
        positions: Sequence[int] | np.ndarray,
        adjustments: Mapping[int, LogitsAdjustments],
    ) -> SampledTokens:
        """Sample a token for each of `slots`, some of which have `adjustments`. A stage that none needs is not run.

        Each slot has an entry of `positions`, and one of `sampling_params` from `pack_sampling_params`.
        """
        if adjustments:
            for program, args in self._stages(adjustments):
                logits = program(logits, *args)
        return self._sample(logits, self._packed_rows(slots, sampling_params, positions))

    def logprobs(self, logits: Logits, tokens: Array | np.ndarray, count: int, top: int = 0) -> Logprobs:
        """The log-probabilities of `tokens` and of the `top` likeliest, in the first `count` rows."""
        return self._logprobs(top, logits, tokens, np.int32(count))

    def calls(self, top: int) -> list[Call]:
        """The programs to warm up, if a request may ask for up to `top` log-probabilities."""
        logits = self._logits_shape
        stages = self._stages({0: LogitsAdjustments(bias={0: 0}, banned=self._no_tokens)})
        tokens = np.zeros(self._rows, np.int32)
        return [
            Call(self._sample, (logits, self._packed_rows([], [], []))),
            *(Call(self._logprobs, (bucket, logits, tokens, np.int32(0))) for bucket in top_buckets(top)),
            *(Call(program, (logits, *args)) for program, args in stages),
        ]

    def _packed_rows(
        self, slots: Sequence[int] | np.ndarray, sampling_params: Iterable[bytes], positions: Sequence[int] | np.ndarray
    ) -> np.ndarray:
        """The batch's `SamplingArrays` as one array. The last column is the position, which is -1 in unused rows."""
        packed = np.zeros((self._rows, len(LAYOUT)), np.int32)
        packed[:, -1] = -1
        used = np.asarray(slots, int)
        packed[used] = np.frombuffer(b"".join(sampling_params), np.int32).reshape(-1, len(LAYOUT))
        packed[used, -1] = positions
        return packed.view(np.uint32)

    def _stages(self, adjustments: Mapping[int, LogitsAdjustments]) -> Iterator[_Stage]:
        yield from self._additions({slot: row.bias for slot, row in adjustments.items()})
        if any(row.banned is not None or row.seen is not None for row in adjustments.values()):
            yield self._restriction(adjustments)
        yield from self._additions({slot: row.penalties for slot, row in adjustments.items()})

    def _restriction(self, adjustments: Mapping[int, LogitsAdjustments]) -> _Stage:
        """The stage that bans tokens and applies repetition penalties."""
        banned, seen = np.zeros((2, self._rows, len(self._no_tokens)), np.uint8)
        penalty = np.ones(self._rows, np.float32)
        for slot, row in adjustments.items():
            if row.banned is not None:
                banned[slot] = row.banned
            if row.seen is not None:
                seen[slot] = row.seen
            penalty[slot] = min(max(row.repetition_penalty, 1 / _STRONGEST_PENALTY), _STRONGEST_PENALTY)
        return self._restrict, (banned, seen, penalty)

    def _additions(self, rows: Mapping[int, Mapping[int, float]]) -> Iterator[_Stage]:
        """The stages that add to logits, in chunks of one size, so that no number of entries needs a new program."""
        entries = [(slot, token, amount) for slot, row in rows.items() for token, amount in row.items()]
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            chunk = entries[start : start + _ENTRIES_AT_ONCE]
            padded = np.zeros((_ENTRIES_AT_ONCE, 3))
            padded[: len(chunk)] = chunk
            indices = padded[:, :2].T
            amounts = padded[:, 2]
            amounts = np.where(amounts == -np.inf, -np.inf, amounts.clip(-_STRONGEST_BIAS, _STRONGEST_BIAS))
            yield self._add, (indices.astype(np.int32), amounts.astype(np.float32))
