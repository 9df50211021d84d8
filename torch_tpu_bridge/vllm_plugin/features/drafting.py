"""Speculative decoding with a draft that is a model: its KV cache, and the loop that proposes a token at a time."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ...compile_cache.jit import Call
from ...compiler.graph import HiddenStates
from ...errors import UnsupportedError
from ...parallel.mesh import stages_of
from ...runtime.batch import Batch
from ...runtime.cache import make_cache
from ...runtime.model_runner import ModelRunner
from ...runtime.sampler import RowsToSample
from ...runtime.step import PagedStep, Step, StepOutput
from ...wrappers.options import CompileOptions
from ...wrappers.paged import PagedModel
from ..request_state import RequestState
from .protocol import RunningStep
from .speculation import Speculation


class FirstPass(NamedTuple):
    """The draft's first batch after a step, which brings its KV cache up to date and gives the first draft tokens.

    Attributes:
        starts: The position of each sequence's first token in it.
        rows: The token of the batch from which each sequence's first draft token is predicted.
    """

    token_ids: list[int]
    starts: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    token_inputs: Mapping[str, Any]


class DraftSpeculation(Speculation):
    """Proposes with a model that has a KV cache of its own under the target's page table. A subclass loads it."""

    draft: PagedModel

    @abstractmethod
    def _first_pass(self, running: RunningStep, tokens: Sequence[list[int]], drafting: np.ndarray) -> FirstPass:
        """The draft's first batch after a step.

        `tokens` are each sequence's, with those just accepted. Only the `drafting` ones will get draft tokens.
        """

    def _carried(self, output: StepOutput, rows: np.ndarray) -> Mapping[str, Any]:
        """The token inputs of the draft's next pass, whose tokens follow these `rows` of its last."""
        return {}

    def _target_vocabulary(self) -> np.ndarray:
        """The target's id for each token that the draft can predict."""
        return np.arange(self.draft.vocab_size, dtype=np.int32)

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        """Keep every page of sliding-window layers, since the draft attends to every token."""
        if stages_of(options.compiler.mesh) > 1:
            method = self.settings.method
            raise UnsupportedError(f"The speculative method {method} is not supported with --pipeline-parallel-size.")
        return options._replace(window_limits=None)

    def start(self, step: Step) -> None:
        super().start(step)
        self._draft_step = PagedStep(self.draft, replace(step.limits, drafts=0))
        self._target_ids: Any = self._target_vocabulary()

    def allocate(self, pages: int) -> None:
        self._draft_runner = ModelRunner(self._draft_step, self.draft_params)
        self._target_ids = self.draft.compiler.put(self._target_vocabulary())
        self.draft_cache = make_cache(self.draft, pages, self._step.limits.page_size)

    def sleep(self) -> None:
        self._draft_runner.reset()
        self.draft_cache = []

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        own = self._draft_step
        return [
            *super().warm_up(calls, step, pages),
            *own.calls(pages),
            Call(own.take, (self._target_ids, np.zeros(own.rows, np.int32))),
        ]

    def propose(self, running: RunningStep, requests: Mapping[int, RequestState], ready: np.ndarray) -> list[list[int]]:
        limits = self._draft_step.limits
        count = self._step.limits.drafts
        slots = running.scheduled.slots
        tables = np.asarray(running.batch.sequences.page_table)[: len(ready)]
        sequences = [request.tokens for request in requests.values()]
        lengths = np.array([*map(len, sequences)])
        longest = min(self.settings.max_model_len or limits.max_model_len, limits.max_model_len)
        drafting = ready & (lengths + count <= longest)

        first = self._first_pass(running, sequences, drafting)
        batch = limits.lay_out(first.token_ids, first.counts, first.starts, lengths, slots, tables)
        np.asarray(batch.logit_rows)[: len(first.rows)] = first.rows
        output, tokens = self._run(batch, first.token_inputs)

        going = drafting.nonzero()[0]
        rows = first.rows[going]
        positions = np.asarray(batch.positions)[rows]
        ones = np.ones_like(going)
        found = [(tokens, going)]
        for offset in range(1, count if len(going) else 0):
            newest = -1 - slots[going]
            batch = limits.lay_out(newest, ones, positions + offset, lengths[going], slots[going], tables[going])
            carried = self._carried(output, np.resize(rows, len(batch.token_ids)).astype(np.int32))
            output, tokens = self._run(batch, carried)
            rows = np.arange(len(going))
            found.append((tokens, rows))
        drafts = dict(zip(going, np.stack([np.asarray(x)[at] for x, at in found], 1).tolist(), strict=True))
        return [drafts.get(row, []) for row in requests]

    def _run(self, batch: Batch, token_inputs: Mapping[str, Any]) -> tuple[StepOutput, Array]:
        """One step of the draft, and its greedy tokens in the target's vocabulary."""
        output, self.draft_cache = self._draft_runner.run(self.draft_cache, batch, token_inputs)
        rows = np.arange(len(batch.sequences.page_table))
        greedy = RowsToSample(rows, np.asarray(batch.state_slots)[rows], np.ones_like(rows))
        sampled = self._draft_runner.sample(output, greedy, {}, keep_logits=False)
        # The draft's embedding goes by the target's ids too.
        self._draft_step.sampler.newest = self._draft_step.take(self._target_ids, sampled.newest)
        return output, self._draft_step.take(self._target_ids, sampled.tokens)


class HiddenStateSpeculation(DraftSpeculation):
    """Proposes with a draft that takes, at each position, its hidden states and the token that follows it."""

    @abstractmethod
    def _from_target(self, hidden: HiddenStates) -> Mapping[str, Any]:
        """The draft's token inputs, from the target's hidden states."""

    @abstractmethod
    def _from_draft(self, hidden: HiddenStates) -> Mapping[str, Any]:
        """The draft's token inputs, from its own hidden states, for the positions that the target has not reached."""

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        own = self._draft_step
        limits = own.limits
        decodes = {len(limits.pack([], min(tokens, limits.max_num_seqs)).token_ids) for tokens in limits.buckets}
        takes = (own.take_call(tokens, rows) for tokens in limits.buckets for rows in decodes if rows <= tokens)
        return [*super().warm_up(calls, step, pages), *takes]

    def _first_pass(self, running: RunningStep, tokens: Sequence[list[int]], drafting: np.ndarray) -> FirstPass:
        """A batch at the step's own positions, among which the rejected ones do no harm."""
        _, _, starts, counts = running.scheduled
        following = []
        for own, start, count in zip(tokens, starts + 1, counts, strict=True):
            following += (own[start : start + count] + [0] * count)[:count]
        lengths = np.array([*map(len, tokens)])
        rows = counts.cumsum() - counts + np.clip(lengths - 2 - starts, 0, counts - 1)
        return FirstPass(following, starts, counts, rows, self._from_target(running.output.hidden))

    def _carried(self, output: StepOutput, rows: np.ndarray) -> Mapping[str, Any]:
        return self._from_draft(self._draft_step.take(output.hidden, rows))
