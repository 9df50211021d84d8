"""`enable_torchax`: torchax itself, on the PyTorch that this package needs."""

from ..compat import finish_torchax_import


def enable_torchax() -> None:
    """Make torchax usable in this process: `import torchax`, `device="jax"` and `torchax.interop`.

    Call it before importing torchax, or after an import that failed. A second call does nothing. It takes PyTorch's one
    custom device for good, and leaves `torchax.enable_globally()` to the caller.
    """
    finish_torchax_import()
