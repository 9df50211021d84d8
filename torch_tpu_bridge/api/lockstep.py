"""An engine whose sequences advance together, a token each in a step, as those of Transformers' `generate` do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from ..runtime.batch import Chunk
from ..runtime.penalties import Penalties
from ..runtime.sampler import LogitsAdjustments, RowsToSample
from ..runtime.step import Step, StepOutput
from ..weights.store import Params
from .engine import Engine
from .options import GenerationOptions
from .request import Request


class LockstepEngine(Engine):
    """Runs one batch at a time, all of which must fit. Between batches it holds no weights and no KV cache."""

    def __init__(self, step: Step, pages: int) -> None:
        super().__init__(step, {}, pages)
        self._batch: list[Request] = []

    @contextmanager
    def prefilled(self, params: Params, prompts: Sequence[list[int]], new_tokens: int) -> Iterator[None]:
        """Compute all but the last token of each prompt. That is for the first `advance` to give."""
        self._batch = [Request(prompt[:-1], len(prompt) + new_tokens, GenerationOptions()) for prompt in prompts]
        try:
            self.params.update(params)
            cache = self._start_afresh()
            self._scheduler.waiting.extend(self._batch)
            cache = self._admit(cache)
            while work := self._scheduler.schedule():
                cache = self._admit(self._run(cache, work)[1])
            assert not self._scheduler.waiting
            self._cache = cache
            del cache
            yield
        finally:
            self.params.clear()
            self._cache = None
            self._restart()
            self._scheduler.waiting.clear()

    def advance(self, sequences: Sequence[int], token_ids: Sequence[int] | None = None) -> StepOutput:
        """Give these of the batch's sequences a token each: by default, the one that `choose` last did."""
        assert self._cache is not None
        chunks = []
        for row, sequence in enumerate(sequences):
            request = self._batch[sequence]
            token = -1 - request.state_slot if token_ids is None else token_ids[row]
            chunks.append(Chunk([token], request.num_computed, request.page_table, 0, request.state_slot))
            request.num_computed += 1
        output, self._cache = self._model.run(self._cache, self.step.limits.pack(chunks))
        return output

    def set_sampling(self, packed_params: bytes, penalties: Penalties, seen: Sequence[Sequence[int]]) -> None:
        """Say how `choose` is to sample. Each sequence's penalties count the tokens that it has `seen`."""
        for request, tokens in zip(self._batch, seen, strict=True):
            self.step.sampler.admit(request.state_slot, packed_params, penalties, tokens, len(tokens))

    def choose(
        self, output: StepOutput, sequences: Sequence[int], bias: Mapping[int, float], noise: np.ndarray | None
    ) -> jax.Array:
        """Sample from what `advance` gave for these sequences, on the devices. `noise` is as for `Sampler.sample`."""
        slots = np.array([self._batch[sequence].state_slot for sequence in sequences])
        rows = RowsToSample(np.arange(len(slots)), slots, np.ones_like(slots))
        adjustments = dict.fromkeys(range(len(slots)), LogitsAdjustments(bias)) if bias else {}
        return self._model.sample(output, rows, adjustments, keep_logits=False, noise=noise).tokens
