"""Cache groups: the layers of a KV cache that share a page table, typed by how long they need their pages.

All groups draw from one pool of pages, and a page belongs to one group at a time. So the layers of different groups
take turns in the same entries of a cache array, and a page that a sliding window gives back can serve any other.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.passes.kv_cache import AttentionLayerSpec, CacheArraySpec, StateArraySpec
from ..compiler.primitives.record import CacheAddress
from ..parallel.attention_groups import places_by_group, split_page_id

_MOST_GROUPS = 8  # each has a page table for the scheduler and the runner to keep up
_WORTHWHILE = 0.8  # several groups must cost less than this share of what one does


class WindowLimits(NamedTuple):
    """What bounds the pages that a sequence holds: its length, and the tokens of all the steps under way at once."""

    max_model_len: int
    tokens_in_flight: int


class CacheGroup(ABC):
    """A part of the cache that a sequence holds by one rule.

    `gather` and `scatter` are JAX functions. What one returns and the other takes does not depend on the sharding.
    They take page ids as the scheduler has them, each of which also says its attention group.
    """

    @abstractmethod
    def pages_held(self, length: int, page_size: int) -> int:
        """The most pages that a sequence holds on its way to `length` tokens."""

    @abstractmethod
    def gather(self, cache: Sequence[Array], pages: Array) -> list[Array]:
        """The contents of `pages`, or of the state slots of a recurrent group, as an array for each layer."""

    @abstractmethod
    def scatter(self, cache: Sequence[Array], pages: Array, contents: Sequence[Array]) -> list[Array]:
        """The cache with what `gather` gave written to `pages`."""


class _Member(NamedTuple):
    """A layer of a group, and its entry in its cache array. It has several if each pipeline stage keeps a copy."""

    spec: AttentionLayerSpec
    entries: tuple[int, ...]


@dataclass(frozen=True)
class FullAttentionGroup(CacheGroup):
    """Attention layers that keep every token. A layer's contents are `[pages, kv_heads, page_size, width]`.

    A stage's `devices` form `attention_groups` groups.
    """

    members: tuple[_Member, ...]
    attention_groups: int = field(default=1, kw_only=True)
    devices: int = field(default=1, kw_only=True)

    def pages_held(self, length: int, page_size: int) -> int:
        return -(-length // page_size)

    def gather(self, cache: Sequence[Array], pages: Array) -> list[Array]:
        contents = []
        for spec, entries in self.members:
            own_pages, places, heads = self._locate(spec, pages)
            first_copies = np.unique(heads, return_index=True)[1]
            contents.append(cache[spec.array][entries[0], own_pages, places[:, first_copies]])
        return contents

    def scatter(self, cache: Sequence[Array], pages: Array, contents: Sequence[Array]) -> list[Array]:
        cache = list(cache)
        for (spec, entries), rows in zip(self.members, contents, strict=True):
            own_pages, places, heads = self._locate(spec, pages)
            for entry in entries:
                cache[spec.array] = cache[spec.array].at[entry, own_pages, places].set(rows[:, heads])
        return cache

    def _locate(self, spec: AttentionLayerSpec, pages: Array) -> tuple[Array, Array, np.ndarray]:
        """Each page's indices along a cache array's axes of pages and of heads, and the KV head at each of the last."""
        places = places_by_group(len(spec.heads), self.devices, self.attention_groups)
        group, own_pages = split_page_id(jnp.asarray(pages), self.attention_groups)
        return own_pages[:, None], jnp.asarray(places)[group], np.array(spec.heads)[places[0]]


@dataclass(frozen=True)
class SlidingWindowGroup(FullAttentionGroup):
    """Attention layers that read only the last `window` tokens, and give back the pages behind those."""

    window: int
    tokens_in_flight: int

    def pages_held(self, length: int, page_size: int) -> int:
        live = super().pages_held(self.window - 1 + self.tokens_in_flight, page_size)
        return min(live + 1, super().pages_held(length, page_size))  # a window may begin in the middle of a page


@dataclass(frozen=True)
class CrossAttentionGroup(FullAttentionGroup):
    """Cross-attention layers. A sequence holds `encoder_length` rows from its start, which are written once."""

    encoder_length: int

    def pages_held(self, length: int, page_size: int) -> int:
        return super().pages_held(self.encoder_length, page_size)


@dataclass(frozen=True)
class StateSlotGroup(CacheGroup):
    """Recurrent mixers. A sequence has a state slot and no pages. Their `arrays` come last in the cache."""

    arrays: tuple[StateArraySpec, ...]

    def pages_held(self, length: int, page_size: int) -> int:
        return 0

    def gather(self, cache: Sequence[Array], pages: Array) -> list[Array]:
        contents = []
        for index, (_, state, mixers) in enumerate(self.arrays, -len(self.arrays)):
            for entries in mixers:
                held = cache[index][entries[0], pages]
                contents.append(held.take(state.layout.owners(), state.layout.axis + 1) if state.layout else held)
        return contents

    def scatter(self, cache: Sequence[Array], pages: Array, contents: Sequence[Array]) -> list[Array]:
        cache = list(cache)
        given = iter(contents)
        for index, (_, state, mixers) in enumerate(self.arrays, -len(self.arrays)):
            for entries, full in zip(mixers, given, strict=False):
                held = full.take(state.layout.index.ravel(), state.layout.axis + 1) if state.layout else full
                for entry in entries:
                    cache[index] = cache[index].at[entry, pages].set(held)
        return cache


class _Kind(NamedTuple):
    """What the layers of one paged group have in common. By default they keep every token."""

    window: int | None = None
    encoder_length: int = 0

    def group(self, members: tuple[_Member, ...], tokens_in_flight: int) -> CacheGroup:
        if self.encoder_length:
            return CrossAttentionGroup(members, self.encoder_length)
        return (
            SlidingWindowGroup(members, self.window, tokens_in_flight) if self.window else FullAttentionGroup(members)
        )


class CacheLayout(NamedTuple):
    """The cache arrays, the groups that share them, and the `CacheAddress` of each array's layers in one stage."""

    arrays: list[CacheArraySpec]
    groups: list[CacheGroup]
    addresses: list[CacheAddress]

    @property
    def token_bytes(self) -> int:
        """What one token takes in one page, over all the devices."""
        return sum(array.layers * array.kv_heads * array.width * array.dtype.itemsize for array in self.arrays)

    def in_attention_groups(self, groups: int, devices: int) -> "CacheLayout":
        """The layout in which a stage's `devices` form so many attention groups."""
        paged = cast(list[FullAttentionGroup], self.groups)
        return self._replace(groups=[replace(each, attention_groups=groups, devices=devices) for each in paged])


