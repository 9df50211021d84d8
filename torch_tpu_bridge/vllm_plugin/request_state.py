"""A request as the runner knows it, and what its sampling parameters ask of the next token."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

from ..runtime.batch import PageTableRow
from ..runtime.sampler import LogitsAdjustments, pack_sampling_params, token_bits
from ..runtime.sampling import Logprobs


class ScheduledRequests(NamedTuple):
    """The requests of one step, by row: their ids, their slots, and their tokens computed and scheduled."""

    names: list[str]
    slots: np.ndarray
    computed_lens: np.ndarray
    counts: np.ndarray


class RequestState:
    """A running request. One that is preempted is forgotten, and comes back as new with the tokens it had generated."""

    def __init__(self, data: NewRequestData, vocab_size: int, spare_seed: int, pages: PageTableRow) -> None:
        self.id = data.req_id
        self.params = params = data.sampling_params or SamplingParams()
        self.pooling = data.pooling_params
        self.tokens = list(data.prefill_token_ids)
        self.prompt_length = data.prompt_len
        self.pages = pages
        pages.extend(data.block_ids)
        self.adapter = data.lora_request.lora_name if data.lora_request else None
        self.reuses_cache = data.num_computed_tokens > 0
        resumed = len(self.tokens) > self.prompt_length
        # Those of the chunks so far, for as long as more are wanted.
        self.prompt_logprobs: list[Logprobs] | None = None if params.prompt_logprobs is None or resumed else []

        seed = spare_seed if params.seed is None else params.seed
        self.packed_params = pack_sampling_params(
            params.temperature, params.top_k, params.top_p, early_min_p=params.min_p, seed=seed
        )
        self._vocab_size = vocab_size
        self._counts = Counter(self.tokens[self.prompt_length :])
        self._seen = None if params.repetition_penalty == 1 else token_bits(self.tokens, vocab_size)
        self._disallowed = ~token_bits(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else None
        self._penalized = bool(params.frequency_penalty or params.presence_penalty)
        bans = params.allowed_token_ids, params.bad_words_token_ids, params.min_tokens
        self.has_adjustments = any((self._penalized, self._seen is not None, params.logit_bias, *bans))

    def append(self, token: int) -> None:
        """The runner calls this only for sequences whose later steps read their tokens."""
        self.tokens.append(token)
        if self._penalized:
            self._counts[token] += 1
        if self._seen is not None:
            token_bits([token], self._vocab_size, self._seen)

    def adjustments_along(self, drafts: list[int], grammar: np.ndarray | None) -> Iterator[LogitsAdjustments]:
        """For its next token, and then for the one after each of `drafts`. `grammar` has a row for each."""
        future = copy.copy(self)
        future.tokens = self.tokens.copy()
        future._counts = self._counts.copy()
        for at, token in enumerate([*drafts, 0]):
            yield future.adjustments(None if grammar is None else grammar[at])
            future._seen = copy.copy(future._seen)
            future.append(max(token, 0))

    def adjustments(self, grammar: np.ndarray | None) -> LogitsAdjustments:
        """Those of its next token's logits. `grammar` is this request's row of vLLM's bitmask."""
        p = self.params
        counts = self._counts.items() if self._penalized else ()
        penalties = {token: -p.frequency_penalty * n - p.presence_penalty for token, n in counts}
        return LogitsAdjustments(p.logit_bias or {}, self._banned(grammar), self._seen, p.repetition_penalty, penalties)

    def _banned(self, grammar: np.ndarray | None) -> np.ndarray | None:
        generated = len(self.tokens) - self.prompt_length
        too_early = generated < self.params.min_tokens
        words = [word for word in self.params.bad_words_token_ids or () if len(word) - 1 <= generated]
        if not (too_early or words) and grammar is None:
            return self._disallowed
        ends = (word[-1] for word in words if self.tokens[len(self.tokens) - len(word) + 1 :] == word[:-1])
        banned = token_bits(ends, self._vocab_size)
        if self._disallowed is not None:
            banned |= self._disallowed
        if grammar is not None:
            allowed = grammar.view(np.uint8)[: len(banned)]
            banned |= ~np.pad(allowed, (0, len(banned) - len(allowed)))
        if too_early:
            stricter = token_bits(self.params.all_stop_token_ids, self._vocab_size, banned.copy())
            # As in vLLM, a grammar that can only end may do so before `min_tokens`.
            if grammar is None or not np.unpackbits(stricter, count=self._vocab_size, bitorder="little").all():
                return stricter
        return banned
