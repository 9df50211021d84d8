"""Forks a sequence on the devices: copies its pages and its recurrent state to another's."""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from ..compile_cache.jit import Call
from ..wrappers.paged import PagedModel
from .step import Step

_PAGES_AT_ONCE = 64


class CacheCopier:
    """Copies within the cache of a step's model, in place and on each device alone."""

    def __init__(self, step: Step) -> None:
        self._step = step
        model = step.model
        small, large = (model.cache_shapes(pages, step.limits.page_size) for pages in (1, 2))
        is_paged = tuple(one.shape != two.shape for one, two in zip(small, large, strict=True))
        axis = 1 if isinstance(model, PagedModel) else 0  # of pages or state slots. Layers come before it.
        self._has_state = not all(is_paged)
        self._copy = step.compiler.jit(
            _copy, is_paged, axis, donate_argnums=0, out_shardings=[like.sharding for like in small]
        )

    def call(self, pages: int) -> Call:
        """Its program, for a cache of this size."""
        cache = self._step.model.cache_shapes(pages, self._step.limits.page_size)
        return Call(self._copy, (cache, np.zeros((_PAGES_AT_ONCE, 2), np.int32), np.int32(0), np.zeros(2, np.int32)))

    def copy(self, cache: list[Array], pages: Sequence[tuple[int, int]], slots: tuple[int, int]) -> list[Array]:
        """The cache after copying each pair's first to its second. The old one is consumed."""
        for start in range(0, max(len(pages), self._has_state), _PAGES_AT_ONCE):
            some = np.array(pages[start : start + _PAGES_AT_ONCE], np.int32).reshape(-1, 2)
            padded = np.pad(some, [(0, _PAGES_AT_ONCE - len(some)), (0, 0)])
            cache = self._copy(cache, padded, np.int32(len(some)), np.array(slots, np.int32))
        return cache


def _copy(
    is_paged: tuple[bool, ...], axis: int, cache: list[Array], pages: Array, count: Array, slots: Array
) -> list[Array]:
    def copy_one(array: Array, pair: Array) -> Array:
        entry = lax.dynamic_slice_in_dim(array, pair[0], 1, axis)
        # XLA copies a whole array to write to it, unless the read is bound to come first.
        return lax.dynamic_update_slice_in_dim(array, lax.optimization_barrier(entry), pair[1], axis)

    def copy_pages(array: Array) -> Array:
        return lax.fori_loop(0, count, lambda index, array: copy_one(array, pages[index]), array)

    return [copy_pages(x) if paged else copy_one(x, slots) for x, paged in zip(cache, is_paged, strict=True)]
