"""The errors that a user can act on. The command line prints these without a traceback."""

from importlib.util import find_spec

NO_FLOAT16 = "TPUs do not compute in float16, so the model runs in bfloat16."


class BridgeError(Exception):
    """The base of this package's errors."""


class InputError(BridgeError, ValueError):
    """A prompt or an option is not valid."""


class CheckpointError(BridgeError, OSError, ValueError):
    """A model cannot be found, or its files are incomplete or damaged."""


class UnsupportedError(BridgeError, NotImplementedError):
    """The model or option is valid, but the bridge cannot reproduce what PyTorch would do with it."""

    def __init__(self, *args: object, missing_operators: tuple[str, ...] = ()) -> None:
        super().__init__(*args)
        self.missing_operators = missing_operators  # the PyTorch operators that have no JAX lowering


def extra(name: str) -> str:
    """The sentence that says how to install an optional extra, with no full stop."""
    install = "pip install" if find_spec("pip") else "uv pip install -e"  # uv's environments have no pip
    return f'It is in the extra torch-tpu-bridge[{name}]: run {install} ".[{name}]" in a clone'


def cause_of(error: BaseException) -> str:
    """An exception as text, on one line and with no full stop, to stand within another message."""
    text = str(error) if isinstance(error, BridgeError) else f"It raised {type(error).__name__}: {error}"
    return " ".join(text.split()).removesuffix(".")
