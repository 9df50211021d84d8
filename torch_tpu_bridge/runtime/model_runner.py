"""Runs batches through a step, with its weights and its features. Both front doors schedule on top of this."""

from collections.abc import Sequence

from jax import Array

from ..weights.store import Params
from .batch import Batch, Chunk
from .feature import Feature
from .step import Step, StepOutput


class ModelRunner:
    """A step, ready to run. Each method consumes the cache that it is given, and returns the new one."""

    def __init__(self, step: Step, params: Params, features: Sequence[Feature] = ()) -> None:
        self.step = step
        self.params = params
        self.features = features
        self.restart_length = step.model.restart_length()
        # Whether `prepare` has anything to do.
        self.recomputes = self.restart_length is not None or any(feature.recomputes for feature in features)

    def run(self, cache: list[Array], batch: Batch, newest: Array | None = None) -> tuple[StepOutput, list[Array]]:
        token_inputs = {name: array for feature in self.features for name, array in feature.feed(batch).items()}
        return self.step.run(self.params, cache, batch, newest, token_inputs)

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
        return self.run(cache, self.step.limits.pack([again]))[1]
