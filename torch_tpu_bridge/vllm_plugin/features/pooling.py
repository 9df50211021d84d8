"""Embeddings, labels and scores. The devices compute hidden states, and vLLM's own poolers finish on the host."""

from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.seqwise import get_seq_pooling_method, pooler_for_classify
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from ...errors import InputError
from ...ops.tensor import to_torch
from ...runtime.batch import Batch
from ...runtime.step import StepOutput
from ...wrappers.pooling import SHIFTS, TYPES, PoolingModel
from ..failures import not_finite
from ..models.selection import logger
from ..request_state import RequestState, ScheduledRequests
from ..results import StepResult


class Pooling:
    def __init__(self, model: PoolingModel, config: VllmConfig) -> None:
        self.model, self._rows, self._extras = model, dict[int, list[torch.Tensor]](), dict[int, Any]()
        settings: Any = config.model_config.pooler_config
        classifier, scheduler = model.classifier, config.scheduler_config
        # A decoder's classifier takes the last token that is not padding.
        last = classifier and classifier.pooling == "LAST"
        self._padding = getattr(model.module.config.get_text_config(), "pad_token_id", None) if last else None
        if not classifier:
            self._pooler = DispatchPooler.for_embedding(settings)
        elif not classifier.pooling:
            self._pooler = DispatchPooler(
                {"token_classify": pooler_for_token_classify(settings, classifier=classifier)}
            )
        else:
            if classifier.pooling != settings.seq_pooling_type:
                logger.warning(
                    "The classifier pools by %s, and not by %s.", classifier.pooling, settings.seq_pooling_type
                )
            method = get_seq_pooling_method(classifier.pooling)
            self._pooler = DispatchPooler(
                {"classify": pooler_for_classify(settings, pooling=method, classifier=classifier)}
            )
        if ((classifier and classifier.pooling) or settings.seq_pooling_type) != "LAST" or self._padding is not None:
            config.cache_config.enable_prefix_caching = False  # it may need any token's hidden states
        if model.model_spec.bidirectional:
            if (
                scheduler.max_num_batched_tokens < config.model_config.max_model_len
                or scheduler.long_prefill_token_threshold
            ):
                raise InputError(
                    "An encoder takes each prompt whole, so --max-num-batched-tokens must be at least --max-model-len, "
                    "and --long-prefill-token-threshold cannot be set."
                )
            scheduler.enable_chunked_prefill = False

    def tasks(self) -> tuple[str, ...]:
        return tuple(sorted(self._pooler.get_supported_tasks()))

    def admit(self, slot: int, data: NewRequestData) -> None:
        assert data.pooling_params
        tokens, token_inputs = np.array(data.prefill_token_ids), {}
        if TYPES in self.model.token_inputs:
            start, end = (data.pooling_params.extra_kwargs or {}).get("compressed_token_type_ids") or (0, 0)
            token_inputs[TYPES] = np.isin(np.arange(len(tokens)), range(start, end))
        if SHIFTS in self.model.token_inputs:  # positions follow the padding token's id, and skip those that are one
            real = tokens != (padding := self.model.module.config.pad_token_id)
            token_inputs[SHIFTS] = real.cumsum() * real + padding - np.arange(len(tokens))
        self._rows[slot], self._extras[slot] = [], token_inputs

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        token_inputs = {name: np.zeros_like(batch.token_ids) for name in self.model.token_inputs}
        for slot, num_computed, rows in batch.runs():
            for name, array in self._extras[slot].items():
                token_inputs[name][rows] = array[num_computed : num_computed + rows.stop - rows.start]
        return token_inputs

    def pool(self, work: ScheduledRequests, sequences: list[RequestState], output: StepOutput) -> StepResult:
        """A sequence's rows wait on the host until it has them all."""
        hidden = to_torch(np.asarray(output.hidden)[: work.counts.sum()], torch.float32).split(work.counts.tolist())
        results: list[Any] = [None] * len(sequences)
        failures = {}
        for row, (s, slot) in enumerate(zip(sequences, work.slots.tolist(), strict=True)):
            self._rows[slot].append(hidden[row])
            if work.computed_lens[row] + work.counts[row] == len(s.tokens):
                pooled = self._pool(s, torch.cat(self._rows.pop(slot)))
                if pooled is None or pooled.isfinite().all():
                    results[row] = pooled
                else:
                    failures[s.id] = not_finite("pooled output", s)
        return StepResult(work.names, [[] for _ in sequences], pooler_output=results, failures=failures)

    @torch.no_grad()
    def _pool(self, s: RequestState, rows: torch.Tensor) -> torch.Tensor | None:
        assert s.pooling
        if self._padding is not None:
            rows = rows[: 1 + max((at for at, token in enumerate(s.tokens) if token != self._padding), default=0)]
        length, tokens = torch.tensor([len(rows)]), torch.tensor([s.tokens[-len(rows) :]])
        metadata = PoolingMetadata(length, tokens, tokens, [s.pooling], [PoolingStates()])
        metadata.build_pooling_cursor(length.numpy(), length, rows.device)
        return self._pooler(rows, metadata)[0]
