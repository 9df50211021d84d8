"""Tells an exception of a model's own code from a bug of ours. Only the first may count as "not supported"."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from .errors import BridgeError, UnsupportedError, cause_of

PACKAGE = os.path.dirname(__file__) + os.sep  # a warning skips these files, and so names the line of their caller
_DELEGATES: set[CodeType] = set()


class ModelCodeError(UnsupportedError):
    """The model's own code raised an exception, or PyTorch refused what that code asked of it."""


def delegates[F: Callable[..., object]](function: F) -> F:
    """Mark a function of ours that hands a call on to the model or to PyTorch. What that raises is the model's."""
    _DELEGATES.add(function.__code__)
    return function


def _is_our_bug(error: BaseException, prober: str | None) -> bool:
    """Whether the innermost of our functions that it passed through does work of its own."""
    ours = [frame for frame in _callees(error) if _is_ours(frame)]
    if not ours:
        return False
    innermost = ours[-1]
    return innermost.f_code not in _DELEGATES and innermost.f_globals["__name__"] != prober


def is_raised_by_us(error: BaseException) -> bool:
    """Whether it began in one of our functions, and not in a library that we called."""
    return any(map(_is_ours, _callees(error)[-1:]))


@contextmanager
def model_code(prober: str | None = None) -> Iterator[None]:
    """Put this around a call of a model's code. What the model raises becomes a `ModelCodeError`.

    `prober` names a module of ours that tries out a model's interface, so that its failures are the model's too.
    """
    try:
        yield
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        if _is_our_bug(error, prober):
            raise
        raise ModelCodeError(cause_of(error)) from error


def _callees(error: BaseException) -> list[FrameType]:
    """The frames that it passed through, below the function that caught it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame for frame in frames if frame.f_globals.get("__name__") != __name__][1:]


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == __package__
