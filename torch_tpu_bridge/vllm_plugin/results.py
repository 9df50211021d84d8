"""A step's results, in the forms that vLLM takes."""

import threading
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from ..runtime.sampling import Report
from ..runtime.step import Output, Step
from ..wrappers.shelf import Params
from .sequence import Sequence, Work


@dataclass
class Result(ModelRunnerOutput):
    """With the requests that have failed."""

    errors: dict[str, Any] = field(default_factory=dict)


@dataclass
class Sampled(AsyncModelRunnerOutput):
    """A step's results, on the device until they are first asked for. `ready` says which rows made a token."""

    work: Work
    ready: np.ndarray
    watched: dict[int, Sequence]
    last_tokens: np.ndarray
    tokens: Array
    logprobs: Report | None
    prompt_logprobs: dict[str, Any]
    errors: dict[str, Any]
    _lock: Any = field(default_factory=threading.Lock, init=False)  # a worker on Ray collects in a thread
    _output: ModelRunnerOutput | None = field(default=None, init=False)

    def get_output(self) -> ModelRunnerOutput:
        with self._lock:
            self._output = self._output or self.collect()
        return self._output

    def collect(self) -> ModelRunnerOutput:
        """The one place where the host waits for the devices."""
        report = self.logprobs and jax.device_get(self.logprobs)
        self.last_tokens[self.work.slots] = tokens = np.asarray(self.tokens)[: len(self.ready)]
        sampled = tokens[:, None].tolist()
        for row in (~self.ready).nonzero()[0]:
            sampled[row] = []
        for row, sequence in self.watched.items():
            sequence.append(*sampled[row])
        self.watched = {}
        lists = None if report is None else LogprobsLists(report.token_ids, report.logprobs, report.ranks)
        return Result(self.work.names, sampled, lists, self.prompt_logprobs, errors=self.errors)

    def get_kv_connector_output(self) -> None:
        return None


def score_prompts(
    step: Step, params: Params, top: int, work: Work, sequences: dict[int, Sequence], output: Output
) -> dict[str, Any]:
    """vLLM takes a prompt's log-probabilities all at once, with its last chunk."""
    finished = {}
    for row, s in sequences.items():
        if s.prompt_reports is not None:
            first, past, count = int(work.counts[:row].sum()), work.pasts[row], work.counts[row]
            if targets := s.tokens[past + 1 : past + 1 + count]:
                s.prompt_reports.append(step.score(params, output, first, targets, top))
            if past + count >= s.prompt_length:
                if s.prompt_reports:
                    finished[s.id] = _joined(s.prompt_reports, s.params.prompt_logprobs)
                s.prompt_reports = None
    return finished


def _joined(reports: list[Report], top: Any) -> LogprobsTensors:
    ids, logprobs, ranks = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*reports, strict=True))
    width = None if top < 0 else top + 1
    return LogprobsTensors(ids[:, :width].contiguous(), logprobs[:, :width].contiguous(), ranks)
