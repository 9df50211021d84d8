"""The language model of a vision-language model, whose tokens may bring their own embeddings and positions."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from ..compiler.graph import RowSpec
from ..compiler.primitives.paged_attention import KERNELS, SPANS
from ..errors import UnsupportedError
from ..ops.hooks.attention import bidirectional_attention, keep_mask, register_packed
from .embedded import EMBEDDED, EMBEDDINGS, EmbeddedModel
from .options import CompileOptions, choose_attention

# A token input: what M-RoPE adds to a token's position in each of its three axes.
SHIFTS = "shifts"
# The argument by which a language model takes features to add to its first layers' outputs.
DEEPSTACK = "deepstack_visual_embeds"
# Towers that crop each image of a padded batch to its size: their rotary embedding, and their stack of layers.
CROPPING_TOWERS = {"pixtral": ("patch_positional_embedding", "transformer")}
# Models in which all of a prompt with an image attends bidirectionally, and the position of their first token.
_PREFIX_LMS = {"paligemma": 1}


def is_packed(tower: torch.nn.Module) -> bool:
    """Whether it takes an image of any size as one run of patches, and not as tiles."""
    return "grid_thw" in inspect.signature(tower.forward).parameters


def is_cropping(tower: torch.nn.Module) -> bool:
    return isinstance(tower, PreTrainedModel) and tower.config.model_type in CROPPING_TOWERS


class VisionLanguageModel(EmbeddedModel):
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

        self.is_prefix_lm = module.config.model_type in _PREFIX_LMS
        self.first_position = _PREFIX_LMS.get(module.config.model_type, 0)
        self.deep_layers = 0
        if DEEPSTACK in inspect.signature(module.get_decoder().forward).parameters:
            self.deep_layers = len(getattr(module.config.vision_config, "deepstack_visual_indexes", ()))
        self.token_inputs = {SPANS: RowSpec()}
        if hasattr(self.owner, "get_rope_index"):
            self.token_inputs |= {SHIFTS: RowSpec((3,))}
        super().__init__(module, options, 1 + self.deep_layers)
        self.weights.on_host += self._encoder_weights()

    def lookback(self) -> int:
        """An image whose tokens attend bidirectionally is computed again if a chunk ends within it."""
        limits = self.options.window_limits
        if not (limits and self.model_spec.bidirectional):
            return 0
        return getattr(self.module.config, "mm_tokens_per_image", None) or limits.tokens_in_flight

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        if self.is_prefix_lm:
            return "each token of a prompt with an image attends to the rest of it"
        return super().why_prefixes_differ(max_model_len)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        if self.first_position:
            positions = positions + self.first_position
        if SHIFTS in given:
            positions = positions + given[SHIFTS].permute(2, 0, 1)
        accepted = inspect.signature(self.module.forward).parameters
        passed = {name: given[SPANS] for name in accepted if name.endswith("token_type_ids")}
        passed |= {name: given[name] for name in (EMBEDDINGS, EMBEDDED)}
        with (
            self.module.get_decoder().register_forward_pre_hook(keep_mask, with_kwargs=True),
            self._deepstack(given[EMBEDDINGS]),
            bidirectional_attention("in images"),
        ):
            return super()._call(token_ids, positions, **passed)

    @contextmanager
    def _deepstack(self, rows: torch.Tensor) -> Iterator[None]:
        """The model adds its deep features to the rows that a mask picks. Ours are for all rows, and zero for text."""
        if not self.deep_layers:
            yield
            return
        decoder = self.module.get_decoder()
        features = {DEEPSTACK: rows.split(self.width, -1)[1:]}
        decoder._deepstack_process = lambda hidden, _, deep: hidden + deep.to(hidden.dtype)
        try:
            with decoder.register_forward_pre_hook(lambda _, args, given: (args, given | features), with_kwargs=True):
                yield
        finally:
            del decoder._deepstack_process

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
            any_size = is_packed(tower) or is_cropping(tower)
            part.config._attn_implementation = register_packed(kernel, mesh) if any_size else "eager"
