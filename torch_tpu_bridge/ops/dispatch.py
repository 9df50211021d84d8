"""Runs PyTorch code on JAX values, one ATen operator at a time.

PyTorch's own meta kernels say what shape, strides and dtype each result has, and its schemas say what aliases what.
So a lowering has only to get the values right.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import jax
import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..blame import ModelCodeError, delegates
from ..compat import keep_constants
from ..compiler.primitives import refusal
from ..errors import UnsupportedError
from .apply import LoweringError, apply
from .lowerings import aten, own_lowering, torchax_lowering
from .meta import meta_result
from .python_calls import python_calls
from .rewrites import rewrite
from .selection import Selection, select, with_selections
from .tensor import BRANCHES_ON_VALUE, TracedTensor, jax_dtype, on_host, traced, value_of
from .writes import mutate

__all__ = ["is_tracing", "traced", "tracing", "value_of"]

_KEYS: Any = torch._C.DispatchKey
# Their kernels for all back ends only call other operators.
_GENERIC = {aten._trilinear, aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter, aten.as_strided_scatter}
_GENERIC |= {aten._convolution, aten.conj_physical}
_NOT_THE_MODEL = "contextlib", "jax", "torch", "torch_tpu_bridge"


@contextmanager
def tracing() -> Iterator[None]:
    """Within this, every tensor operation adds to the current JAX trace. Errors say where the model was."""
    keep_constants()
    try:
        # Below autograd, composite operators such as `linear` arrive whole.
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView(), python_calls(), _TracingMode() as mode:
            yield
        if mode.refused:  # the model caught it, and went a way that eager PyTorch would not have gone
            raise mode.refused
    except UnsupportedError as error:
        if " (in " in str(error) and str(error).endswith(")"):
            raise
        raised = error.__cause__ if isinstance(error, ModelCodeError) and error.__cause__ else error
        place = _place(reversed(list(traceback.walk_tb(raised.__traceback__))))
        raise type(error)(f"{error}{place}") from error


def is_tracing() -> bool:
    return any(isinstance(mode, _TracingMode) for mode in _get_current_dispatch_mode_stack())


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost module, and the innermost line that is neither PyTorch's nor ours."""
    frames = list(frames)
    modules = (type(x).__name__ for frame, _ in frames if isinstance(x := frame.f_locals.get("self"), torch.nn.Module))
    lines = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_MODEL
    )
    return f" (in {next(modules, 'a function')}, {next(lines, 'PyTorch')})"


