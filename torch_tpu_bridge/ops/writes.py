"""Operators that change a tensor, as the operator that returns the new value followed by a write."""

from functools import cache
from typing import Any

import jax
import torch

from ..errors import UnsupportedError
from .lowerings import aten
from .memory import Strided
from .tensor import OUTLIVES, TracedTensor, borrow, value_of

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
# These write one value, so it does not matter if the target's entries overlap.
_FILLS = {aten.fill_, aten.zero_}


def mutate(op: Any, args: Any, kwargs: Any) -> Any:
    """`NotImplemented` if the operator has no functional twin."""
    if op is aten.set_.source_Tensor:
        return rebind(args[0], borrow(args[1]))
    if op is aten.resize_.default:
        return _resize(*args)
    if op is aten.resize_as_.default:
        return _resize(args[0], args[1].shape)
    if (twin := _functional_twin(op)) is None:
        return NotImplemented
    if torch.Tag.inplace_view in op.tags:
        return rebind(args[0], twin(*args, **kwargs))
    positional = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    args = *args, *(argument.default_value for argument in positional[len(args) :])  # the twin may have no defaults
    outs = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    kwargs = {a.name: kwargs[a.name] for a in twin._schema.arguments if a.name in kwargs}
    typed = any(argument.name == "dtype" and argument.kwarg_only for argument in twin._schema.arguments)
    if typed and len(outs) == 1 and kwargs.get("dtype") is None:
        kwargs["dtype"] = outs[0].dtype
    targets = outs or [args[0]]
    for target, result in zip(jax.tree.leaves(targets), jax.tree.leaves(twin(*args, **kwargs)), strict=True):
        if outs and target.shape != result.shape:
            _resize(target, result.shape)
        _assign(op, target, result)
    return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)


def rebind(target: torch.Tensor, source: TracedTensor) -> torch.Tensor:
    if not isinstance(target, TracedTensor):
        raise UnsupportedError(OUTLIVES)
    target.become(source)
    return target


def _assign(op: Any, target: torch.Tensor, result: torch.Tensor) -> None:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"The result of {op} is {result.dtype}, which cannot be cast to {target.dtype}")
    if result.shape != target.shape:
        raise UnsupportedError(f"{op} would change a shape from {tuple(target.shape)} to {tuple(result.shape)}")
    if op.overloadpacket not in _FILLS and Strided.of(target).may_overlap():
        raise UnsupportedError(f"{op} writes to a tensor in which several entries share memory")
    borrow(target).write(value_of(result))


def _resize(target: torch.Tensor, size: Any) -> torch.Tensor:
    resized, source = target.new_empty(size), borrow(target)
    room = source.shared.layout.end - int(source.storage_offset())
    if resized.numel() <= room:
        return rebind(target, aten.as_strided(source, size, resized.stride()))
    if room > 0:
        resized.view(-1)[:room] = source.as_strided([room], [1])
    return rebind(target, borrow(resized))


@cache
def _functional_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and `add.out`: the overload that takes the same arguments and writes to none."""
    arguments = [argument for argument in op._schema.arguments if not argument.is_out]
    if any(argument.is_write for argument in arguments[1:]):
        return None
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    extra = _FACTORY_OPTIONS - {argument.name for argument in arguments}

    def signature(arguments: Any) -> list[str]:
        return [str(argument.type) for argument in arguments if argument.name not in extra]

    packets = (getattr(getattr(torch.ops, op.namespace), each, None) for each in (name, f"{name}_functional"))
    overloads = (getattr(packet, overload) for packet in packets if packet for overload in packet.overloads())
    pure = (x for x in overloads if not x._schema.is_mutable and torch._C._dispatch_has_kernel(x.name()))
    return next((twin for twin in pure if signature(twin._schema.arguments) == signature(arguments)), None)
