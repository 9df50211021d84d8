"""The settings of a generation config that ban or bias tokens, applied as Transformers' logits processors do."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from transformers import GenerationConfig

from ..errors import InputError
from ..runtime.sampler import token_bits
from .options import whole_number

type Phrase = tuple[int, ...]


@dataclass(frozen=True)
class Constraints:
    """Which tokens may come next, and what is added to their logits.

    `biases` maps a phrase's earlier tokens to the bias of each last one. A bias of minus infinity is a ban.
    """

    vocab_size: int
    suppressed: np.ndarray
    suppressed_first: Phrase
    biases: Mapping[Phrase, Mapping[int, float]]
    context_lengths: Collection[int]
    end_tokens: Phrase
    min_length: int
    min_new_tokens: int | None

    @staticmethod
    def of(config: GenerationConfig, end_tokens: Collection[int], vocab_size: int) -> "Constraints | None":
        """The constraints as `config` has them now, or None if it has none."""
        suppressed = _tokens("suppress_tokens", config.suppress_tokens)
        first = _tokens("begin_suppress_tokens", config.begin_suppress_tokens)
        biases: dict[Phrase, dict[int, float]] = defaultdict(dict)
        for phrase, bias in _phrases(config, end_tokens).items():
            if phrase[-1] < vocab_size:
                biases[phrase[:-1]][phrase[-1]] = bias
        min_length = _count("min_length", config.min_length) or 0
        min_new_tokens = _count("min_new_tokens", config.min_new_tokens)
        if not (suppressed or first or biases or min_length or min_new_tokens):
            return None
        bits = token_bits(suppressed, vocab_size)
        lengths = {len(context) for context in biases}
        return Constraints(vocab_size, bits, first, dict(biases), lengths, (*end_tokens,), min_length, min_new_tokens)

    def after(self, tokens: Sequence[int], generated: int) -> tuple[dict[int, float], np.ndarray]:
        """The biases and the banned tokens' bits for what follows `tokens`, whose last `generated` are new."""
        total: dict[int, float] = defaultdict(float)
        for length in self.context_lengths:
            if length <= len(tokens):
                for token, bias in self.biases.get(tuple(tokens[len(tokens) - length :]), {}).items():
                    total[token] += bias
        banned = [token for token, bias in total.items() if bias == -math.inf]
        if not generated:
            banned += self.suppressed_first
        if len(tokens) < self.min_length if self.min_new_tokens is None else generated < self.min_new_tokens:
            banned += self.end_tokens
        finite = {token: bias for token, bias in total.items() if bias != -math.inf}
        return finite, token_bits(banned, self.vocab_size, self.suppressed.copy())


def _phrases(config: GenerationConfig, end_tokens: Collection[int]) -> dict[Phrase, float]:
    given: Any = config.sequence_bias
    phrases = {}
    for pair in given.items() if isinstance(given, Mapping) else _listed("sequence_bias", given):
        paired = isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Real)
        if not (paired and (pair[1] == -math.inf or abs(pair[1]) < 1e30)):
            raise _invalid("sequence_bias", pair, "pairs of token ids and a bias below infinity")
        phrases[_tokens("sequence_bias", pair[0])] = float(pair[1])
    for words in _listed("bad_words_ids", config.bad_words_ids):
        phrase = _tokens("bad_words_ids", words)
        if not (len(phrase) == 1 and phrase[0] in end_tokens):  # Transformers never bans these
            phrases[phrase] = -math.inf
    if () in phrases:
        raise _invalid("sequence_bias or bad_words_ids", [], "phrases of at least one token")
    return phrases


def _listed(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | set | frozenset | range | None):
        raise _invalid(name, value, "a list there")
    return list(value or ())


def _tokens(name: str, value: Any) -> Phrase:
    tokens = _listed(name, value)
    for token in tokens:
        if not (whole_number(token) and 0 <= token < 2**63):
            raise _invalid(name, token, "token ids")
    return tuple(map(int, tokens))


def _count(name: str, value: Any) -> int | None:
    if not (value is None or whole_number(value)):
        raise _invalid(name, value, "a whole number")
    return value


def _invalid(name: str, value: Any, expected: str) -> InputError:
    return InputError(f"{name} in the generation config has {value!r}, but it must have {expected}.")
