"""EAGLE-3: a draft model that guesses from the hidden states of a few of the target's layers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jax import Array
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

from ...compile_cache.jit import Call
from ...errors import CheckpointError, InputError, UnsupportedError
from ...ops.tensor import to_numpy, to_torch
from ...parallel.mesh import stages_of
from ...runtime.batch import Batch, BatchLimits
from ...runtime.cache import cache_calls, make_cache
from ...runtime.sampler import pack_sampling_params
from ...runtime.step import PagedStep, StepOutput
from ...weights.quantization.scheme import Quantization
from ...weights.store import Params
from ...wrappers.base import CausalModel, TokenInput
from ..models.native import VllmForCausalLM
from ..models.streaming import WeightStreamer
from ..models.weight_files import make_loader
from ..request_state import RequestState, ScheduledRequests


def aux_hidden_state_layers(config: Any) -> tuple[int, ...]:
    """The target's layers whose inputs the draft was trained on."""
    draft, count = (
        config.speculative_config.draft_model_config.hf_config,
        config.model_config.get_total_num_hidden_layers(),
    )
    listed = getattr(draft, key := "eagle_aux_hidden_state_layer_ids", None)
    layers = tuple(listed or (getattr(draft, "eagle_config", None) or {}).get(key) or (2, count // 2, count - 3))
    if not all(0 <= number <= count for number in layers):
        raise InputError(f"The EAGLE-3 draft reads layers {layers}, but the model has {count}.")
    return layers


class EagleDraftModel(VllmForCausalLM):
    """A token at one position goes with the hidden states of the one before: the target's, or `later` the draft's."""

    def __init__(self, config: VllmConfig, target: CausalModel, params: Params) -> None:
        assert config.speculative_config
        own, (width, dtype) = config.speculative_config.draft_model_config, target.hidden
        self._source, self._size = (target, params), config.model_config.get_hidden_size()
        theirs = getattr(own.hf_config, "target_hidden_size", None) or own.get_hidden_size()
        if (theirs, own.get_vocab_size()) != (self._size, config.model_config.get_vocab_size()):
            raise InputError(f"The draft {own.model} is for another model: its hidden size or vocabulary differs.")
        if stages_of(target.mesh) > 1:
            raise UnsupportedError("EAGLE-3 is not supported with --pipeline-parallel-size.")
        self.token_inputs = {
            "theirs": TokenInput((width,), dtype),
            "ours": TokenInput((2 * own.get_hidden_size(),), dtype),
            "later": TokenInput(),
        }
        super().__init__(
            config,
            target.options._replace(quantization=Quantization(), adapters=None, aux_layers=(), expert_parallel=False),
            own,
        )

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: torch.Tensor) -> Any:
        aux_layers = given["theirs"][0, :, self._size : self._size * (1 + len(self._source[0].options.aux_layers))]
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            own = given["ours"][0].chunk(2, 1)[1]
            states = torch.where(given["later"][0, :, None] > 0, own, self.module.combine_hidden_states(aux_layers))
            hidden, following = self.module(token_ids[0], positions[0], states)
            return self.module.logits_processor(self.module.lm_head, hidden), following

    def _fill(self, streamer: WeightStreamer) -> None:
        self.module.load_weights(self._saved_or_borrowed())

    def _saved_or_borrowed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Most drafts are published without embeddings, and some without a head. They use the target's."""
        (target, params), names = self._source, ""
        for name, tensor in make_loader(self._config, self._own).get_all_weights(self._own, self.module):
            names += f" {name}"
            yield name, tensor
        if self.module.draft_id_to_target_id is not None and "d2t" not in names:
            raise CheckpointError(f"The draft {self._own.model} has a vocabulary of its own, and no d2t to map it.")
        shared = {
            "embed_tokens": target.module.get_input_embeddings(),
            "lm_head": target.module.get_output_embeddings(),
        }
        paths = {part: path for path, part in target.module.named_modules()}
        for name, part in shared.items():
            if name not in names and (name != "lm_head" or self.module.draft_id_to_target_id is None):
                array = target.param_store.get(params, target.weights.names[f"{paths[part]}.weight"])
                yield f"{name}.weight", to_torch(array, part.weight.dtype)


class EagleProposer:
    """The draft has a cache of its own, under the target's page table."""

    def __init__(self, draft: EagleDraftModel, params: Params, limits: BatchLimits, pages: int) -> None:
        self.step, self._params, self._pages = PagedStep(draft, replace(limits, drafts=0)), params, pages
        self._count, self._cache = limits.drafts, make_cache(draft, pages, limits.page_size) if params else []
        shifts = draft.module.draft_id_to_target_id
        ids = np.arange(draft.vocab_size, dtype=np.int32) + (0 if shifts is None else to_numpy(shifts).astype(np.int32))
        self._ids = draft.compiler.put(ids) if params else ids
        self._given: dict[str, Any] = {}
        self.step.feeds.append(lambda batch: self._given)

    def calls(self) -> list[Call]:
        step, limits = self.step, self.step.limits
        small = {len(limits.pack([], min(n, limits.max_num_seqs)).token_ids) for n in limits.buckets}
        takes = [step.take_call(tokens, rows) for tokens in limits.buckets for rows in small if rows <= tokens]
        ids = Call(step.take, (self._ids, np.zeros(step.rows, np.int32)))
        return [*step.calls(self._pages), *takes, ids, *cache_calls(step.model, self._pages, limits.page_size)]

    def propose_drafts(
        self,
        work: ScheduledRequests,
        sequences: Mapping[int, RequestState],
        ready: np.ndarray,
        batch: Batch,
        output: StepOutput,
    ) -> list[list[int]]:
        """First over the step's own tokens, of which those that were rejected do no harm, and then one at a time."""
        limits, tables = self.step.limits, np.asarray(batch.sequences.page_table)[: len(ready)]
        lengths = np.array([len(s.tokens) for s in sequences.values()])
        spans = zip(sequences.values(), work.computed_lens, work.counts, strict=True)
        following = [
            token
            for s, num_computed, n in spans
            for token in (s.tokens[num_computed + 1 : num_computed + 1 + n] + [0] * n)[:n]
        ]
        ours = limits.lay_out(following, (work.counts, work.computed_lens, lengths, work.slots), tables)
        rows = work.counts.cumsum() - work.counts + np.clip(lengths - 2 - work.computed_lens, 0, work.counts - 1)
        np.asarray(ours.logit_rows)[: len(rows)] = rows
        output, tokens = self._run(ours, None, {"theirs": output.hidden})

        going = (ready & (lengths + self._count <= limits.max_model_len)).nonzero()[0]
        found, rows, sources = [(tokens, going)], rows[going], going
        for ahead in range(self._count - 1 if len(going) else 0):
            facts = np.ones_like(going), lengths[going] - 1 + ahead, lengths[going], work.slots[going]
            ours = limits.lay_out(-1 - sources, facts, tables[going])
            states = self.step.take(output.hidden, np.resize(rows, len(ours.token_ids)).astype(np.int32))
            output, tokens = self._run(ours, tokens, {"ours": states, "later": np.ones_like(ours.token_ids)})
            found.append((tokens, rows := (sources := np.arange(len(going)))))
        draft_tokens = dict(zip(going, np.stack([np.asarray(x)[at] for x, at in found], 1).tolist(), strict=True))
        return [draft_tokens.get(row, []) for row in sequences]

    def _run(self, batch: Batch, newest: Array | None, given: dict[str, Any]) -> tuple[StepOutput, Array]:
        self._given, count = given, len([*batch.runs()])
        output, self._cache = self.step.run(self._params, self._cache, batch, newest)
        chosen = self.step.sampler.choose(
            output.logits, range(count), [pack_sampling_params()] * count, [0] * count, {}
        )
        return output, self.step.take(self._ids, chosen)
