"""Runs batches through a step, with its weights and features, and samples. Both front doors schedule on top of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from ..errors import UnsupportedError
from ..parallel.mesh import stages_of
from ..weights.store import Params
from ..wrappers.base import CausalModel
from .batch import Batch, Chunk
from .feature import Feature
from .sampler import LogitsAdjustments, RowsToSample
from .sampling import Logits, SampledTokens
from .step import Step, StepOutput


class ModelRunner:
    """A step, ready to run. A method that is given the cache consumes it, and returns the new one.

    Nothing here waits for the devices. A sampled token enters the next batch there, as the id `-1 - slot`, so a caller
    starts the next step before it reads the last one's tokens. A step's logits last until the next step.
    """

    def __init__(self, step: Step, params: Params, features: Sequence[Feature] = ()) -> None:
        _check_can_run(step.model)
        self.step = step
        self.params = params
        self.features = features
        self._spare_logits: Logits | None = None
        self.restart_length = step.model.restart_length()
        # Whether `prepare` has anything to do.
        self.recomputes = self.restart_length is not None or any(feature.recomputes for feature in features)

    def run(
        self, cache: list[Array], batch: Batch, token_inputs: Mapping[str, Any] = {}
    ) -> tuple[StepOutput, list[Array]]:
        fed = {name: array for feature in self.features for name, array in feature.feed(batch).items()}
        output, cache = self.step.run(self.params, cache, batch, {**fed, **token_inputs}, self._spare_logits)
        self._spare_logits = output.logits
        return output, cache

    def sample(
        self,
        output: StepOutput,
        rows: RowsToSample,
        adjustments: Mapping[int, LogitsAdjustments],
        keep_logits: bool,
        noise: np.ndarray | None = None,
    ) -> SampledTokens:
        """Sample in a launch of its own. It consumes the logits, unless they are to be kept.

        The result has log-probabilities only if they are the model's own, since no row was adjusted.
        """
        scores = self.step.sampler.adjust(output.logits, rows, adjustments, keep_logits)
        self._spare_logits = output.logits if keep_logits else scores
        sampled = self.step.sampler.sample(scores, rows, noise)
        return sampled if scores is output.logits else sampled._replace(logprobs=None)

    @property
    def logits(self) -> Logits:
        """The last step's logits, with any adjustments that `sample` has made in place."""
        assert self._spare_logits is not None
        return self._spare_logits

    def reset(self) -> None:
        """Drop what earlier steps left on the devices. Each sequence must then be admitted to the sampler again."""
        self._spare_logits = None
        self.step.reset()

    def prepare(
        self, cache: list[Array], chunk: Chunk, tokens: Sequence[int], length: int
    ) -> tuple[Chunk, list[Array]]:
        """Recompute the KV entries that `chunk` invalidates. Its sequence now has `length` `tokens`.

        A LongRoPE sequence that outgrows the short context is recomputed whole, and its chunk gets the long horizon.
        """
        for feature in self.features:
            if span := feature.outdated(chunk):
                cache = self._run_again(cache, chunk, tokens, span)
        restart = self.restart_length
        if restart is not None and chunk.horizon <= restart < length:
            chunk = chunk._replace(horizon=restart + 1)
            if chunk.num_computed == restart:
                cache = self.replay(cache, chunk, tokens)
        return chunk, cache

    def replay(self, cache: list[Array], chunk: Chunk, tokens: Sequence[int]) -> list[Array]:
        """Recompute all of its sequence's `tokens` that come before `chunk`."""
        most = self.step.limits.max_num_batched_tokens
        for start in range(0, chunk.num_computed, most):
            cache = self._run_again(cache, chunk, tokens, range(start, min(start + most, chunk.num_computed)))
        return cache

    def _run_again(self, cache: list[Array], chunk: Chunk, tokens: Sequence[int], span: range) -> list[Array]:
        again = chunk._replace(token_ids=tokens[span.start : span.stop], num_computed=span.start)
        return self.run(cache, self.step.limits.pack([again], self.step.bucket_for(len(span))))[1]


def _check_can_run(model: CausalModel) -> None:
    """Raise for a pipeline whose kernels would be interpreted.

    Pallas's interpreter waits for every device to reach a kernel, which a pipeline's idle stages never do.
    """
    is_interpreted = model.options.attention == "pallas" and model.mesh.devices.flat[0].platform != "tpu"
    if is_interpreted and stages_of(model.mesh) > 1:
        raise UnsupportedError('Off a TPU, pipeline stages cannot run with attention="pallas". Use "xla".')
