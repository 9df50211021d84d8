"""Speculative decoding with an EAGLE-3 draft model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...compiler.graph import HiddenStates
from ...errors import InputError
from ...ops.tensor import to_numpy
from ...runtime.cache import check_fit
from ...wrappers.options import CompileOptions
from ..models.eagle_draft import DRAFT_STATE, USES_DRAFT_STATE, EagleDraftModel
from .drafting import HiddenStateSpeculation
from .protocol import LoadedModel


class EagleSpeculation(HiddenStateSpeculation):
    """Proposes with an EAGLE-3 draft, which reads the inputs of a few of the target's layers."""

    methods = ("eagle3",)
    draft: EagleDraftModel

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        return super().compile_options(options)._replace(aux_layers=_aux_layers(self.config))

    def load(self, loaded: LoadedModel) -> None:
        super().load(loaded)
        self.draft = EagleDraftModel(self.config, loaded.model, loaded.params)
        check_fit(self.draft, loaded.free_bytes)
        self.draft_params = {}
        if loaded.params:
            dummy = self.config.load_config.load_format == "dummy"
            self.draft_params = self.draft.random_weights() if dummy else self.draft.load_checkpoint()

    def _target_vocabulary(self) -> np.ndarray:
        ids = super()._target_vocabulary()
        offsets = self.draft.module.draft_id_to_target_id
        return ids if offsets is None else ids + to_numpy(offsets).astype(np.int32)

    def _from_target(self, hidden: HiddenStates) -> Mapping[str, Any]:
        return {name: hidden.named[name] for name in self.draft.aux_names}

    def _from_draft(self, hidden: HiddenStates) -> Mapping[str, Any]:
        return {DRAFT_STATE: hidden.named[DRAFT_STATE], USES_DRAFT_STATE: np.ones(len(hidden.last), np.int32)}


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
