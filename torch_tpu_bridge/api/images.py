"""Conversations that have images in them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, UnsupportedError
from ..runtime.images import PromptImages
from ..runtime.vision_encoder import VisionEncoder

_MEDIA = {"audio", "audio_url", "image", "image_url", "input_audio", "video", "video_url"}


class MultimodalPrompt(list[int]):
    """Token ids, with the images that some of them stand for."""

    images: PromptImages | None = None


def media_in(messages: Sequence[Mapping[str, Any]]) -> set[str]:
    parts = (part for m in messages if isinstance(m.get("content"), list | tuple) for part in m["content"])
    return {str(part.get("type")) for part in parts if isinstance(part, Mapping)} & _MEDIA


def render(
    encoder: VisionEncoder, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any], max_model_len: int
) -> MultimodalPrompt:
    """A processor's template reads content as a list of parts, and would drop a plain string."""
    kinds = media_in(messages)
    if others := kinds - {"image", "image_url"}:
        raise UnsupportedError(f"Only text and images are supported, and the conversation has {min(others)}.")
    listed = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m.get("content"), str) else dict(m)
        for m in messages
    ]
    try:
        options = {**arguments, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = encoder.processor.apply_chat_template(listed, **options)
    except Exception as error:  # from the template, a download or a decoder
        raise InputError(f"The conversation cannot be prepared: {error}") from error
    tokens = MultimodalPrompt(inputs["input_ids"][0].tolist())
    if kinds and len(tokens) < max_model_len:
        tokens.images = images = encoder.locate(tokens, [range(len(tokens))], inputs)
        images.embeddings[0] = encoder.encode(inputs, len(images.positions[0]))
    return tokens
