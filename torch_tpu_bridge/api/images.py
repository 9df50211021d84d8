"""Prompts and conversations that have images or videos in them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, UnsupportedError
from ..runtime.images import PromptImages
from ..runtime.vision.encoder import VisionEncoder
from ..runtime.vision.samples import for_one_prompt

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
    kinds = {kind.removesuffix("_url") for kind in media_in(messages)}
    _check_kinds(encoder, kinds)
    listed = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m.get("content"), str) else dict(m)
        for m in messages
    ]
    try:
        options = {**arguments, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = encoder.processor.apply_chat_template(listed, **options)
    except Exception as error:  # from the template, a download or a decoder
        raise InputError(f"The conversation cannot be prepared: {error}") from error
    return _encoded(encoder, inputs, kinds, max_model_len)


def has_media(prompt: Any) -> bool:
    """Whether it has vLLM's form, `{"prompt": text, "multi_modal_data": {"image": image}}`."""
    return isinstance(prompt, Mapping) and "multi_modal_data" in prompt


def with_media(encoder: VisionEncoder, prompt: Mapping[str, Any], max_model_len: int) -> MultimodalPrompt:
    """The tokens of a prompt that `has_media`. It needs no chat template."""
    media = prompt["multi_modal_data"]
    if len(prompt) != 2 or not isinstance(prompt.get("prompt"), str) or not isinstance(media, Mapping):
        raise InputError('A prompt with media must be {"prompt": text, "multi_modal_data": {"image": image}}.')
    _check_kinds(encoder, set(media))
    try:
        listed = {kind: each if isinstance(each, list) else [each] for kind, each in media.items()}
        given = {f"{kind}s": for_one_prompt(each) if kind == "image" else [each] for kind, each in listed.items()}
        inputs = encoder.processor(text=[prompt["prompt"]], **given, return_tensors="pt")
    except Exception as error:  # from a download or a decoder
        raise InputError(f"The prompt cannot be prepared: {error}") from error
    return _encoded(encoder, inputs, set(media), max_model_len)


def _check_kinds(encoder: VisionEncoder, kinds: set[str]) -> None:
    if others := kinds - encoder.tokens.keys():
        taken = " and ".join(f"{kind}s" for kind in encoder.tokens)
        raise UnsupportedError(f"Beside text, this model takes only {taken} here, and the prompt has {min(others)}.")


def _encoded(encoder: VisionEncoder, inputs: Mapping[str, Any], kinds: set[str], longest: int) -> MultimodalPrompt:
    """A prompt that is too long is not encoded, since it is about to be refused."""
    tokens = MultimodalPrompt(inputs["input_ids"][0].tolist())
    if kinds and len(tokens) < longest:
        extents = [(kind, range(len(tokens))) for kind in sorted(kinds)]
        tokens.images = encoder.locate(tokens, extents, inputs)
        for index, (kind, _) in enumerate(extents):
            encoded = encoder.encode(inputs, tokens, kind)
            tokens.images.fill(index, encoded.offsets, encoded.rows)
    return tokens
