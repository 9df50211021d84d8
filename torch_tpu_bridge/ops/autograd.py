"""Lets PyTorch's own autograd run over traced tensors, so that its backward pass is traced as any other code is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, redispatch_function

from ..blame import delegates
from ..compiler.joint import gradient
from ..errors import UnsupportedError
from .dispatch import refusing_at_once, tracing
from .lowerings import aten
from .rewrites import rewrite
from .tensor import UNTRACKED, TracedTensor, jax_dtype, traced, value_of

_AUTOGRAD: Any = torch._C._autograd
# Autograd would take these apart into operators that only a CPU has, or unroll them.
_RECURRENT = {torch.lstm: aten.lstm, torch.gru: aten.gru, torch.rnn_tanh: aten.rnn_tanh, torch.rnn_relu: aten.rnn_relu}


@contextmanager
def tracing_with_autograd() -> Iterator[None]:
    """`tracing`, except that autograd and autocast act on each operator first, as they do in eager PyTorch."""
    # With view replay, the gradient of a write to a view goes through that view, and not through `as_strided`.
    replay = torch.autograd._force_original_view_tracking(True)
    with replay, _without_saved_tensor_hooks(), tracing(autograd=True), _AboveAutogradMode():
        yield


def new_cotangent(result: Tensor, index: int, anchor: Array) -> Tensor:
    """A stand-in for the gradient of `result`. It depends on the input `anchor`, so as not to pass for a constant."""
    return traced(gradient(jnp.zeros(result.shape, jax_dtype(result.dtype)), anchor, result=index), result.dtype)


@delegates
def trace_backward(results: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
    """Run the backward pass, which sets each leaf's `grad`, and return the total gradient of each result."""
    totals = list(cotangents)
    with torch._C.DisableTorchFunction():
        for node in _graph(results):
            if not hasattr(node, "variable"):
                node.register_hook(_mark_gradients)
            elif not isinstance(node.variable, TracedTensor):
                raise UnsupportedError(UNTRACKED)
        for index, result in enumerate(results):
            result.register_hook(partial(totals.__setitem__, index))
    # `torch.autograd.backward` would turn the function modes off, which checkpointing needs to run the model again.
    with refusing_at_once(), torch.autocast("cpu", enabled=False):
        torch.autograd.graph._engine_run_backward(
            tuple(results), tuple(cotangents), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    return totals


def _graph(results: Sequence[Tensor]) -> set[Any]:
    """The nodes of autograd's graph that lead to `results`."""
    pending: list[Any] = [get_gradient_edge(result).node for result in results]
    seen = set(pending)
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= earlier
        pending += earlier
    return seen


def _mark_gradients(outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    causes = [value_of(x) for x in incoming if x is not None]
    return tuple(x if x is None else traced(gradient(jnp.asarray(value_of(x)), *causes), x.dtype) for x in outgoing)


@contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """Suspend the caller's saved-tensor hooks.

    They are for real tensors, as those of a `checkpoint` around the compiled module are.
    """
    suspended = []
    while hooks := _AUTOGRAD._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        _AUTOGRAD._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            _AUTOGRAD._push_saved_tensors_default_hooks(*hooks)


class _AboveAutogradMode(TorchFunctionMode):
    """The function mode that sees calls before autograd does: tensor hooks, recurrent layers and embedding bags."""

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.register_hook:
            return function(args[0], _transforming(*args[1:], **kwargs))
        if function is F.embedding_bag:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if function is torch.embedding_bag:
            return _embedding_bag(*args, **kwargs)
        if function in _RECURRENT and not torch.is_autocast_enabled("cpu"):
            is_packed = not isinstance(args[3], bool)
            return _rewritten(getattr(_RECURRENT[function], "data" if is_packed else "input"), *args)
        return function(*args, **kwargs)


def _rewritten(op: Any, *args: Any) -> Any:
    definition = rewrite(op)
    assert definition
    return definition(*args)


def _embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    scale_grad_by_freq, mode, sparse = (*options, False, 0, False)[:3]
    if (scale_grad_by_freq or mode == 2 or sparse) and table.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            'The gradient of embedding_bag needs mode="sum" or "mean", and must be dense and unscaled'
        )
    return _rewritten(aten.embedding_bag.default, table, ids, offsets, *options)


def _transforming(hook: Callable[[Tensor], Tensor | None]) -> Callable[[Tensor], Tensor | None]:
    """Wrap a tensor hook, so that it raises unless it returns a gradient.

    A tensor hook is traced once. One that returns nothing is there for its side effects, which would be lost.
    """

    @delegates
    def checked(grad: Tensor | None) -> Tensor | None:
        result = hook(grad)  # type: ignore[arg-type]
        if result is None and grad is not None:
            raise UnsupportedError(
                "A tensor hook that forward registers must return a gradient, since it is traced and not run at each "
                "call. To watch a gradient, register the hook from a forward hook"
            )
        return result

    return checked
