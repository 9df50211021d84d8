"""The library's engine: it runs the scheduler's steps, one ahead of the host."""

import math
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..errors import InputError
from ..runtime.cache import make_cache
from ..runtime.feature import Feature
from ..runtime.fork import CacheCopier
from ..runtime.model_runner import ModelRunner
from ..runtime.sampler import RowsToSample, top_bucket
from ..runtime.sampling import Logprobs
from ..runtime.step import Step, StepOutput
from ..weights.conversion import Named
from ..weights.store import Params
from .request import Request
from .scheduler import Scheduler, Work


class _InFlight(NamedTuple):
    """A step's tokens while they are on the devices. A row that is not `ready` is only checked for NaN."""

    requests: dict[int, Request]
    ready: set[int]
    tokens: jax.Array
    logprobs: jax.Array
    report: Logprobs | None  # of the likeliest tokens, if any request wants them


class Engine:
    """Runs requests to their end, many to a step.

    A step starts before the host has read the last one's tokens. So a request that stops early has one step too many,
    whose token is dropped.

    Every caller's steps advance every request. Threads share batches, and a paused stream holds nobody up.
    """

    def __init__(
        self, step: Step, params: Params, pages: int, features: Sequence[Feature] = (), prefix_caching: bool = True
    ) -> None:
        self.step = step
        self.params = params
        self.pages = pages
        self._model = ModelRunner(step, params, features)
        self._scheduler = Scheduler(step, pages, prefix_caching)
        self._copier = CacheCopier(step)
        self._cache: list[jax.Array] | None = None
        self._in_flight: _InFlight | None = None
        self._lock = threading.Lock()
        self._closed = False

    def run(self, requests: Sequence[Request]) -> Generator[None]:
        """Step until `requests` are done, and yield after each step."""
        try:
            with self._lock:
                self._scheduler.waiting.extend(requests)
            for request in requests:
                while not request.finish_reason:
                    with self._lock:
                        self._step()
                    yield
        finally:  # this may run in the garbage collector, so it takes no lock
            for request in requests:
                request.abandoned = True

    def update(self, weights: Callable[[], Iterable[Named]]) -> None:
        """Replace weights between two steps. Requests that are under way compute their tokens again."""
        with self._lock:
            self._check_open()
            self.step.model.update_weights(self.params, weights)
            self._restart()

    def close(self) -> None:
        """Free the devices, for good."""
        with self._lock:
            self.params.clear()
            self._restart()
            self._cache = None
            self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This model is closed. Load it again.")

    def _step(self) -> None:
        """Admit, schedule and run. Then, while the devices work, collect the last step's tokens, and sample."""
        self._check_open()
        cache = self._cache or self._start_afresh()
        self._cache = None  # a step that is interrupted takes it along
        cache = self._admit(cache)
        work = [] if self._first_token_is_due() else self._scheduler.schedule()
        if work:
            output, cache = self._run(cache, work)
            self._collect()
            self._score(work, output)
            self._sample(work, output)
        else:
            self._collect()
        self._cache = cache

    def _start_afresh(self) -> list[jax.Array]:
        self._restart()
        return make_cache(self.step.model, self.pages, self.step.limits.page_size)

    def _restart(self) -> None:
        self._in_flight = None
        self._scheduler.restart()
        self._model.reset()

    def _admit(self, cache: list[jax.Array]) -> list[jax.Array]:
        if self.step.loses_nan and any(request.parent for request in self._scheduler.running):
            self._collect()  # nothing may fork from a sequence whose NaN is still to be found
        for request in self._scheduler.admit():
            slot = request.state_slot
            if request.options:
                self.step.sampler.admit(slot, request.packed_params(), request.penalties(), request.tokens)
            for feature in self._model.features:
                feature.admit(slot, request)
        for fork in self._scheduler.forks():
            cache = self._copier.copy(cache, fork.pages, fork.state_slots)
        return cache

    def _first_token_is_due(self) -> bool:
        """Whether a lone request's first token is on its way. It must not wait for the next bucket to be compiled."""
        running = self._scheduler.running
        return len(running) == 1 and running[0].in_flight > 0 and not running[0].logprobs

    def _run(self, cache: list[jax.Array], work: Work) -> tuple[StepOutput, list[jax.Array]]:
        chunks = []
        for request, count in work:
            length = len(request.tokens) + request.in_flight
            chunk, cache = self._model.prepare(cache, request.chunk(count), request.tokens, length)
            chunks.append(chunk)
            request.num_computed += count
        return self._model.run(cache, self.step.limits.pack(chunks))

    def _collect(self) -> None:
        """Wait for the last step's tokens, and give them to their requests."""
        last = self._in_flight
        if not last:
            return
        self._in_flight = None
        tokens, logprobs = (array.ravel().tolist() for array in jax.device_get((last.tokens, last.logprobs)))
        report = last.report and jax.device_get(last.report)
        for row, request in last.requests.items():
            request.in_flight = 0
            if request.has_ended:
                continue
            if math.isnan(logprobs[row]):
                request.fail()
            elif row in last.ready:
                if report and request.top:
                    request.top_logprobs.append(request.likeliest(report, row))
                request.add_token(tokens[row], logprobs[row])
                self._scheduler.cache_pages(request)

    def _score(self, work: Work, output: StepOutput) -> None:
        first = 0
        for request, count in work:
            if not request.options:
                targets = request.tokens[request.num_computed - count + 1 : request.num_computed + 1]
                request.add_scores(self.step.score(self.params, output, first, targets, request.top))
            first += count

    def _sample(self, work: Work, output: StepOutput) -> None:
        sampler = self.step.sampler
        generating = {
            row: request for row, (request, _) in enumerate(work) if request.options and not request.has_ended
        }
        ready = {row: request for row, request in generating.items() if not request.pending}
        checked = generating if self.step.loses_nan else ready
        if not checked:
            return
        adjustments = {row: each.adjustments() for row, each in ready.items() if each.constraints or each.grammar}
        slots = [request.state_slot if row in ready else sampler.no_slot for row, request in checked.items()]
        positions = [len(request.tokens) for request in checked.values()]
        rows = RowsToSample(np.array([*checked]), np.array(slots), np.array(positions))
        tokens, logprobs, _ = self._model.sample(output, rows, adjustments, keep_logits=True)
        if logprobs is None:
            logprobs = sampler.logprobs(output.logits, tokens, max(checked) + 1).logprobs
        report = None
        if wanted := [request.top for request in ready.values() if request.top]:
            top = top_bucket(wanted, self.step.model.vocab_size)
            report = sampler.logprobs(output.logits, tokens, max(ready) + 1, top)
        for request in ready.values():
            request.in_flight = 1
        self._in_flight = _InFlight(checked, {*ready}, tokens, logprobs, report)
