"""The library's scheduler: continuous batching, chunked prefill and shared prefixes.

A prefix is computed once in two ways. Between requests that are under way together, the later one forks from the
earlier when that has reached the end of what they share. Between calls, full pages stay in the prefix cache.
"""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..runtime.batch import PageTableRow, free_slot
from ..runtime.cache import paged_groups, pages_by_group
from ..runtime.step import Step
from ..wrappers.cache_groups import SlidingWindowGroup
from .page_pool import PagePool, extend_keys
from .request import Request

_LEAST_HIT = 128  # tokens. Fewer are about as quick to compute as a step of their own.

type Work = list[tuple[Request, int]]  # the requests of a step, and how many tokens each has in it


class Fork(NamedTuple):
    """What must be copied, from the first of each pair to the second, before a request goes on from its parent."""

    pages: list[tuple[int, int]]
    state_slots: tuple[int, int]


class Scheduler:
    """Chooses the tokens of each step, and gives requests their pages and state slots.

    A request is admitted when there are pages for all that it may generate, so none is ever preempted. A sliding-window
    group gets only the pages that its window spans, and uses them again as the window moves on.
    """

    def __init__(self, step: Step, pages: int, prefix_caching: bool) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._model = step.model
        self._limits = step.limits
        self._pages = pages
        self._pool = PagePool(pages)
        self._shares = prefix_caching
        self._any_length_shares = not step.model.why_prefixes_differ(step.limits.max_model_len)
        self._slides = [isinstance(group, SlidingWindowGroup) for group in paged_groups(step.model)]
        # A window or a recurrent state has moved on from a prefix by the time that a later call wants it.
        self._caches = self._slides == [False] and not step.model.has_state_table

    def restart(self) -> None:
        """Forget all that is in the KV cache. The running requests wait again, with the tokens that they have."""
        self._requeue(self.running)
        self.running = []
        self._pool = PagePool(self._pages)

    def admit(self) -> list[Request]:
        """Drop the requests that have ended, and return the waiting ones that take their places."""
        orphans = []
        for request in [*self.running]:
            if request.parent and request.parent not in self.running:
                orphans.append(request)
            elif not request.has_ended:
                continue
            self.running.remove(request)
            self._pool.release([page for group in request.pages for page in group])
        self._requeue(orphans)
        first = len(self.running)
        while self.waiting and len(self.running) < self._limits.max_num_seqs:
            if not (self.waiting[0].has_ended or self._start(self.waiting[0])):
                break
            self.waiting.popleft()
        return self.running[first:]

    def forks(self) -> Iterator[Fork]:
        """Let the requests go on whose parents have got as far as they."""
        for child in self.running:
            parent = child.parent
            if parent and not parent.parent and parent.num_computed == child.num_computed:
                child.parent = None
                filled = self._limits.pages_for(child.num_computed)
                groups = zip(parent.pages, child.pages, strict=True)
                pairs = (pair for theirs, own in groups for pair in zip(theirs[:filled], own, strict=False))
                yield Fork([(a, b) for a, b in pairs if a != b], (parent.state_slot, child.state_slot))

    def schedule(self) -> Work:
        """The next step's requests, and how many tokens each has in it.

        The oldest go first, so decodes are never kept waiting by a later prompt.
        At the start of a call, what a prefix cache could have held gets steps of its own. The later steps are then the
        same whether or not it did, and so is their rounding: a call that is repeated repeats its results.
        """
        ends = {request: request.num_computed + request.pending for request in self.running if not request.parent}
        for child in self.running:
            if child.parent and child.parent in ends:
                ends[child.parent] = min(ends[child.parent], child.num_computed)
        if not any(request.logprobs or request.in_flight for request in ends):
            prefixes = {request: min(end, self._cacheable(request)) for request, end in ends.items()}
            if any(request.num_computed < end for request, end in prefixes.items()):
                ends = prefixes
        work = []
        budget = self._limits.max_num_batched_tokens
        for request, end in ends.items():
            count = min(end - request.num_computed, budget)
            if count > 0:
                work.append((request, count))
                budget -= count
        return work

    def cache_pages(self, request: Request) -> None:
        """Add to the prefix cache the full pages that its last token was sampled from."""
        size = self._limits.page_size
        full = (len(request.tokens) - 1) // size
        if self._caches and request.is_shareable and request.cached_pages < full:
            extend_keys(request.page_keys, request.tokens, size)
            for index in range(request.cached_pages, full):
                self._pool.cache(request.page_keys[index], request.pages[0][index])
            request.cached_pages = full

    def _requeue(self, requests: list[Request]) -> None:
        for request in requests:
            request.in_flight = 0
        self.waiting.extendleft(reversed(requests))

    def _start(self, request: Request) -> bool:
        """Give a request its pages in each cache group and a state slot, if there are enough."""
        size = self._limits.page_size
        request.is_shareable = self._is_shareable(request)
        if request.is_shareable:
            extend_keys(request.page_keys, request.tokens, size)
        hits = self._pool.find(request.page_keys[: self._cacheable(request) // size])
        hits = hits if len(hits) * size >= _LEAST_HIT else []
        parent, length = self._best_parent(request, len(hits) * size)
        shared = [hits if self._caches else [] for _ in self._slides]
        if parent:
            shared = [
                [] if slides else own[: length // size] for slides, own in zip(self._slides, parent.pages, strict=True)
            ]
        needed = pages_by_group(self._model, request.length - 1, size)
        in_common = [page for group in shared for page in group]
        taken = self._pool.take(in_common, sum(needed) - len(in_common))
        if taken is None:
            return False
        request.pages = [
            group + [taken.pop() for _ in range(count - len(group))]
            for group, count in zip(shared, needed, strict=True)
        ]
        table = PageTableRow(np.zeros(sum(self._limits.table_widths), np.int32), self._limits.table_widths)
        table.extend(request.pages)
        request.page_table = table.row
        request.state_slot = free_slot(other.state_slot for other in self.running)
        request.parent = parent
        request.num_computed = length
        request.cached_pages = 0
        self.running.append(request)
        return True

    def _is_shareable(self, request: Request) -> bool:
        """Whether the request may share its prefix.

        A score needs every token's logits, and an image's tokens do not say which image it is.
        """
        if not (self._shares and request.options) or request.images:
            return False
        return self._any_length_shares or not self._model.why_prefixes_differ(request.length)

    def _cacheable(self, request: Request) -> int:
        """How many of its tokens could come from the prefix cache. The last is always computed, for its logits."""
        length = (len(request.tokens) - 1) // self._limits.page_size * self._limits.page_size
        return length if self._caches and request.is_shareable and length >= _LEAST_HIT else 0

    def _best_parent(self, request: Request, cached: int) -> tuple[Request | None, int]:
        """The running request with the longest prefix in common that it has not passed, if that beats `cached`."""
        best: tuple[Request | None, int] = None, cached
        for other in self.running if request.page_keys else ():
            if other.is_shareable and other.pending > 1 and not other.has_ended:
                length = self._shared_length(request, other)
                if length > best[1] and length >= other.num_computed:
                    best = other, length
        return best

    def _shared_length(self, request: Request, other: Request) -> int:
        """How many tokens two requests can share.

        That is all but the last of equal prompts, and otherwise whole pages, so that a parent seldom has to stop.
        """
        if request.tokens == other.tokens:
            return len(request.tokens) - 1
        size = self._limits.page_size
        pairs = zip(request.page_keys, other.page_keys, strict=False)
        pages = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return min(pages, (min(len(request.tokens), len(other.tokens)) - 1) // size) * size
