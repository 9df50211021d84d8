"""The errors that a user can act on. The command line prints these without a traceback."""


class BridgeError(Exception):
    """The base of this package's errors."""


class InputError(BridgeError, ValueError):
    """A prompt or an option is not valid."""


class CheckpointError(BridgeError, OSError, ValueError):
    """A model cannot be found, or its files are not whole."""


class UnsupportedError(BridgeError, NotImplementedError):
    """The model or option is valid, but the bridge cannot reproduce what PyTorch would do with it."""
