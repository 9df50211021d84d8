"""A request as the runner knows it, and what its sampling parameters ask of the next token."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

from ..runtime.batch import PageTableRow
from ..runtime.penalties import Penalties
from ..runtime.sampler import LogitsAdjustments, pack_sampling_params, token_bits
from ..runtime.sampling import Logprobs


class ScheduledRequests(NamedTuple):
    """The requests of one step, by row: their ids, their slots, and their tokens computed and scheduled."""

    names: list[str]
    slots: np.ndarray
    computed_lens: np.ndarray
    counts: np.ndarray


class SuppressedTokens(NamedTuple):
    """A generation config's `suppress_tokens` and `begin_suppress_tokens`."""

    always: tuple[int, ...] = ()
    at_first: tuple[int, ...] = ()


class RequestState:
    """A running request. One that is preempted is forgotten, and comes back as new with the tokens it had generated."""

    def __init__(
        self,
        data: NewRequestData,
        vocab_size: int,
        spare_seed: int,
        pages: PageTableRow,
        suppressed: SuppressedTokens,
    ) -> None:
        self.id = data.req_id
        params = data.sampling_params or SamplingParams()
        self.params = params
        self.pooling = data.pooling_params
        self.tokens = list(data.prefill_token_ids)  # new ones are added only if its later steps read them
        self.prompt_length = data.prompt_len
        self.pages = pages
        pages.extend(data.block_ids)
        self.adapter = data.lora_request.lora_name if data.lora_request else None
        self.reuses_cache = data.num_computed_tokens > 0
        resumed = len(self.tokens) > self.prompt_length
        # The log-probabilities of the prompt's chunks so far, for as long as more are wanted.
        self.prompt_logprobs: list[Logprobs] | None = None if params.prompt_logprobs is None or resumed else []

        seed = spare_seed if params.seed is None else params.seed
        self.packed_params = pack_sampling_params(
            params.temperature, params.top_k, params.top_p, early_min_p=params.min_p, seed=seed
        )
        self.penalties = Penalties(
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            params.allowed_token_ids or None,
        )
        self._suppressed = SuppressedTokens() if params.allowed_token_ids else suppressed
        self.has_adjustments = any(
            (params.logit_bias, params.bad_words_token_ids, params.min_tokens, *self._suppressed)
        )
        # How many of its last tokens its adjustments depend on.
        self.lookback = max(map(len, params.bad_words_token_ids or ()), default=1) - 1
        self._vocab_size = vocab_size

    def is_adjusted_at(self, position: int) -> bool:
        """Whether the token at that position may have `adjustments`, apart from a grammar's."""
        params = self.params
        return bool(
            params.logit_bias or params.bad_words_token_ids or self._suppressed_at(position)
        ) or self._is_too_early(position)

    def adjustments(self, position: int, grammar: np.ndarray | None, drafts: Sequence[int] = ()) -> LogitsAdjustments:
        """The biases and bans for the token at `position`, after its `drafts`. `grammar` is a row of vLLM's bitmask."""
        recent = [*self.tokens[len(self.tokens) - min(self.lookback, len(self.tokens)) :], *drafts]
        bans = [
            word[-1]
            for word in self.params.bad_words_token_ids or ()
            if len(word) - 1 <= position - self.prompt_length and recent[len(recent) - len(word) + 1 :] == word[:-1]
        ]
        bans += self._suppressed_at(position)
        banned = None
        if grammar is not None:
            banned = token_bits((), self._vocab_size)
            allowed = grammar.view(np.uint8)[: len(banned)]
            banned[: len(allowed)] = allowed
            banned = ~banned
        if self._is_too_early(position):
            stricter = [*bans, *(token for token in self.params.all_stop_token_ids if 0 <= token < self._vocab_size)]
            # As in vLLM, a grammar that can only end may do so before `min_tokens`.
            if banned is None or self._leaves_a_token(banned, stricter):
                bans = stricter
        return LogitsAdjustments((self.params.logit_bias or {}) | dict.fromkeys(bans, -math.inf), banned)

    def _suppressed_at(self, position: int) -> tuple[int, ...]:
        return self._suppressed.always + (self._suppressed.at_first if position == self.prompt_length else ())

    def _is_too_early(self, position: int) -> bool:
        return position - self.prompt_length < self.params.min_tokens

    def _leaves_a_token(self, banned: np.ndarray, bans: list[int]) -> bool:
        banned = token_bits(bans, self._vocab_size, banned.copy())
        if self.penalties.allowed:
            banned |= ~token_bits(self.penalties.allowed, self._vocab_size)
        return not np.unpackbits(banned, count=self._vocab_size, bitorder="little").all()
