"""Interception of PyTorch's Python-level calls, which would read or swap a tensor's data without an operator."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import torch
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from ..blame import delegates
from ..compat import causal_mask_detection, encoder_forward
from ..errors import UnsupportedError
from .apply import views
from .lowerings import aten
from .meta import meta_result
from .tensor import TracedTensor, borrow, on_host, value_of
from .writes import rebind

_DATA = vars(torch._C.TensorBase)["data"]
# For each function that makes a tensor from Python data, the position of that argument.
_CONSTRUCTORS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}
_ENCODE = transformer.TransformerEncoder.forward
_DETECT_CAUSAL = transformer._detect_is_causal_mask


@contextmanager
def python_calls() -> Iterator[None]:
    """Intercept such calls within a block.

    Any function mode also turns `torch.nn`'s transformers away from their fused kernels.
    """
    with (
        encoder_forward(_encode),
        causal_mask_detection(_detect_causal),
        _PythonCallMode(),
    ):
        yield


class _PythonCallMode(TorchFunctionMode):
    """The function mode that handles `x.data = y`, indexing by a traced scalar, and tensors made of traced ones."""

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", None)
        kwargs = kwargs or {}
        if name == "__set__" and function.__self__ is _DATA:
            rebind(args[0], borrow(args[1]))
            return None
        if name in ("__getitem__", "__setitem__"):
            is_recorded = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
            narrow: Callable[..., torch.Tensor] = _narrow
            if is_recorded and name == "__getitem__":
                narrow = _copy_entry
            elif is_recorded:
                narrow = _refuse_write
            tensor, index = _narrow_by_tensors(args[0], args[1], narrow)
            return function(tensor, index, *args[2:], **kwargs)
        data_at = _CONSTRUCTORS.get(function)
        if data_at is not None and len(args) > data_at and _holds_tensors(args[data_at]):
            dtype = kwargs.get("dtype") or (args[0].dtype if data_at else None)
            return _stack(args[data_at]).detach().to(dtype).requires_grad_(bool(kwargs.get("requires_grad")))
        return function(*args, **kwargs)


def _holds_tensors(x: object) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(leaf, TracedTensor) for leaf in jax.tree.leaves(x))


def _stack(x: Any) -> torch.Tensor:
    """A tensor from nested lists whose entries may be traced scalars."""
    if torch.is_tensor(x):
        return x.reshape(())
    return torch.stack([_stack(part) for part in x]) if _holds_tensors(x) else torch.tensor(x)


def _narrow_by_tensors(x: torch.Tensor, index: Any, narrow: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, Any]:
    """Rewrite `x[index]` so that it reads no traced scalar.

    PyTorch makes an `int` of an index with no axes. Narrow `x` to that entry instead, and index it by 0.
    """
    parts = [_stack(p) if _holds_tensors(p) else p for p in index] if isinstance(index, tuple) else [index]

    def is_mask(part: torch.Tensor) -> bool:
        return part.dtype in (torch.bool, torch.uint8)

    def axes(part: object) -> int:
        """How many axes of `x` this part of the index takes."""
        if part is None or part is Ellipsis or isinstance(part, bool):
            return 0
        return part.ndim if torch.is_tensor(part) and is_mask(part) else 1

    for at, part in enumerate(parts):
        if isinstance(part, TracedTensor) and part.ndim == 0 and not is_mask(part) and on_host(part) is None:
            from_end = any(each is Ellipsis for each in parts[:at])
            axis = x.ndim - sum(map(axes, parts[at:])) if from_end else sum(map(axes, parts[:at]))
            x = narrow(x, axis, part)
            parts[at] = 0
    return x, tuple(parts) if isinstance(index, tuple) else parts[0]


def _narrow(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    """A view of one entry. Autograd does not know of it."""
    like = meta_result(aten.slice.Tensor, x, axis, 0, 1)
    indices = value_of(index)[None]
    return views(x, [like], lambda array: [jnp.take(array, indices, axis)], plain=True, placed=False)[0]


def _copy_entry(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    """`_narrow` for autograd. A write to it would not reach `x`, and so is refused."""
    entry = x.index_select(axis, index[None])
    entry.shared.borrowed = True  # type: ignore[attr-defined]
    return entry


def _refuse_write(*_: Any) -> NoReturn:
    raise UnsupportedError("A write at an index with no axes cannot be differentiated. Index with index[None] instead")


def _detect_causal(mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Replaces `_detect_is_causal_mask`, which looks at the mask's values only to choose a faster kernel."""
    return bool(is_causal) if isinstance(mask, TracedTensor) else _DETECT_CAUSAL(mask, is_causal, size)


def _encode(self: transformer.TransformerEncoder, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Replaces `TransformerEncoder.forward`, to give what its nested-tensor fast path would.

    Without gradients, PyTorch drops padding that is all on the right, and puts zeros in its place at the end.
    """
    out = _ENCODE(self, *args, **kwargs)
    given = inspect.signature(_ENCODE).bind(self, *args, **kwargs).arguments
    nested = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    padding = given.get("src_key_padding_mask")
    if not (isinstance(out, TracedTensor) and nested and out.ndim == 3) or self.layers[0].training:
        return out
    if padding is None or given.get("mask") is not None:
        return out
    if torch.is_grad_enabled() and any(x.requires_grad for x in (given["src"], *self.layers[0].parameters())):
        return out
    padding = padding.bool()
    blank = out.new_zeros(1, 1, out.shape[-1])
    dropped = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    return torch.where(dropped[..., None], blank if self.norm is None else self.norm(blank), out)
