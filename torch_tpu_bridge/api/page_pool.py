"""The pages of the library's KV cache: which are in use, and the prefix cache of those that are not."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np


def extend_keys(keys: list[bytes], tokens: Sequence[int], page_size: int) -> None:
    """Give `keys` an entry for each full page of `tokens`: a hash of that page's tokens and of all before them."""
    for index in range(len(keys), len(tokens) // page_size):
        own = np.array(tokens[index * page_size : (index + 1) * page_size], np.int32)
        keys.append(hashlib.sha256((keys[-1] if keys else b"") + own.tobytes()).digest())


class PagePool:
    """Counts the users of each page. A page with none stays in the prefix cache until it is needed for another."""

    def __init__(self, pages: int) -> None:
        self._users = Counter[int]()
        self._unused = OrderedDict.fromkeys(range(pages))  # the next to be taken comes first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages of as many of the first keys as have one."""
        pages = []
        for key in keys:
            if key not in self._by_key:
                break
            pages.append(self._by_key[key])
        return pages

    def take(self, shared: Sequence[int], count: int) -> list[int] | None:
        """Use the `shared` pages and `count` more, which are returned. None if there are too few."""
        if count > len(self._unused) - sum(page in self._unused for page in shared):
            return None
        for page in shared:
            self._unused.pop(page, None)
        own = [self._unused.popitem(last=False)[0] for _ in range(count)]
        for page in own:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]
        self._users.update([*shared, *own])
        return own

    def cache(self, key: bytes, page: int) -> None:
        """Put a page in the prefix cache, in place of any older one, so a repeated call reads what the last wrote."""
        self._keys.pop(self._by_key.get(key, page), None)
        self._by_key[key] = page
        self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """Give a sequence's pages back. Uncached ones are used again first, and a prefix's end before its start."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._unused[page] = None
                self._unused.move_to_end(page, last=page in self._keys)
