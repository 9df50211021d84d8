"""The language model of a vision-language model, whose tokens may bring their own embeddings and positions."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ..compiler.graph import RowSpec
from ..compiler.primitives.paged_attention import KERNELS, SPANS
from ..errors import UnsupportedError
from ..ops.hooks.attention import bidirectional_attention, keep_mask, register_packed
from .embedded import EMBEDDED, EMBEDDINGS, EmbeddedModel, EntryPoint
from .options import CompileOptions, choose_attention

# A token input: what M-RoPE adds to a token's position in each of its axes.
SHIFTS = "shifts"
# Towers that crop each image of a padded batch to its size: their rotary embedding, and their stack of layers.
CROPPING_TOWERS = {"pixtral": ("patch_positional_embedding", "transformer")}
# Models in which all of a prompt with an image attends bidirectionally, and the position of their first token.
_PREFIX_LMS = {"paligemma": 1}


def is_packed(tower: torch.nn.Module) -> bool:
    """Whether it takes an image of any size as one run of patches, and not as tiles."""
    return "grid_thw" in inspect.signature(tower.forward).parameters


def is_cropping(tower: torch.nn.Module) -> bool:
    return isinstance(tower, PreTrainedModel) and tower.config.model_type in CROPPING_TOWERS


def takes_any_size(tower: torch.nn.Module) -> bool:
    """Whether its attention runs over packed sequences of patches."""
    return is_cropping(tower) or any("cu_seqlens" in inspect.signature(x.forward).parameters for x in tower.modules())


class VisionLanguageModel(EmbeddedModel):
    """A model whose image tokens take their embeddings from a vision encoder.

    Attributes:
        owner: The part that has `get_image_features`.
        towers: Its children outside the language model, but for an audio tower.
        deep_layers: The layers that have more of an image's features added to their input.
    """

    def __init__(self, module: Any, options: CompileOptions) -> None:
        owners = [part for part in (module.base_model, module) if hasattr(part, "get_image_features")]
        self.image_token: Any = getattr(module.config, "image_token_id", None)
        if not owners or self.image_token is None:
            raise UnsupportedError("It has no get_image_features, or no token that stands for an image")
        self.owner = owners[0]
        language = {module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()}
        self.towers = [
            part
            for name, part in self.owner.named_children()
            if language.isdisjoint(part.modules()) and not ("audio" in name and isinstance(part, PreTrainedModel))
        ]
        for tower in self.towers:
            _set_attention(tower, module, options)

        self.has_vq_tokenizer = hasattr(self.owner, "get_image_tokens")
        self.is_prefix_lm = module.config.model_type in _PREFIX_LMS
        self.first_position = _PREFIX_LMS.get(module.config.model_type, 0)
        self.deep_layers = _deep_layers(module.config)
        self.token_inputs = {SPANS: RowSpec()}
        if hasattr(self.owner, "get_rope_index"):
            rope = getattr(module.config.get_text_config(), "rope_parameters", None) or {}
            axes = max(len(rope.get("mrope_section", ())), 3)
            self.token_inputs |= {SHIFTS: RowSpec((axes,))}
        super().__init__(module, options, 1 + len(self.deep_layers))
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
            self._merging(given[EMBEDDINGS], given[EMBEDDED][..., None] == EntryPoint.DECODER.value),
            bidirectional_attention("in images"),
        ):
            return super()._call(token_ids, positions, **passed)

    @contextmanager
    def _merging(self, rows: torch.Tensor, is_image: torch.Tensor) -> Iterator[None]:
        """Within this, the language model gets the images' embeddings and deep features. Those of text are zero."""
        embeddings, *deep = rows.split(self.width, -1)
        decoder = self.module.get_decoder()
        layers = [self._layer(number) for number in self.deep_layers]
        unreached = {decoder, *layers}

        def merge(part: torch.nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            unreached.discard(part)
            words = given.get("inputs_embeds")
            if words is None:
                raise UnsupportedError("It does not give its language model embeddings")
            return args, given | {"inputs_embeds": torch.where(is_image, embeddings, words)}

        def add(features: torch.Tensor, part: torch.nn.Module, args: Any) -> Any:
            unreached.discard(part)
            return args[0] + features.to(args[0].dtype), *args[1:]

        with ExitStack() as hooks:
            hooks.enter_context(decoder.register_forward_pre_hook(merge, with_kwargs=True))
            for layer, features in zip(layers, deep, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, features)))
            yield
        if unreached:
            name = min(type(part).__name__ for part in unreached)
            raise UnsupportedError(f"{name} is run without its hooks, so images cannot reach it")

    def _encoder_weights(self) -> list[str]:
        tensors = [*self.owner.parameters(recurse=False)]
        tensors += [x for tower in self.towers for x in tower.state_dict(keep_vars=True).values()]
        if self.has_vq_tokenizer:  # its codes are embedded as text is
            tensors.append(self.module.get_input_embeddings().weight)
        theirs = set(map(id, tensors))
        return [name for name, tensor in self.weights.tensors.items() if id(tensor) in theirs]


def _deep_layers(config: Any) -> list[int]:
    """Qwen3-VL and its kin add to their first layers' outputs. Granite Vision names the layers."""
    if pairs := getattr(config, "deepstack_layer_map", None):
        return sorted({layer for _, layer in pairs} | {*config.spatial_target_layers})
    levels = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return list(range(1, len(levels) + 1))


def _set_attention(tower: torch.nn.Module, root: Any, options: CompileOptions) -> None:
    """Give a vision tower our packed attention, or else its own eager one."""
    mesh = options.compiler.mesh
    kernel = KERNELS[choose_attention(options.attention, mesh)]
    for part in tower.modules():
        if isinstance(part, PreTrainedModel) and part.config not in (root.config, root.config.get_text_config()):
            part.config._attn_implementation = register_packed(kernel, mesh) if takes_any_size(tower) else "eager"
