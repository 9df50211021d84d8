"""Turns vLLM's schedule into a `Batch`, runs the step, and samples.

Nothing here waits for the step that it has just started. The newest tokens go into the next batch on the device, and
reach the host only once that batch is under way.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from ..runtime.batch import Batch, Chunk
from ..runtime.cache import make_cache
from ..runtime.sampling import Report
from ..runtime.step import Output, Step
from ..sharding.shelf import Params
from .sequence import Sequence

type _Work = list[tuple[Sequence, int]]


@dataclass
class Sampled(AsyncModelRunnerOutput):
    """A step's results, on the device until they are first asked for. `ready` are the slots that made a token."""

    ids: list[str]
    ready: dict[int, Sequence]
    tokens: Array
    logprobs: Report | None
    prompt_logprobs: dict[str, Any]
    _output: ModelRunnerOutput | None = field(default=None, init=False)

    def get_output(self) -> ModelRunnerOutput:
        self._output = self._output or self.collect()
        return self._output

    def collect(self) -> ModelRunnerOutput:
        """The one place where the host waits for the devices."""
        tokens, logprobs = jax.device_get((self.tokens, self.logprobs))
        chosen, ready, self.ready = tokens.tolist(), self.ready, {}
        for slot, sequence in ready.items():
            sequence.append(chosen[slot])
        sampled = [[chosen[slot]] if slot in ready else [] for slot in range(len(self.ids))]
        lists = None if logprobs is None else LogprobsLists(logprobs.token_ids, logprobs.logprobs, logprobs.ranks)
        return ModelRunnerOutput(self.ids, sampled, lists, self.prompt_logprobs)

    def get_kv_connector_output(self) -> None:
        return None


class Runner:
    def __init__(self, step: Step, params: Params, pages: int, top: int, seed: int) -> None:
        """`top` is how many of the likeliest tokens a request may ask to be told of."""
        self.step, self.params, self.sequences, self._top = step, params, dict[str, Sequence](), top
        self._seeds, limits = np.random.default_rng(seed), step.limits
        self._cache = make_cache(step.model, pages, limits.page_size)
        self._tables = np.zeros((limits.max_num_seqs, limits.pages_for(limits.max_model_len)), np.int32)
        self._free_slots = list(range(limits.max_num_seqs))
        self._newest: Array | None = None
        self._running: tuple[_Work, Output] | None = None
        self._sampled: Sampled | None = None

    def execute(self, schedule: SchedulerOutput) -> ModelRunnerOutput | None:
        """Start the step. vLLM then calls `sample`, unless there was nothing to run."""
        self._update(schedule)
        work = [(self.sequences[name], count) for name, count in schedule.num_scheduled_tokens.items()]
        if not work:
            return ModelRunnerOutput([])
        self._running = work, self._forward(self._pack(work))
        return None

    def sample(self, grammar: GrammarOutput | None) -> Sampled:
        assert self._running
        (work, output), self._running = self._running, None
        if self._sampled:
            self._sampled.get_output()  # penalties and bad words need the last step's tokens
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True)) if grammar else {}
        )
        ready = {slot: s for slot, (s, count) in enumerate(work) if s.cached + count == s.length}
        edits = {slot: s.edits(masks.get(s.id)) for slot, s in ready.items() if s.edited or s.id in masks}
        draws, positions = [s.draw for s in ready.values()], [s.length for s in ready.values()]
        self._newest = tokens = self.step.sampler.choose(output.logits, list(ready), draws, positions, edits)
        wanted = [slot for slot, s in ready.items() if s.params.logprobs is not None]
        logprobs = self.step.sampler.report(output.logits, tokens, wanted[-1] + 1, self._top) if wanted else None
        self._sampled = Sampled([s.id for s, _ in work], ready, tokens, logprobs, self._score_prompts(work, output))
        for slot, sequence in ready.items():
            sequence.flying_slot, sequence.length = slot, sequence.length + 1
        return self._sampled

    def probe(self) -> None:
        """Run a step that changes nothing."""
        jax.block_until_ready(self._forward(self.step.limits.pack([])))

    def _update(self, schedule: SchedulerOutput) -> None:
        assert not schedule.kv_cache_block_copies
        new, old = schedule.scheduled_new_reqs, schedule.scheduled_cached_reqs
        for name in (*schedule.finished_req_ids, *(schedule.preempted_req_ids or ()), *(data.req_id for data in new)):
            if name in self.sequences:
                self._free_slots.append(self.sequences.pop(name).state_slot)
        for data in new:
            slot, seed = self._free_slots.pop(), int(self._seeds.integers(2**63))
            self.sequences[data.req_id] = Sequence(data, self.step.model.vocab_size, seed, slot, self._tables[slot])
        for name, cached, pages in zip(old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True):
            self.sequences[name].cached = cached
            if pages:
                self.sequences[name].add_pages(pages[0])

    def _pack(self, work: _Work) -> Batch:
        token_ids, facts = list[int](), list[int]()
        for s, count in work:
            token_ids += s.tokens[s.cached : s.cached + count] if s.flying_slot is None else (-1 - s.flying_slot,)
            horizon = s.prompt_length
            if self.step.restart:
                chunk = Chunk((), s.cached, s.table, horizon, s.state_slot)
                chunk, self._cache = self.step.prepare(self.params, self._cache, chunk, s.tokens, s.length)
                horizon = chunk.horizon
            facts += count, s.cached, horizon, s.state_slot
        return self.step.limits.lay_out(token_ids, facts, self._tables[facts[3::4]])

    def _forward(self, batch: Batch) -> Output:
        output, self._cache = self.step.run(self.params, self._cache, batch, self._newest)
        return output

    def _score_prompts(self, work: _Work, output: Output) -> dict[str, LogprobsTensors]:
        """vLLM takes a prompt's log-probabilities all at once, with its last chunk."""
        finished, first = {}, 0
        for s, count in work:
            if s.prompt_reports is not None:
                if targets := s.tokens[s.cached + 1 : s.cached + 1 + count]:
                    s.prompt_reports.append(self.step.score(self.params, output, first, targets, self._top))
                if s.cached + count == s.prompt_length:
                    if s.prompt_reports:
                        finished[s.id] = _joined(s.prompt_reports, s.params.prompt_logprobs)
                    s.prompt_reports = None
            first += count
        return finished


def _joined(reports: list[Report], top: Any) -> LogprobsTensors:
    ids, logprobs, ranks = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*reports, strict=True))
    width = None if top < 0 else top + 1
    return LogprobsTensors(ids[:, :width].contiguous(), logprobs[:, :width].contiguous(), ranks)
