"""Runs PyTorch code on JAX values, one ATen operator at a time.

PyTorch's own meta kernels say what shape, strides and dtype each result has, and its schemas say what aliases what.
So a lowering has only to get the values right.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..errors import UnsupportedError
from ..graph.primitives import refusal
from .lowerings import Lowering, aten, own_lowering, torchax_lowering
from .tensor import Storage, TracedTensor, jax_dtype, to_numpy


@contextmanager
def tracing() -> Iterator[None]:
    """Within this, every tensor operation adds to the current JAX trace. Errors say where the model was."""
    try:
        # Below autograd, composite operators such as `linear` arrive whole.
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView(), _Mode():
            yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}{_place(reversed(list(traceback.walk_tb(error.__traceback__))))}") from error


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost module, and the innermost line that is neither PyTorch's nor ours."""
    frames = list(frames)
    modules = (type(x).__name__ for frame, _ in frames if isinstance(x := frame.f_locals.get("self"), torch.nn.Module))
    lines = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "torch_tpu_bridge", "contextlib")
    )
    return f" (in {next(modules, 'a function')}, {next(lines, 'PyTorch')})"


def value_of(tensor: torch.Tensor) -> Any:
    """A real tensor, which the model made before the trace began, is a constant."""
    if isinstance(tensor, TracedTensor):
        return tensor.read()
    with _disable_current_modes():
        return to_numpy(tensor)


def traced(array: Array, dtype: torch.dtype) -> TracedTensor:
    with _disable_current_modes():
        return TracedTensor.wrap(array, torch.empty(array.shape, dtype=dtype, device="meta"))


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.detach_.default:
            return args[0]
        if lowering := own_lowering(op):
            return _apply(op, lowering, args, kwargs)
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op is aten._local_scalar_dense.default:
            return (args[0].known() if isinstance(args[0], TracedTensor) else value_of(args[0])).item()
        if torch.Tag.data_dependent_output in op.tags:
            raise UnsupportedError("Python code depends on the value of a tensor, which a compiled program cannot do")
        if twin := _functional_twin(op):
            with self:
                return _assign(args[0], twin(*args, **kwargs))
        if torch.Tag.nondeterministic_seeded in op.tags:
            return _refuse(op, args, kwargs, f"{op} draws random numbers. If that is dropout, call the module's eval()")
        if not op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            if lowering := torchax_lowering(op):
                return _apply(op, lowering, args, kwargs)
            if op in decomposition_table and not op.is_view:
                with self:
                    return _decompose(op, args, kwargs)
        return _refuse(op, args, kwargs, f"The operator {op} has no JAX lowering")


def _refuse(op: Any, args: Any, kwargs: Any, reason: str) -> Any:
    """Let the trace go on if the results' shapes are known, so that it ends with every such operator that matters."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    try:
        wanted = _meta_result(op, structure, *map(_spec, leaves))
    except (NotImplementedError, RuntimeError):
        wanted = None
    if op._schema.is_mutable or op.is_view or not pytree.tree_all(torch.is_tensor, wanted):
        raise UnsupportedError(reason)
    reason += _place(traceback.walk_stack(None))
    operands = [value_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return pytree.tree_map(
        lambda like: TracedTensor.wrap(refusal(operands, tuple(like.shape), jax_dtype(like.dtype), reason), like),
        wanted,
    )


def _decompose(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return decomposition_table[op](*args, **kwargs)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}, and {op} needs it") from error


@cache
def _functional_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`: the overload that takes the same arguments and writes to none."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags or not hasattr(aten, name):
        return None

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet = getattr(aten, name)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((twin for twin in overloads if not twin._schema.is_mutable and signature(twin) == signature(op)), None)


def _assign(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not isinstance(target, TracedTensor) or target.shared.borrowed:
        raise UnsupportedError("The model writes to a tensor that outlives the call, and such state would be lost")
    target.write(jnp.broadcast_to(value_of(source), target.shape).astype(jax_dtype(target.dtype)))
    return target


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _spec(x: Any) -> Any:
    return _Spec(tuple(x.shape), x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x


@lru_cache(maxsize=4096, typed=True)
def _meta_result(op: Any, structure: Any, *leaves: Any) -> Any:
    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, _Spec):
            return torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf

    args, kwargs = structure.unflatten([on_meta(leaf) for leaf in leaves])
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = "meta"
    try:
        return op(*args, **dict(kwargs))
    except (NotImplementedError, RuntimeError) as error:
        if torch.Tag.dynamic_output_shape in op.tags:
            raise UnsupportedError(f"The shape of the result of {op} depends on the values in a tensor") from error
        raise


def _promoted(array: Any, result: np.dtype) -> Any:
    """As PyTorch does: in the result's type, with 16-bit floats widened until the end of the operator."""
    if np.dtype(bool) in (array.dtype, result) or jnp.iscomplexobj(array):
        return array
    return array.astype(jnp.promote_types(result, jnp.float32) if jnp.issubdtype(result, jnp.floating) else result)


def _apply(op: Any, lowering: Lowering, args: Any, kwargs: Any) -> Any:
    leaves, structure = jax.tree.flatten((args, kwargs))
    at = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    wanted, results = pytree.tree_flatten(_meta_result(op, structure, *map(_spec, leaves)))
    if not any(isinstance(like, torch.Tensor) for like in wanted):
        return results.unflatten(wanted)

    def compute(*arrays: Any) -> list[Any]:
        values = list(leaves)
        for i, array in zip(at, arrays, strict=True):
            values[i] = _promoted(array, jax_dtype(wanted[0].dtype)) if torch.Tag.pointwise in op.tags else array
        args, kwargs = jax.tree.unflatten(structure, values)
        with jax.default_matmul_precision("highest" if wanted[0].dtype == torch.float32 else "default"):
            outputs = [x if hasattr(x, "dtype") else np.asarray(x) for x in jax.tree.leaves(lowering(*args, **kwargs))]
        if (got := [output.shape for output in outputs]) != [like.shape for like in wanted]:
            raise UnsupportedError(f"The lowering of {op} gave shapes {got}, which are not PyTorch's")
        return outputs

    outputs = compute(*(value_of(leaves[i]) for i in at))
    source = args[0] if op.is_view and op is not aten.lift_fresh.default else None
    if source is not None and not isinstance(source, TracedTensor):
        source = TracedTensor.wrap(array := value_of(source), source, Storage(array, borrowed=True))

    def wrap(index: int) -> TracedTensor:
        like = wanted[index]
        output = outputs[index].astype(jax_dtype(like.dtype))
        if source is None:
            return TracedTensor.wrap(output, like)
        parent: Callable[[Array], Array] = source.viewer or (lambda whole: whole)
        return TracedTensor.wrap(output, like, source.shared, lambda whole: compute(parent(whole))[index])

    return results.unflatten([wrap(index) for index in range(len(wanted))])
