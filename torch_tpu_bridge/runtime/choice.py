"""What each sequence asks of its next token, and the stages of the sampler that a batch of them needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Array, Int32

from .sampling import Sampling, Scores, add, pick, restrict

_ENTRIES_AT_ONCE = 2048


def token_bits(tokens: Iterable[int], vocab_size: int, bits: np.ndarray | None = None) -> np.ndarray:
    """A set of tokens with a bit for each, lowest first. If `bits` are given, they are added to in place."""
    bits = np.zeros(-(-vocab_size // 8), np.uint8) if bits is None else bits
    ids = np.fromiter(tokens, np.int64)
    ids = ids[ids < vocab_size]
    np.bitwise_or.at(bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return bits


@dataclass(slots=True)
class Choice:
    """In order: `bias`, `banned`, the repetition penalty on `seen`, `penalties`, and then as `Sampling` says."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    early_min_p: float = 0.0
    seed: int = 0
    position: int = 0
    repetition_penalty: float = 1.0
    seen: np.ndarray | None = None
    banned: np.ndarray | None = None
    bias: Mapping[int, float] = field(default_factory=dict)
    penalties: Mapping[int, float] = field(default_factory=dict)


def choose(logits: Scores, choices: Mapping[int, Choice]) -> Int32[Array, " slots"]:
    """The next token for each slot in `choices`. A stage that none of them needs is not run."""
    slots, vocab_size = logits.shape
    unused = Choice()
    rows = [choices.get(slot, unused) for slot in range(slots)]

    def column(values: Iterable[Any], dtype: Any = np.float32) -> Any:
        return np.array(list(values), dtype)

    scores = _add_all(logits, [row.bias for row in rows])
    if any(row.banned is not None or row.seen is not None for row in rows):
        none = token_bits((), vocab_size)
        banned = column((none if row.banned is None else row.banned for row in rows), np.uint8)
        seen = column((none if row.seen is None else row.seen for row in rows), np.uint8)
        scores = restrict(scores, banned, seen, column(row.repetition_penalty for row in rows))
    scores = _add_all(scores, [row.penalties for row in rows])
    sampling = Sampling(
        temperature=column(row.temperature for row in rows),
        top_k=column((min(row.top_k, vocab_size) for row in rows), np.int32),
        top_p=column(row.top_p for row in rows),
        min_p=column(row.min_p for row in rows),
        early_min_p=column(row.early_min_p for row in rows),
        seed=column((divmod(int(row.seed) % 2**64, 2**32) for row in rows), np.uint32),
        position=column((row.position for row in rows), np.int32),
    )
    return pick(scores, sampling)


def _add_all(scores: Scores, rows: Sequence[Mapping[int, float]]) -> Scores:
    """In lots of one size, so that no number of entries needs a new program."""
    entries = [(slot, token, amount) for slot, row in enumerate(rows) for token, amount in row.items()]
    for start in range(0, len(entries), _ENTRIES_AT_ONCE):
        lot, part = np.zeros((_ENTRIES_AT_ONCE, 3)), entries[start : start + _ENTRIES_AT_ONCE]
        lot[: len(part)] = part
        scores = add(scores, lot[:, :2].T.astype(np.int32), lot[:, 2].astype(np.float32))
    return scores
