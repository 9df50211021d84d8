"""The settings of a generation config that ban or bias tokens, applied as Transformers' logits processors do."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from transformers import GenerationConfig

from ..errors import InputError
from .options import whole_number

type TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Constraints:
    """A generation config's logit biases and bans: which tokens may come next, and what is added to their logits.

    `biases` maps a token sequence's prefix to the bias of each token that ends it. A bias of minus infinity is a ban.
    `context_lengths` are the lengths of those prefixes, and the `suppressed` tokens are always banned.
    """

    vocab_size: int
    suppressed: TokenIds
    suppressed_first: TokenIds
    biases: Mapping[TokenIds, Mapping[int, float]]
    context_lengths: Collection[int]
    end_tokens: TokenIds
    min_length: int
    min_new_tokens: int | None

    @staticmethod
    def of(config: GenerationConfig, end_tokens: Collection[int], vocab_size: int) -> "Constraints | None":
        """The constraints as `config` has them now, or None if it has none."""
        suppressed = _tokens("suppress_tokens", config.suppress_tokens)
        suppressed_first = _tokens("begin_suppress_tokens", config.begin_suppress_tokens)
        biases: dict[TokenIds, dict[int, float]] = defaultdict(dict)
        for sequence, bias in _sequence_biases(config, end_tokens).items():
            if sequence[-1] < vocab_size:
                biases[sequence[:-1]][sequence[-1]] = bias
        min_length = _count("min_length", config.min_length) or 0
        min_new_tokens = _count("min_new_tokens", config.min_new_tokens)
        if not (suppressed or suppressed_first or biases or min_length or min_new_tokens):
            return None
        return Constraints(
            vocab_size=vocab_size,
            suppressed=suppressed,
            suppressed_first=suppressed_first,
            biases=dict(biases),
            context_lengths={len(prefix) for prefix in biases},
            end_tokens=tuple(end_tokens),
            min_length=min_length,
            min_new_tokens=min_new_tokens,
        )

    def after(self, tokens: Sequence[int], generated: int) -> dict[int, float]:
        """The biases for what follows `tokens`, whose last `generated` are new."""
        total: dict[int, float] = defaultdict(float)
        for length in self.context_lengths:
            if length <= len(tokens):
                context = tuple(tokens[len(tokens) - length :])
                for token, bias in self.biases.get(context, {}).items():
                    total[token] += bias
        banned = self.suppressed
        if not generated:
            banned += self.suppressed_first
        too_short = len(tokens) < self.min_length if self.min_new_tokens is None else generated < self.min_new_tokens
        if too_short:
            banned += self.end_tokens
        return total | {token: -math.inf for token in banned if token < self.vocab_size}


def _sequence_biases(config: GenerationConfig, end_tokens: Collection[int]) -> dict[TokenIds, float]:
    """The bias of each token sequence in `sequence_bias` and `bad_words_ids`."""
    given: Any = config.sequence_bias
    pairs = given.items() if isinstance(given, Mapping) else _listed("sequence_bias", given)
    biases = {}
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Real)
        if not (is_pair and (pair[1] == -math.inf or abs(pair[1]) < 1e30)):
            raise _invalid("sequence_bias", pair, "pairs of token ids and a bias below infinity")
        sequence, bias = pair
        biases[_tokens("sequence_bias", sequence)] = float(bias)
    for words in _listed("bad_words_ids", config.bad_words_ids):
        sequence = _tokens("bad_words_ids", words)
        if not (len(sequence) == 1 and sequence[0] in end_tokens):  # Transformers never bans these
            biases[sequence] = -math.inf
    if () in biases:
        raise _invalid("sequence_bias or bad_words_ids", [], "phrases of at least one token")
    return biases


def _listed(name: str, value: object) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | set | frozenset | range | None):
        raise _invalid(name, value, "a list there")
    return list(value or ())


def _tokens(name: str, value: object) -> TokenIds:
    tokens = _listed(name, value)
    for token in tokens:
        if not (whole_number(token) and 0 <= token < 2**63):
            raise _invalid(name, token, "token ids")
    return tuple(map(int, tokens))


def _count(name: str, value: Any) -> int | None:
    if not (value is None or whole_number(value)):
        raise _invalid(name, value, "a whole number")
    return value


def _invalid(name: str, value: object, expected: str) -> InputError:
    return InputError(f"{name} in the generation config has {value!r}, but it must have {expected}.")
