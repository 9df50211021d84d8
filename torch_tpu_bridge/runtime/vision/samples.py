"""Prompts with a random picture, on which a model's encoder is checked and warmed up."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from ...blame import ModelCodeError, model_code
from ...errors import UnsupportedError


def sample_inputs(processor: Any, image_token: int, height: int, width: int) -> dict[str, Any]:
    """A processor's outputs for the first way to mention a picture that gives image tokens."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    failure = None
    for text in _texts(processor):
        try:
            with model_code(prober=__name__):
                inputs = processor(text=[text], images=for_one_prompt([image]), return_tensors="pt")
        except ModelCodeError as error:
            failure = failure or error
        else:
            if image_token in inputs["input_ids"]:
                return {name: x for name, x in inputs.items() if name != "labels"}
    raise failure or UnsupportedError("Its processor does not write the image token that its config names")


def for_one_prompt(images: list[Any]) -> list[Any]:
    """A processor's `images`. Some take no nested list, and others take a flat one as an image for each prompt."""
    return images if len(images) == 1 else [images]


def _texts(processor: Any) -> Iterator[str]:
    """As its chat template writes it, then by its image token, and last for a processor that adds its own."""
    content = [{"type": "text", "text": "a "}, {"type": "image"}, {"type": "text", "text": " b"}]
    texts = []
    with suppress(ModelCodeError), model_code(prober=__name__):
        texts.append(processor.apply_chat_template([{"role": "user", "content": content}]))
    if mark := getattr(processor, "image_token", None):
        texts.append(f"a {mark} b")
    yield from [*texts, "a b"]
