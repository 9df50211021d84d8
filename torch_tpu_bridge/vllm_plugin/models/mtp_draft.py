"""A checkpoint's multi-token prediction (MTP) layer, as a model of one layer in its family's own class.

That layer reads a projection of a token's embedding and the hidden states before it, in place of the embedding. The
embeddings and the head are the target's, whose copies some checkpoints also save with the layer.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ...compiler.graph import RowSpec
from ...errors import CheckpointError, UnsupportedError
from ...weights.checkpoint import Checkpoint
from ...wrappers.options import CompileOptions
from ...wrappers.transformers import TransformersForCausalLM, build_module

PREVIOUS_STATE = "previous_state"  # the token input: what went into the head that predicted the token


class MtpLayout(NamedTuple):
    """How a family saves its MTP layer.

    Attributes:
        settings: Those that make the first layer of a model the kind that the MTP layer is.
        prefixes: Ours by the pattern of a saved one, in which `{layers}` is the target's number of layers.
    """

    settings: Mapping[str, Any]
    prefixes: Mapping[str, str]


_AFTER_THE_LAST_LAYER = MtpLayout(
    {"first_k_dense_replace": 0},
    {
        r"model\.layers\.{layers}\.(enorm|hnorm|eh_proj)\.": r"\1.",
        r"model\.layers\.{layers}\.shared_head\.norm\.": "model.norm.",
        r"model\.layers\.{layers}\.(?!embed_tokens\.|shared_head\.head\.)": "model.layers.0.",
    },
)
_UNDER_MTP = MtpLayout(
    {"layer_types": ["full_attention"]},
    {
        r"mtp\.pre_fc_norm_embedding\.": "enorm.",
        r"mtp\.pre_fc_norm_hidden\.": "hnorm.",
        r"mtp\.fc\.": "eh_proj.",
        r"mtp\.(norm|layers\.0)\.": r"model.\1.",
        r"mtp\.(?!layers\.)": "mtp.",  # the module has no such weights, so loading warns of any
    },
)
_LAYOUTS = {
    "deepseek_v3": _AFTER_THE_LAST_LAYER,
    "glm4_moe": _AFTER_THE_LAST_LAYER,
    "qwen3_5_text": _UNDER_MTP,
    "qwen3_5_moe_text": _UNDER_MTP,
    "qwen3_next": _UNDER_MTP,
}
_SHARED = {r"model\.(language_model\.)?embed_tokens\.": "model.embed_tokens.", r"lm_head\.": "lm_head."}


class MtpHead:
    """The MTP layer of the model that has this `config`: its weights' names, and its module."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self._text = config.get_text_config(decoder=True)
        if self._text.model_type not in _LAYOUTS:
            families = ", ".join(name.removesuffix("_text") for name in _LAYOUTS)
            raise UnsupportedError(f"MTP is not supported for {config.model_type}, but only for {families}.")
        self._layout = _LAYOUTS[self._text.model_type]

    def rename(self, key: str) -> str | None:
        """The name that a saved tensor would have in a checkpoint of `module`, if it belongs in one."""
        for pattern, prefix in {**self._layout.prefixes, **_SHARED}.items():
            if match := re.match(pattern.format(layers=self._text.num_hidden_layers), key):
                return match.expand(prefix) + key[match.end() :]
        return None

    def module(self, dtype: Any, checkpoint: Checkpoint | None) -> Any:
        """The family's causal language model with that one layer, the projection and its norms. It has no weights."""
        config = copy.deepcopy(self._text)
        config.update({"num_hidden_layers": 1, **self._layout.settings})
        config.tie_word_embeddings |= getattr(self.config, "tie_word_embeddings", False)
        module: Any = build_module(config, dtype)
        module.enorm = copy.deepcopy(module.get_decoder().norm)
        module.hnorm = copy.deepcopy(module.enorm)
        module.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, False, "meta", dtype)
        if checkpoint and "eh_proj.weight" not in checkpoint.names(module):
            raise CheckpointError(f"{self.config.name_or_path} was saved without its MTP layer. Use another method.")
        return checkpoint.untie(module) if checkpoint else module


class MtpDraftModel(TransformersForCausalLM):
    """The paged model of an `MtpHead`'s module. `state` describes what goes into the target's head."""

    def __init__(self, module: Any, options: CompileOptions, state: RowSpec) -> None:
        self.token_inputs = {PREVIOUS_STATE: state}
        scheme = options.quantization  # quantized checkpoints leave the projection as it is, too
        super().__init__(module, options._replace(quantization=replace(scheme, skipped=(*scheme.skipped, "eh_proj"))))

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        module = self.module

        def project(table: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            return module.eh_proj(torch.cat([module.enorm(embedded), module.hnorm(given[PREVIOUS_STATE])], -1))

        with module.get_input_embeddings().register_forward_hook(project):
            return super()._call(token_ids, positions)
