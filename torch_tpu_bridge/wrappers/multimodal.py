"""The language model of a vision-language model, whose tokens may bring their own embeddings and positions."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from ..compiler.graph import RowSpec
from ..compiler.primitives.paged_attention import KERNELS, SPANS
from ..errors import UnsupportedError
from ..ops.hooks.attention import bidirectional_attention, register_packed
from ..ops.tensor import jax_dtype
from .options import CompileOptions, choose_attention
from .transformers import TransformersForCausalLM

# Token inputs: an image token's embedding, and what M-RoPE adds to a token's position in each of its three axes.
EMBEDDINGS = "embeddings"
SHIFTS = "shifts"


def is_packed(tower: torch.nn.Module) -> bool:
    """Whether it takes an image of any size as one run of patches, and not as tiles."""
    return "grid_thw" in inspect.signature(tower.forward).parameters


class VisionLanguageModel(TransformersForCausalLM):
    """A model whose image tokens take their embeddings from a vision encoder.

    `owner` is the part that has `get_image_features`, and `towers` are its children outside the language model.
    """

    def __init__(self, module: Any, options: CompileOptions) -> None:
        owners = [part for part in (module.base_model, module) if hasattr(part, "get_image_features")]
        self.image_token: Any = getattr(module.config, "image_token_id", None)
        if not owners or self.image_token is None:
            raise UnsupportedError("It has no get_image_features, or no token that stands for an image")
        self.owner = owners[0]
        language = {module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()}
        self.towers = [part for part in self.owner.children() if language.isdisjoint(part.modules())]
        for tower in self.towers:
            _set_attention(tower, module, options)

        table = module.get_input_embeddings().weight
        self.token_inputs = {EMBEDDINGS: RowSpec((table.shape[1],), jax_dtype(table.dtype)), SPANS: RowSpec()}
        if hasattr(self.owner, "get_rope_index"):
            self.token_inputs |= {SHIFTS: RowSpec((3,))}
        super().__init__(module, options)
        self.weights.on_host += self._encoder_weights()

    def lookback(self) -> int:
        """An image whose tokens attend bidirectionally is computed again if a chunk ends within it."""
        limits = self.options.window_limits
        if not (limits and self.model_spec.bidirectional):
            return 0
        return getattr(self.module.config, "mm_tokens_per_image", None) or limits.tokens_in_flight

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        is_image = given[SPANS]
        if SHIFTS in given:
            positions = positions + given[SHIFTS].permute(2, 0, 1)
        accepted = inspect.signature(self.module.forward).parameters
        types = {name: is_image for name in accepted if name.endswith("token_type_ids")}

        def with_images(table: torch.nn.Module, args: Any, text: torch.Tensor) -> torch.Tensor:
            return torch.where(is_image[..., None] > 0, given[EMBEDDINGS], text)

        hook = self.module.get_input_embeddings().register_forward_hook(with_images)
        with hook, bidirectional_attention("in images"):
            return super()._call(token_ids, positions, **types)

    def _encoder_weights(self) -> list[str]:
        tensors = [*self.owner.parameters(recurse=False)]
        tensors += [x for tower in self.towers for x in tower.state_dict(keep_vars=True).values()]
        theirs = set(map(id, tensors))
        return [name for name, tensor in self.weights.tensors.items() if id(tensor) in theirs]


def _set_attention(tower: torch.nn.Module, root: Any, options: CompileOptions) -> None:
    """Give a vision tower our packed attention, or else its own eager one."""
    mesh = options.compiler.mesh
    kernel = KERNELS[choose_attention(options.attention, mesh)]
    for part in tower.modules():
        if isinstance(part, PreTrainedModel) and part.config not in (root.config, root.config.get_text_config()):
            part.config._attn_implementation = register_packed(kernel, mesh) if is_packed(tower) else "eager"
