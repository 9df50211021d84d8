"""Speculative decoding: a step also runs guesses at the next tokens, and keeps those that the model would have drawn.

A guess is certain, and not drawn. Rejection sampling then comes to drawing each token from the model, and keeping the
draws up to the first that differs from its guess. Since a draw depends only on its seed and position, the tokens are
those that the model gives with no speculation.
"""

from collections.abc import Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32
from vllm.v1.outputs import DraftTokenIds, LogprobsLists

from ...compile_cache.jit import Call
from ...runtime.batch import Batch
from ...runtime.sampler import LogitsAdjustments, top_bucket
from ...runtime.step import Step, StepOutput
from ..failures import Failure, sampling_failure
from ..request_state import RequestState, ScheduledRequests
from ..results import logprobs_wanted


class Proposer(Protocol):
    def propose_drafts(
        self,
        work: ScheduledRequests,
        sequences: Mapping[int, RequestState],
        ready: np.ndarray,
        batch: Batch,
        output: StepOutput,
    ) -> list[list[int]]:
        """For each row of the step that has just run."""

    def calls(self) -> list[Call]: ...


class NgramProposer:
    """Guesses that a sequence's last tokens go on as they did before."""

    def __init__(self, shortest: int, longest: int, count: int) -> None:
        self._lengths, self._count = range(longest, shortest - 1, -1), count
        self._texts = dict[int, tuple[RequestState, str]]()  # a character for each token, since strings search quickly

    def propose_drafts(
        self,
        work: ScheduledRequests,
        sequences: Mapping[int, RequestState],
        ready: np.ndarray,
        batch: Batch,
        output: StepOutput,
    ) -> list[list[int]]:
        return [self._after(work.slots[row], s) if ready[row] else [] for row, s in sequences.items()]

    def calls(self) -> list[Call]:
        return []

    def _after(self, slot: int, s: RequestState) -> list[int]:
        owner, text = self._texts.get(slot, (None, ""))
        text = text if owner is s else ""
        text += "".join(map(chr, s.tokens[len(text) :]))
        self._texts[slot] = s, text
        ends = (at + n for n in self._lengths if (at := text.find(text[-n:], 0, -1)) >= 0)
        return next((s.tokens[end : end + self._count] for end in ends), [])


class Speculation:
    def __init__(self, step: Step, proposer: Proposer) -> None:
        self._step, self._proposer, self._keep = step, proposer, step.model.options.compiler.jit(_keep)
        self._drafts: list[list[int]] = []
        self.proposed: DraftTokenIds | None = None

    def calls(self) -> list[Call]:
        return [*self._proposer.calls(), Call(self._keep, (np.zeros(self._step.rows, np.int32),) * 3)]

    def insert(self, batch: Batch, work: ScheduledRequests, drafts: Mapping[str, list[int]]) -> None:
        """Put the guesses in their places, and ask for logits before and after each. One of -1 is only padding."""
        self._drafts, rows = [drafts.get(name, []) for name in work.names], list[int]()
        token_ids = np.asarray(batch.token_ids)
        for end, draft_tokens in zip(work.counts.cumsum(), self._drafts, strict=True):
            last = end - len(draft_tokens) - 1
            # Padding repeats the sequence's own token, since NaN from any other would reach the rows before it.
            token_ids[last + 1 : end] = [token if token >= 0 else token_ids[last] for token in draft_tokens]
            rows += range(last, end)
        np.asarray(batch.logit_rows)[: len(rows)] = rows

    def verify(
        self,
        sequences: Mapping[int, RequestState],
        ready: np.ndarray,
        checks: np.ndarray,
        output: StepOutput,
        masks: Mapping[str, np.ndarray],
        most: int,
    ) -> tuple[list[list[int]], LogprobsLists | None, dict[str, Failure]]:
        """Add to each sequence the tokens that it keeps, and return them.

        One of `checks` fails on a fault in its first row. A later one only ends its run, as it may stop sooner.
        """
        sampler, starts = (
            self._step.sampler,
            np.cumsum([0, *(len(draft_tokens) + 1 for draft_tokens in self._drafts)]).tolist(),
        )
        drafted_tokens, firsts = np.zeros((2, self._step.rows), np.int32)
        draws, positions, adjustments = dict[int, bytes](), list[int](), dict[int, LogitsAdjustments]()
        for row in checks.nonzero()[0]:
            s, draft_tokens, own = sequences[row], self._drafts[row], range(starts[row], starts[row + 1])
            drafted_tokens[own[:-1]], firsts[own] = draft_tokens, own[0]
            draws |= dict.fromkeys(own, s.draw)
            positions += range(len(s.tokens), len(s.tokens) + len(own))
            if ready[row] and (s.has_adjustments or s.id in masks):
                adjustments |= zip(own, s.adjustments_along(draft_tokens, masks.get(s.id)), strict=True)
        tokens, checked = sampler.pick(output.logits, [*draws], draws.values(), positions, adjustments)
        report = None
        if wanted := logprobs_wanted(sequences):
            report = sampler.report(output.logits, tokens, starts[max(wanted) + 1], top_bucket(wanted.values(), most))
        kept, report = jax.device_get((self._keep(checked, drafted_tokens, firsts), report))
        sampled = [
            [t for t in kept[starts[row] : starts[row + 1]].tolist() if t >= 0 and ready[row]] for row in sequences
        ]
        failures = {}
        for (row, s), new in zip(sequences.items(), sampled, strict=True):
            for token in new:
                s.append(token)
            if checks[row] and kept[starts[row]] < 0:
                drafted = any(token >= 0 for token in self._drafts[row])
                failures[s.id] = sampling_failure(kept[starts[row]], s, drafted)
        return sampled, LogprobsLists._make([*report, starts]) if report else None, failures

    def propose(
        self,
        work: ScheduledRequests,
        sequences: Mapping[int, RequestState],
        ready: np.ndarray,
        batch: Batch,
        output: StepOutput,
    ) -> None:
        self.proposed = DraftTokenIds(work.names, self._proposer.propose_drafts(work, sequences, ready, batch, output))


def _keep(tokens: Int32[Array, " rows"], drafted_tokens: Int32[Array, " rows"], firsts: Int32[Array, " rows"]) -> Array:
    """The tokens, with -1 after each sequence's first wrong guess. `firsts` has each row's sequence's first row."""
    wrong = tokens != drafted_tokens
    before = jnp.cumsum(wrong) - wrong
    return jnp.where(before == before[firsts], tokens, -1)
