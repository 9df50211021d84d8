"""Runs a vision-language model's own `forward` on the host, as far as its language model."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...blame import model_code
from ...errors import UnsupportedError
from ...ops.tensor import to_numpy
from ...wrappers.multimodal import VisionLanguageModel
from .views import replacing


class DecoderInputs(NamedTuple):
    """What a language model is given for one prompt.

    Attributes:
        embeddings: A row for each token.
        deep_features: For each layer that has some added to its input, a row for each image token.
        others: Its other keyword arguments.
    """

    embeddings: torch.Tensor
    deep_features: dict[int, torch.Tensor]
    others: dict[str, Any]


class ImageRows(NamedTuple):
    """What images give their tokens.

    Attributes:
        offsets: Of those tokens from the first image token. They are the image tokens, and any marks around them.
        rows: Each one's embedding, and beside it any features for deeper layers.
        num_image_tokens: How many of them are image tokens.
    """

    offsets: np.ndarray
    rows: np.ndarray
    num_image_tokens: int


class _Reached(Exception):
    """Carries what the language model was about to be given."""


class EncoderForward:
    """A model's `forward` with `towers` as stand-ins. It stops at the language model, which the host lacks."""

    def __init__(self, model: VisionLanguageModel, towers: Mapping[Any, Any]) -> None:
        self.dtype = model.module.get_input_embeddings().weight.dtype
        self._model = model
        self._towers = towers

    def image_rows(self, ids: torch.Tensor, pixels: Mapping[str, Any]) -> ImageRows:
        """Encode the images that `ids`, a batch of one, stand for. `pixels` are the processor's other outputs."""
        model = self._model
        zeros = torch.zeros(*ids.shape, model.width, dtype=self.dtype)
        text = {"input_ids": ids}
        if "position_ids" in inspect.signature(model.module.forward).parameters:  # so that it computes none
            text["position_ids"] = torch.arange(ids.shape[1])[None]
        given = self.decoder_inputs(text | dict(pixels), zeros)
        plain = self.decoder_inputs(text, zeros)
        is_image = ids[0] == model.image_token
        is_changed = is_image | (given.embeddings != plain.embeddings).any(1)
        if given.deep_features.keys() != set(model.deep_layers):
            raise UnsupportedError("It adds an image's features to other layers than its config names")
        deep = [zeros[0].index_put((is_image,), given.deep_features[n].to(self.dtype)) for n in model.deep_layers]
        rows = torch.cat([given.embeddings.to(self.dtype), *deep], 1)[is_changed]
        offsets = np.flatnonzero(is_changed) - int(is_image.int().argmax())
        return ImageRows(offsets, to_numpy(rows), int(is_image.sum()))

    @torch.no_grad()
    def decoder_inputs(self, inputs: Mapping[str, Any], words: torch.Tensor) -> DecoderInputs:
        """`inputs` are a processor's, and `words` stand for the embeddings of their ids."""
        module = self._model.module
        table = module.get_input_embeddings()

        def stop(*_: Any, **given: Any) -> None:
            raise _Reached(given)

        def look_up(ids: torch.Tensor) -> torch.Tensor:
            is_of_image = ids.shape != words.shape[:2] and not table.weight.is_meta  # a VQ tokenizer's codes
            return table.forward(ids) if is_of_image else words.clone()

        stand_ins: dict[Any, Any] = {
            other: lambda ids, width=other.embedding_dim: ids[..., None].expand(*ids.shape, width).float()
            for other in module.get_decoder().modules()
            if isinstance(other, torch.nn.Embedding)
        }
        stand_ins |= {table: look_up, module.get_decoder(): stop}
        view = replacing(module, {**self._towers, **stand_ins})
        cast = {n: x.to(self.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for n, x in inputs.items()}
        with model_code(prober=__name__):
            try:
                view(**cast, use_cache=False)
            except _Reached as reached:
                return _sorted_out(reached.args[0])
        raise UnsupportedError("Its forward does not call its language model")


def _sorted_out(given: dict[str, Any]) -> DecoderInputs:
    """Qwen3-VL lists what it adds to its first layers' outputs, and Granite Vision maps layers to what they take."""
    if given.get("inputs_embeds") is None:
        raise UnsupportedError("It does not give its language model embeddings")
    deep = dict(enumerate(given.pop("deepstack_visual_embeds", None) or (), 1))
    deep |= given.pop("deepstack_features", None) or {}
    return DecoderInputs(given.pop("inputs_embeds")[0], deep, given)
