"""Turns vLLM's schedule into a `Batch`, runs the step, and samples.

Nothing here waits for the step that it has just started. The newest tokens go into the next batch on the device, and
reach the host only once that batch is under way.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from tqdm.auto import tqdm
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from ..kernels.paged import pad_axis
from ..runtime.batch import Batch, Chunk, free_slot
from ..runtime.cache import make_cache
from ..runtime.choice import Choice, choose, token_bits
from ..runtime.sampling import Report, report
from ..runtime.step import Output, Step
from ..wrappers.weights import Params
from .sequence import Sequence

type _Work = list[tuple[Sequence, int]]


@dataclass
class _Sampled(AsyncModelRunnerOutput):
    """A step's results, on the device until they are first asked for. `ready` are the slots that made a token."""

    ids: list[str]
    ready: dict[int, Sequence]
    tokens: Array
    logprobs: Report | None
    prompt_logprobs: dict[str, Any]
    _output: ModelRunnerOutput | None = field(default=None, init=False)

    def get_output(self) -> ModelRunnerOutput:
        if self._output is None:
            tokens, logprobs = jax.device_get((self.tokens, self.logprobs))
            sampled = [
                [token] if slot in self.ready else [] for slot, token in enumerate(tokens[: len(self.ids)].tolist())
            ]
            for slot, sequence in self.ready.items():
                sequence.append(sampled[slot][0])
            lists = None if logprobs is None else LogprobsLists(logprobs.token_ids, logprobs.logprobs, logprobs.ranks)
            self._output, self.ready = ModelRunnerOutput(self.ids, sampled, lists, self.prompt_logprobs), {}
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class Runner:
    def __init__(self, step: Step, params: Params, pages: int, max_logprobs: int, seed: int) -> None:
        self.step, self.params, self.sequences = step, params, dict[str, Sequence]()
        self._vocab_size, self._seeds = step.model.vocab_size, np.random.default_rng(seed)
        self._top = self._vocab_size if max_logprobs < 0 else min(max_logprobs, self._vocab_size)
        self._cache = make_cache(step.model, pages, step.limits.page_size)
        self._newest = jax.device_put(np.zeros(step.limits.max_num_seqs, np.int32), step.whole)
        self._running: tuple[_Work, Output] | None = None
        self._sampled: _Sampled | None = None

    def execute(self, schedule: SchedulerOutput) -> ModelRunnerOutput | None:
        """Start the step. vLLM then calls `sample`, unless there was nothing to run."""
        self._update(schedule)
        work = [(self.sequences[name], count) for name, count in schedule.num_scheduled_tokens.items()]
        if not work:
            return ModelRunnerOutput([])
        self._running = work, self._forward(*self._pack(work))
        return None

    def sample(self, grammar: GrammarOutput | None) -> _Sampled:
        assert self._running
        (work, output), self._running = self._running, None
        if self._sampled:
            self._sampled.get_output()  # penalties and bad words need the last step's tokens
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True)) if grammar else {}
        )
        ready = {slot: s for slot, (s, count) in enumerate(work) if s.cached + count == s.length}
        tokens = self._choose(output, {slot: s.choice(masks.get(s.id)) for slot, s in ready.items()})
        wanted = any(s.params.logprobs is not None for s in ready.values())
        logprobs = report(output.logits, tokens, self._top) if wanted else None
        self._sampled = _Sampled([s.id for s, _ in work], ready, tokens, logprobs, self._score_prompts(work, output))
        for slot, sequence in ready.items():
            sequence.flying_slot = slot
        return self._sampled

    def warm_up(self) -> None:
        """Run every program that a request could need, on batches of padding."""
        bits = token_bits([0], self._vocab_size)
        choices = Choice(), Choice(bias={0: 1}, banned=bits, penalties={0: 1})
        for rehearse in tqdm(rehearsals := self.step.rehearsals(), "Compiling pieces", disable=not rehearsals):
            self._cache = rehearse(self.params, self._cache)
        for bucket in tqdm(self.step.limits.buckets, "Compiling steps", unit=" buckets"):
            output = self.probe(bucket)
            for choice in choices:
                report(output.logits, self._choose(output, {0: choice}), self._top)
            self.step.score(self.params, output, 0, [0], self._top)

    def probe(self, tokens: int = 0) -> Output:
        """Run a step that changes nothing."""
        batch = self.step.limits.pack([], at_least=tokens)
        return jax.block_until_ready(self._forward(batch, np.full(len(batch.token_ids), -1, np.int32)))

    def _update(self, schedule: SchedulerOutput) -> None:
        assert not schedule.kv_cache_block_copies
        for name in (*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())):
            self.sequences.pop(name, None)
        for new in schedule.scheduled_new_reqs:
            slot = free_slot(s.state_slot for name, s in self.sequences.items() if name != new.req_id)
            assert slot < self.step.limits.max_num_seqs
            self.sequences[new.req_id] = Sequence(new, self._vocab_size, int(self._seeds.integers(2**63)), slot)
        old = schedule.scheduled_cached_reqs
        for name, cached, pages in zip(old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True):
            self.sequences[name].cached = cached
            self.sequences[name].pages += pages[0] if pages else []

    def _pack(self, work: _Work) -> tuple[Batch, np.ndarray]:
        """The batch, and for each of its tokens that is still on the device, the slot that it is in."""
        chunks = []
        for s, count in work:
            chunk = Chunk(
                s.tokens[s.cached : s.cached + count] or [0], s.cached, s.pages, s.prompt_length, s.state_slot
            )
            chunk, self._cache = self.step.prepare(self.params, self._cache, chunk, s.tokens, s.length)
            chunks.append(chunk)
        batch = self.step.limits.pack(chunks)
        sources = np.full(len(batch.token_ids), -1, np.int32)
        for row, (sequence, _) in zip(batch.logit_rows, work, strict=False):
            if sequence.flying_slot is not None:
                sources[row] = sequence.flying_slot
        return batch, sources

    def _forward(self, batch: Batch, sources: np.ndarray) -> Output:
        batch = replace(batch, token_ids=_fill_in(batch.token_ids, sources, self._newest))
        output, self._cache = self.step.run(self.params, self._cache, batch)
        return output

    def _choose(self, output: Output, choices: dict[int, Choice]) -> Array:
        tokens = choose(output.logits, choices)
        self._newest = _widen(tokens, self.step.limits.max_num_seqs)
        return tokens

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


@jax.jit
def _fill_in(token_ids: Array, sources: Array, newest: Array) -> Array:
    return jnp.where(sources < 0, token_ids, newest[sources])


@partial(jax.jit, static_argnums=1)
def _widen(tokens: Array, size: int) -> Array:
    return pad_axis(tokens, 0, size)
