"""Turns vLLM's schedule into a `Batch`, runs the step, and samples.

Nothing here waits for the step that it has just started. The newest tokens go into the next batch on the device, and
reach the host only once that batch is under way. What every sequence needs is kept in arrays, so an ordinary decode
costs no Python of its own.
"""

from collections.abc import Collection
from itertools import compress

import jax
import numpy as np
from jax import Array
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ..runtime.batch import Batch, Chunk
from ..runtime.cache import make_cache
from ..runtime.sampler import top_bucket
from ..runtime.step import Step, StepOutput
from ..weights.store import Params
from .features.enabled import Features
from .request_state import RequestState, ScheduledRequests
from .results import AsyncStepResult, StepResult, logprobs_wanted, score_prompts


class Runner:
    """A sequence has a slot, which is its entry in the arrays here and in the model's recurrent state."""

    def __init__(self, step: Step, params: Params, pages: int, top: int, seed: int, features: Features) -> None:
        """`top` is how many of the likeliest tokens a request may ask to be told of."""
        self.step, self.params, self.sequences, self._top = step, params, dict[str, RequestState](), top
        self.features, self._revises = features, bool(step.restart or (step.pictures and step.pictures.bidirectional))
        self._seeds, limits = np.random.default_rng(seed), step.limits
        self._cache = make_cache(step.model, pages, limits.page_size)
        self._slots, self._free_slots = dict[str, int](), list(range(limits.max_num_seqs))
        self._watched = set[str]()  # the requests that need more than the arrays hold
        self._tables = np.zeros((limits.max_num_seqs, limits.pages_for(limits.max_model_len)), np.int32)
        self._draws = np.zeros(limits.max_num_seqs, object)
        self._owners = np.zeros(limits.max_num_seqs, object)  # each slot's sequence
        # A length counts a token that is still on the device, and the last token is then `-1 - row`.
        facts = np.zeros((5, limits.max_num_seqs), np.int32)
        self._cached, self._lengths, self._given_lengths, self._horizons, self._last_tokens = facts
        self._newest: Array | None = None
        self._running: tuple[ScheduledRequests, Batch, StepOutput, np.ndarray] | None = None
        self._sampled: AsyncStepResult | None = None

    def execute(self, schedule: SchedulerOutput) -> ModelRunnerOutput | None:
        """Start the step. vLLM then calls `sample`, unless there was nothing to run or the model pools."""
        self._update(schedule)
        self.features.tidy(schedule)
        if not (counts := schedule.num_scheduled_tokens):
            return ModelRunnerOutput([])
        slots = self._slots_of(counts)
        work = ScheduledRequests(
            list(counts), slots, self._cached[slots], np.fromiter(counts.values(), np.int32, len(counts))
        )
        sound = self.features.prepare(work, schedule)
        batch = self._pack(work)
        if speculation := self.features.speculation:
            speculation.insert(batch, work, schedule.scheduled_spec_decode_tokens)
        output = self._forward(batch)
        if pooling := self.features.pooling:
            return pooling.pool(work, [self.sequences[name] for name in work.names], output)
        self._running = work, batch, output, sound
        return None

    def sample(self, grammar: GrammarOutput | None) -> AsyncStepResult | ModelRunnerOutput:
        assert self._running
        (work, batch, output, sound), self._running = self._running, None
        if self._sampled:
            self._sampled.get_output()  # penalties and bad words need the last step's tokens
        each = 1 + self.step.limits.drafts
        guided = enumerate(grammar.structured_output_request_ids) if grammar else ()
        masks = {name: grammar.grammar_bitmask[at * each : (at + 1) * each] for at, name in guided if grammar}
        ready = sound & (work.computed_lens + work.counts >= self._lengths[work.slots])
        checks = sound if self.step.loses_nan else ready
        watched = self._among(work, self._watched | masks.keys())
        scores, failures = score_prompts(self.step, self.params, self._top, work, watched, output)
        failures |= self.features.failures
        if speculation := self.features.speculation:
            sampled, lists, faults = speculation.verify(watched, ready, checks, output, masks, self._top)
            self._lengths[work.slots] = self._given_lengths[work.slots] = [len(s.tokens) for s in watched.values()]
            speculation.propose(work, watched, np.array([bool(new) for new in sampled]), batch, output)
            return StepResult(work.names, sampled, lists, scores, failures=faults | failures)
        watched = {row: s for row, s in watched.items() if ready[row]}
        adjustments = {
            row: s.adjustments(masks[s.id][0] if s.id in masks else None)
            for row, s in watched.items()
            if s.has_adjustments or s.id in masks
        }
        sampler = self.step.sampler
        rows, slots = checks.nonzero()[0], work.slots[checks]
        self._newest, checked = sampler.pick(output.logits, rows, self._draws[slots], self._lengths[slots], adjustments)
        logprobs = None
        if wanted := logprobs_wanted(watched):
            top = top_bucket(wanted.values(), self._top)
            logprobs = sampler.report(output.logits, self._newest, max(wanted) + 1, top)
        self._last_tokens[slots] = -1 - rows
        self._lengths[slots] += ready[rows]
        owners = self._owners[work.slots]
        self._sampled = AsyncStepResult(
            work, ready, checks, owners, watched, self._last_tokens, checked, logprobs, scores, failures
        )
        return self._sampled

    def probe(self) -> None:
        """Run a step that changes nothing."""
        jax.block_until_ready(self._forward(self.step.limits.pack([])))

    def settle(self) -> None:
        jax.block_until_ready((self._cache, self._newest))

    def _slots_of(self, names: Collection[str]) -> np.ndarray:
        return np.fromiter(map(self._slots.__getitem__, names), int, len(names))

    def _among(self, work: ScheduledRequests, names: set[str]) -> dict[int, RequestState]:
        return {row: self.sequences[name] for row, name in enumerate(work.names) if name in names} if names else {}

    def _update(self, schedule: SchedulerOutput) -> None:
        assert not schedule.kv_cache_block_copies
        new, old = schedule.scheduled_new_reqs, schedule.scheduled_cached_reqs
        for name in (*schedule.finished_req_ids, *(schedule.preempted_req_ids or ()), *(data.req_id for data in new)):
            if self.sequences.pop(name, None):
                self._free_slots.append(slot := self._slots.pop(name))
                self._owners[slot] = None
                self._watched.discard(name)
        for data in new:
            self._admit(data)
        self._cached[self._slots_of(old.req_ids)] = old.num_computed_tokens
        for name, pages in zip(compress(old.req_ids, old.new_block_ids), filter(None, old.new_block_ids), strict=True):
            self.sequences[name].add_pages(pages[0])

    def _admit(self, data: NewRequestData) -> None:
        slot, seed = self._free_slots.pop(), int(self._seeds.integers(2**63))
        s = RequestState(data, self.step.model.vocab_size, seed, self._tables[slot])
        self.sequences[s.id], self._slots[s.id], self._draws[slot] = s, slot, s.draw
        self._owners[slot] = s
        self._cached[slot], self._horizons[slot] = data.num_computed_tokens, s.prompt_length
        self._lengths[slot] = self._given_lengths[slot] = len(s.tokens)
        self.features.admit(slot, data)
        reported = s.params.logprobs is not None or s.prompt_reports is not None
        if s.has_adjustments or reported or self.step.restart or self.features.speculation:
            self._watched.add(s.id)
        if data.num_computed_tokens and self.step.model.why_prefixes_differ(self.step.limits.max_model_len):
            # A stream of inputs goes on. vLLM has kept its pages, but cannot keep or roll back its state.
            chunk = Chunk((), data.num_computed_tokens, s.table, s.prompt_length, slot)
            self.features.prepare(ScheduledRequests([s.id], *np.array([[slot], [0], [chunk.num_computed]])), None)
            self._cache = self.step.replay(self.params, self._cache, chunk, s.tokens)

    def _pack(self, work: ScheduledRequests) -> Batch:
        names, slots, computed_lens, counts = work
        token_ids, horizons = self._last_tokens[slots].repeat(counts), self._horizons[slots]
        for row in (computed_lens < self._given_lengths[slots]).nonzero()[0]:
            first, num_computed, count = counts[:row].sum(), computed_lens[row], counts[row]
            known = self.sequences[names[row]].tokens[num_computed : num_computed + count]
            token_ids[first : first + len(known)] = known
        for row, name in enumerate(names) if self._revises else ():
            s, slot = self.sequences[name], slots[row]
            chunk = Chunk(range(counts[row]), computed_lens[row], s.table, horizons[row], slot)
            chunk, self._cache = self.step.prepare(self.params, self._cache, chunk, s.tokens, self._lengths[slot])
            horizons[row] = chunk.horizon
        return self.step.limits.lay_out(
            token_ids, (counts, computed_lens, horizons, slots), self._tables.take(slots, 0)
        )

    def _forward(self, batch: Batch) -> StepOutput:
        output, self._cache = self.step.run(self.params, self._cache, batch, self._newest)
        return output
