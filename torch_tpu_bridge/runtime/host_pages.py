"""Pages of the KV cache in pinned host memory. Each host keeps its own devices' shards, so no collective is needed."""

from collections.abc import Sequence
from itertools import batched

import jax
import numpy as np
from jax import Array, lax

from ..compile_cache.jit import Call, XlaCompiler

_PAGES_AT_ONCE = 8  # in one launch. Fewer are padded with repeats of the last.
_PAGE_AXIS = 1

type _Page = list[Array]  # its slice of each cache array


class HostPages:
    """Copies of the pages of a paged model's cache, each under a key.

    Nothing here waits. The devices run programs in order, so a page may be overwritten as soon as `store` has returned,
    and read as soon as `load` has.
    """

    def __init__(self, compiler: XlaCompiler, shapes: list[jax.ShapeDtypeStruct]) -> None:
        self._shapes = shapes
        self._on_devices = [shape.sharding for shape in shapes]
        self._on_host = [sharding.with_memory_kind("pinned_host") for sharding in self._on_devices]
        self._read = compiler.jit(_read, out_shardings=[self._on_devices] * _PAGES_AT_ONCE)
        self._write = compiler.jit(_write, out_shardings=self._on_devices, donate_argnums=0)
        self._pages: dict[int, _Page] = {}

    def calls(self) -> list[Call]:
        """Its two programs."""
        numbers = np.zeros(_PAGES_AT_ONCE, np.int32)
        page = [x.update(shape=(*x.shape[:_PAGE_AXIS], 1, *x.shape[_PAGE_AXIS + 1 :])) for x in self._shapes]
        return [
            Call(self._read, (self._shapes, numbers)),
            Call(self._write, (self._shapes, numbers, [page] * _PAGES_AT_ONCE)),
        ]

    def store(self, cache: list[Array], pages: Sequence[int], keys: Sequence[int]) -> None:
        """Copy each of the cache's `pages` to its key, in place of what was there."""
        for group in batched(zip(pages, keys, strict=True), _PAGES_AT_ONCE):
            numbers, own_keys = zip(*group, strict=True)
            contents = self._read(cache, np.array(_padded(numbers), np.int32))[: len(group)]
            self._pages.update(zip(own_keys, jax.device_put(contents, [self._on_host] * len(group)), strict=True))

    def load(self, cache: list[Array], pages: Sequence[int], keys: Sequence[int]) -> list[Array]:
        """Copy each key's page back. It consumes the cache, and returns the new one."""
        for group in batched(zip(pages, keys, strict=True), _PAGES_AT_ONCE):
            numbers, own_keys = zip(*group, strict=True)
            contents = jax.device_put([self._pages[key] for key in own_keys], [self._on_devices] * len(group))
            cache = self._write(cache, np.array(_padded(numbers), np.int32), _padded(contents))
        return cache


def _padded[T](entries: Sequence[T]) -> list[T]:
    return [*entries, *[entries[-1]] * (_PAGES_AT_ONCE - len(entries))]


def _read(cache: list[Array], numbers: Array) -> list[_Page]:
    return [[lax.dynamic_index_in_dim(array, number, _PAGE_AXIS) for array in cache] for number in numbers]


def _write(cache: list[Array], numbers: Array, contents: list[_Page]) -> list[Array]:
    for number, page in zip(numbers, contents, strict=True):
        pairs = zip(cache, page, strict=True)
        cache = [lax.dynamic_update_index_in_dim(array, rows, number, _PAGE_AXIS) for array, rows in pairs]
    return cache
