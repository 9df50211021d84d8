"""Speculative decoding: a step also runs draft tokens, and accepts those that the model would have sampled.

A draft token is proposed with certainty. Rejection sampling then comes to sampling each token from the model, and
accepting the samples up to the first that differs from its draft. Since a sample depends only on its seed and position,
the tokens are those that the model gives with no speculation.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, LogprobsLists

from ...compile_cache.jit import Call
from ...errors import UnsupportedError
from ...runtime.batch import Batch
from ...runtime.sampler import LogitsAdjustments, RowsToSample, top_bucket
from ...runtime.sampling import Logprobs
from ...runtime.step import Step
from ..failures import sampling_failure
from ..request_state import RequestState, ScheduledRequests
from ..results import logprobs_wanted
from .protocol import HostSamples, LoadedModel, RunningStep, SamplingRows, ServingFeature


class Speculation(ServingFeature, ABC):
    """Verifies draft tokens. A subclass proposes them, and the scheduler collects them from `proposed`."""

    methods: tuple[str, ...]  # vLLM's names for it
    samples_on_host = True
    proposed: DraftTokenIds | None = None

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self.settings: Any = config.speculative_config

    @classmethod
    def is_enabled(cls, config: VllmConfig) -> bool:
        return config.speculative_config is not None and config.speculative_config.method in cls.methods

    @abstractmethod
    def propose(self, running: RunningStep, requests: Mapping[int, RequestState], ready: np.ndarray) -> list[list[int]]:
        """The next draft tokens for each row of the step that has just run. Only the `ready` rows get any."""

    def load(self, loaded: LoadedModel) -> None:
        restart = loaded.model.restart_length()
        if restart and restart < self.config.model_config.max_model_len:
            raise UnsupportedError("Speculation is not supported where LongRoPE computes a sequence again.")

    def start(self, step: Step) -> None:
        self._step = step
        self._accept = step.model.options.compiler.jit(_accept)
        self._drafts: list[list[int]] = []  # those in the current step, by row

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        return [*calls, Call(self._accept, (np.zeros(step.rows, np.int32),) * 3)]

    def edit_batch(self, batch: Batch, scheduled: ScheduledRequests, schedule: SchedulerOutput) -> None:
        """Put the draft tokens in their places, and ask for logits before and after each. One of -1 is padding."""
        self._drafts = [schedule.scheduled_spec_decode_tokens.get(name, []) for name in scheduled.names]
        token_ids = np.asarray(batch.token_ids)
        rows: list[int] = []
        for end, drafts in zip(scheduled.counts.cumsum(), self._drafts, strict=True):
            last = end - len(drafts) - 1
            # Padding repeats the sequence's own token, since NaN from any other would reach the rows before it.
            token_ids[last + 1 : end] = [token if token >= 0 else token_ids[last] for token in drafts]
            rows += range(last, end)
        np.asarray(batch.logit_rows)[: len(rows)] = rows

    def sample(self, running: RunningStep, rows: SamplingRows) -> HostSamples:
        samples = self._verify(running, rows)
        ready = np.array([bool(new) for new in samples.token_ids])
        self.proposed = DraftTokenIds(running.scheduled.names, self.propose(running, rows.requests, ready))
        return samples

    def _verify(self, running: RunningStep, rows: SamplingRows) -> HostSamples:
        """Append to each request the tokens that are accepted.

        A checked row fails on a fault in its first logits. A later fault only ends its run, as it may stop sooner.
        """
        starts = np.cumsum([0, *(len(drafts) + 1 for drafts in self._drafts)]).tolist()
        accepted, logprobs = jax.device_get(self._sample_on_device(running, rows, starts))
        token_ids = []
        failures = {}
        for row, request in rows.requests.items():
            own = accepted[starts[row] : starts[row + 1]].tolist()
            token_ids.append([token for token in own if token >= 0] if rows.ready[row] else [])
            request.tokens += token_ids[-1]
            if rows.checked[row] and own[0] < 0:
                drafted = any(token >= 0 for token in self._drafts[row])
                failures[request.id] = sampling_failure(own[0], request, drafted)
        return HostSamples(token_ids, LogprobsLists._make([*logprobs, starts]) if logprobs else None, failures)

    def _sample_on_device(
        self, running: RunningStep, rows: SamplingRows, starts: list[int]
    ) -> tuple[Array, Logprobs | None]:
        """The accepted tokens, and any log-probabilities. `starts` has each sequence's first row of logits."""
        sampler = self._step.sampler
        drafted, firsts, slots, positions = np.zeros((4, self._step.rows), np.int32)
        earlier = np.full((self._step.rows, self._step.limits.drafts), -1)  # the drafts before each row
        adjustments: dict[int, LogitsAdjustments] = {}
        for row in rows.checked.nonzero()[0]:
            request = rows.requests[row]
            drafts = self._drafts[row]
            grammar = rows.grammars.get(request.id)
            own = range(starts[row], starts[row + 1])
            drafted[own[:-1]] = drafts
            firsts[own] = own[0]
            slots[own] = running.scheduled.slots[row] if rows.ready[row] else sampler.no_slot
            for count, at in enumerate(own):
                position = len(request.tokens) + count
                positions[at] = position
                earlier[at, :count] = drafts[:count]
                if rows.ready[row] and (request.has_adjustments or grammar is not None):
                    allowed = None if grammar is None else grammar[count]
                    adjustments[at] = request.adjustments(position, allowed, drafts[:count])
        used = positions.nonzero()[0]
        to_sample = RowsToSample(used, slots[used], positions[used], earlier[used])
        logits = running.output.logits
        scores = sampler.adjust(logits, to_sample, adjustments, keep=True)
        tokens = sampler.sample(scores, to_sample).tokens
        logprobs = None
        if wanted := logprobs_wanted(rows.requests):
            top = top_bucket(wanted.values(), rows.most_logprobs)
            logits = sampler.process(scores, to_sample) if sampler.reports_processed else logits
            logprobs = sampler.logprobs(logits, tokens, starts[max(wanted) + 1], top)
        accepted = self._accept(tokens, drafted, firsts)
        sampler.count(to_sample, accepted)
        return accepted, logprobs


