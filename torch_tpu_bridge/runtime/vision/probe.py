"""Checks on a sample that a model's own `forward` does with an image just what our step does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...errors import UnsupportedError
from ...ops.hooks.attention import bidirectional_tokens, longest_span
from ...ops.tensor import to_numpy
from ...wrappers.multimodal import VisionLanguageModel
from ..images import PromptImages
from .decoder_inputs import DecoderInputs, EncoderForward, ImageRows

# What a language model may be given for its images, beside embeddings.
_UNDERSTOOD = {"attention_mask", "cache_position", "position_ids"}
# The masks that say which tokens get deep features.
_DEEP_MASKS = {"visual_pos_masks", "vision_mask"}


class ImageBehavior(NamedTuple):
    """What a sample showed of a model.

    Attributes:
        marks: The tokens other than the image token whose embeddings an image changes.
        longest_span: How many tokens may attend bidirectionally, if that has a limit.
    """

    marks: list[int]
    longest_span: int | None


def probe(
    model: VisionLanguageModel,
    forward: EncoderForward,
    sample: Mapping[str, Any],
    images: PromptImages,
    ours: ImageRows,
) -> ImageBehavior:
    """`sample` is a processor's output. `images` and `ours` are what our step would be fed for it."""
    ids = sample["input_ids"]
    words = torch.randn(*ids.shape, model.width, generator=torch.Generator()).to(forward.dtype)
    given = forward.decoder_inputs(sample, words)
    plain = forward.decoder_inputs({"input_ids": ids}, words)
    positions = images.positions[0][0] + ours.offsets
    _check_others(given, plain, ids == model.image_token)
    _check_embeddings(given, plain, positions, ours.rows[:, : model.width])
    _check_spans(model, given, images, ids.shape[1])
    _check_positions(model, given, images, ids.shape[1])
    marks = set(ids[0, positions].tolist()) - {model.image_token}
    return ImageBehavior(sorted(marks), longest_span(given.others.get("attention_mask")))


def _check_others(given: DecoderInputs, plain: DecoderInputs, is_image: torch.Tensor) -> None:
    """Any other tensor must follow from the token ids, as it does in our step."""
    unknown = []
    for name, x in given.others.items():
        if name in _UNDERSTOOD or name.endswith("token_type_ids") or not pytree.tree_any(torch.is_tensor, x):
            continue
        want = is_image if name in _DEEP_MASKS else plain.others.get(name)
        if not (torch.is_tensor(want) and torch.is_tensor(x) and want.flatten().equal(x.flatten())):
            unknown.append(name)
    if unknown:
        raise UnsupportedError(f"Its language model is also given {', '.join(unknown)}")


def _check_embeddings(given: DecoderInputs, plain: DecoderInputs, positions: np.ndarray, rows: np.ndarray) -> None:
    want = to_numpy(plain.embeddings).copy()
    want[positions] = rows
    if not np.array_equal(to_numpy(given.embeddings), want):
        raise UnsupportedError("It does more with an image's features than put them in its tokens' places")


def _check_spans(model: VisionLanguageModel, given: DecoderInputs, images: PromptImages, length: int) -> None:
    bidirectional = bidirectional_tokens(given.others.get("attention_mask"))
    spanned = np.isin(np.arange(length), np.concatenate(images.spans))[None]
    are_same = all(np.array_equal(x, spanned) for x in bidirectional)
    if not are_same or bool(bidirectional) != model.model_spec.bidirectional:
        raise UnsupportedError("The tokens that attend bidirectionally are not just its images'")


def _check_positions(model: VisionLanguageModel, given: DecoderInputs, images: PromptImages, length: int) -> None:
    ours = model.first_position + np.arange(length) + (0 if images.shifts is None else images.shifts[:-1].T)
    theirs = given.others.get("position_ids")
    if theirs is not None and not np.array_equiv(theirs.numpy()[..., 0, :], ours):
        raise UnsupportedError("It numbers its positions in a way of its own")
