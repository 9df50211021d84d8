"""Structured output for `generate`: llguidance says which tokens keep a continuation within a JSON schema."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerBase

from ..errors import InputError, UnsupportedError
from ..kernels.arrays import ceil_div

# Where any whitespace is allowed, a model may write nothing else.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonGrammar:
    """One sequence's place in the grammar of a schema."""

    def __init__(
        self, schema: Any, tokenizer: PreTrainedTokenizerBase, vocab_size: int, end_tokens: Collection[int]
    ) -> None:
        vocabulary = _vocabulary(tokenizer, max(vocab_size, len(tokenizer)), tuple(sorted(end_tokens)))
        self._matcher = LLMatcher(vocabulary, _grammar(schema), log_level=0)
        self._mask_bytes = ceil_div(vocab_size, 8)
        self.check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def banned(self) -> np.ndarray:
        """A bitmask of the tokens that may not come next."""
        return ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: self._mask_bytes]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def check(self) -> None:
        """Raise if the schema is not valid, has a keyword that would not be enforced, or has proved too complex."""
        if error := self._matcher.get_error():
            raise InputError(f"json_schema cannot be followed: {error.strip()}")


def _grammar(schema: Any) -> str:
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, dict) and schema.keys() & {"schema", "json_schema"}:  # nothing in it would be enforced
            raise ValueError('it wraps one, as in a request to OpenAI. Give what is under "schema".')
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), _SPACING)
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not a JSON schema: {error}") from error


@lru_cache(4)
def _vocabulary(tokenizer: Any, size: int, end_tokens: tuple[int, ...]) -> LLTokenizer:
    try:
        return llguidance.hf.from_tokenizer(tokenizer, size, [token for token in end_tokens if token < size] or None)
    except ValueError as error:
        raise UnsupportedError(f"json_schema cannot be used with a {type(tokenizer).__name__}: {error}") from error
