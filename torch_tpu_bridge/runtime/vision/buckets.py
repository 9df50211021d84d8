"""Runs what takes an image of any size on the devices, padded to one of a few buckets."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import AttentionInterface
from transformers.exporters.utils import precompute_export_inputs

from ...errors import UnsupportedError
from ...wrappers.multimodal import CROPPING_TOWERS
from ..module_executor import ModuleExecutor

_LEAST_PATCHES = 256
_MOST_SEQUENCES = 16  # in one call of an attention that runs alone
_ROWS = 512  # how many a linear layer that runs alone takes at a time


class BucketedModule:
    """A stand-in for a tower, or for its attention, that has a program for each bucket of patches."""

    merge = 1  # an image's sides are multiples of so many patches

    def __init__(self, executor: ModuleExecutor) -> None:
        self._executor = executor
        self._run_blank: dict[Any, Callable[[int], object]] = {}  # repeats each kind of call so far, at a given size

    def warm_up(self, most_patches: int, only_largest: bool) -> None:
        sizes = {self._bucket(min(2**n, most_patches)) for n in range(32)}
        for size in [max(sizes)] if only_largest else sizes:
            for run_blank in list(self._run_blank.values()):
                run_blank(size)

    def _bucket(self, patches: int) -> int:
        return self.merge**2 * 2 ** (max(patches, _LEAST_PATCHES) // self.merge**2 - 1).bit_length()


class PackedTower(BucketedModule):
    """A tower that takes a run of patches and their grid. A blank image after each real one fills its bucket."""

    def __init__(self, tower: Any, executor: ModuleExecutor) -> None:
        super().__init__(executor)
        self._tower = tower
        self.merge = merge_size(tower.config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(self._tower.forward).parameters)
        options = dict(zip(names, args, strict=False)) | kwargs
        patches = options.pop(names[0])
        grids = options.pop("grid_thw")
        counts = grids.prod(1).tolist()
        if len(patches) != sum(counts) or pytree.tree_any(torch.is_tensor, options):
            raise UnsupportedError("It takes more than a row for each patch")
        options["return_dict"] = True
        results = [self._encode(*image, options) for image in zip(patches.split(counts), grids.tolist(), strict=True)]
        like = patches[:0].clone()
        self._run_blank[None] = lambda size: self._encode(_padded(like, size), self._thinnest(size), options)
        return pytree.tree_map(_joined_by_patches, *results)

    def _thinnest(self, patches: int) -> list[int]:
        """The grid that has the most windows."""
        return [1, self.merge, patches // self.merge]

    def _encode(self, patches: torch.Tensor, grid: list[int], options: dict[str, Any]) -> Any:
        """What follows from the grid is computed on the host, and passed in."""
        count = len(patches)
        size = self._bucket(count)
        grids = torch.tensor([grid, self._thinnest(size - count)])
        given = {"grid_thw": grids[: 1 + (size > count)]}
        thinnest = {"grid_thw": torch.tensor([self._thinnest(size)])}
        for inputs in given, thinnest:
            precompute_export_inputs(self._tower, inputs)
        for name, x in given.items():
            if name.startswith("cu_"):
                given[name] = torch.cat([x, x[-1].expand(len(thinnest[name]) + 2 - len(x))])
        sizes = {name: size for name in given if name.startswith("max_")}
        for name in sorted(given.keys() - sizes.keys()):
            if _python_numbers(given[name]) != _python_numbers(thinnest[name]):
                raise UnsupportedError(f"It takes {name} as Python numbers, which differ within a bucket")
        arguments = given | sizes | {"grid_thw": grids} | options
        output = self._executor.run(self._tower, (_padded(patches, size),), arguments)
        return pytree.tree_map_only(torch.Tensor, partial(_unpadded, count, size), output)


class CroppingTower(BucketedModule):
    """A tower that crops each image of a padded batch. It is given each image's patches in a row, and blank ones."""

    def __init__(self, tower: Any, executor: ModuleExecutor) -> None:
        super().__init__(executor)
        self._strip = _Strip(tower)
        self._patch = tower.config.patch_size

    def __call__(self, pixel_values: torch.Tensor, image_sizes: Any = None, **options: Any) -> Any:
        sizes = [pixel_values.shape[-2:]] * len(pixel_values) if image_sizes is None else image_sizes
        images = [
            image[:, : int(height), : int(width)] for image, (height, width) in zip(pixel_values, sizes, strict=True)
        ]
        results = [self._encode(image, options) for image in images]
        blank = pixel_values.new_zeros(pixel_values.shape[1], self._patch, self._patch)
        self._run_blank[None] = lambda size: self._encode(blank.repeat(1, 1, size), options)
        return pytree.tree_map(_joined_by_patches, *results)

    def _encode(self, image: torch.Tensor, options: dict[str, Any]) -> Any:
        patch = self._patch
        rows = image.shape[1] // patch
        columns = image.shape[2] // patch
        count = rows * columns
        size = self._bucket(count)
        grid = image[:, : rows * patch, : columns * patch].reshape(-1, rows, patch, columns * patch)
        pixels = torch.nn.functional.pad(grid.transpose(1, 2).flatten(2), (0, (size - count) * patch))
        places = _padded(torch.cartesian_prod(torch.arange(rows), torch.arange(columns)), size)
        starts = torch.tensor([0, count, size], dtype=torch.int32)
        output = self._executor.run(self._strip, (pixels[None], places, starts), options)
        return pytree.tree_map_only(torch.Tensor, partial(_unpadded, count, size), output)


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


