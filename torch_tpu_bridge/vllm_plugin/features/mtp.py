"""Speculative decoding with the multi-token prediction (MTP) layer that a checkpoint ships with."""

from collections.abc import Mapping
from typing import Any

from ...compiler.graph import HiddenStates
from ...errors import UnsupportedError
from ...wrappers.options import CompileOptions
from ..models.drafts import draft_checkpoint, draft_options, draft_weights
from ..models.mtp_draft import PREVIOUS_STATE, MtpDraftModel, MtpHead
from ..models.selection import make_factory
from .drafting import HiddenStateSpeculation
from .protocol import LoadedModel


class MtpSpeculation(HiddenStateSpeculation):
    """Proposes with the target's MTP layer. After the first draft token, the layer reads its own hidden states."""

    methods = ("mtp",)

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        """Refuse what MTP does not support, before the target's weights are read. The options are as for any draft."""
        target = self.config.model_config
        if self.settings.model not in (target.model, target.model_weights):
            raise UnsupportedError("The speculative option model is not supported with mtp, which reads the target's.")
        if self.settings.revision not in (None, target.revision):
            raise UnsupportedError("The speculative option revision is not supported with mtp, which has the target's.")
        if self.settings.use_multi_module_mtp():
            raise UnsupportedError("Several MTP layers are not supported. num_speculative_tokens=1 uses the first.")
        factory = make_factory(self.config)
        if factory.runs_own_code:  # which has no MTP layer
            factory = factory.without_own_code() or factory
        self._head = MtpHead(factory.config)
        return super().compile_options(options)

    def load(self, loaded: LoadedModel) -> None:
        super().load(loaded)
        target = self.config.model_config
        saved = self._head.config
        checkpoint = draft_checkpoint(self.config, target, saved, self._head.rename) if loaded.params else None
        options = draft_options(loaded.model, self.settings.quantization or target.quantization, saved, checkpoint)
        self.draft = MtpDraftModel(self._head.module(target.dtype, checkpoint), options, loaded.model.hidden.last)
        self.draft_params = draft_weights(self.draft, checkpoint, loaded.free_bytes, wanted=bool(loaded.params))

    def _from_target(self, hidden: HiddenStates) -> Mapping[str, Any]:
        return {PREVIOUS_STATE: hidden.last}

    _from_draft = _from_target