class NgramSpeculation(Speculation):
    """Prompt lookup: proposes that a sequence's last tokens go on as they did before."""

    methods = "ngram", "ngram_gpu"

    def start(self, step: Step) -> None:
        super().start(step)
        self._lengths = range(self.settings.prompt_lookup_max, self.settings.prompt_lookup_min - 1, -1)
        # By state slot, a request and a character for each of its tokens, since strings search quickly.
        self._texts: dict[int, tuple[RequestState, str]] = {}

    def propose(self, running: RunningStep, requests: Mapping[int, RequestState], ready: np.ndarray) -> list[list[int]]:
        slots = running.scheduled.slots
        return [self._look_up(slots[row], request) if ready[row] else [] for row, request in requests.items()]

    def _look_up(self, slot: int, request: RequestState) -> list[int]:
        """The tokens that followed the longest n-gram with which the request ends, where it first occurred."""
        owner, text = self._texts.get(slot, (None, ""))
        text = text if owner is request else ""
        text += "".join(map(chr, request.tokens[len(text) :]))
        self._texts[slot] = request, text
        for length in self._lengths:
            start = text.find(text[-length:], 0, -1)
            if start >= 0:
                return request.tokens[start + length : start + length + self._step.limits.drafts]
        return []


def _accept(tokens: Int32[Array, " rows"], drafted: Int32[Array, " rows"], firsts: Int32[Array, " rows"]) -> Array:
    """The tokens, with -1 after each sequence's first rejected draft. `firsts` has each row's sequence's first row."""
    rejected = tokens != drafted
    before = jnp.cumsum(rejected) - rejected
    return jnp.where(before == before[firsts], tokens, -1)