def plan_cache(
    arrays: Sequence[CacheArraySpec],
    layers: Sequence[AttentionLayerSpec],
    stages: int,
    limits: WindowLimits | None = None,
    lookback: int = 0,
) -> CacheLayout:
    """The cheapest grouping of the layers. Without `limits`, one group. Cross-attention always has its own.

    Groups save memory on a long sequence. On a short one they waste some, where a group has fewer layers than a page
    has room for, or none of some row shape. The cost is the product of the two kinds' memory.

    `lookback` widens every window, for a model that may compute that many of its last tokens again.
    """
    unwindowed = [(_Kind(None, length), 1) for length in sorted({0, *(spec.encoder_length for spec in layers)})]
    single = _lay_out(arrays, layers, stages, unwindowed, lambda spec: _Kind(None, spec.encoder_length), 0)
    if not limits or len(unwindowed) > 1:
        return single

    def kind_of(spec: AttentionLayerSpec) -> _Kind:
        slides = spec.window and spec.window + lookback + limits.tokens_in_flight < limits.max_model_len
        return _Kind(spec.window + lookback if spec.window and slides else None)

    def cost(layout: CacheLayout) -> float:
        longest = layout.token_bytes * sum(group.pages_held(limits.max_model_len, 1) for group in layout.groups)
        shortest = layout.token_bytes * len(layout.groups)
        return longest * shortest

    places = {(spec.array, _in_stage(spec, arrays, stages)): kind_of(spec) for spec in layers}
    counts = Counter(places.values())
    candidates = []
    # The kind with the fewest layers is always one group. Otherwise vLLM would merge groups of one kind.
    for size in range(min(counts.values(), default=1), len(places) + 1):
        kinds = [(kind, -(-count // size)) for kind, count in counts.items()]
        if sum(groups for _, groups in kinds) <= _MOST_GROUPS:
            candidates.append(_lay_out(arrays, layers, stages, kinds, kind_of, limits.tokens_in_flight))
    best = min(candidates, key=lambda layout: (cost(layout), len(layout.groups)), default=single)
    return best if cost(best) < _WORTHWHILE * cost(single) else single


def _in_stage(spec: AttentionLayerSpec, arrays: Sequence[CacheArraySpec], stages: int) -> int:
    return spec.layer % (arrays[spec.array].layers // stages)


def _lay_out(
    arrays: Sequence[CacheArraySpec],
    layers: Sequence[AttentionLayerSpec],
    stages: int,
    kinds: Sequence[tuple[_Kind, int]],
    kind_of: Callable[[AttentionLayerSpec], _Kind],
    tokens_in_flight: int,
) -> CacheLayout:
    """Partition each kind of layer among its groups. `kinds` has the number of those."""
    by_group = [kind for kind, count in kinds for _ in range(count)]
    places = {(spec.array, _in_stage(spec, arrays, stages)): kind_of(spec) for spec in layers}
    addresses = [CacheAddress(*np.zeros((2, array.layers // stages), np.int32)) for array in arrays]
    depths = np.zeros((len(arrays), len(by_group)), int)
    for (array, layer), kind in sorted(places.items()):
        own = [group for group, each in enumerate(by_group) if each == kind]
        group = own[depths[array, own].argmin()]
        addresses[array].layer[layer] = depths[array, group]
        addresses[array].group[layer] = group
        depths[array, group] += 1

    members = defaultdict(list)
    for spec in sorted(layers, key=lambda spec: spec.number):
        stage, layer = divmod(spec.layer, arrays[spec.array].layers // stages)
        own_stages = range(stages) if spec.in_every_stage else [stage]
        entries = [each * depths[spec.array].max() + addresses[spec.array].layer[layer] for each in own_stages]
        members[addresses[spec.array].group[layer]].append(_Member(spec, tuple(map(int, entries))))
    groups = [kind.group(tuple(members[group]), tokens_in_flight) for group, kind in enumerate(by_group)]
    shared = [array._replace(layers=int(depth.max()) * stages) for array, depth in zip(arrays, depths, strict=True)]
    return CacheLayout(shared, groups, addresses if len(groups) > 1 else [])
