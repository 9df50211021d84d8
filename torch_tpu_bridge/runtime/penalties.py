"""Penalties, from token counts that stay on the devices.

The counts have an entry for each state slot and token. A sequence's prompt is sent once. After that each sampled token
is counted where it lies, so a penalty needs nothing from the host but its strength.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from ..compile_cache.jit import Call, XlaCompiler
from .sampling import Logits

type Counts = Int32[Array, "slots vocab"]

# An entry of the counts has two flags, and above them how often the token was generated.
_ALLOWED = 1
_IN_PROMPT = 2
_GENERATED = 4
_ENTRIES_AT_ONCE = 1024
_STRONGEST = 1e30  # a repetition penalty that outweighs any logit. A stronger one could overflow float32.


class Penalties(NamedTuple):
    """A sequence's penalties, and the only tokens that it may sample, if it is so limited.

    The repetition penalty counts the prompt too, and the other two only what was generated.
    """

    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    allowed: Collection[int] | None = None


class TokenCounts:
    """The counts of all state slots, and their programs. They take no memory until a sequence has a penalty.

    The slot `rows` is nobody's. `is_penalized` says which of the others have `Penalties`.
    """

    def __init__(self, compiler: XlaCompiler, slots: int, rows: int, vocab_size: int, rows_at_once: int) -> None:
        self.is_penalized = np.zeros(rows + 1, bool)
        self._rows = rows
        self._shape = jax.ShapeDtypeStruct((slots, vocab_size), np.int32)
        self._strengths = np.zeros((rows + 1, 4), np.float32)
        self._strengths[:, 0] = 1
        self._counts: Counts | None = None
        self._admitted: dict[int, np.ndarray] = {}  # by slot, the entries that are still to be sent
        self._zeros = compiler.zeros(self._shape)
        self._clear = compiler.jit(_clear, donate_argnums=0)
        self._add = compiler.jit(_add, donate_argnums=0)
        self._count = compiler.jit(_count, donate_argnums=0)
        self._penalize = compiler.within(rows_at_once).jit(_penalize, rows_at_once, donate_argnums=0)

    def admit(self, slot: int, penalties: Penalties, tokens: Sequence[int], prompt_length: int) -> None:
        """Give a slot to a sequence that has these `tokens` so far."""
        self._admitted.pop(slot, None)
        self.is_penalized[slot] = penalties != Penalties()
        repetition = min(max(penalties.repetition, 1 / _STRONGEST), _STRONGEST)
        self._strengths[slot] = repetition, penalties.frequency, penalties.presence, penalties.allowed is not None
        if self.is_penalized[slot]:
            self._admitted[slot] = np.hstack(
                [
                    _entries(slot, {*(penalties.allowed or ())}, _ALLOWED),
                    _entries(slot, {*tokens[:prompt_length]} if repetition != 1 else (), _IN_PROMPT),
                    _entries(slot, tokens[prompt_length:], _GENERATED),
                ]
            )

    def reset(self) -> None:
        self._counts = None
        self._admitted = {}

    def penalize(self, scores: Logits, slots: Int32[np.ndarray, " rows"], drafts: np.ndarray) -> Logits:
        """Apply each row's slot's penalties, as if its `drafts` had been generated too. It consumes the scores."""
        self._send_admitted()
        return self._penalize(scores, self._counts, self._used(slots), self._strengths[slots], drafts)

    def count(self, slots: Int32[np.ndarray, " rows"], tokens: Int32[Array, " rows"]) -> None:
        """Count each row's token as generated for its slot, unless it is negative."""
        self._counts = self._count(self._counts, self._used(slots), tokens)

    def calls(self, logits: jax.ShapeDtypeStruct, drafts: int) -> list[Call]:
        by_row = np.zeros(self._rows, np.int32)
        no_drafts = np.zeros((self._rows, drafts), np.int32)
        return [
            Call(self._penalize, (logits, self._shape, by_row, self._strengths[by_row], no_drafts)),
            Call(self._clear, (self._shape, np.zeros(self._shape.shape[0], bool))),
            Call(self._add, (self._shape, np.zeros((3, _ENTRIES_AT_ONCE), np.int32))),
            Call(self._count, (self._shape, by_row, by_row)),
            self._zeros,
        ]

    def _used(self, slots: np.ndarray) -> np.ndarray:
        """The slots, with one past the last in place of those that have no penalty."""
        return np.where(self.is_penalized[slots], slots, self._shape.shape[0]).astype(np.int32)

    def _send_admitted(self) -> None:
        """Send the new sequences' entries together, in chunks of one size."""
        if not self._admitted:
            return
        is_new = np.isin(np.arange(self._shape.shape[0]), [*self._admitted])
        counts = self._clear(self._zeros() if self._counts is None else self._counts, is_new)
        entries = np.hstack([*self._admitted.values()])
        entries = np.pad(entries, [(0, 0), (0, -entries.shape[1] % _ENTRIES_AT_ONCE)])
        for start in range(0, entries.shape[1], _ENTRIES_AT_ONCE):
            counts = self._add(counts, entries[:, start : start + _ENTRIES_AT_ONCE])
        self._counts = counts
        self._admitted = {}


def _entries(slot: int, tokens: Collection[int], amount: int) -> Int32[np.ndarray, "3 entries"]:
    ids = np.fromiter(tokens, np.int32, len(tokens))
    return np.stack([np.full_like(ids, slot), ids, np.full_like(ids, amount)])


def _clear(counts: Counts, is_new: Bool[Array, " slots"]) -> Counts:
    return jnp.where(is_new[:, None], 0, counts)


def _add(counts: Counts, entries: Int32[Array, "3 entries"]) -> Counts:
    slots, tokens, amounts = entries
    return counts.at[slots, tokens].add(amounts, mode="drop")


def _count(counts: Counts, slots: Int32[Array, " rows"], tokens: Int32[Array, " rows"]) -> Counts:
    return counts.at[slots, tokens].add(_GENERATED * (tokens >= 0), mode="drop")


def _penalize(
    rows_at_once: int,
    scores: Logits,
    counts: Counts,
    slots: Int32[Array, " rows"],
    strengths: Float[Array, "rows 4"],
    drafts: Int32[Array, "rows drafts"],
) -> Logits:
    """Penalize in place, a block at a time, up to the last row whose slot is in range."""
    assert len(scores) % rows_at_once == 0

    def one_block(index: Array, scores: Array) -> Array:
        def rows_of(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, index * rows_at_once, rows_at_once)

        repetition, frequency, presence, is_limited = rows_of(strengths).T[..., None]
        own = counts.at[rows_of(slots)].get(mode="clip")  # a row with no slot has no strengths
        for tokens in rows_of(drafts).T:
            own += _GENERATED * (jnp.arange(own.shape[1]) == tokens[:, None])
        generated = own // _GENERATED
        block = rows_of(scores)
        block = jnp.where(own > _ALLOWED, jnp.where(block < 0, block * repetition, block / repetition), block)
        block -= frequency * generated + presence * (generated > 0)
        block += jnp.where((is_limited > 0) & (own & _ALLOWED == 0), -jnp.inf, 0)
        return lax.dynamic_update_slice_in_dim(scores, block, index * rows_at_once, 0)

    count = (jnp.arange(1, len(slots) + 1) * (slots < len(counts))).max()
    return lax.fori_loop(0, (count + rows_at_once - 1) // rows_at_once, one_block, scores)
