"""Speculative decoding with an EAGLE-3 draft model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array
from vllm.config import VllmConfig

from ...compile_cache.jit import Call
from ...errors import InputError
from ...ops.tensor import to_numpy
from ...runtime.batch import Batch
from ...runtime.cache import check_fit, make_cache
from ...runtime.model_runner import ModelRunner
from ...runtime.sampler import RowsToSample
from ...runtime.step import PagedStep, Step, StepOutput
from ...wrappers.options import CompileOptions
from ..models.eagle_draft import DRAFT_STATE, USES_DRAFT_STATE, EagleDraftModel
from ..request_state import RequestState
from .protocol import LoadedModel, RunningStep
from .speculation import Speculation


class EagleSpeculation(Speculation):
    """Proposes with a draft model, which has a KV cache of its own under the target's page table."""

    draft: EagleDraftModel

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return config.speculative_config is not None and config.speculative_config.method == "eagle3"

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        """The draft attends to every token, so no page may be given back."""
        return options._replace(aux_layers=_aux_layers(self.config), window_limits=None)

    def load(self, loaded: LoadedModel) -> None:
        super().load(loaded)
        self.draft = EagleDraftModel(self.config, loaded.model, loaded.params)
        check_fit(self.draft, loaded.free_bytes)
        self.draft_params = {}
        if loaded.params:
            dummy = self.config.load_config.load_format == "dummy"
            self.draft_params = self.draft.random_weights() if dummy else self.draft.load_checkpoint()

    def start(self, step: Step) -> None:
        super().start(step)
        self._draft_step = PagedStep(self.draft, replace(step.limits, drafts=0))
        self._target_ids: Any = np.arange(self.draft.vocab_size, dtype=np.int32)  # by the draft's own
        if (offsets := self.draft.module.draft_id_to_target_id) is not None:
            self._target_ids += to_numpy(offsets).astype(np.int32)

    def allocate(self, pages: int) -> None:
        self._draft_runner = ModelRunner(self._draft_step, self.draft_params)
        self._target_ids = self.draft.compiler.put(self._target_ids)
        self.draft_cache = make_cache(self.draft, pages, self._step.limits.page_size)

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        own = self._draft_step
        limits = own.limits
        decodes = {len(limits.pack([], min(tokens, limits.max_num_seqs)).token_ids) for tokens in limits.buckets}
        return [
            *super().warm_up(calls, step, pages),
            *own.calls(pages),
            *(own.take_call(tokens, rows) for tokens in limits.buckets for rows in decodes if rows <= tokens),
            Call(own.take, (self._target_ids, np.zeros(own.rows, np.int32))),
        ]

    def propose(self, running: RunningStep, requests: Mapping[int, RequestState], ready: np.ndarray) -> list[list[int]]:
        """Run the draft over the step's own tokens, where rejected ones do no harm, and then a token at a time."""
        limits = self._draft_step.limits
        _, slots, computed_lens, counts = running.scheduled
        tables = np.asarray(running.batch.sequences.page_table)[: len(ready)]
        lengths = np.array([len(request.tokens) for request in requests.values()])

        following = []
        for request, start, count in zip(requests.values(), computed_lens + 1, counts, strict=True):
            following += (request.tokens[start : start + count] + [0] * count)[:count]
        batch = limits.lay_out(following, counts, computed_lens, lengths, slots, tables)
        rows = counts.cumsum() - counts + np.clip(lengths - 2 - computed_lens, 0, counts - 1)
        np.asarray(batch.logit_rows)[: len(rows)] = rows
        aux = {name: running.output.hidden.named[name] for name in self.draft.aux_names}
        output, tokens = self._run(batch, aux)

        count = self._step.limits.drafts
        going = (ready & (lengths + count <= limits.max_model_len)).nonzero()[0]
        rows = rows[going]  # of the hidden states
        found = [(tokens, going)]
        for offset in range(count - 1 if len(going) else 0):
            positions = lengths[going] - 1 + offset
            ones = np.ones_like(going)
            batch = limits.lay_out(-1 - slots[going], ones, positions, lengths[going], slots[going], tables[going])
            hidden = self._draft_step.take(output.hidden, np.resize(rows, len(batch.token_ids)).astype(np.int32))
            inputs = {DRAFT_STATE: hidden.named[DRAFT_STATE], USES_DRAFT_STATE: np.ones_like(batch.token_ids)}
            output, tokens = self._run(batch, inputs)
            rows = np.arange(len(going))
            found.append((tokens, rows))
        drafts = dict(zip(going, np.stack([np.asarray(x)[at] for x, at in found], 1).tolist(), strict=True))
        return [drafts.get(row, []) for row in requests]

    def _run(self, batch: Batch, token_inputs: dict[str, Any]) -> tuple[StepOutput, Array]:
        """One step of the draft, and its greedy tokens in the target's vocabulary."""
        output, self.draft_cache = self._draft_runner.run(self.draft_cache, batch, token_inputs)
        rows = np.arange(len(batch.sequences.page_table))
        greedy = RowsToSample(rows, np.asarray(batch.state_slots)[rows], np.ones_like(rows))
        sampled = self._draft_runner.sample(output, greedy, {}, keep_logits=False)
        # The draft's embedding goes by the target's ids too.
        self._draft_step.sampler.newest = self._draft_step.take(self._target_ids, sampled.newest)
        return output, self._draft_step.take(self._target_ids, sampled.tokens)


def _aux_layers(config: Any) -> tuple[int, ...]:
    """The target's layers whose inputs the draft was trained on."""
    key = "eagle_aux_hidden_state_layer_ids"
    draft = config.speculative_config.draft_model_config.hf_config
    count = config.model_config.get_total_num_hidden_layers()
    listed = getattr(draft, key, None) or (getattr(draft, "eagle_config", None) or {}).get(key)
    layers = tuple(listed or (2, count // 2, count - 3))
    if not all(0 <= number <= count for number in layers):
        raise InputError(f"The EAGLE-3 draft reads layers {layers}, but the model has {count}.")
    return layers
