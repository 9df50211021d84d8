"""Encodes images. A model's `get_image_features` runs on the host, and each tower that it calls on the devices."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import _pytree as pytree
from transformers.exporters.utils import precompute_export_inputs

from ..blame import model_code
from ..compile_cache.jit import ProgramMemory
from ..errors import BridgeError, InputError, UnsupportedError, cause_of
from ..ops.hooks.attention import bidirectional_tokens
from ..ops.tensor import to_numpy
from ..wrappers.multimodal import SHIFTS, VisionLanguageModel, is_packed
from .batch import BatchLimits
from .images import PromptImages
from .module_executor import ModuleExecutor

_LEAST_PATCHES = 256
_SAMPLE_SIZE = 224, 168
# What a language model may be given for its images.
_UNDERSTOOD = {"attention_mask", "cache_position", "inputs_embeds", "position_ids"}


class VisionEncoder:
    """Turns a processor's pixels into the embeddings of image tokens, as the model's own code does."""

    def __init__(self, model: VisionLanguageModel, processor: Any, limits: BatchLimits) -> None:
        self.processor = processor
        self._model = model
        self._limits = limits
        self._executor = ModuleExecutor(model.options.compiler, x64=False, pads=False)
        self._dtype = model.module.get_input_embeddings().weight.dtype
        self._on_devices = {t: partial(self._packed if is_packed(t) else self._tiles, t) for t in model.towers}
        self._sample: Mapping[str, Any] = {}
        self._fault: str | None = None

    def check(self) -> None:
        """Raise unless the model's own `forward` does with an image just what our step does."""
        if not self._sample and not self._fault:
            try:
                image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*_SAMPLE_SIZE, 3), dtype=np.uint8))
                with model_code(prober=__name__):
                    text = getattr(self.processor, "boi_token", None) or self.processor.image_token
                    sample = self.processor(text=[f"a {text} b"], images=[[image]], return_tensors="pt")
                    self._compare(dict(sample))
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
        for tower in filter(is_packed, self._model.towers):
            merge = tower.spatial_merge_size
            sample = self._sample["pixel_values"].to(self._dtype)
            most = self.processor.image_processor.size["longest_edge"] // tower.config.patch_size**2
            sizes = {_bucket(min(2**n, most, self._limits.max_model_len * merge**2), merge) for n in range(32)}
            for size in [max(sizes)] if only_largest else sizes:
                grid = torch.tensor([[1, merge, size // merge]])
                self._packed(tower, sample.new_zeros(size, sample.shape[1]), grid, return_dict=True)

    def encode(self, inputs: Mapping[str, Any], count: int) -> np.ndarray:
        """`inputs` are a processor's, with or without their leading axes. Return a row for each of `count` tokens."""
        self.check()
        given = {
            name: x
            for name, x in inputs.items()
            if name in self._sample and "_ids" not in name and name != "attention_mask"
        }
        if not any("pixel" in name for name in given):
            raise UnsupportedError(f"An image must be given by its pixels, and not by {', '.join(inputs)}.")
        like = self._sample
        rows = self._rows({n: x.to(like[n].dtype)[(None,) * (like[n].ndim - x.ndim)] for n, x in given.items()})
        if len(rows) != count:
            raise InputError(f"The prompt has {count} image tokens for images that make {len(rows)}.")
        return rows

    def locate(self, tokens: Sequence[int], extents: Sequence[range], inputs: Mapping[str, Any]) -> PromptImages:
        """The images of a prompt that has one in each of `extents`, not yet encoded. `inputs` give only their sizes."""
        ids = np.asarray(tokens)
        positions = [at.start + np.flatnonzero(ids[at.start : at.stop] == self._model.image_token) for at in extents]
        shifts = None
        if SHIFTS in self._model.token_inputs:
            seen = torch.from_numpy(np.isin(np.arange(len(ids)), np.concatenate(positions)))[None].int()
            given = {**inputs, "input_ids": torch.from_numpy(ids)[None], "mm_token_type_ids": seen}
            mrope, later = _call_with(self._model.owner.get_rope_index, given)
            shifts = np.vstack([mrope[:, 0].T.numpy() - np.arange(len(ids))[:, None], [int(later)] * 3])
        images = PromptImages(positions, [None] * len(positions), shifts)
        if self._model.model_spec.bidirectional:
            self._check_span(max(map(len, images.spans()), default=0))
        return images

    def _check_span(self, tokens: int) -> None:
        """Tokens that attend bidirectionally are computed in one step, with the window before them still cached."""
        most = self._limits.max_num_batched_tokens
        if tokens > most:
            raise InputError(f"An image's {tokens} tokens must share a step, but max_num_batched_tokens is {most}.")
        if self._model.gives_back_pages and tokens > self._model.lookback():
            raise InputError(f"An image has {tokens} tokens, but the config's mm_tokens_per_image is smaller.")

    @torch.no_grad()
    def _rows(self, inputs: Mapping[str, Any]) -> np.ndarray:
        owner = _replacing(self._model.owner, self._on_devices)
        features = _call_with(owner.get_image_features, {**self._cast(inputs), "return_dict": True}).pooler_output
        return to_numpy(torch.cat([x.reshape(-1, x.shape[-1]) for x in features]).to(self._dtype))

    def _cast(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {n: x.to(self._dtype) if torch.is_tensor(x) and x.is_floating_point() else x for n, x in inputs.items()}

    @torch.no_grad()
    def _compare(self, sample: dict[str, Any]) -> None:
        """Run the model's `forward` up to its language model, and check what that would be given."""
        module = self._model.module
        ids = sample["input_ids"]
        rows = self._rows(sample)
        words = torch.randn(*ids.shape, rows.shape[1], generator=torch.Generator()).to(self._dtype)

        def stop(*_: Any, **given: Any) -> None:
            raise _Reached(given)

        stand_ins = {module.get_input_embeddings(): lambda _: words.clone(), module.get_decoder(): stop}
        try:
            _replacing(module, self._on_devices | stand_ins)(**self._cast(sample), use_cache=False)
        except _Reached as reached:
            (given,) = reached.args
        seen = (ids == self._model.image_token).numpy()
        want = to_numpy(words).copy()
        want[seen] = rows
        bidirectional = bidirectional_tokens(given.get("attention_mask"))
        others = [name for name, x in given.items() if pytree.tree_any(torch.is_tensor, x) and name not in _UNDERSTOOD]
        if others := [name for name in others if not name.endswith("token_type_ids")]:
            raise UnsupportedError(f"Its language model is also given {', '.join(others)}")
        if not np.array_equal(to_numpy(given["inputs_embeds"]), want):
            raise UnsupportedError("It does more with an image's features than put them in its tokens' places")
        if (
            any(not np.array_equal(x, seen) for x in bidirectional)
            or bool(bidirectional) != self._model.model_spec.bidirectional
        ):
            raise UnsupportedError("The tokens that attend bidirectionally are not just its images'")
        if (theirs := given.get("position_ids")) is not None:
            shifts = None
            if SHIFTS in self._model.token_inputs:
                shifts = self.locate(ids[0], [range(ids.shape[1])], sample).shifts
            if (theirs.numpy()[..., 0, :] != np.arange(ids.shape[1]) + (0 if shifts is None else shifts[:-1].T)).any():
                raise UnsupportedError("It numbers its positions in a way of its own")

    def _tiles(self, tower: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """One at a time, so that one program serves any number."""
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if not tensors or tensors[0].ndim < 3 or any(x.shape[:1] != tensors[0].shape[:1] for x in tensors):
            return self._executor.run(tower, args, kwargs)
        tiles = [itemgetter(slice(n, n + 1)) for n in range(len(tensors[0]))]
        return _joined(
            [self._executor.run(tower, *pytree.tree_map_only(torch.Tensor, x, (args, kwargs))) for x in tiles]
        )

    def _packed(self, tower: Any, patches: torch.Tensor, grid_thw: torch.Tensor, **kwargs: Any) -> Any:
        """Each image is followed by a blank one that fills its bucket. What follows from its shape is passed in."""
        merge = tower.spatial_merge_size
        results = []
        for own, grid in zip(patches.split(grid_thw.prod(1).tolist()), grid_thw.tolist(), strict=True):
            count = len(own)
            size = _bucket(count, merge)
            given = {"grid_thw": torch.tensor([grid, [1, merge, (size - count) // merge]][: 1 + (size > count)])}
            thinnest = {"grid_thw": torch.tensor([[1, merge, size // merge]])}  # it has the most windows
            for inputs in given, thinnest:
                precompute_export_inputs(tower, inputs)
            for name, x in given.items():
                if name.startswith("cu_"):
                    given[name] = torch.cat([x, x[-1].expand(len(thinnest[name]) + 2 - len(x))])
            sizes: dict[str, Any] = {name: size for name in given if name.startswith("max_")} | {"grid_thw": None}
            padded = torch.cat([own, own.new_zeros(size - count, own.shape[1])])
            output = self._executor.run(tower, (padded,), given | sizes | {"return_dict": True} | kwargs)
            results.append(pytree.tree_map_only(torch.Tensor, partial(_share, count, size), output))
        return _joined(results)


class _Reached(Exception):
    """Carries what the language model was about to be given."""


def _replacing(module: Any, stand_ins: Mapping[Any, Any]) -> Any:
    """A shallow copy in which some parts have another `forward`. The module itself may be traced meanwhile."""
    if module is None or stand_ins.keys().isdisjoint(module.modules()):
        return module
    view = copy.copy(module)
    view._modules = {name: _replacing(child, stand_ins) for name, child in module._modules.items()}
    if module in stand_ins:
        view.forward = stand_ins[module]
    return view


def _call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    accepted = {*inspect.signature(function).parameters, "return_dict"}
    return function(**{name: x for name, x in offered.items() if name in accepted})


def _bucket(patches: int, merge: int) -> int:
    return merge**2 * 2 ** (max(patches, _LEAST_PATCHES) // merge**2 - 1).bit_length()


def _share(count: int, size: int, rows: torch.Tensor) -> torch.Tensor:
    return rows[: len(rows) * count // size]


def _joined(outputs: list[Any]) -> Any:
    return pytree.tree_map(lambda *parts: torch.cat(parts) if torch.is_tensor(parts[0]) else parts[0], *outputs)
