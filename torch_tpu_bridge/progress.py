"""Progress on standard error, or as a widget in a notebook. tqdm's TQDM_DISABLE=1 turns it off."""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

TICK_SECONDS = 0.5
_QUIET = ContextVar("quiet", default=False)


def counted[T](items: Collection[T], doing: str, unit: str) -> Iterable[T]:
    """Iterate over `items` with a progress bar."""
    if not items or _QUIET.get():
        return items
    return tqdm(items, doing, unit=f" {unit}", leave=False, mininterval=TICK_SECONDS)


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """Show a clock for work that cannot be counted, once it has lasted a moment. Work within it shows nothing."""
    if _QUIET.get():
        yield
        return
    done = threading.Event()

    def tick() -> None:
        if not done.wait(TICK_SECONDS):
            with tqdm(desc=doing, bar_format="{desc}: {elapsed}", leave=False) as clock:
                while not done.wait(TICK_SECONDS):
                    clock.refresh()

    ticker = threading.Thread(target=tick, daemon=True)
    try:
        ticker.start()
        with quiet():
            yield
    finally:
        done.set()
    ticker.join()


@contextmanager
def quiet(wanted: bool = True) -> Iterator[None]:
    """Hide all progress within the block, if `wanted`."""
    token = _QUIET.set(wanted or _QUIET.get())
    try:
        yield
    finally:
        _QUIET.reset(token)
