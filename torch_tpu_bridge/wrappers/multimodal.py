"""The language model of a vision-language model, whose tokens may bring their own embeddings and positions."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from ..compiler.compiled import KERNELS, SPANS
from ..errors import UnsupportedError
from ..ops.hooks.attention import bidirectional_attention, register_packed
from ..ops.tensor import jax_dtype
from ..tracing.named_weights import NamedWeights
from .base import CompileOptions, TokenInput
from .paged import choose_attention
from .transformers import TransformersForCausalLM

EMBEDDINGS, SHIFTS = "embeddings", "shifts"


def is_packed(tower: torch.nn.Module) -> bool:
    """Whether it takes a picture of any size as one run of patches, and not as tiles."""
    return "grid_thw" in inspect.signature(tower.forward).parameters


class VisionLanguageModel(TransformersForCausalLM):
    """`owner` is the part that has `get_image_features`, and `towers` are its children outside the language model."""

    def __init__(self, module: Any, options: CompileOptions) -> None:
        owners = [part for part in (module.base_model, module) if hasattr(part, "get_image_features")]
        self.image_token: Any = getattr(module.config, "image_token_id", None)
        if not owners or self.image_token is None:
            raise UnsupportedError("It has no get_image_features, or no token that stands for an image")
        self.owner, table = owners[0], module.get_input_embeddings().weight
        language = {module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()}
        self.towers = [part for part in self.owner.children() if language.isdisjoint(part.modules())]
        mesh = options.compiler.mesh
        for tower in self.towers:
            for part in tower.modules():
                if isinstance(part, PreTrainedModel) and part.config not in (
                    module.config,
                    module.config.get_text_config(),
                ):
                    kernel = KERNELS[choose_attention(options.attention, mesh)]
                    part.config._attn_implementation = register_packed(kernel, mesh) if is_packed(tower) else "eager"
        self.token_inputs = {EMBEDDINGS: TokenInput((table.shape[1],), jax_dtype(table.dtype)), SPANS: TokenInput()}
        self.token_inputs |= {SHIFTS: TokenInput((3,))} if hasattr(self.owner, "get_rope_index") else {}
        super().__init__(module, options)
        self.weights.on_host += _names(self.weights, [*self.owner.parameters(recurse=False)], self.towers)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        seen, embeddings = given[SPANS], given[EMBEDDINGS]
        if SHIFTS in given:
            positions = positions + given[SHIFTS].permute(2, 0, 1)
        types = {
            name: seen for name in inspect.signature(self.module.forward).parameters if name.endswith("token_type_ids")
        }
        table = self.module.get_input_embeddings()
        hook = table.register_forward_hook(lambda _, __, own: torch.where(seen[..., None] > 0, embeddings, own))
        with hook, bidirectional_attention("in pictures"):
            return super()._call(token_ids, positions, **types)


def _names(weights: NamedWeights, loose: list[torch.Tensor], towers: list[torch.nn.Module]) -> list[str]:
    theirs = {*map(id, loose), *(id(x) for tower in towers for x in tower.state_dict(keep_vars=True).values())}
    return [name for name, tensor in weights.tensors.items() if id(tensor) in theirs]
