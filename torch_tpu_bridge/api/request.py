"""One prompt on its way through the model, and what becomes of it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..runtime.batch import Chunk
from ..runtime.images import PromptImages
from ..runtime.penalties import Penalties
from ..runtime.sampler import LogitsAdjustments, pack_sampling_params
from ..runtime.sampling import Logprobs
from .constraints import Constraints
from .detokenizer import IncrementalDetokenizer
from .grammar import JsonGrammar
from .options import GenerationOptions


@dataclass(frozen=True)
class Completion:
    """What a model generated for one prompt.

    `token_ids` are the new tokens, an end-of-sequence token included, and `logprobs` the model's own for each.
    `text` ends before any stop string, and is empty if the checkpoint has no tokenizer.
    `top_logprobs`, if they were asked for, map the likeliest token ids at each step to theirs, the likeliest first.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(eq=False)
class Request:
    """A sequence in the engine. It is done at `length` tokens. With no `options` it is only scored.

    Attributes:
        top: How many of the likeliest tokens it wants in `top_logprobs`, at each token that it generates or scores.
        in_flight: 1 while its newest token is only on the devices.
        pages: Those that it holds in each cache group. The first `cached_pages` are in the prefix cache.
        page_keys: The prefix cache's key for each full page of its tokens, if it `is_shareable`.
        parent: The request that it waits for, and forks from when that has `num_computed` tokens too.
    """

    tokens: list[int]
    length: int
    options: GenerationOptions | None = None
    detokenizer: IncrementalDetokenizer | None = None
    end_tokens: Collection[int] = ()
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    abandoned: bool = False
    num_computed: int = 0
    in_flight: int = 0
    pages: list[list[int]] = field(default_factory=list)
    cached_pages: int = 0
    is_shareable: bool = False
    page_keys: list[bytes] = field(default_factory=list)
    parent: "Request | None" = None
    page_table: Sequence[int] | np.ndarray = ()
    state_slot: int = 0
    images: PromptImages | None = None
    constraints: Constraints | None = None
    grammar: JsonGrammar | None = None
    no_token_left: bool = False
    top: int = 0
    top_logprobs: list[dict[int, float]] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.finish_reason is not None or self.abandoned

    @property
    def pending(self) -> int:
        """Tokens still to enter the cache. The last of all predicts nothing that is wanted, and never does."""
        return min(len(self.tokens) + self.in_flight, self.length - 1) - self.num_computed

    def chunk(self, count: int) -> Chunk:
        prompt_length = len(self.tokens) - (len(self.logprobs) if self.options else 0)
        token_ids = self.tokens[self.num_computed : self.num_computed + count] or [-1 - self.state_slot]
        return Chunk(token_ids, self.num_computed, self.page_table, prompt_length, self.state_slot)

    def packed_params(self) -> bytes:
        options = self.options
        assert options
        return pack_sampling_params(options.temperature, options.top_k, options.top_p, options.min_p, seed=options.seed)

    def penalties(self) -> Penalties:
        assert self.options
        return Penalties(repetition=self.options.repetition_penalty)

    def adjustments(self) -> LogitsAdjustments:
        bias = self.constraints.after(self.tokens, len(self.logprobs)) if self.constraints else {}
        return LogitsAdjustments(bias, self.grammar.banned() if self.grammar else None)

    def likeliest(self, report: Logprobs, row: int) -> dict[int, float]:
        """Its entry of `top_logprobs`, from a row of a report that is on the host."""
        own = row, slice(1, 1 + self.top)
        return dict(zip(report.token_ids[own].tolist(), report.logprobs[own].tolist(), strict=True))

    def add_scores(self, report: Logprobs) -> None:
        count = len(report.ranks)
        first = self.num_computed - count
        self.logprobs[first:] = report.logprobs[:, 0].tolist()
        if self.top:
            self.top_logprobs[first:] = [self.likeliest(report, row) for row in range(count)]
        self.finish_reason = None if self.pending else "length"

    def add_token(self, token: int, logprob: float) -> None:
        if token < 0:  # its caller raises, since this step may be another thread's
            self.no_token_left = True
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        ended = token in self.end_tokens
        full = len(self.tokens) == self.length
        shown = [] if ended else [token]
        if self.grammar:
            self.grammar.advance(token)
            ended |= self.grammar.is_complete
        if self.detokenizer:
            self.detokenizer.add(shown, last=ended or full)
            ended |= self.detokenizer.stopped
        self.finish_reason = "stop" if ended else "length" if full else None

    def fail(self) -> None:
        """End the request, since the model has computed NaN. Its caller finds that among the log-probabilities."""
        self.logprobs.append(math.nan)
        self.finish_reason = "stop"

    def scores(self) -> list[Any]:
        """Each token's log-probability. With `top`, it is paired with whether the token is the likeliest."""
        if not self.top:
            return self.logprobs
        scored = zip(self.tokens[1:], self.logprobs, self.top_logprobs, strict=True)
        return [(logprob, token in likeliest) for token, logprob, likeliest in scored]

    def completion(self) -> Completion:
        assert self.finish_reason
        text = self.detokenizer.text if self.detokenizer else ""
        token_ids = self.tokens[-len(self.logprobs) :]
        return Completion(text, token_ids, self.logprobs, self.finish_reason, self.top_logprobs or None)
