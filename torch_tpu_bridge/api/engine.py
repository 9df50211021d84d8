"""Walks requests through the cache, many to a step."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from ..errors import InputError
from ..runtime.batch import free_slot
from ..runtime.cache import make_cache
from ..runtime.step import Step, StepOutput
from ..weights.store import Params
from .request import Request

type _Work = list[tuple[Request, int]]


class Engine:
    """A request is let in when there are pages for all that it may generate, so none is ever evicted.

    Every caller's steps advance every request. Threads share batches, and a paused stream holds nobody up.
    """

    def __init__(self, step: Step, params: Params, pages: int) -> None:
        self.step, self.params, self.pages = step, params, pages
        self._cache: list[jax.Array] | None = None
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._free: list[int] = []
        self._lock, self._closed = threading.Lock(), False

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

    def update(self, change: Callable[[Params], None]) -> None:
        """Change the weights between two steps. Requests that are under way compute their tokens again."""

        def whole() -> None:
            with self._lock:
                self._check_open()
                change(self.params)
                self._requeue()

        with ThreadPoolExecutor(1) as pool:  # an interrupt reaches only the main thread, which waits for this one
            pool.submit(whole).result()

    def close(self) -> None:
        """Free the devices, for good."""
        with self._lock:
            self.params.clear()
            self._cache, self._closed = None, True

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This model is closed. Load it again.")

    def _advance(self) -> None:
        self._check_open()
        cache, self._cache = self._cache or self._start_afresh(), None  # a step that is interrupted takes it along
        self._admit()
        if work := self._schedule():
            chunks = []
            for r, count in work:
                chunk, cache = self.step.prepare(self.params, cache, r.chunk(count), r.tokens, len(r.tokens))
                chunks.append(chunk)
            output, cache = self.step.run(self.params, cache, self.step.limits.pack(chunks))
            for request, count in work:
                request.cached += count
            self._score(work, output)
            self._sample(work, output)
        self._cache = cache

    def _start_afresh(self) -> list[jax.Array]:
        self._requeue()
        return make_cache(self.step.model, self.pages, self.step.limits.page_size)

    def _requeue(self) -> None:
        for request in self._running:
            request.cached, request.pages = 0, []
        self._waiting.extendleft(reversed(self._running))
        self._running, self._free = [], list(range(self.pages))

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
                request.state_slot = free_slot(r.state_slot for r in self._running)
                if self.step.pictures:
                    self.step.pictures.scenes[request.state_slot] = request.scene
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

    def _score(self, work: _Work, output: StepOutput) -> None:
        first = 0
        for request, count in work:
            if not request.options:
                targets = request.tokens[request.cached - count + 1 : request.cached + 1]
                request.add_scores(self.step.score(self.params, output, first, targets).logprobs[:, 0].tolist())
            first += count

    def _sample(self, work: _Work, output: StepOutput) -> None:
        ready = {slot: request for slot, (request, _) in enumerate(work) if request.options and not request.pending}
        if ready:
            sampler, vocab_size = self.step.sampler, self.step.model.vocab_size
            adjustments = {slot: each for slot, request in ready.items() if (each := request.adjustments(vocab_size))}
            draws, positions = [r.draw() for r in ready.values()], [len(r.tokens) for r in ready.values()]
            chosen = sampler.choose(output.logits, list(ready), draws, positions, adjustments)
            tokens, logprobs, _ = jax.device_get(sampler.report(output.logits, chosen, max(ready) + 1))
            for slot, request in ready.items():
                request.add_token(tokens[slot].item(), logprobs[slot].item())
