"""Runs the parts of a vision encoder on the devices, in so few shapes that all can be compiled beforehand."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel
from transformers.exporters.utils import precompute_export_inputs

from ..errors import UnsupportedError
from ..wrappers.multimodal import CROPPING_TOWERS, is_cropping, is_packed
from .module_executor import ModuleExecutor

_LEAST_PATCHES = 256
_ROWS = 512  # how many a linear layer that runs alone takes at a time


class Towers:
    """`stand_ins` has a `forward` for each tower and projector, which takes and returns tensors on the host."""

    def __init__(self, towers: Sequence[Any], executor: ModuleExecutor) -> None:
        self._executor = executor
        self._strips = {tower: _Strip(tower) for tower in filter(is_cropping, towers)}
        self._asked: Mapping[str, Any] = {}  # the keyword arguments with which the model calls a cropping tower
        self._untraceable: set[torch.nn.Module] = set()
        self.stand_ins = {tower: partial(self._run, tower) for tower in towers}

    def warm_up(self, pixels: torch.Tensor, most_pixels: int, most_tokens: int, merge: int, only_largest: bool) -> None:
        """Run each tower that takes any size on every bucket, or on the largest. `pixels` are a sample's."""
        for tower in self.stand_ins:
            if not (is_packed(tower) or is_cropping(tower)):
                continue
            patch = tower.config.patch_size
            merge = getattr(tower, "spatial_merge_size", merge)
            most = min(most_pixels // patch**2, most_tokens * merge**2)
            sizes = {_bucket(min(2**n, most), merge if is_packed(tower) else 1) for n in range(32)}
            for size in [max(sizes)] if only_largest else sizes:
                if is_packed(tower):
                    grid = torch.tensor([[1, merge, size // merge]])
                    self._packed(tower, pixels.new_zeros(size, pixels.shape[1]), grid, return_dict=True)
                else:
                    blank = pixels.new_zeros(1, pixels.shape[1], patch, patch * size)
                    self._cropped(tower, blank, **self._asked)

    def _run(self, part: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_packed(part):
            return self._packed(part, *args, **kwargs)
        if is_cropping(part):
            return self._cropped(part, *args, **kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        are_tiles = tensors and tensors[0].ndim >= 3 and all(x.shape[:1] == tensors[0].shape[:1] for x in tensors)
        is_projector = part in self.stand_ins and not any(isinstance(x, PreTrainedModel) for x in part.modules())
        if is_projector and (self._strips or not are_tiles):  # its input's size follows the image's
            linears = {x: partial(self._by_rows, x) for x in part.modules() if isinstance(x, torch.nn.Linear)}
            return replacing(part, linears)(*args, **kwargs)
        if part not in self._untraceable:
            try:
                return (
                    self._tiles(part, len(tensors[0]), args, kwargs) if are_tiles else self._whole(part, args, kwargs)
                )
            except UnsupportedError:
                if part not in self.stand_ins or kwargs.get("output_hidden_states") or not any(_callable_parts(part)):
                    raise
                self._untraceable.add(part)
        # A shape in it depends on the pixels, as where padding is dropped. So its own lines run on the host.
        return replacing(part, {child: partial(self._run, child) for child in _callable_parts(part)})(*args, **kwargs)

    def _whole(self, part: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return self._executor.run(part, args, kwargs)

    def _tiles(self, part: torch.nn.Module, count: int, args: Any, kwargs: Any) -> Any:
        """One at a time, so that one program serves any number."""
        tiles = [itemgetter(slice(n, n + 1)) for n in range(count)]
        return _joined([self._whole(part, *pytree.tree_map_only(torch.Tensor, x, (args, kwargs))) for x in tiles])

    def _by_rows(self, linear: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        blocks = x.reshape(-1, x.shape[-1]).split(_ROWS)
        results = [self._whole(linear, (_padded(block, _ROWS),), {})[: len(block)] for block in blocks]
        return torch.cat(results).reshape(*x.shape[:-1], -1)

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
            output = self._whole(tower, (_padded(own, size),), given | sizes | {"return_dict": True} | kwargs)
            results.append(pytree.tree_map_only(torch.Tensor, partial(_share, count, size, 0), output))
        return _joined(results)

    def _cropped(self, tower: Any, pixel_values: torch.Tensor, image_sizes: Any = None, **kwargs: Any) -> Any:
        """Each image's patches are laid in a row, and blank ones fill its bucket."""
        patch = tower.config.patch_size
        strip = self._strips[tower]
        self._asked = kwargs
        sizes = [pixel_values.shape[-2:]] * len(pixel_values) if image_sizes is None else image_sizes
        results = []
        for image, (height, width) in zip(pixel_values, sizes, strict=True):
            rows = int(height) // patch
            columns = int(width) // patch
            count = rows * columns
            size = _bucket(count, 1)
            grid = image[:, : rows * patch, : columns * patch].reshape(-1, rows, patch, columns * patch)
            pixels = torch.nn.functional.pad(grid.transpose(1, 2).flatten(2), (0, (size - count) * patch))
            places = _padded(torch.cartesian_prod(torch.arange(rows), torch.arange(columns)), size)
            starts = torch.tensor([0, count, size], dtype=torch.int32)
            output = self._whole(strip, (pixels[None], places, starts), kwargs)
            results.append(pytree.tree_map_only(torch.Tensor, partial(_share, count, size, 1), output))
        return _joined(results, axis=1)


class _Strip(torch.nn.Module):
    """A cropping tower that is given a row of patches, where each really lies, and where the padding starts."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, pixels: torch.Tensor, places: torch.Tensor, starts: torch.Tensor, **kwargs: Any) -> Any:
        rotary, layers = map(self.tower.get_submodule, CROPPING_TOWERS[self.tower.config.model_type])
        lengths = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        with (
            rotary.register_forward_pre_hook(lambda _, args: (args[0], places)),
            layers.register_forward_pre_hook(lambda _, args, given: (args, given | lengths), with_kwargs=True),
        ):
            return self.tower(pixels, **kwargs)


def replacing(module: Any, stand_ins: Mapping[Any, Any]) -> Any:
    """A shallow copy in which some parts have another `forward`. The module itself may be traced meanwhile."""
    if module is None or stand_ins.keys().isdisjoint(module.modules()):
        return module
    view = copy.copy(module)
    view._modules = {name: replacing(child, stand_ins) for name, child in module._modules.items()}
    if module in stand_ins:
        view.forward = stand_ins[module]
    return view


def _callable_parts(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from _callable_parts(child) if isinstance(child, torch.nn.ModuleList) else [child]


def _bucket(patches: int, merge: int) -> int:
    return merge**2 * 2 ** (max(patches, _LEAST_PATCHES) // merge**2 - 1).bit_length()


def _padded(rows: torch.Tensor, size: int) -> torch.Tensor:
    return torch.cat([rows, rows.new_zeros(size - len(rows), rows.shape[1])])


def _share(count: int, size: int, axis: int, rows: torch.Tensor) -> torch.Tensor:
    return rows.narrow(axis, 0, rows.shape[axis] * count // size)


def _joined(outputs: list[Any], axis: int = 0) -> Any:
    return pytree.tree_map(lambda *parts: torch.cat(parts, axis) if torch.is_tensor(parts[0]) else parts[0], *outputs)
