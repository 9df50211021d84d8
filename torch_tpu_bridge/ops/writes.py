"""Functionalization: an in-place or `out=` operator runs as its functional variant, followed by a write."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import torch
from torch._ops import OpOverload

from ..errors import UnsupportedError
from .lowerings import Args, Kwargs, aten
from .memory import Strided
from .tensor import OUTLIVES, TracedTensor, borrow, value_of

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
# These write one value, so it does not matter if the target's entries overlap.
_FILLS = {aten.fill_, aten.zero_}


def mutate(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator that writes to its arguments. `NotImplemented` if it has no functional variant."""
    if op is aten.set_.source_Tensor:
        return rebind(args[0], borrow(args[1]))
    if op is aten.resize_.default:
        return _resize(*args)
    if op is aten.resize_as_.default:
        return _resize(args[0], args[1].shape)
    functional = _functional_variant(op)
    if functional is None:
        return NotImplemented
    if torch.Tag.inplace_view in op.tags:
        return rebind(args[0], functional(*args, **kwargs))
    positional = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    defaults = [argument.default_value for argument in positional[len(args) :]]  # the functional one may have none
    args = *args, *defaults
    outs = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    kwargs = {a.name: kwargs[a.name] for a in functional._schema.arguments if a.name in kwargs}
    takes_dtype = any(argument.name == "dtype" and argument.kwarg_only for argument in functional._schema.arguments)
    if takes_dtype and len(outs) == 1 and kwargs.get("dtype") is None:
        kwargs["dtype"] = outs[0].dtype
    targets = outs or [args[0]]
    results = functional(*args, **kwargs)
    for target, result in zip(jax.tree.leaves(targets), jax.tree.leaves(results), strict=True):
        if outs and target.shape != result.shape:
            _resize(target, result.shape)
        _assign(op, target, result)
    if not op._schema.returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def rebind(target: torch.Tensor, source: TracedTensor) -> torch.Tensor:
    """Give `target` the shape and storage of `source`, as `target.data = source` does."""
    if not isinstance(target, TracedTensor):
        raise UnsupportedError(OUTLIVES)
    target.become(source)
    return target


def _assign(op: OpOverload, target: torch.Tensor, result: torch.Tensor) -> None:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"The result of {op} is {result.dtype}, which cannot be cast to {target.dtype}")
    if result.shape != target.shape:
        raise UnsupportedError(f"{op} would change a shape from {tuple(target.shape)} to {tuple(result.shape)}")
    if op.overloadpacket not in _FILLS and Strided.of(target).may_overlap():
        raise UnsupportedError(f"{op} writes to a tensor in which several entries share memory")
    borrow(target).write(value_of(result))


def _resize(target: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """`resize_`. The storage is kept if it is large enough, and otherwise copied to the start of a new one."""
    resized = target.new_empty(size)
    source = borrow(target)
    capacity = source.shared.layout.end - int(source.storage_offset())
    if resized.numel() <= capacity:
        return rebind(target, aten.as_strided(source, size, resized.stride()))
    if capacity > 0:
        resized.view(-1)[:capacity] = source.as_strided([capacity], [1])
    return rebind(target, borrow(resized))


@cache
def _functional_variant(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor` and `add.out`: the overload that takes the same arguments and writes to none."""
    arguments = [argument for argument in op._schema.arguments if not argument.is_out]
    if any(argument.is_write for argument in arguments[1:]):
        return None
    name = _functional_name(op.overloadpacket.__name__)
    ignored = _FACTORY_OPTIONS - {argument.name for argument in arguments}

    def signature(arguments: list[torch.Argument]) -> list[str]:
        return [str(argument.type) for argument in arguments if argument.name not in ignored]

    namespace = getattr(torch.ops, op.namespace)
    for packet_name in name, f"{name}_functional":
        packet = getattr(namespace, packet_name, None)
        for overload in packet.overloads() if packet else ():
            candidate = getattr(packet, overload)
            is_functional = not candidate._schema.is_mutable and torch._C._dispatch_has_kernel(candidate.name())
            if is_functional and signature(candidate._schema.arguments) == signature(arguments):
                return candidate
    return None


def _functional_name(name: str) -> str:
    """`add` for `add_`, and `__and__` for `__iand__`."""
    if name.startswith("__i"):
        return f"__{name[3:]}"
    return name if name.endswith("__") else name.removesuffix("_")
