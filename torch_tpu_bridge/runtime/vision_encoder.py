"""Encodes images. A model's `get_image_features` runs on the host, and each tower that it calls on the devices."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import _pytree as pytree

from ..blame import model_code
from ..compile_cache.jit import ProgramMemory
from ..errors import BridgeError, InputError, UnsupportedError, cause_of
from ..ops.hooks.attention import bidirectional_tokens, longest_span
from ..ops.tensor import to_numpy
from ..weights.source import takes_videos
from ..wrappers.multimodal import DEEPSTACK, SHIFTS, VisionLanguageModel
from .batch import BatchLimits
from .images import PromptImages
from .module_executor import ModuleExecutor
from .towers import Towers, replacing

_SAMPLE_SIZE = 224, 168
# What a language model may be given for its images.
_UNDERSTOOD = {"attention_mask", "cache_position", "inputs_embeds", "position_ids"}
# vLLM's names for a processor's outputs, where they differ.
_RENAMED = {"pixel_position_ids": "image_position_ids"}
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
        self._dtype = model.module.get_input_embeddings().weight.dtype
        self._towers = Towers(model.towers, self._executor)
        self._longest_span: int | None = None
        self._sample: Mapping[str, Any] = {}
        self._fault: str | None = None

    def check(self) -> None:
        """Raise unless the model's own `forward` does with an image just what our step does."""
        if not self._sample and not self._fault:
            try:
                image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*_SAMPLE_SIZE, 3), dtype=np.uint8))
                with model_code(prober=__name__):
                    text = f"a {self.processor.image_token} b"
                    sample = dict(self.processor(text=[text], images=[[image]], return_tensors="pt"))
                    sample.pop("labels", None)
                    self._compare(sample)
            except BridgeError as error:
                self._fault = cause_of(error)
            else:
                self._sample = sample
        if self._fault:
            raise UnsupportedError(f"{type(self._model.module).__name__} takes only text here. {self._fault}.")

    def release(self) -> None:
        self._executor.release()

    def program_memory(self) -> list[ProgramMemory]:
        return self._executor.program_memory()

    def warm_up(self, only_largest: bool = False) -> None:
        """Run each tower on every size of image that a prompt has room for, or on the largest."""
        self._rows(self._sample)
        pixels = next(x for name, x in self._sample.items() if "pixel" in name).to(self._dtype)
        merge = getattr(self._model.module.config, "spatial_merge_size", 1)
        self._towers.warm_up(pixels, self._most_pixels(), self._limits.max_model_len, merge, only_largest)

    def encode(self, inputs: Mapping[str, Any], count: int, kind: str = "image") -> np.ndarray:
        """`inputs` are a processor's, with or without their leading axes. Return a row for each of `count` tokens."""
        self.check()
        given = {_RENAMED.get(name, name): x for name, x in inputs.items()}
        given = _frames(given) if kind == "video" else given
        like = {name: x for name, x in self._sample.items() if not _is_of_text(name)}
        given = {n: x.to(like[n].dtype)[(None,) * (like[n].ndim - x.ndim)] for n, x in given.items() if n in like}
        if not any("pixel" in name for name in given):
            raise UnsupportedError(f"Each {kind} must be given by its pixels, and not by {', '.join(inputs)}.")
        if "image_sizes" in like.keys() - given.keys() and _sizes(like).equal(like["image_sizes"]):
            given["image_sizes"] = _sizes(given)
        rows = self._rows(given)
        if len(rows) != count:
            raise InputError(f"The prompt has {count} {kind} tokens for {kind}s that make {len(rows)}.")
        if not np.isfinite(rows).all():
            raise InputError(f"The encoder's output for one of the prompt's {kind}s is not finite.")
        return rows

    def locate(
        self, tokens: Sequence[int], extents: Sequence[tuple[str, range]], inputs: Mapping[str, Any]
    ) -> PromptImages:
        """The media of a prompt that has one of a kind in each of `extents`, not yet encoded. `inputs` give sizes."""
        ids = np.asarray(tokens)
        positions = [at.start + np.flatnonzero(ids[at.start : at.stop] == self.tokens[kind]) for kind, at in extents]
        images = PromptImages(positions, [None] * len(positions))
        images.spans = [range(len(ids))] if self._model.is_prefix_lm else _runs(positions)
        if SHIFTS in self._model.token_inputs:
            types = torch.zeros(1, len(ids), dtype=torch.int32)
            for (kind, _), at in zip(extents, positions, strict=True):
                types[0, at] = _TOKEN_TYPES[kind]
            given = {**inputs, "input_ids": torch.from_numpy(ids)[None], "mm_token_type_ids": types}
            mrope, later = _call_with(self._model.owner.get_rope_index, given)
            images.shifts = np.vstack([mrope[:, 0].T.numpy() - np.arange(len(ids))[:, None], [int(later)] * 3])
        return images

    def check_spans(self, images: PromptImages) -> None:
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
        if self._longest_span and tokens > self._longest_span:
            raise InputError(f"{what} has {tokens} tokens, but the sliding window is {self._longest_span}.")
        if self._model.gives_back_pages and tokens > self._model.lookback():
            raise InputError(f"{what} has {tokens} tokens, but the config's mm_tokens_per_image is smaller.")

    def _most_pixels(self) -> int:
        """Of an image or a frame. A processor's `longest_edge` is a side if it has no `shortest_edge`, else an area."""
        parts = (getattr(self.processor, f"{kind}_processor", None) for kind in self.tokens)
        sizes = [size for part in parts if (size := getattr(part, "size", None)) and size.get("longest_edge")]
        edges = (size["longest_edge"] ** (1 if size.get("shortest_edge") else 2) for size in sizes)
        return max(edges, default=2**31)

    @torch.no_grad()
    def _rows(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """Each token's embedding, and beside it any features for deeper layers."""
        owner = replacing(self._model.owner, self._towers.stand_ins)
        output = _call_with(owner.get_image_features, {**self._cast(inputs), "return_dict": True})
        levels = [output.pooler_output, *(output.deepstack_features if self._model.deep_layers else ())]
        columns = [torch.cat([x.reshape(-1, x.shape[-1]) for x in level]) for level in levels]
        return to_numpy(torch.cat(columns, 1).to(self._dtype))

    def _cast(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {n: x.to(self._dtype) if torch.is_tensor(x) and x.is_floating_point() else x for n, x in inputs.items()}

    def _compare(self, sample: dict[str, Any]) -> None:
        """Check what the model's `forward` would give its language model."""
        model = self._model
        ids = sample["input_ids"]
        rows, *deep = np.split(self._rows(sample), 1 + model.deep_layers, 1)
        words = torch.randn(*ids.shape, rows.shape[1], generator=torch.Generator()).to(self._dtype)
        given = self._decoder_inputs(sample, words)
        images = self.locate(ids[0], [("image", range(ids.shape[1]))], sample)
        seen = (ids == model.image_token).numpy()
        want = to_numpy(words).copy()
        want[seen] = rows
        is_placed = np.array_equal(to_numpy(given["inputs_embeds"]), want)
        if deep:
            is_placed &= np.array_equal(given.pop("visual_pos_masks"), seen)
            is_placed &= np.array_equal([to_numpy(x) for x in given.pop(DEEPSTACK)], deep)
        if others := self._others(given, sample, words):
            raise UnsupportedError(f"Its language model is also given {', '.join(others)}")
        if not is_placed:
            raise UnsupportedError("It does more with an image's features than put them in its tokens' places")

        bidirectional = bidirectional_tokens(given.get("attention_mask"))
        spanned = np.isin(np.arange(ids.shape[1]), np.concatenate(images.spans))[None]
        if (
            any(not np.array_equal(x, spanned) for x in bidirectional)
            or bool(bidirectional) != model.model_spec.bidirectional
        ):
            raise UnsupportedError("The tokens that attend bidirectionally are not just its images'")
        self._longest_span = longest_span(given.get("attention_mask"))

        ours = model.first_position + np.arange(ids.shape[1]) + (0 if images.shifts is None else images.shifts[:-1].T)
        if (theirs := given.get("position_ids")) is not None and (theirs.numpy()[..., 0, :] != ours).any():
            raise UnsupportedError("It numbers its positions in a way of its own")

    def _others(self, given: Mapping[str, Any], sample: Mapping[str, Any], words: torch.Tensor) -> list[str]:
        """The other tensors in `given`, apart from those that follow from the token ids, as they do in our step."""
        names = [name for name, x in given.items() if pytree.tree_any(torch.is_tensor, x) and name not in _UNDERSTOOD]
        names = [name for name in names if not name.endswith("token_type_ids")]
        plain = self._decoder_inputs({"input_ids": sample["input_ids"]}, words) if names else {}
        return [name for name in names if not (torch.is_tensor(x := plain.get(name)) and x.equal(given[name]))]

    @torch.no_grad()
    def _decoder_inputs(self, inputs: Mapping[str, Any], words: torch.Tensor) -> dict[str, Any]:
        """Run the model's `forward` up to its language model, whose weights the host lacks. `words` embed the ids."""
        module = self._model.module

        def stop(*_: Any, **given: Any) -> None:
            raise _Reached(given)

        stand_ins: dict[Any, Any] = {
            table: lambda ids, width=table.embedding_dim: ids[..., None].expand(*ids.shape, width).float()
            for table in module.get_decoder().modules()
            if isinstance(table, torch.nn.Embedding)
        }
        stand_ins |= {module.get_input_embeddings(): lambda _: words.clone(), module.get_decoder(): stop}
        try:
            replacing(module, self._towers.stand_ins | stand_ins)(**self._cast(inputs), use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        raise UnsupportedError("Its forward does not call its language model")


class _Reached(Exception):
    """Carries what the language model was about to be given."""


def _call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    accepted = {*inspect.signature(function).parameters, "return_dict"}
    return function(**{name: x for name, x in offered.items() if name in accepted})


def _is_of_text(name: str) -> bool:
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


def _sizes(inputs: Mapping[str, Any]) -> torch.Tensor:
    """The height and width of images that have no padding."""
    pixels = inputs["pixel_values"]
    return torch.tensor([pixels.shape[-2:]] * len(pixels))


def _frames(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Videos as images, one for each step in time. A tower's attention does not cross those."""
    if "pixel_values_videos" not in inputs:
        return {}
    grids = [
        [1, height, width] for steps, height, width in inputs["video_grid_thw"].reshape(-1, 3) for _ in range(steps)
    ]
    return {"pixel_values": inputs["pixel_values_videos"], "image_grid_thw": torch.tensor(grids)}


def _runs(positions: Sequence[np.ndarray]) -> list[range]:
    """The runs of neighbouring tokens, in order."""
    runs = (run for at in positions for run in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1))
    return sorted((range(run[0], run[-1] + 1) for run in runs if len(run)), key=lambda span: span.start)
