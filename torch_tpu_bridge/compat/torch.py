"""Patches to PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .patching import replaced


@contextmanager
def encoder_forward(forward: Callable[..., Any]) -> Iterator[None]:
    """Within this, `nn.TransformerEncoder` runs `forward`, which must zero the padding as its fast path does.

    A trace takes its slow path, whose results for padding differ. Drop this when the two paths agree.
    """
    from torch.nn import TransformerEncoder

    with replaced(TransformerEncoder, "forward", forward):
        yield


@contextmanager
def causal_mask_detection(detect: Callable[..., bool]) -> Iterator[None]:
    """Within this, `torch.nn`'s transformers ask `detect` whether a mask is causal.

    They read a mask's values to choose a kernel, which a trace cannot. Drop this when they no longer do.
    """
    from torch.nn.modules import transformer

    with replaced(transformer, "_detect_is_causal_mask", detect):
        yield
