"""The call of a lowering: it promotes the operands as PyTorch would, and makes tensors or views of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import ArrayLike
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ..blame import is_raised_by_us
from ..compat import constant_value
from ..errors import UnsupportedError
from .lowerings import Args, Kwargs, Lowering, aten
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


def apply(op: OpOverload, lowering: Lowering, args: Args, kwargs: Kwargs) -> Any:
    """Run `lowering` in place of `op`, and give its results the shapes, strides and dtypes that PyTorch would."""
    expected, structure = pytree.tree_flatten(meta_result(op, *args, **kwargs))

    def compute(*args: Any, **kwargs: Any) -> list[Any]:
        precision = "default" if expected[0].dtype.itemsize < 4 else "highest"
        try:
            with jax.default_matmul_precision(precision):
                leaves = jax.tree.leaves(lowering(*args, **kwargs))
                outputs = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        except Exception as error:  # JAX and torchax refuse arguments in many ways
            if is_raised_by_us(error) and not isinstance(error, NotImplementedError):
                raise
            first_line = str(error).partition("\n")[0]
            raise LoweringError(f"{type(error).__name__}: {first_line}") from error
        shapes = [output.shape for output in outputs]
        if shapes != [like.shape for like in expected]:
            raise LoweringError(f"it gave shapes {shapes}, which are not PyTorch's")
        return outputs

    if not expected:
        return structure.unflatten(expected)
    if op.is_view and op is not aten.lift_fresh.default:
        plain = not {op, op.overloadpacket} & _BY_STRIDES
        return structure.unflatten(views(args[0], expected, lambda x: compute(x, *args[1:], **kwargs), plain))
    args, kwargs = _operands(op, args, kwargs, expected[0].dtype)
    pairs = zip(compute(*args, **kwargs), expected, strict=True)
    return structure.unflatten([TracedTensor.wrap(cast(array, jax_dtype(like.dtype)), like) for array, like in pairs])


def views(
    tensor: torch.Tensor,
    likes: list[torch.Tensor],
    lower: Callable[[Array], list[Array]],
    plain: bool,
    placed: bool = True,
) -> list[TracedTensor]:
    """The views of `tensor` whose values `lower` takes from its own, with the shapes and strides of `likes`.

    `plain` and `placed` are as in `View`.
    """
    source = borrow(tensor)
    parent = source.viewer
    arrays = lower(source.stored())

    def view(index: int) -> TracedTensor:
        viewer = View(lambda base: lower(parent.pick(base))[index], plain and parent.plain, placed and parent.placed)
        return TracedTensor.wrap(arrays[index], likes[index], source.shared, viewer)

    return [view(index) for index in range(len(likes))]


def as_strided(
    tensor: torch.Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> TracedTensor:
    """`aten.as_strided`. It looks at the storage, and so owes nothing to the view that it was called on."""
    source = borrow(tensor)
    like = meta_result(aten.as_strided.default, source, size, stride, storage_offset)
    memory = source.memory()
    part = Strided.of(like)
    dtype = jax_dtype(like.dtype)
    viewer = View(lambda base: memory.read(base, part, dtype), plain=False)
    return TracedTensor.wrap(viewer.pick(source.shared.array), like, source.shared, viewer)


def _array(tensor: torch.Tensor) -> Array:
    return jnp.asarray(value_of(tensor))


def _operands(op: OpOverload, args: Args, kwargs: Kwargs, result: torch.dtype) -> tuple[Args, Kwargs]:
    """The arguments with arrays for tensors. Those of pointwise operators and reductions are promoted to one type."""
    if torch.Tag.pointwise not in op.tags and op.overloadpacket not in _PROMOTING | _EXACT:
        return pytree.tree_map_only(torch.Tensor, _array, (args, kwargs))
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    names = [argument.name for argument in schema if _is_promoted(argument) and given.get(argument.name) is not None]
    operands = jax.tree.leaves([given[name] for name in names])
    common = result
    if result == torch.bool or (not result.is_complex and any(torch.is_tensor(x) and x.is_complex() for x in operands)):
        common = _result_type(operands[0], operands[-1])
    stored = jax_dtype(common)
    if op.overloadpacket is aten.mul and common == torch.int64 and stored.itemsize == 4:
        _refuse_large_factors(operands)
    if op.overloadpacket is aten.pow and common == torch.int64 and stored.itemsize == 4:
        _refuse_large_powers(operands)
    widen = common.is_floating_point and common.itemsize < 4 and result != torch.bool
    working = np.dtype("float32") if widen and op.overloadpacket not in _EXACT else stored

    def promote(x: torch.Tensor | complex) -> ArrayLike:
        if not isinstance(x, torch.Tensor):
            return _scalar(x, common, working)
        array = _array(x)
        if x.ndim:
            array = cast(array, stored)
        return cast(array, working)

    given |= {name: jax.tree.map(promote, given[name]) for name in names}
    values = pytree.tree_map_only(torch.Tensor, _array, given)
    return list(values.values())[: len(args)], {name: values[name] for name in kwargs}


def _is_promoted(argument: torch.Argument) -> bool:
    """Whether an argument in an operator's schema takes part in type promotion."""
    is_numeric = "Tensor" in str(argument.type) or "number" in str(argument.type)
    return is_numeric and argument.name not in ("condition", "mask")


def _refuse_large_factors(operands: list[torch.Tensor | complex]) -> None:
    for factor in operands:
        if isinstance(factor, int) and abs(factor) >= _HASHING_FACTOR:
            raise UnsupportedError(f"A product with {factor} may not fit in the 32 bits that hold an int64")


def _refuse_large_powers(operands: list[Any]) -> None:
    """Raise if a power of constants overflows 32 bits.

    A polynomial hash takes the powers of a constant, and counts on 64 bits for them.
    """
    base, exponent = (constant_value(value_of(x)) if torch.is_tensor(x) else x for x in operands)
    if base is None or exponent is None:
        return
    bits = np.log2(np.maximum(np.abs(np.asarray(base, float)), 1)) * np.asarray(exponent)
    if (bits >= 31).any():
        raise UnsupportedError("A power does not fit in the 32 bits that hold an int64")


def _result_type(*operands: Any) -> torch.dtype:
    """`torch.result_type`, asked of empty stand-ins. All that it reads is a dtype and whether there are axes."""
    stand_ins = (torch.empty([0] * min(x.ndim, 1), dtype=x.dtype) if torch.is_tensor(x) else x for x in operands)
    return torch.result_type(*stand_ins)


def _scalar(value: complex, dtype: torch.dtype, working: np.dtype) -> ArrayLike:
    """A Python number in the working type. An integer wraps around in a small type, as in PyTorch."""
    with np.errstate(all="ignore"):
        scalar = np.asarray(value).astype(working)[()]
    if dtype == torch.int64 and isinstance(value, int) and int(scalar) != value:
        raise UnsupportedError(f"The integer {value} does not fit in 32 bits")
    return scalar
