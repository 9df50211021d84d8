"""Puts a processor's outputs in the form that a model's `forward` takes. vLLM's processors rename and drop some."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...errors import UnsupportedError

_OF_TEXT = {"input_ids", "attention_mask", "labels"}
# vLLM's names, and those of the models that have others.
_RENAMED = {
    "num_patches": "num_local_patches",
    "patch_pixel_values": "pixel_values_local",
    "pixel_position_ids": "image_position_ids",
}


def without_text(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in inputs.items() if name not in _OF_TEXT and not name.endswith("token_type_ids")}


def frames_as_images(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Videos as images, one for each step in time. A tower's attention does not cross those."""
    if "pixel_values_videos" not in inputs:
        return {}
    grids = [
        [1, height, width] for steps, height, width in inputs["video_grid_thw"].reshape(-1, 3) for _ in range(steps)
    ]
    return {"pixel_values": inputs["pixel_values_videos"], "image_grid_thw": torch.tensor(grids)}


def like_sample(given: Mapping[str, Any], sample: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """The images' inputs among `given`, with the dtypes and axes of `sample`. `accepted` are `forward`'s parameters."""
    like = without_text(sample)
    pixels = {}
    for name, x in without_text(given).items():
        name = name if name in accepted else _RENAMED.get(name, name)
        if "video" in name or (name not in accepted and name not in like) or (torch.is_tensor(x) and not x.numel()):
            continue
        if torch.is_tensor(x) and torch.is_tensor(like.get(name)):
            x = x.to(like[name].dtype)[(None,) * (like[name].ndim - x.ndim)]
        pixels[name] = x
    if not any("pixel" in name or name == "image_patches" for name in pixels):
        raise UnsupportedError(f"Each image or video must be given by its pixels, and not by {', '.join(given)}.")

    # Only what also follows from the sample's other inputs may be left out.
    for name in sorted(like.keys() - pixels.keys()):
        if torch.is_tensor(implied := _implied(name, like)) and implied.equal(like[name]):
            pixels[name] = _implied(name, pixels)
        if name in accepted and pixels.get(name) is None:
            raise UnsupportedError(f"The model needs {name} for an image, and the processor gave none.")
    return pixels


def _implied(name: str, inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """The input `name` of one image, as it follows from the others."""
    values = inputs.get("pixel_values")
    if not torch.is_tensor(values):
        return None
    if name == "image_sizes":  # there is no padding
        return torch.tensor([values.shape[-2:]] * len(values))
    if name == "pixel_attention_mask" and "spatial_shapes" in inputs:
        return (torch.arange(values.shape[1]) < inputs["spatial_shapes"].prod(1, keepdim=True)).int()
    return torch.tensor([1]) if name == "batch_num_images" else None
