"""Walks requests through the cache, many to a step."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np

from ..kernels.paged import Cache
from ..runtime.batch import Chunk
from ..runtime.cache import make_cache
from ..runtime.sampling import Repetition, Sampling, sample
from ..runtime.step import Output, Step
from ..wrappers.weights import Params
from .options import Options
from .request import Request

type _Work = list[tuple[Request, int]]


class Engine:
    """A request is let in when there are pages for all that it may generate, so none is ever evicted.

    Every caller's steps advance every request. Threads share batches, and a paused stream holds nobody up.
    """

    def __init__(self, step: Step, params: Params, pages: int) -> None:
        self.step, self.params, self.pages = step, params, pages
        self._cache: list[Cache] | None = None
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._free: list[int] = []
        self._lock = threading.Lock()

    def run(self, requests: Sequence[Request]) -> Generator[None]:
        """Step until `requests` are done, and yield after each step."""
        try:
            with self._lock:
                self._waiting.extend(requests)
            for request in requests:
                while not request.finish_reason:
                    with self._lock:
                        self._advance()
                    yield
        finally:  # this may run in the garbage collector, so it takes no lock
            for request in requests:
                request.abandoned = True

    def _advance(self) -> None:
        cache, self._cache = self._cache or self._start_afresh(), None  # a step that is interrupted takes it along
        self._admit()
        if work := self._schedule():
            chunks = [Chunk(r.tokens[r.cached : r.cached + count], r.cached, r.pages) for r, count in work]
            output, cache = self.step.run(self.params, cache, self.step.limits.pack(chunks))
            for request, count in work:
                request.cached += count
            self._score(work, output)
            self._sample(work, output)
        self._cache = cache

    def _start_afresh(self) -> list[Cache]:
        for request in self._running:
            request.cached, request.pages = 0, []
        self._waiting.extendleft(reversed(self._running))
        self._running, self._free = [], list(range(self.pages))
        return make_cache(self.step.model, self.pages, self.step.limits.page_size)

    def _admit(self) -> None:
        limits = self.step.limits
        for request in [r for r in self._running if r.finish_reason or r.abandoned]:
            self._running.remove(request)
            self._free += request.pages
        while self._waiting and len(self._running) < limits.max_num_seqs:
            request = self._waiting[0]
            if not (request.finish_reason or request.abandoned):
                if (needed := limits.pages_for(request.length - 1)) > len(self._free):
                    break
                request.pages = [self._free.pop() for _ in range(needed)]
                self._running.append(request)
            self._waiting.popleft()

    def _schedule(self) -> _Work:
        """The oldest go first, so decodes are never kept waiting by a later prompt."""
        work, room = [], self.step.limits.max_num_batched_tokens
        for request in self._running:
            if count := min(request.pending, room):
                work.append((request, count))
                room -= count
        return work

    def _score(self, work: _Work, output: Output) -> None:
        if all(request.options for request, _ in work):
            return
        targets, ends = np.zeros(len(output.hidden), np.int32), np.cumsum([count for _, count in work])
        scored = [
            (r, slice(end - count, end), count) for (r, count), end in zip(work, ends, strict=True) if not r.options
        ]
        for request, rows, count in scored:
            targets[rows] = request.tokens[request.cached - count + 1 : request.cached + 1]
        logprobs = np.asarray(self.step.score(self.params, output.hidden, targets))
        for request, rows, _ in scored:
            request.add_scores(logprobs[rows].tolist())

    def _sample(self, work: _Work, output: Output) -> None:
        ready = {slot: request for slot, (request, _) in enumerate(work) if request.options and not request.pending}
        if ready:
            tokens, logprobs = jax.device_get(sample(output.logits, *_sampling(ready, *output.logits.shape)))
            for slot, request in ready.items():
                request.add_token(int(tokens[slot]), float(logprobs[slot]))


def _sampling(ready: dict[int, Request], slots: int, vocab_size: int) -> tuple[Sampling, Repetition | None]:
    options = [(ready[slot].options if slot in ready else None) or Options() for slot in range(slots)]

    def column(values: Any, dtype: Any = np.float32) -> Any:
        return np.array(list(values), dtype)

    sampling = Sampling(
        temperature=column(o.temperature for o in options),
        top_k=column((min(o.top_k, vocab_size) for o in options), np.int32),
        top_p=column(o.top_p for o in options),
        min_p=column(o.min_p for o in options),
        seed=column((divmod(int(o.seed) % 2**64, 2**32) for o in options), np.uint32),
        position=column((len(ready[slot].tokens) if slot in ready else 0 for slot in range(slots)), np.int32),
    )
    penalized = [slot for slot in ready if options[slot].repetition_penalty != 1]
    if not penalized:
        return sampling, None
    seen: Any = np.zeros((slots, -(-vocab_size // 8)), np.uint8)
    seen[penalized] = [np.packbits(ready[slot].seen(vocab_size)) for slot in penalized]
    return sampling, Repetition(column(o.repetition_penalty for o in options), seen)
