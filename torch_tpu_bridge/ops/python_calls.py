"""What PyTorch does above the dispatcher, where it would read a tensor's data or swap it without an operator."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from ..blame import delegates
from .apply import views
from .lowerings import aten
from .meta import meta_result
from .tensor import TracedTensor, borrow, on_host, value_of
from .writes import rebind

_DATA = vars(torch._C.TensorBase)["data"]
_CONSTRUCTORS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}
_ENCODE, _DETECT_CAUSAL = transformer.TransformerEncoder.forward, transformer._detect_is_causal_mask


@contextmanager
def python_calls() -> Iterator[None]:
    """Any function mode also turns `torch.nn`'s transformers away from their fused kernels."""
    with (
        mock.patch.object(transformer.TransformerEncoder, "forward", _encode),
        mock.patch.object(transformer, "_detect_is_causal_mask", _detect_causal),
        _PythonCallMode(),
    ):
        yield


class _PythonCallMode(TorchFunctionMode):
    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", None), kwargs or {}
        if name == "__set__" and function.__self__ is _DATA:
            rebind(args[0], borrow(args[1]))
            return None
        if name in ("__getitem__", "__setitem__"):
            args = *_narrow_by_tensors(*args[:2]), *args[2:]
        elif (at := _CONSTRUCTORS.get(function)) is not None and len(args) > at and _holds_tensors(args[at]):
            return _stack(args[at]).to(kwargs.get("dtype") or (args[0].dtype if at else None))
        return function(*args, **kwargs)


def _holds_tensors(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(leaf, TracedTensor) for leaf in jax.tree.leaves(x))


def _stack(x: Any) -> torch.Tensor:
    if torch.is_tensor(x):
        return x.reshape(())
    return torch.stack([_stack(part) for part in x]) if _holds_tensors(x) else torch.tensor(x)


def _narrow_by_tensors(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """PyTorch makes an `int` of an index with no axes. Narrow `x` to that entry instead, and index it by 0."""
    parts = [_stack(p) if _holds_tensors(p) else p for p in index] if isinstance(index, tuple) else [index]

    def is_mask(part: Any) -> bool:
        return part.dtype in (torch.bool, torch.uint8)

    def axes(part: Any) -> int:
        if part is None or part is Ellipsis or isinstance(part, bool):
            return 0
        return part.ndim if torch.is_tensor(part) and is_mask(part) else 1

    for at, part in enumerate(parts):
        if isinstance(part, TracedTensor) and part.ndim == 0 and not is_mask(part) and on_host(part) is None:
            from_end = any(each is Ellipsis for each in parts[:at])
            axis = x.ndim - sum(map(axes, parts[at:])) if from_end else sum(map(axes, parts[:at]))
            x, parts[at] = _narrow(x, axis, value_of(part)), 0
    return x, tuple(parts) if isinstance(index, tuple) else parts[0]


def _narrow(x: torch.Tensor, axis: int, index: jax.Array) -> torch.Tensor:
    like = meta_result(aten.slice.Tensor, x, axis, 0, 1)
    return views(x, [like], lambda array: [jnp.take(array, index[None], axis)], plain=True, placed=False)[0]


def _detect_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """It looks at the mask's values only to choose a faster kernel."""
    return bool(is_causal) if isinstance(mask, TracedTensor) else _DETECT_CAUSAL(mask, is_causal, size)


def _encode(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Without gradients, PyTorch drops padding that is all on the right, and puts zeros in its place at the end."""
    out, given = _ENCODE(self, *args, **kwargs), inspect.signature(_ENCODE).bind(self, *args, **kwargs).arguments
    nested = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    padding = given.get("src_key_padding_mask")
    if not (isinstance(out, TracedTensor) and nested and out.ndim == 3) or self.layers[0].training:
        return out
    if padding is None or given.get("mask") is not None:
        return out
    padding, blank = padding.bool(), out.new_zeros(1, 1, out.shape[-1])
    dropped = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    return torch.where(dropped[..., None], blank if self.norm is None else self.norm(blank), out)
