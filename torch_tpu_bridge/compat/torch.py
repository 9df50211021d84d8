"""Patches to PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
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


@cache
def explain_backward_of_constants(hint: str) -> None:
    """From now on, add `hint` to the error that `backward` raises for a tensor that requires no gradients.

    Such a tensor has no graph in which a reason could be left. Drop this when PyTorch has a hook for that error.
    """
    import torch

    run_backward = torch.autograd._engine_run_backward

    @wraps(run_backward)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except RuntimeError as error:
            if str(error).endswith("does not require grad and does not have a grad_fn"):
                error.args = (f"{error}. {hint}",)
            raise

    torch.autograd._engine_run_backward = explained
