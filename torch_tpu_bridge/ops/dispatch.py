"""The dispatcher, which runs PyTorch code on JAX values, one ATen operator at a time.

PyTorch's own meta kernels say what shape, strides and dtype each result has, and its schemas say what aliases what.
So a lowering has only to get the values right.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import jax
import torch
from jax.tree_util import PyTreeDef
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..blame import delegates
from ..compat import keep_constants
from ..compiler.primitives import refusal
from ..errors import UnsupportedError
from .apply import LoweringError, apply
from .jax_calls import jax_calls
from .location import current_location, has_location, located_error, with_location
from .lowerings import Args, Kwargs, Lowering, aten, own_lowering, torchax_lowering
from .meta import meta_result
from .python_calls import python_calls
from .random import DRAWS
from .rewrites import rewrite
from .selection import Selection, select, with_selections
from .tensor import BRANCHES_ON_VALUE, UNTRACKED, TracedTensor, jax_dtype, on_host, traced, value_of
from .writes import mutate

__all__ = ["is_tracing", "traced", "tracing", "value_of"]

_KEYS: Any = torch._C.DispatchKey
# Their kernels for all back ends only call other operators.
_GENERIC = {aten._trilinear, aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter, aten.as_strided_scatter}
_GENERIC |= {aten._convolution, aten.conj_physical}


@contextmanager
def tracing(autograd: bool = False) -> Iterator[None]:
    """Within this, every tensor operation adds to the current JAX trace. Errors say where the model was."""
    keep_constants()
    try:
        with (
            jax_calls(),
            nullcontext() if autograd else _below_autograd(),
            python_calls(),
            _TracingMode(autograd) as mode,
        ):
            yield
        if mode.refused:  # the model caught it, and went a way that eager PyTorch would not have gone
            raise mode.refused
    except UnsupportedError as error:
        if has_location(error):
            raise
        raise with_location(error) from error


@contextmanager
def _below_autograd() -> Iterator[None]:
    """Dispatch below autograd, where composite operators such as `linear` arrive whole."""
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


@contextmanager
def refusing_at_once() -> Iterator[None]:
    """Within this, an operator with no lowering raises and leaves nothing in the trace. The caller may catch that."""
    mode = next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _TracingMode))
    earlier = mode.refused
    mode.defers_refusals = False
    try:
        yield
    except UnsupportedError:
        mode.refused = earlier
        raise
    finally:
        mode.defers_refusals = True


def is_tracing() -> bool:
    return any(isinstance(mode, _TracingMode) for mode in _get_current_dispatch_mode_stack())


class _TracingMode(TorchDispatchMode):
    """The dispatch mode that turns each ATen operator into JAX.

    `_run` tries the ways to do so in order. Each returns `NotImplemented` to leave the operator to the next.
    """

    def __init__(self, autograd: bool) -> None:
        super().__init__()
        self.defers_refusals = True
        self._autograd = autograd
        self._expanding: list[OpOverload] = []  # the operators whose definitions are being run, outermost first
        self._depth = 0
        self.refused: UnsupportedError | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._depth += 1
        try:
            return self._run(op, types, args, kwargs or {})
        except UnsupportedError as error:
            if self._depth == 1:
                self.refused = error
            raise
        finally:
            self._depth -= 1

    def _run(self, op: OpOverload, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if self._autograd and self._depth == 1 and _has_untracked_source(op, args):
            raise UnsupportedError(UNTRACKED)
        if Selection in types:
            with self:
                return with_selections(op, args, kwargs)
        attempts = self._by_rewrite, self._by_lowering, self._by_composite, self._by_torchax, self._by_decomposition
        for attempt in attempts:
            result = attempt(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._fallback(op, args, kwargs, f"The operator {op} has no JAX lowering", missing=(str(op),))

    @delegates
    def _expand(self, op: OpOverload, definition: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Trace a definition of `op` in terms of other operators."""
        self._expanding.append(op)
        try:
            with self:
                return definition(*args, **kwargs)
        finally:
            self._expanding.pop()

    def _by_rewrite(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Our own definition by other operators. For one that mutates, that is its functional variant and a write."""
        if definition := rewrite(op):
            return self._expand(op, definition, args, kwargs)
        if op._schema.is_mutable:
            with self:
                return mutate(op, args, kwargs)
        return NotImplemented

    def _by_lowering(
        self, op: OpOverload, args: Args, kwargs: Kwargs, find: Callable[[OpOverload], Lowering | None] = own_lowering
    ) -> Any:
        """A JAX function that computes the operator."""
        lowering = None if op._schema.is_mutable else find(op)
        if lowering is None:
            return NotImplemented
        if op is aten.index.Tensor and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]):
            reason = self._explain(_depends_on_values(op))
            if len(args[1]) > 1:
                raise located_error(reason)
            with self:
                return select(args[0], args[1][0], reason)
        try:
            return apply(op, lowering, args, kwargs)
        except (LoweringError, NotImplementedError) as error:
            if isinstance(error, UnsupportedError):
                raise
            return self._fallback(op, args, kwargs, f"The operator {op} cannot be lowered here ({error})")

    def _by_torchax(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return self._by_lowering(op, args, kwargs, torchax_lowering)

    def _by_composite(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """PyTorch's composite C++ kernel. It is the one that eager PyTorch runs, down to which results are aliases."""
        name = op.name()
        if not torch._C._dispatch_has_kernel(name):
            return NotImplemented
        keys = [_KEYS.CompositeImplicitAutograd]
        if op.overloadpacket in _GENERIC or torch.Tag.view_copy in op.tags or "::_foreach" in name:
            keys += [_KEYS.CompositeExplicitAutogradNonFunctional, _KEYS.CompositeExplicitAutograd]
        for key in keys:
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
                return self._expand(op, partial(op._op_dk, key), args, kwargs)
        return NotImplemented

    def _by_decomposition(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """PyTorch's Python decomposition. It may end in prims, which are defined by operators again, so it may loop."""
        definition = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        definition = definition or op.py_kernels.get(_KEYS.CompositeImplicitAutograd)
        if not definition or self._expanding.count(op) > 1 or torch.Tag.nondeterministic_seeded in op.tags:
            return NotImplemented
        if op.namespace == "prims" or op._schema.is_mutable:
            return self._expand(op, definition, args, kwargs)
        if op.is_view:
            return NotImplemented
        result = self._expand(op, definition, args, kwargs)
        if result is NotImplemented:
            return NotImplemented
        # Unlike the operator, its decomposition may return a view of an argument, or other strides.
        results, structure = pytree.tree_flatten(result)
        likes = [None] * len(results)
        with suppress(RuntimeError):
            likes = pytree.tree_leaves(meta_result(op, *args, **kwargs))
        return structure.unflatten([_fresh(*pair) for pair in zip(results, likes, strict=True)])

    def _fallback(self, op: OpOverload, args: Args, kwargs: Kwargs, reason: str, missing: tuple[str, ...] = ()) -> Any:
        """Handle an operator that nothing lowers. Run it on the host if its operands are constants.

        If not, leave a refusal in the trace and go on if possible, to find every such operator that matters.
        """
        leaves, structure = jax.tree.flatten((args, kwargs))
        pure = not op._schema.is_mutable and not op.is_view
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if pure and not is_random and op.namespace == "aten":
            result = _run_on_host(op, leaves, structure)
            if result is not NotImplemented:
                return result
        if obstacle := _obstacle(op):
            reason = obstacle
            missing = ()
        reason = self._explain(reason)
        expected = None
        with suppress(RuntimeError):
            expected = meta_result(op, *args, **kwargs)
        if not pure or not self.defers_refusals or not pytree.tree_all(torch.is_tensor, expected):
            error = located_error(reason)
            error.missing_operators = missing
            raise error
        operands = [value_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

        def refused_result(like: torch.Tensor) -> TracedTensor:
            return TracedTensor.wrap(refusal(operands, tuple(like.shape), jax_dtype(like.dtype), reason, missing), like)

        return pytree.tree_map(refused_result, expected)

    def _explain(self, reason: str) -> str:
        """Add the operator that the model itself called, if it is another, and where the model is."""
        if self._expanding and str(self._expanding[0]) not in reason:
            reason += f", as part of {self._expanding[0]}"
        return reason + current_location()


def _has_untracked_source(op: OpOverload, args: Args) -> bool:
    """Whether autograd is following a real tensor, which a trace takes for a constant."""
    if op is aten.detach.default or not torch.is_grad_enabled():
        return False
    return any(
        torch.is_tensor(x) and not isinstance(x, TracedTensor) and x.requires_grad for x in jax.tree.leaves(args)
    )


def _obstacle(op: OpOverload) -> str | None:
    """Why no lowering could serve for this operator, if none could."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        return f"{op} {DRAWS}. If that is dropout, call the module's eval()"
    if torch.Tag.data_dependent_output in op.tags:
        return BRANCHES_ON_VALUE
    return _depends_on_values(op) if torch.Tag.dynamic_output_shape in op.tags else None


def _depends_on_values(op: OpOverload) -> str:
    return f"The shape of the result of {op} depends on the values in a tensor"


def _fresh(result: Any, like: Any) -> Any:
    """A tensor with the value of `result` and a storage of its own, laid out as `like` if that fits."""
    if not torch.is_tensor(result):
        return result
    if torch.is_tensor(like) and (like.shape, like.dtype) == (result.shape, result.dtype):
        return TracedTensor.wrap(value_of(result), like)
    return traced(value_of(result), result.dtype)


@delegates
def _run_on_host(op: OpOverload, leaves: list[Any], structure: PyTreeDef) -> Any:
    """Constant folding by eager PyTorch. `NotImplemented` unless operands are constants and results are dense."""
    known = [on_host(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
    if any(leaf is None for leaf in known):
        return NotImplemented
    args, kwargs = structure.unflatten(known)
    result = op(*args, **kwargs)
    if pytree.tree_any_only(torch.Tensor, lambda x: x.layout != torch.strided or x.is_quantized or x.is_nested, result):
        return NotImplemented
    return pytree.tree_map_only(torch.Tensor, lambda x: TracedTensor.wrap(value_of(x), x), result)
