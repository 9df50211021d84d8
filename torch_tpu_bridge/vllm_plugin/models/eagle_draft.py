"""EAGLE-3's draft model, which predicts from the hidden states of a few of the target's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

from ...compiler.graph import RowSpec
from ...errors import CheckpointError, InputError
from ...ops.tensor import to_torch
from ...weights.quantization.scheme import Quantization
from ...weights.store import Params
from ...wrappers.base import CausalModel
from ...wrappers.transformers import aux_output_name
from .native import VllmForCausalLM
from .streaming import WeightStreamer
from .weight_files import make_loader

DRAFT_STATE = "draft_state"  # an output of the draft, and its token input one position later
USES_DRAFT_STATE = "uses_draft_state"  # the token input that is 1 where that stands in for the target's states


class EagleDraftModel(VllmForCausalLM):
    """vLLM's EAGLE-3 class. A token goes with the hidden states of the one before: the target's, or the draft's own."""

    def __init__(self, config: VllmConfig, target: CausalModel, params: Params) -> None:
        assert config.speculative_config
        own = config.speculative_config.draft_model_config
        trained_for = getattr(own.hf_config, "target_hidden_size", None) or own.get_hidden_size()
        settings = config.model_config
        if (trained_for, own.get_vocab_size()) != (settings.get_hidden_size(), settings.get_vocab_size()):
            raise InputError(f"The draft {own.model} is for another model: its hidden size or vocabulary differs.")
        self._target = target
        self._target_params = params
        self.aux_names = [aux_output_name(layer) for layer in target.options.aux_layers]
        self.token_inputs = {name: target.hidden.named[name] for name in self.aux_names}
        self.token_inputs |= {
            DRAFT_STATE: RowSpec((own.get_hidden_size(),), target.hidden.last.dtype),
            USES_DRAFT_STATE: RowSpec(),
        }
        plain = target.options._replace(
            quantization=Quantization(), adapters=None, aux_layers=(), expert_parallel=False
        )
        super().__init__(config, plain, own)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: torch.Tensor) -> Any:
        aux = torch.cat([given[name][0] for name in self.aux_names], 1).to(self._dtype)
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            combined = self.module.combine_hidden_states(aux)
            states = torch.where(given[USES_DRAFT_STATE][0, :, None] > 0, given[DRAFT_STATE][0], combined)
            hidden, state = self.module(token_ids[0], positions[0], states)
            logits = self.module.logits_processor(self.module.lm_head, hidden)
        return logits, {DRAFT_STATE: state.to(given[DRAFT_STATE].dtype)}

    def _fill(self, streamer: WeightStreamer) -> None:
        self.module.load_weights(self._saved_or_borrowed())

    def _saved_or_borrowed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The draft's saved weights, and the target's embeddings and head where it was published without its own."""
        saved = ""
        for name, tensor in make_loader(self._config, self._own).get_all_weights(self._own, self.module):
            saved += f" {name}"
            yield name, tensor
        has_own_vocabulary = self.module.draft_id_to_target_id is not None
        if has_own_vocabulary and "d2t" not in saved:
            raise CheckpointError(f"The draft {self._own.model} has a vocabulary of its own, and no d2t to map it.")
        target = self._target
        shared = {"embed_tokens": target.module.get_input_embeddings()}
        if not has_own_vocabulary:
            shared["lm_head"] = target.module.get_output_embeddings()
        paths = {part: path for path, part in target.module.named_modules()}
        for name, part in shared.items():
            if name not in saved:
                array = target.param_store.get(self._target_params, target.weights.names[f"{paths[part]}.weight"])
                yield f"{name}.weight", to_torch(array, part.weight.dtype)
