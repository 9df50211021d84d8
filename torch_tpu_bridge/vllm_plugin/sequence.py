"""A request as the runner knows it, and what its sampling parameters ask of the next token."""

from collections import Counter

import numpy as np
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

from ..runtime.choice import Choice, token_bits
from ..runtime.sampling import Report


class Sequence:
    """A request that is preempted is forgotten, and comes back as a new one with the tokens it had generated."""

    def __init__(self, data: NewRequestData, vocab_size: int, spare_seed: int, state_slot: int) -> None:
        assert data.sampling_params is not None
        self.params: SamplingParams = data.sampling_params
        self.id, self.tokens, self.prompt_length = data.req_id, list(data.prefill_token_ids), data.prompt_len
        self.pages, self.cached, self.state_slot = list(data.block_ids[0]), data.num_computed_tokens, state_slot
        self.flying_slot: int | None = None  # where its newest token is, while that is still on the device
        resumed = len(self.tokens) > self.prompt_length
        self.prompt_reports: list[Report] | None = None if self.params.prompt_logprobs is None or resumed else []

        self._vocab_size, self._counts = vocab_size, Counter(self.tokens[self.prompt_length :])
        self._seed = spare_seed if self.params.seed is None else self.params.seed
        self._seen = None if self.params.repetition_penalty == 1 else token_bits(self.tokens, vocab_size)
        allowed = self.params.allowed_token_ids
        self._disallowed = ~token_bits(allowed, vocab_size) if allowed else None

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.flying_slot is not None)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.flying_slot = None
        self._counts[token] += 1
        if self._seen is not None:
            token_bits([token], self._vocab_size, self._seen)

    def choice(self, grammar: np.ndarray | None) -> Choice:
        """`grammar` is this request's row of vLLM's bitmask."""
        p, penalties = self.params, {}
        if p.frequency_penalty or p.presence_penalty:
            penalties = {token: -p.frequency_penalty * n - p.presence_penalty for token, n in self._counts.items()}
        return Choice(
            temperature=p.temperature,
            top_k=p.top_k,
            top_p=p.top_p,
            early_min_p=p.min_p,
            seed=self._seed,
            position=len(self.tokens),
            repetition_penalty=p.repetition_penalty,
            seen=self._seen,
            banned=self._banned(grammar),
            bias=p.logit_bias or {},
            penalties=penalties,
        )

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
            if not np.unpackbits(stricter, count=self._vocab_size, bitorder="little").all():  # else it can only end
                return stricter
        return banned
