"""A step's results, in the forms that vLLM takes."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from ..runtime.sampler import top_bucket
from ..runtime.sampling import Logprobs
from ..runtime.step import Step, StepOutput
from ..weights.store import Params
from .failures import Failure, not_finite, sampling_failure
from .request_state import RequestState, ScheduledRequests


@dataclass
class StepResult(ModelRunnerOutput):
    """A step's output, with the requests that failed in it. The scheduler must get nothing else for those."""

    failures: dict[str, Failure] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.failures:
            self.sampled_token_ids[self.req_ids.index(name)] = []
            self.prompt_logprobs_dict.pop(name, None)


@dataclass
class AsyncStepResult(AsyncModelRunnerOutput):
    """A step's results, on the device until they are first asked for. `ready` says which rows made a token.

    A fault stands in `tokens`, and so reaches the host in the transfer that brings the others.
    """

    scheduled: ScheduledRequests
    ready: np.ndarray
    checked: np.ndarray  # the rows that fail on a fault
    owners: np.ndarray  # each slot's request, since the runner forgets one that is preempted before this is collected
    watched: dict[int, RequestState]
    tokens: Array
    logprobs: Logprobs | None
    prompt_logprobs: dict[str, Any]
    failures: dict[str, Failure]
    kv_connector_output: KVConnectorOutput | None = None
    _lock: Any = field(default_factory=threading.Lock, init=False)  # a worker on Ray collects in a thread
    _output: ModelRunnerOutput | None = field(default=None, init=False)

    def get_output(self) -> ModelRunnerOutput:
        with self._lock:
            self._output = self._output or self.collect()
        return self._output

    def collect(self) -> ModelRunnerOutput:
        """Bring the results to the host. This is the one place where it waits for the devices."""
        report = self.logprobs and jax.device_get(self.logprobs)
        tokens = np.asarray(self.tokens)[: len(self.ready)]
        sampled = tokens[:, None].tolist()
        for row in (tokens < 0).nonzero()[0]:
            sampled[row] = [0]
            if self.checked[row]:
                request = self.owners[self.scheduled.slots[row]]
                self.failures.setdefault(request.id, sampling_failure(tokens[row], request))
        for row in (~self.ready).nonzero()[0]:
            sampled[row] = []
        for row, sequence in self.watched.items():
            sequence.tokens += sampled[row]
        self.watched = {}
        lists = None if report is None else LogprobsLists(report.token_ids, report.logprobs, report.ranks)
        result = StepResult(self.scheduled.names, sampled, lists, self.prompt_logprobs, failures=self.failures)
        result.kv_connector_output = self.kv_connector_output
        return result

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.kv_connector_output


def logprobs_wanted(sequences: Mapping[int, RequestState]) -> dict[int, int]:
    """For each row that wants its tokens' log-probabilities, how many of the likeliest tokens it wants too."""
    wanted = ((row, request.params.logprobs) for row, request in sequences.items())
    return {row: count for row, count in wanted if count is not None}


def score_prompts(
    step: Step,
    params: Params,
    most: int,
    scheduled: ScheduledRequests,
    sequences: dict[int, RequestState],
    output: StepOutput,
) -> tuple[dict[str, Any], dict[str, Failure]]:
    """The log-probabilities of the prompts that end in this step, and the failures of those that have NaN in it.

    vLLM takes a prompt's all at once, with its last chunk.
    """
    finished = {}
    failures = {}
    for row, request in sequences.items():
        if request.prompt_logprobs is not None and request.params.prompt_logprobs is not None:
            first = int(scheduled.counts[:row].sum())
            num_computed = scheduled.computed_lens[row]
            count = scheduled.counts[row]
            if targets := request.tokens[num_computed + 1 : num_computed + 1 + count]:
                top = top_bucket([request.params.prompt_logprobs], most)
                report = step.score(params, output, first, targets, top)
                request.prompt_logprobs.append(report)
                if np.isnan(report.logprobs[:, 0]).any():
                    failures[request.id] = not_finite("prompt_logprobs", request)
            if num_computed + count >= request.prompt_length:
                if request.prompt_logprobs:
                    finished[request.id] = _joined(request.prompt_logprobs, request.params.prompt_logprobs)
                request.prompt_logprobs = None
    return finished, failures


def _joined(reports: list[Logprobs], top: Any) -> LogprobsTensors:
    ids, logprobs, ranks = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*reports, strict=True))
    width = None if top < 0 else top + 1
    return LogprobsTensors(ids[:, :width].contiguous(), logprobs[:, :width].contiguous(), ranks)
