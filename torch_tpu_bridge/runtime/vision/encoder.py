"""Encodes images. A model's own `forward` runs on the host, and each tower that it calls on the devices."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...blame import ModelCodeError, model_code
from ...compile_cache.jit import ProgramMemory
from ...errors import BridgeError, InputError, UnsupportedError, cause_of
from ...weights.source import takes_videos
from ...wrappers.embedded import EntryPoint
from ...wrappers.multimodal import SHIFTS, VisionLanguageModel
from ..batch import BatchLimits
from ..images import PromptImages
from ..module_executor import ModuleExecutor
from .buckets import merge_size
from .decoder_inputs import EncoderForward, ImageRows
from .pixels import frames_as_images, like_sample, without_text
from .probe import ImageBehavior, probe
from .samples import sample_inputs
from .towers import Towers, warn_of_host

# Heights and widths. The first is checked. The others show whether a tower's shapes follow an image's.
_SAMPLE_SIZES = (224, 168), (800, 1100), (500, 330)
_TOKEN_TYPES = {"image": 1, "video": 2}


class VisionEncoder:
    """Turns a processor's pixels into the embeddings of image tokens, as the model's own code does."""

    def __init__(self, model: VisionLanguageModel, processor: Any, limits: BatchLimits) -> None:
        self.processor = processor
        self.tokens = {"image": model.image_token}  # the one that stands for each kind of media that it takes
        if takes_videos(model.module.config):
            self.tokens["video"] = model.module.config.video_token_id
        self._model = model
        self._limits = limits
        self._executor = ModuleExecutor(model.options.compiler, x64=False, pads=False)
        self._towers = Towers(model.towers, self._executor)
        self._forward = EncoderForward(model, self._towers.stand_ins)
        self._sample: Mapping[str, Any] = {}
        self._behavior: ImageBehavior | None = None
        self._fault: str | None = None
        self._lock = threading.RLock()  # a tower's parameters are swapped while it is traced

    def check(self) -> ImageBehavior:
        """Raise unless the model's own `forward` does with an image just what our step does."""
        with self._lock:
            if not self._behavior and not self._fault:
                try:
                    self._behavior = self._probe()
                except BridgeError as error:
                    self._fault = cause_of(error)
        if not self._behavior:
            raise UnsupportedError(f"{type(self._model.module).__name__} takes only text here. {self._fault}.")
        return self._behavior

    def release(self) -> None:
        with self._lock:
            self._executor.release()

    def program_memory(self) -> list[ProgramMemory]:
        return self._executor.program_memory()

    def warm_up(self, only_largest: bool = False) -> None:
        """Run each tower on every size of image that a prompt has room for, or on the largest."""
        with self._lock, self._towers.sampling():
            self._rows_of(self._sample)
            if self._towers.takes_any_size:
                self._towers.warm_up(self._most_patches(), only_largest)
            elif not only_largest:
                for size in _SAMPLE_SIZES[1:]:
                    self._rows_of(sample_inputs(self.processor, self._model.image_token, *size))

    def encode(self, inputs: Mapping[str, Any], token_ids: Sequence[int], kind: str = "image") -> ImageRows:
        """Encode the media of a kind in `token_ids`. `inputs` are a processor's, with or without their leading axes."""
        self.check()
        ids = torch.as_tensor(token_ids)[None]
        if kind == "video":
            inputs = frames_as_images(inputs)
            swapped = ids.where(ids != self.tokens["image"], self.tokens["video"])
            ids = swapped.where(ids != self.tokens["video"], self.tokens["image"])
        pixels = like_sample(inputs, self._sample, inspect.signature(self._model.module.forward).parameters)
        try:
            with self._lock:
                encoded = self._forward.image_rows(ids, pixels)
        except ModelCodeError as error:
            raise InputError(f"The prompt's {kind}s cannot be encoded. {cause_of(error)}.") from error
        if not np.isfinite(encoded.rows).all():
            raise InputError(f"The encoder's output for one of the prompt's {kind}s is not finite.")
        return encoded

    def locate(
        self, tokens: Sequence[int], extents: Sequence[tuple[str, range]], inputs: Mapping[str, Any]
    ) -> PromptImages:
        """The media of a prompt that has one of a kind in each of `extents`, not yet encoded. `inputs` give sizes."""
        behavior = self.check()
        ids = np.asarray(tokens)
        for position in np.flatnonzero(np.isin(ids, behavior.marks)):
            if not any(position in extent for _, extent in extents):
                raise UnsupportedError(f"Token {ids[position]} belongs to an image, but lies outside its placeholder.")
        images = self._locate(ids, extents, inputs)
        self._check_spans(images, behavior.longest_span)
        return images

    def _locate(self, ids: np.ndarray, extents: Sequence[tuple[str, range]], inputs: Mapping[str, Any]) -> PromptImages:
        positions = [at.start + np.flatnonzero(ids[at.start : at.stop] == self.tokens[kind]) for kind, at in extents]
        for (kind, _), at in zip(extents, positions, strict=True):
            if not len(at):
                raise InputError(f"The prompt has no {kind} token for its {kind}.")
        images = PromptImages(positions, [None] * len(positions), entry_point=EntryPoint.DECODER)
        images.spans = [range(len(ids))] if self._model.is_prefix_lm else _runs(positions)
        if SHIFTS in self._model.token_inputs:
            types = torch.zeros(1, len(ids), dtype=torch.int32)
            for (kind, _), at in zip(extents, positions, strict=True):
                types[0, at] = _TOKEN_TYPES[kind]
            offered = {**inputs, "input_ids": torch.from_numpy(ids)[None], "mm_token_type_ids": types}
            offered["attention_mask"] = torch.ones_like(types)
            number = self._model.owner.get_rope_index
            accepted = inspect.signature(number).parameters
            mrope, later = number(**{name: x for name, x in offered.items() if name in accepted})
            shifts = mrope[:, 0].T.numpy() - np.arange(len(ids))[:, None]
            images.shifts = np.vstack([shifts, [int(later)] * len(mrope)])
        return images

    def _check_spans(self, images: PromptImages, longest_span: int | None) -> None:
        """Tokens that attend bidirectionally are computed in one step, with the window before them still cached."""
        if not self._model.model_spec.bidirectional:
            return
        tokens = max(map(len, images.spans), default=0)
        what = "A prompt with an image" if self._model.is_prefix_lm else "An image"
        most = self._limits.max_num_batched_tokens
        if tokens > most:
            raise InputError(
                f"{what} has {tokens} tokens that must share a step, but max_num_batched_tokens is {most}."
            )
        if longest_span and tokens > longest_span:
            raise InputError(f"{what} has {tokens} tokens, but the sliding window is {longest_span}.")
        if self._model.gives_back_pages and tokens > self._model.lookback():
            raise InputError(f"{what} has {tokens} tokens, but the config's mm_tokens_per_image is smaller.")

    def _probe(self) -> ImageBehavior:
        sample = sample_inputs(self.processor, self._model.image_token, *_SAMPLE_SIZES[0])
        ids = sample["input_ids"]
        if SHIFTS in self._model.token_inputs and hasattr(self.processor, "create_mm_token_type_ids"):
            types = torch.tensor(self.processor.create_mm_token_type_ids(ids.tolist()))
            sample.setdefault("mm_token_type_ids", types)
        with model_code(prober=__name__):
            images = self._locate(ids[0].numpy(), [("image", range(ids.shape[1]))], sample)
        if self._model.has_vq_tokenizer:  # it is not called through `forward`, and so has no stand-in
            warn_of_host(self._model.module, "Its images go through a VQ tokenizer")
        self._sample = sample
        with self._towers.sampling():
            return probe(self._model, self._forward, sample, images, self._rows_of(sample))

    def _rows_of(self, sample: Mapping[str, Any]) -> ImageRows:
        return self._forward.image_rows(sample["input_ids"], without_text(sample))

    def _most_patches(self) -> int:
        """Of an image or a frame. A processor's `longest_edge` is a side if it has no `shortest_edge`, else an area."""
        parts = (getattr(self.processor, f"{kind}_processor", None) for kind in self.tokens)
        sizes = [size for part in parts if (size := getattr(part, "size", None)) and size.get("longest_edge")]
        areas = (size["longest_edge"] ** (1 if size.get("shortest_edge") else 2) for size in sizes)
        config = self._model.module.config
        patch_area = config.vision_config.patch_size**2
        merge = max(map(merge_size, (config, config.vision_config)))
        by_size = max((area // patch_area for area in areas if area >= patch_area), default=2**31)
        return min(by_size, self._limits.max_model_len * merge**2)


def _runs(positions: Sequence[np.ndarray]) -> list[range]:
    """The runs of neighbouring tokens, in order."""
    runs = (run for at in positions for run in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1))
    return sorted((range(run[0], run[-1] + 1) for run in runs if len(run)), key=lambda span: span.start)
