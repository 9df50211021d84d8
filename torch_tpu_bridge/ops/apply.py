"""Calls a lowering: promotes its operands as PyTorch would, and makes tensors or views of its results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.utils import _pytree as pytree

from ..blame import is_raised_by_us
from ..errors import UnsupportedError
from .lowerings import Lowering, aten
from .memory import Strided, cast
from .meta import meta_result
from .tensor import TracedTensor, View, borrow, jax_dtype, value_of

# Beside the pointwise operators, these work in the type of their result.
_PROMOTING = {aten.floor_divide, aten.sum, aten.prod, aten.mean, aten.cumsum, aten.cumprod, aten.logcumsumexp}
_PROMOTING |= {aten._softmax, aten._log_softmax, aten.avg_pool2d, aten.avg_pool3d, aten.__lshift__, aten.__rshift__}
# These only move or step bits, so 16-bit floats stay as they are.
_EXACT = {aten.cat, aten.stack, aten.clone, aten.nextafter}
# These repeat or reinterpret entries, so their transposes do not undo them.
_BY_STRIDES = {aten.expand, aten.unfold, aten.diagonal, aten.view.dtype, aten.view_as_real, aten.view_as_complex}
# Times a token's id, this would overflow 32 bits.
_HASHING_FACTOR = 2**19


class LoweringError(Exception):
    """The lowering cannot handle these arguments."""


def apply(op: Any, lowering: Lowering, args: Any, kwargs: Any) -> Any:
    wanted, results = pytree.tree_flatten(meta_result(op, *args, **kwargs))

    def compute(*args: Any, **kwargs: Any) -> list[Any]:
        try:
            with jax.default_matmul_precision("default" if wanted[0].dtype.itemsize < 4 else "highest"):
                outputs = [
                    x if hasattr(x, "dtype") else np.asarray(x) for x in jax.tree.leaves(lowering(*args, **kwargs))
                ]
        except Exception as error:  # JAX and torchax refuse arguments in many ways
            if is_raised_by_us(error) and not isinstance(error, NotImplementedError):
                raise
            raise LoweringError(f"{type(error).__name__}: {str(error).partition('\n')[0]}") from error
        if (got := [output.shape for output in outputs]) != [like.shape for like in wanted]:
            raise LoweringError(f"it gave shapes {got}, which are not PyTorch's")
        return outputs

    if not wanted:
        return results.unflatten(wanted)
    if op.is_view and op is not aten.lift_fresh.default:
        plain = not {op, op.overloadpacket} & _BY_STRIDES
        return results.unflatten(views(args[0], wanted, lambda x: compute(x, *args[1:], **kwargs), plain))
    args, kwargs = _operands(op, args, kwargs, wanted[0].dtype)
    pairs = zip(compute(*args, **kwargs), wanted, strict=True)
    return results.unflatten([TracedTensor.wrap(cast(array, jax_dtype(like.dtype)), like) for array, like in pairs])


def views(
    tensor: torch.Tensor, likes: list[Any], step: Callable[[Array], list[Array]], plain: bool, placed: bool = True
) -> list[TracedTensor]:
    source = borrow(tensor)
    parent, arrays = source.viewer, step(source.stored())

    def view(index: int) -> TracedTensor:
        viewer = View(lambda whole: step(parent.pick(whole))[index], plain and parent.plain, placed and parent.placed)
        return TracedTensor.wrap(arrays[index], likes[index], source.shared, viewer)

    return [view(index) for index in range(len(likes))]


def as_strided(tensor: torch.Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> TracedTensor:
    """It looks at the storage, and so owes nothing to the view that it was called on."""
    source = borrow(tensor)
    like = meta_result(aten.as_strided.default, source, size, stride, storage_offset)
    memory, part, dtype = source.memory(), Strided.of(like), jax_dtype(like.dtype)
    viewer = View(lambda whole: memory.read(whole, part, dtype), plain=False)
    return TracedTensor.wrap(viewer.pick(source.shared.array), like, source.shared, viewer)


def _array(tensor: torch.Tensor) -> Array:
    return jnp.asarray(value_of(tensor))


def _operands(op: Any, args: Any, kwargs: Any, result: torch.dtype) -> Any:
    if torch.Tag.pointwise not in op.tags and op.overloadpacket not in _PROMOTING | _EXACT:
        return pytree.tree_map_only(torch.Tensor, _array, (args, kwargs))
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if "Tensor" in str(a.type) or "number" in str(a.type)]
    names = [name for name in names if given.get(name) is not None and name not in ("condition", "mask")]
    operands = jax.tree.leaves([given[name] for name in names])
    common = result
    if result == torch.bool or (not result.is_complex and any(torch.is_tensor(x) and x.is_complex() for x in operands)):
        common = _result_type(operands[0], operands[-1])
    held = jax_dtype(common)
    if op.overloadpacket is aten.mul and common == torch.int64 and held.itemsize == 4:
        for factor in (x for x in operands if isinstance(x, int) and abs(x) >= _HASHING_FACTOR):
            raise UnsupportedError(f"A product with {factor} may not fit in the 32 bits that hold an int64")
    widen = common.is_floating_point and common.itemsize < 4 and result != torch.bool
    working = np.dtype("float32") if widen and op.overloadpacket not in _EXACT else held

    def promote(x: Any) -> Any:
        if not torch.is_tensor(x):
            return _scalar(x, common, working)
        return cast(cast(_array(x), held) if x.ndim else _array(x), working)

    given |= {name: jax.tree.map(promote, given[name]) for name in names}
    values = pytree.tree_map_only(torch.Tensor, _array, given)
    return list(values.values())[: len(args)], {name: values[name] for name in kwargs}


def _result_type(*operands: Any) -> torch.dtype:
    light = (torch.empty([0] * min(x.ndim, 1), dtype=x.dtype) if torch.is_tensor(x) else x for x in operands)
    return torch.result_type(*light)


def _scalar(value: Any, dtype: torch.dtype, working: np.dtype) -> Any:
    """An integer wraps around in a small type, as in PyTorch."""
    with np.errstate(all="ignore"):
        scalar = np.asarray(value).astype(working)[()]
    if dtype == torch.int64 and isinstance(value, int) and int(scalar) != value:
        raise UnsupportedError(f"The integer {value} does not fit in 32 bits")
    return scalar
