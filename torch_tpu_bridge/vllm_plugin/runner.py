"""Turns vLLM's schedule into a `Batch`, runs the step, and samples.

Nothing here waits for the step that it has just started. The newest tokens go into the next batch on the device, and
reach the host only once that batch is under way. What every sequence needs is kept in arrays, so an ordinary decode
costs no Python of its own, and a step of such decodes is one launch.
"""

from collections import deque
from collections.abc import Collection
from itertools import compress
from typing import Any

import jax
import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ..compile_cache.jit import Call
from ..runtime.batch import Batch, Chunk, PageTableRow
from ..runtime.cache import make_cache
from ..runtime.model_runner import ModelRunner
from ..runtime.sampler import LogitsAdjustments, RowsToSample, top_bucket
from ..runtime.step import Step
from ..runtime.warm_up import run_each
from ..weights.store import Params
from .failures import Failure
from .features.enabled import Features
from .features.protocol import RunningStep, SamplingRows
from .request_state import RequestState, ScheduledRequests, SuppressedTokens
from .results import AsyncStepResult, StepResult, logprobs_wanted, score_prompts

_NO_REQUESTS: tuple[list[str], np.ndarray] = [], np.zeros(0, int)


class Runner:
    """The worker's state between steps. A sequence's slot is its entry in these arrays and any recurrent state.

    `most_logprobs` is how many of the likeliest tokens a request may ask for.
    """

    def __init__(
        self, step: Step, params: Params, pages: int, most_logprobs: int, seed: int, features: Features
    ) -> None:
        self.step = step
        self.params = params
        self.features = features
        self.sequences: dict[str, RequestState] = {}
        self._model = ModelRunner(step, params, features.enabled)
        self._cache = make_cache(step.model, pages, step.limits.page_size)
        self._pages = pages
        self.has_caches = True
        self._most_logprobs = most_logprobs
        self._suppressed = next((each.suppressed for each in features if each.suppressed), SuppressedTokens())
        self._seeds = np.random.default_rng(seed)

        slots = step.limits.max_num_seqs
        self._slots: dict[str, int] = {}
        self._looked_up = _NO_REQUESTS
        self._free_slots = list(range(slots))
        self._owners = np.zeros(slots, object)
        self._tables = np.zeros((slots, sum(step.limits.table_widths)), np.int32)
        self._num_computed = np.zeros(slots, int)
        self._lengths = np.zeros(slots, int)  # with any token that is still on the device
        self._known_lengths = np.zeros(slots, int)  # how many tokens a batch takes from the request's own list
        self._horizons = np.zeros(slots, int)

        self._watched: set[str] = set()  # the requests that need more than the arrays hold
        self._watches_all = bool(self._model.restart_length) or any(each.samples_on_host for each in features)
        self._running: tuple[RunningStep, SamplingRows, RowsToSample] | None = None
        self._in_flight: deque[AsyncStepResult] = deque()  # those that have tokens for watched requests

    def execute(self, schedule: SchedulerOutput) -> ModelRunnerOutput | None:
        """Start the step. vLLM then calls `sample`, unless this returns a result."""
        self._collect(leave=1)
        for feature in self.features:
            self._cache = feature.move_pages(schedule, self._cache)
        self._update(schedule)
        if not schedule.num_scheduled_tokens:
            return ModelRunnerOutput([])
        scheduled = self._scheduled(schedule.num_scheduled_tokens)
        failures = self.features.prepare(scheduled, schedule)
        batch = self._pack(scheduled)
        for feature in self.features:
            feature.edit_batch(batch, scheduled, schedule)
        rows = self._sampling_rows(scheduled, failures)
        to_sample = self._rows_to_sample(scheduled, rows)
        is_ordinary = not schedule.has_structured_output_requests and self._is_ordinary(batch, rows, to_sample)
        if is_ordinary:
            self.step.sampler.write_settings(to_sample, np.asarray(batch.sampling))
        output, self._cache = self._model.run(self._cache, batch)
        running = RunningStep(scheduled, batch, output if is_ordinary else output._replace(sampled=None), failures)
        for feature in self.features:
            if result := feature.after_step(running, self.sequences):
                return result
        self._running = running, rows, to_sample
        return None

    def sample(self, grammar: GrammarOutput | None) -> AsyncStepResult | ModelRunnerOutput:
        """Sample from the step that `execute` has started."""
        assert self._running
        running, rows, to_sample = self._running
        self._running = None
        scheduled = running.scheduled
        if grammar:
            rows = self._with_grammars(rows, scheduled, grammar)
        scores, failures = score_prompts(
            self.step, self.params, self._most_logprobs, scheduled, rows.requests, running.output
        )
        failures |= running.failures
        for feature in self.features:
            if samples := feature.sample(running, rows):
                lengths = [len(self.sequences[name].tokens) for name in scheduled.names]
                self._lengths[scheduled.slots] = self._known_lengths[scheduled.slots] = lengths
                failures = samples.failures | failures
                return StepResult(scheduled.names, samples.token_ids, samples.logprobs, scores, failures=failures)
        result = self._sample_on_device(running, rows, to_sample, scores, failures)
        if result.watched:
            self._in_flight.append(result)
        return result

    def warm_up(self, calls: list[Call]) -> None:
        """Run each program once, beside all that stays on the devices."""
        drafts = [feature for feature in self.features if feature.draft]
        weights = [self.params, *(feature.draft_params for feature in drafts)]
        run_each(calls, weights, [self._cache, *(feature.draft_cache for feature in drafts)])
        for feature in self.features:
            feature.run_once()

    def probe(self, bucket: int | None = None) -> None:
        """Run a step that changes nothing, in `bucket` or else in the smallest that is ready."""
        batch = self.step.limits.pack([], bucket or self.step.bucket_for(0))
        output, self._cache = self.step.run(self.params, self._cache, batch)  # a running step keeps its logits
        jax.block_until_ready(output)

    def settle(self) -> None:
        """Wait for the devices."""
        jax.block_until_ready((self._cache, self.step.sampler.newest))

    def drop_caches(self) -> None:
        """Free the KV caches, and all that steps have left on the devices. No request may be running."""
        self._collect(leave=0)
        self._cache = []
        self._model.reset()
        self.has_caches = False
        for feature in self.features:
            feature.sleep()

    def restore_caches(self) -> None:
        """Undo `drop_caches`, if that has been called. The new caches are empty."""
        if not self.has_caches:
            self._cache = make_cache(self.step.model, self._pages, self.step.limits.page_size)
            self.has_caches = True
            for feature in self.features:
                feature.allocate(self._pages)

    def _collect(self, leave: int) -> None:
        """Give the watched requests their tokens of all but the last steps, which vLLM has as a rule waited for."""
        while len(self._in_flight) > leave:
            self._in_flight.popleft().get_output()

    def _update(self, schedule: SchedulerOutput) -> None:
        """Drop the requests that have ended or were preempted, admit the new ones, and extend the rest."""
        assert not schedule.kv_cache_block_copies
        new = schedule.scheduled_new_reqs
        old = schedule.scheduled_cached_reqs
        ended = [*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())]
        if ended or new:
            self._owners = self._owners.copy()  # results that are still to be collected keep the old one
        for name in ended:
            self._drop(name)
        continued = [self._drop(data.req_id) for data in new]
        for data, is_continued in zip(new, continued, strict=True):
            self._admit(data, is_continued)
        self._num_computed[self._slots_of(old.req_ids)] = old.num_computed_tokens
        for name, pages in zip(compress(old.req_ids, old.new_block_ids), filter(None, old.new_block_ids), strict=True):
            self.sequences[name].pages.extend(pages)
        for feature in self.features:
            feature.release(schedule)

    def _drop(self, name: str) -> bool:
        """Forget a request, and return whether it was known."""
        if not self.sequences.pop(name, None):
            return False
        slot = self._slots.pop(name)
        self._free_slots.append(slot)
        self._owners[slot] = None
        self._watched.discard(name)
        return True

    def _admit(self, data: NewRequestData, is_continued: bool) -> None:
        slot = self._free_slots.pop()
        pages = PageTableRow(self._tables[slot], self.step.limits.table_widths)
        seed = int(self._seeds.integers(2**63))
        request = RequestState(data, self.step.model.vocab_size, seed, pages, self._suppressed)
        self.sequences[request.id] = request
        self._owners[slot] = request
        self._slots[request.id] = slot
        self._looked_up = _NO_REQUESTS
        self.step.sampler.admit(slot, request.packed_params, request.penalties, request.tokens, request.prompt_length)
        self._num_computed[slot] = data.num_computed_tokens
        self._horizons[slot] = request.prompt_length
        self._lengths[slot] = self._known_lengths[slot] = len(request.tokens)
        for feature in self.features:
            feature.admit(slot, data)
        wants_logprobs = request.params.logprobs is not None or request.prompt_logprobs is not None
        if request.has_adjustments or wants_logprobs or self._watches_all:
            self._watched.add(request.id)
        model = self.step.model
        is_kept = is_continued and data.num_computed_tokens
        if is_kept and (model.has_state_table or model.why_prefixes_differ(self.step.limits.max_model_len)):
            # A stream of inputs goes on. vLLM has kept its pages, but cannot keep or roll back its state.
            chunk = Chunk((), data.num_computed_tokens, pages.row, request.prompt_length, slot)
            self.features.prepare(ScheduledRequests([request.id], *np.array([[slot], [0], [chunk.num_computed]])), None)
            self._cache = self._model.replay(self._cache, chunk, request.tokens)

    def _slots_of(self, names: list[str]) -> np.ndarray:
        """The requests' slots, with the last answer cached.

        A step asks twice, and its requests are often the last step's.
        """
        if names != self._looked_up[0]:
            self._looked_up = names, np.fromiter(map(self._slots.__getitem__, names), int, len(names))
        return self._looked_up[1]

    def _scheduled(self, counts: dict[str, int]) -> ScheduledRequests:
        names = list(counts)
        slots = self._slots_of(names)
        sizes = np.fromiter(counts.values(), int, len(counts))
        return ScheduledRequests(names, slots, self._num_computed[slots], sizes)

    def _pack(self, scheduled: ScheduledRequests) -> Batch:
        """The step's batch. A token that is still on the devices is given as `-1 - slot`."""
        names, slots, computed_lens, counts = scheduled
        token_ids = (-1 - slots).repeat(counts)
        for row in (computed_lens < self._known_lengths[slots]).nonzero()[0]:
            first = counts[:row].sum()
            known = self.sequences[names[row]].tokens[computed_lens[row] : computed_lens[row] + counts[row]]
            token_ids[first : first + len(known)] = known
        horizons = self._horizons[slots]
        for row, slot in enumerate(slots) if self._model.recomputes else ():
            request = self._owners[slot]
            chunk = Chunk(range(counts[row]), computed_lens[row], request.pages.row, horizons[row], slot)
            chunk, self._cache = self._model.prepare(self._cache, chunk, request.tokens, self._lengths[slot])
            horizons[row] = chunk.horizon
        longest = max((computed_lens + counts).tolist())
        tables = self._tables[slots, : self.step.limits.columns_for(longest)]
        bucket = self.step.bucket_for(len(token_ids))
        return self.step.limits.lay_out(token_ids, counts, computed_lens, horizons, slots, tables, bucket)

    def _sampling_rows(self, scheduled: ScheduledRequests, failures: Collection[str]) -> SamplingRows:
        names, slots, computed_lens, counts = scheduled
        ready = computed_lens + counts >= self._lengths[slots]
        checked = np.ones_like(ready) if self.step.loses_nan else ready
        for row in map(names.index, failures):
            ready[row] = checked[row] = False
        requests = self._by_row(names, self._watched)
        return SamplingRows(requests, ready, checked, {}, self._most_logprobs)

    def _by_row(self, names: list[str], wanted: Collection[str]) -> dict[int, RequestState]:
        return {row: self.sequences[name] for row, name in enumerate(names) if name in wanted} if wanted else {}

    def _with_grammars(self, rows: SamplingRows, scheduled: ScheduledRequests, grammar: GrammarOutput) -> SamplingRows:
        each = 1 + self.step.limits.drafts
        grammars = {
            name: grammar.grammar_bitmask[at * each : (at + 1) * each]
            for at, name in enumerate(grammar.structured_output_request_ids)
        }
        return rows._replace(requests=self._by_row(scheduled.names, self._watched | grammars.keys()), grammars=grammars)

    def _rows_to_sample(self, scheduled: ScheduledRequests, rows: SamplingRows) -> RowsToSample:
        checked = rows.checked.nonzero()[0]
        slots = scheduled.slots[checked]
        positions = self._lengths[slots]
        if self.step.loses_nan:
            slots[~rows.ready[checked]] = self.step.sampler.no_slot
        return RowsToSample(checked, slots, positions)

    def _is_ordinary(self, batch: Batch, rows: SamplingRows, to_sample: RowsToSample) -> bool:
        """Whether the step's own program can sample, since nothing changes the logits."""
        if not self.step.samples(batch) or self.step.sampler.penalizes(to_sample):
            return False
        ready = (request for row, request in rows.requests.items() if rows.ready[row])
        return not any(request.is_adjusted_at(self._length_of(request)) for request in ready)

    def _length_of(self, request: RequestState) -> int:
        return int(self._lengths[self._slots[request.id]])

    def _adjustments(self, requests: dict[int, RequestState], rows: SamplingRows) -> dict[int, LogitsAdjustments]:
        if any(request.lookback for request in requests.values()):
            self._collect(leave=0)  # the devices are busy with this step meanwhile
        adjustments = {}
        for row, request in requests.items():
            grammar = rows.grammars.get(request.id)
            if request.has_adjustments or grammar is not None:
                adjustments[row] = request.adjustments(
                    self._length_of(request), None if grammar is None else grammar[0]
                )
        return adjustments

    def _sample_on_device(
        self,
        running: RunningStep,
        rows: SamplingRows,
        to_sample: RowsToSample,
        scores: dict[str, Any],
        failures: dict[str, Failure],
    ) -> AsyncStepResult:
        output = running.output
        requests = {row: request for row, request in rows.requests.items() if rows.ready[row]}
        wanted = logprobs_wanted(requests)
        assert not (output.sampled and rows.grammars), "The schedule did not say that it has structured output."
        sampler = self.step.sampler
        keep_logits = bool(wanted) and not sampler.reports_processed
        sampled = output.sampled or self._model.sample(
            output, to_sample, self._adjustments(requests, rows), keep_logits
        )
        logprobs = None
        if wanted:
            top = top_bucket(wanted.values(), self._most_logprobs)
            logits = output.logits if keep_logits else sampler.process(self._model.logits, to_sample)
            logprobs = sampler.logprobs(logits, sampled.tokens, max(wanted) + 1, top)
        self._lengths[running.scheduled.slots] += rows.ready
        return AsyncStepResult(
            scheduled=running.scheduled,
            ready=rows.ready,
            checked=rows.checked,
            owners=self._owners,
            watched=requests,
            tokens=sampled.tokens,
            logprobs=logprobs,
            prompt_logprobs=scores,
            failures=failures,
        )
