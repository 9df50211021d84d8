"""Source locations for errors: which of a model's modules and lines was running when a trace was refused."""

import traceback
from collections.abc import Iterable
from types import FrameType

import torch

from ..blame import ModelCodeError
from ..errors import UnsupportedError

_NOT_THE_MODEL = "contextlib", "jax", "torch", "torch_tpu_bridge"


def current_location() -> str:
    """Where the model is now, as the end of a message."""
    return _describe(traceback.walk_stack(None))


def located_error(message: str, kind: type[UnsupportedError] = UnsupportedError) -> UnsupportedError:
    """An error whose message ends with a location already, and that is marked so as not to get a second."""
    error = kind(message)
    vars(error)["has_location"] = True
    return error


def has_location(error: UnsupportedError) -> bool:
    return "has_location" in vars(error)


def with_location(error: UnsupportedError) -> UnsupportedError:
    """An error of the same type, whose message ends with where the model was when `error` was raised."""
    origin = error.__cause__ if isinstance(error, ModelCodeError) and error.__cause__ else error
    frames = reversed(list(traceback.walk_tb(origin.__traceback__)))
    return located_error(f"{error}{_describe(frames)}", type(error))


def _describe(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost module, and the innermost line that is neither PyTorch's nor ours. `frames` go outwards."""
    frames = list(frames)
    owners = (frame.f_locals.get("self") for frame, _ in frames)
    modules = (type(owner).__name__ for owner in owners if isinstance(owner, torch.nn.Module))
    lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _is_model_code(frame))
    return f" (in {next(modules, 'a function')}, {next(lines, 'PyTorch')})"


def _is_model_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _NOT_THE_MODEL
