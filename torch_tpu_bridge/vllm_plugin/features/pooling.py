"""Pooling: embeddings, labels and scores. The devices compute hidden states, and vLLM's poolers finish on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.seqwise import get_seq_pooling_method, pooler_for_classify
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from ...compile_cache.jit import Call
from ...errors import InputError
from ...ops.tensor import to_torch
from ...runtime.batch import Batch
from ...runtime.step import Step
from ...wrappers.pooling import SHIFTS, TYPES, Classifier, PoolingModel
from ..failures import not_finite
from ..models.selection import logger
from ..request_state import RequestState
from ..results import StepResult
from .protocol import LoadedModel, RunningStep, ServingFeature


class Pooling(ServingFeature):
    """The pooling feature. A sequence's hidden states wait on the host until it has them all."""

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return config.model_config.runner_type == "pooling"

    def load(self, loaded: LoadedModel) -> None:
        assert isinstance(loaded.model, PoolingModel)
        model = loaded.model
        self._model = model
        self._hidden: dict[int, list[torch.Tensor]] = {}  # by state slot, as the next is
        self._token_inputs: dict[int, dict[str, np.ndarray]] = {}
        settings: Any = self.config.model_config.pooler_config
        self._pooler = _make_pooler(settings, model.classifier)

        own_pooling = model.classifier.pooling if model.classifier else None
        self._padding = None
        if own_pooling == "LAST":  # a decoder's classifier takes the last token that is not padding
            self._padding = getattr(model.module.config.get_text_config(), "pad_token_id", None)
        if (own_pooling or settings.seq_pooling_type) != "LAST" or self._padding is not None:
            self.config.cache_config.enable_prefix_caching = False  # it may need any token's hidden states
        if model.model_spec.bidirectional:
            self._disable_chunked_prefill()

    def tasks(self) -> tuple[str, ...]:
        return tuple(sorted(self._pooler.get_supported_tasks()))

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        """The programs to compile: only the steps and any classifier, since nothing is sampled."""
        steps = [step.call_for(tokens, pages) for tokens in step.limits.buckets[::-1]]
        return steps + ([self._model.classifier.call()] if self._model.classifier else [])

    def admit(self, slot: int, request: NewRequestData) -> None:
        assert request.pooling_params
        tokens = np.array(request.prefill_token_ids)
        inputs = {}
        if TYPES in self._model.token_inputs:
            start, end = (request.pooling_params.extra_kwargs or {}).get("compressed_token_type_ids") or (0, 0)
            inputs[TYPES] = np.isin(np.arange(len(tokens)), range(start, end))
        if SHIFTS in self._model.token_inputs:  # positions follow the padding token's id, and skip those that are one
            padding = self._model.module.config.pad_token_id
            real = tokens != padding
            inputs[SHIFTS] = real.cumsum() * real + padding - np.arange(len(tokens))
        self._hidden[slot] = []
        self._token_inputs[slot] = inputs

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        inputs = {name: np.zeros_like(batch.token_ids) for name in self._model.token_inputs.keys() & {TYPES, SHIFTS}}
        for slot, start, rows in batch.chunks():
            for name, array in self._token_inputs[slot].items():
                inputs[name][rows] = array[start : start + rows.stop - rows.start]
        return inputs

    def after_step(self, running: RunningStep, requests: Mapping[str, RequestState]) -> StepResult:
        names, slots, computed_lens, counts = running.scheduled
        hidden = to_torch(np.asarray(running.output.hidden.last)[: counts.sum()], torch.float32).split(counts.tolist())
        results: list[Any] = [None] * len(names)
        failures = {}
        for row, (name, slot) in enumerate(zip(names, slots.tolist(), strict=True)):
            request = requests[name]
            self._hidden[slot].append(hidden[row])
            if computed_lens[row] + counts[row] == len(request.tokens):
                pooled = self._pool(request, torch.cat(self._hidden.pop(slot)))
                if pooled is None or pooled.isfinite().all():
                    results[row] = pooled
                else:
                    failures[name] = not_finite("pooled output", request)
        return StepResult(names, [[] for _ in names], pooler_output=results, failures=failures)

    def _disable_chunked_prefill(self) -> None:
        scheduler = self.config.scheduler_config
        too_few = scheduler.max_num_batched_tokens < self.config.model_config.max_model_len
        if too_few or scheduler.long_prefill_token_threshold:
            raise InputError(
                "An encoder takes each prompt whole, so --max-num-batched-tokens must be at least --max-model-len, "
                "and --long-prefill-token-threshold cannot be set."
            )
        scheduler.enable_chunked_prefill = False

    @torch.no_grad()
    def _pool(self, request: RequestState, rows: torch.Tensor) -> torch.Tensor | None:
        assert request.pooling
        if self._padding is not None:
            last = max((at for at, token in enumerate(request.tokens) if token != self._padding), default=0)
            rows = rows[: last + 1]
        length = torch.tensor([len(rows)])
        tokens = torch.tensor([request.tokens[-len(rows) :]])
        metadata = PoolingMetadata(length, tokens, tokens, [request.pooling], [PoolingStates()])
        metadata.build_pooling_cursor(length.numpy(), length, rows.device)
        return self._pooler(rows, metadata)[0]


def _make_pooler(settings: Any, classifier: Classifier | None) -> DispatchPooler:
    if not classifier:
        return DispatchPooler.for_embedding(settings)
    if not classifier.pooling:
        return DispatchPooler({"token_classify": pooler_for_token_classify(settings, classifier=classifier)})
    if classifier.pooling != settings.seq_pooling_type:
        logger.warning("The classifier pools by %s, and not by %s.", classifier.pooling, settings.seq_pooling_type)
    method = get_seq_pooling_method(classifier.pooling)
    return DispatchPooler({"classify": pooler_for_classify(settings, pooling=method, classifier=classifier)})