class PackedAttention(BucketedModule):
    """The attention of a tower that otherwise runs on the host. It takes [batch, heads, patches, head size]."""

    def __init__(self, executor: ModuleExecutor) -> None:
        super().__init__(executor)
        self._modules: dict[tuple[str, float], _AttentionAlone] = {}

    def __call__(self, name: str, scale: float, qkv: list[torch.Tensor], starts: torch.Tensor | None) -> torch.Tensor:
        """`name` is the attention implementation, and `starts` are where its sequences begin and the last ends."""
        module = self._modules.setdefault((name, scale), _AttentionAlone(name, scale))
        like = [x[:1, :, :0].clone() for x in qkv]
        key = module, *(x.shape for x in like)
        self._run_blank[key] = lambda size: self._attend(module, like, torch.tensor([0]), size)
        runs = _runs_of_sequences([0, qkv[0].shape[2]] if starts is None else starts.tolist())
        rows = zip(*(x.split(1) for x in qkv), strict=True)
        return torch.cat([torch.cat([self._within(run, module, row) for run in runs], 1) for row in rows])

    def _within(self, run: list[int], module: torch.nn.Module, qkv: Sequence[torch.Tensor]) -> torch.Tensor:
        pieces = [x[:, :, run[0] : run[-1]] for x in qkv]
        count = run[-1] - run[0]
        return self._attend(module, pieces, torch.tensor(run) - run[0], self._bucket(count))[:, :count]

    def _attend(self, module: torch.nn.Module, qkv: list[torch.Tensor], starts: torch.Tensor, size: int) -> Any:
        padded = [torch.nn.functional.pad(x, (0, 0, 0, size - x.shape[2])) for x in qkv]
        starts = torch.cat([starts, torch.full((_MOST_SEQUENCES + 2 - len(starts),), size)]).int()
        return self._executor.run(module, (*padded, starts), {})


class _AttentionAlone(torch.nn.Module):
    """One call of the packed attention that is registered under `name`."""

    is_causal = False

    def __init__(self, name: str, scale: float) -> None:
        super().__init__()
        self.name = name
        self.scale = scale

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        return AttentionInterface()[self.name](self, q, k, v, scaling=self.scale, cu_seq_lens_q=starts)[0]


def _runs_of_sequences(starts: list[int]) -> list[list[int]]:
    """Split into runs that fit the smallest bucket. A longer sequence, such as a whole image, is a run of its own."""
    runs = [starts[:1]]
    for end in starts[1:]:
        run = runs[-1]
        if len(run) > 1 and (len(run) > _MOST_SEQUENCES or end - run[0] > _LEAST_PATCHES):
            runs.append(run[-1:])
        runs[-1].append(end)
    return runs


def linear_by_rows(executor: ModuleExecutor, linear: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """A linear layer on any number of rows, with one program."""
    blocks = x.reshape(-1, x.shape[-1]).split(_ROWS)
    results = [executor.run(linear, (_padded(block, _ROWS),), {})[: len(block)] for block in blocks]
    return torch.cat(results).reshape(*x.shape[:-1], results[0].shape[-1])


def merge_size(config: Any) -> int:
    """How many patches along each side of an image make one token."""
    sizes = (getattr(config, name, 1) for name in ("spatial_merge_size", "merge_size", "merge_kernel_size"))
    return max(pytree.tree_leaves(list(sizes)))


def _python_numbers(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if not torch.is_tensor(leaf)]


def _padded(rows: torch.Tensor, size: int) -> torch.Tensor:
    return torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])


def _patch_axis(x: torch.Tensor) -> int:
    """A tower's output may have a batch of one before its patches."""
    return int(x.ndim == 3 and len(x) == 1)


def _unpadded(count: int, size: int, x: torch.Tensor) -> torch.Tensor:
    axis = _patch_axis(x)
    return x.narrow(axis, 0, x.shape[axis] * count // size)


def _joined_by_patches(*parts: Any) -> Any:
    if not torch.is_tensor(parts[0]):
        return parts[0]
    return torch.cat(parts, min(map(_patch_axis, parts)))
