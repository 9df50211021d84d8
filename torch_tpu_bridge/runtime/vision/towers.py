"""Runs the parts of a vision encoder on the devices, in so few shapes that all can be compiled beforehand."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from ...blame import PACKAGE, delegates
from ...errors import UnsupportedError, cause_of
from ...ops.hooks.attention import packed_attention_by
from ...wrappers.multimodal import is_cropping, is_packed, takes_any_size
from ..module_executor import ModuleExecutor
from .buckets import BucketedModule, CroppingTower, PackedAttention, PackedTower, linear_by_rows
from .views import callable_parts, replacing

# How many shapes a part is compiled for. It may take a thumbnail and tiles of another size, and more by a setting.
_MOST_SAMPLED_SHAPES = 2
_MOST_SHAPES = 8


class Towers:
    """Has in `stand_ins` a `forward` for each tower and projector, which takes and returns tensors on the host.

    A part runs in the first of these ways that serves:

    1. Whole, padded to a bucket, if it is one of the towers that take any size.
    2. Whole, a tile at a time, for the first shapes that it is given.
    3. By its children, if its own lines cannot be traced.
    4. On the host, with its linear layers and its packed attention on the devices.
    """

    def __init__(self, towers: Sequence[Any], executor: ModuleExecutor) -> None:
        parts = list(callable_parts(towers))
        self.stand_ins = {part: partial(self._run, part) for part in parts}
        self.takes_any_size = any(map(takes_any_size, parts))
        self._executor = executor
        self._attention = PackedAttention(executor)
        self._bucketed: dict[torch.nn.Module, Any] = {x: PackedTower(x, executor) for x in filter(is_packed, parts)}
        self._bucketed |= {part: CroppingTower(part, executor) for part in filter(is_cropping, parts)}
        self._shapes = defaultdict[torch.nn.Module, set[Any]](set)
        self._is_sampling = False
        self._varying: set[torch.nn.Module] = set()  # those that get no more programs
        self._untraceable: dict[torch.nn.Module, str] = {}  # with the reason for each
        self._warned: set[torch.nn.Module] = set()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Within this, images are samples, which differ only in size.

        So a part that gets a third shape follows that size, and one tile's features may stand for all.
        """
        self._is_sampling = True
        try:
            yield
        finally:
            self._is_sampling = False

    def warm_up(self, most_patches: int, only_largest: bool) -> None:
        """Repeat the calls so far that take any size, at every bucket or at the largest."""
        bucketed: list[BucketedModule] = [*self._bucketed.values(), self._attention]
        for each in bucketed:
            each.warm_up(most_patches, only_largest)

    @delegates
    def _run(self, part: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: x for name, x in kwargs.items() if not name.endswith("token_type_ids")}
        if part not in self._untraceable:
            try:
                if part in self._bucketed:
                    return self._bucketed[part](*args, **kwargs)
                if self._has_program_for(part, args, kwargs):
                    return self._by_tiles(part, args, kwargs)
                return self._on_host(part, "Its shapes follow each image's size", args, kwargs)
            except UnsupportedError as error:
                if is_cropping(part):
                    raise
                self._untraceable[part] = cause_of(error)
        # Hooks collect a tower's hidden states, and would run both around a child and in its trace.
        if takes_any_size(part) or part not in self.stand_ins or kwargs.get("output_hidden_states"):
            return self._on_host(part, self._untraceable[part], args, kwargs)
        children = {child: partial(self._run, child) for child in callable_parts(part.children())}
        return replacing(part, children)(*args, **kwargs)

    def _has_program_for(self, part: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether these shapes are among the few that it is compiled for."""
        is_tiled = _count_tiles(args, kwargs) is not None
        if takes_any_size(part) or (self._is_projector(part) and (self.takes_any_size or not is_tiled)):
            return False
        shapes = tuple(x.shape[is_tiled:] for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x))
        known = self._shapes[part]
        if shapes not in known and len(known) >= (_MOST_SAMPLED_SHAPES if self._is_sampling else _MOST_SHAPES):
            self._varying.add(part)
        if part not in self._varying:
            known.add(shapes)
        return shapes in known

    def _is_projector(self, part: torch.nn.Module) -> bool:
        return part in self.stand_ins and not any(isinstance(each, PreTrainedModel) for each in part.modules())

    def _by_tiles(self, part: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """One at a time, so that one program serves any number."""
        count = _count_tiles(args, kwargs)
        if count is None:
            return self._executor.run(part, args, kwargs)
        tiles = (pytree.tree_map_only(torch.Tensor, itemgetter(slice(n, n + 1)), (args, kwargs)) for n in range(count))
        first = self._executor.run(part, *next(tiles))
        can_repeat = self._is_sampling and pytree.tree_all_only(torch.Tensor, torch.is_floating_point, first)
        outputs = [first, *(first if can_repeat else self._executor.run(part, *tile) for tile in tiles)]
        return pytree.tree_map(lambda *each: torch.cat(each) if torch.is_tensor(each[0]) else each[0], *outputs)

    @delegates
    def _on_host(self, part: torch.nn.Module, reason: str, args: Any, kwargs: Any) -> Any:
        if not self._is_projector(part) and part not in self._warned:
            self._warned.add(part)
            warn_of_host(part, reason)
        for each in part.modules():
            if isinstance(each, PreTrainedModel):
                maybe_install_capturing_hooks(each)  # or else each view would add them to the layers again
        linears = (each for each in part.modules() if type(each) is torch.nn.Linear)
        view = replacing(part, {each: partial(linear_by_rows, self._executor, each) for each in linears})
        with packed_attention_by(self._attention):
            return view(*args, **kwargs)


def warn_of_host(part: torch.nn.Module, reason: str) -> None:
    message = f"{type(part).__name__} runs partly on the host, which is slower. {reason}."
    warnings.warn(message, skip_file_prefixes=(PACKAGE,), stacklevel=2)


def _count_tiles(args: Any, kwargs: Any) -> int | None:
    """The length of the first axis, if the first tensor is a batch of tiles and the others have that axis too."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if tensors and tensors[0].ndim >= 3 and all(x.shape[:1] == tensors[0].shape[:1] for x in tensors):
        return len(tensors[0])
    return None
