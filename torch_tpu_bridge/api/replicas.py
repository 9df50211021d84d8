"""Data parallelism for `load`: engines on devices of their own, which share out each call's requests."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import zip_longest

from ..weights.conversion import Named
from .engine import Engine
from .request import Request


class Replicas:
    """The `engines` of one model. A step waits only for the one before it, so one thread keeps them all busy."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self._calls: dict[Engine, set[object]] = {engine: set() for engine in engines}  # those under way

    def run(self, requests: Sequence[Request]) -> Generator[None]:
        """Step each engine in turn until `requests` are done. The first go to the engines with the fewest calls."""
        call = object()
        with ExitStack() as stack:
            runs = []
            for engine, share in self._partition(requests).items():
                self._calls[engine].add(call)
                stack.callback(self._calls[engine].discard, call)
                runs.append(stack.enter_context(closing(engine.run(share))))
            for _ in zip_longest(*runs):
                yield

    def update(self, weights: Callable[[], Iterable[Named]]) -> None:
        """Replace the weights of every engine. An interrupt reaches only the main thread, which waits for that."""

        def update_all() -> None:
            for engine in self.engines:
                engine.update(weights)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(update_all).result()

    def _partition(self, requests: Sequence[Request]) -> dict[Engine, list[Request]]:
        """Partition requests among the engines. Each goes to the one that has the fewest tokens so far."""
        tokens = dict.fromkeys(sorted(self.engines, key=lambda engine: len(self._calls[engine])), 0)
        shares: dict[Engine, list[Request]] = {}
        for request in requests:
            engine = min(tokens, key=tokens.__getitem__)
            tokens[engine] += request.length
            shares.setdefault(engine, []).append(request)
        return shares