class _TracingMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._expanding: list[Any] = []  # the operators whose definitions are being run, outermost first
        self._depth = 0
        self.refused: UnsupportedError | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._depth += 1
        try:
            return self._run(op, types, args, kwargs or {})
        except UnsupportedError as error:
            self.refused = error if self._depth == 1 else self.refused
            raise
        finally:
            self._depth -= 1

    def _run(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if Selection in types:
            with self:
                return with_selections(op, args, kwargs)
        for attempt in self._written_out, self._lowered, self._composite, self._borrowed, self._decomposed:
            if (result := attempt(op, args, kwargs)) is not NotImplemented:
                return result
        return self._last_resort(op, args, kwargs, f"The operator {op} has no JAX lowering")

    @delegates
    def _expand(self, op: Any, definition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._expanding.append(op)
        try:
            with self:
                return definition(*args, **kwargs)
        finally:
            self._expanding.pop()

    def _written_out(self, op: Any, args: Any, kwargs: Any) -> Any:
        if definition := rewrite(op):
            return self._expand(op, definition, args, kwargs)
        if op._schema.is_mutable:
            with self:
                return mutate(op, args, kwargs)
        return NotImplemented

    def _lowered(self, op: Any, args: Any, kwargs: Any, find: Callable[[Any], Any] = own_lowering) -> Any:
        if op._schema.is_mutable or (lowering := find(op)) is None:
            return NotImplemented
        if op is aten.index.Tensor and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]):
            if len(args[1]) > 1:
                raise UnsupportedError(self._explain(_depends_on_values(op)))
            with self:
                return select(args[0], args[1][0], self._explain(_depends_on_values(op)))
        try:
            return apply(op, lowering, args, kwargs)
        except (LoweringError, NotImplementedError) as error:
            if isinstance(error, UnsupportedError):
                raise
            return self._last_resort(op, args, kwargs, f"The operator {op} cannot be lowered here ({error})")

    def _borrowed(self, op: Any, args: Any, kwargs: Any) -> Any:
        return self._lowered(op, args, kwargs, torchax_lowering)

    def _composite(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The C++ definition is the one that eager PyTorch runs, down to which results are aliases."""
        generic = op.overloadpacket in _GENERIC or torch.Tag.view_copy in op.tags or "::_foreach" in op.name()
        keys = [_KEYS.CompositeExplicitAutogradNonFunctional, _KEYS.CompositeExplicitAutograd] if generic else []
        for key in _KEYS.CompositeImplicitAutograd, *keys:
            if torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
                op.name(), key
            ):
                return self._expand(op, partial(op._op_dk, key), args, kwargs)
        return NotImplemented

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A decomposition may end in primitives, which PyTorch defines by operators again, so it may loop."""
        definition = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        definition = definition or op.py_kernels.get(_KEYS.CompositeImplicitAutograd)
        if not definition or self._expanding.count(op) > 1 or torch.Tag.nondeterministic_seeded in op.tags:
            return NotImplemented
        if op.namespace == "prims" or op._schema.is_mutable:
            return self._expand(op, definition, args, kwargs)
        if op.is_view or (result := self._expand(op, definition, args, kwargs)) is NotImplemented:
            return NotImplemented
        # Unlike the operator, its decomposition may return a view of an argument, or other strides.
        results, structure = pytree.tree_flatten(result)
        likes = [None] * len(results)
        with suppress(RuntimeError):
            likes = pytree.tree_leaves(meta_result(op, *args, **kwargs))
        return structure.unflatten([_fresh(*pair) for pair in zip(results, likes, strict=True)])

    def _last_resort(self, op: Any, args: Any, kwargs: Any, reason: str) -> Any:
        """Run it now if its operands are known. If not, go on if possible, to find every such operator that matters."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        pure = not op._schema.is_mutable and not op.is_view
        if torch.Tag.nondeterministic_seeded in op.tags:
            reason = f"{op} draws random numbers. If that is dropout, call the module's eval()"
        elif pure and op.namespace == "aten" and (result := _run_on_host(op, leaves, structure)) is not NotImplemented:
            return result
        elif torch.Tag.data_dependent_output in op.tags:
            reason = BRANCHES_ON_VALUE
        elif torch.Tag.dynamic_output_shape in op.tags:
            reason = _depends_on_values(op)
        reason, wanted = self._explain(reason), None
        with suppress(RuntimeError):
            wanted = meta_result(op, *args, **kwargs)
        if not pure or not pytree.tree_all(torch.is_tensor, wanted):
            raise UnsupportedError(reason)
        operands = [value_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return pytree.tree_map(
            lambda like: TracedTensor.wrap(refusal(operands, tuple(like.shape), jax_dtype(like.dtype), reason), like),
            wanted,
        )

    def _explain(self, reason: str) -> str:
        within = (
            f", as part of {self._expanding[0]}" if self._expanding and str(self._expanding[0]) not in reason else ""
        )
        return reason + within + _place(traceback.walk_stack(None))


def _depends_on_values(op: Any) -> str:
    return f"The shape of the result of {op} depends on the values in a tensor"


def _fresh(result: Any, like: Any) -> Any:
    if not torch.is_tensor(result):
        return result
    if torch.is_tensor(like) and (like.shape, like.dtype) == (result.shape, result.dtype):
        return TracedTensor.wrap(value_of(result), like)
    return traced(value_of(result), result.dtype)


@delegates
def _run_on_host(op: Any, leaves: list[Any], structure: Any) -> Any:
    known = [on_host(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
    if any(leaf is None for leaf in known):
        return NotImplemented
    args, kwargs = structure.unflatten(known)
    result = op(*args, **kwargs)
    if pytree.tree_any_only(torch.Tensor, lambda x: x.layout != torch.strided or x.is_quantized or x.is_nested, result):
        return NotImplemented
    return pytree.tree_map_only(torch.Tensor, lambda x: TracedTensor.wrap(value_of(x), x), result)
