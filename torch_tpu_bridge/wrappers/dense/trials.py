"""Tries, on a few tokens and with the real weights, what the dense route assumes and a trace cannot show."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import UnsupportedError

# From a cut and token ids to the logits of the tokens from the cut on, after a call with those before it.
type Run = Callable[[int, np.ndarray], np.ndarray]

TRIAL = 7


def check_causal(module: Any, run: Run, vocab_size: int) -> None:
    """Raise if a token's logits depend on the tokens after it, which would make chunked prefill wrong."""
    ids = _ids(vocab_size)
    whole = run(0, ids)
    for place in range(1, TRIAL):
        moved = _distances(whole, run(0, np.where(np.arange(TRIAL) < place, ids, ids + 1)))
        if moved[:place].max() > moved[place:].max() * (1e-4 if whole.dtype == np.float32 else 5e-2):
            hint = " Its config does not set is_decoder." if getattr(module.config, "is_decoder", 1) is False else ""
            raise UnsupportedError(f"{type(module).__name__} is not causal: its tokens attend to later ones.{hint}")


def takes_chunks(module: Any, run: Run, vocab_size: int) -> bool:
    """Whether the model is right for several tokens after cached ones. It raises if it is wrong even for one.

    `generate` gives several tokens only to an empty cache, so a model's code may be right for nothing else.
    """
    ids = _ids(vocab_size)
    whole = run(0, ids)
    rounding = np.abs(whole.astype(np.float32) - whole.astype(np.float32).mean(1, keepdims=True)).max()
    rounding *= 1e-3 if whole.dtype == np.float32 else 0.1
    try:
        if _distances(whole[1:], run(1, ids)).max() <= rounding:
            return True
    except UnsupportedError:  # single tokens still serve
        pass
    off = _distances(whole[-1:], run(TRIAL - 1, ids)).max()
    if off > rounding:
        raise UnsupportedError(
            f"{type(module).__name__} gives other logits with its cache than without, by {off:.2g}. The cache may lack"
            " some of its state."
        )
    return False


def _ids(vocab_size: int) -> np.ndarray:
    """Token ids for a trial, away from both ends of the vocabulary, where special tokens lie."""
    return np.linspace(vocab_size / 5, vocab_size * 3 / 5, TRIAL).astype(np.int32)


def _distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.abs(one.astype(np.float32) - other.astype(np.float32)).max(1)
