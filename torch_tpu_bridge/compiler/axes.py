"""Which axes of a primitive's operands and results go together, written as the subscripts of an einsum.

A label that an operand shares with the results means that entry `i` of the results depends on entry `i` of the
operand alone. Such an axis can be cut among devices or made any length. `None` promises nothing, and is what an
unknown primitive gets.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..kernels.arrays import precision_for
from ..kernels.grouped_matmul import grouped_matmul
from ..kernels.quantized import Quantized, widened
from .ir import Node

type Labels = Sequence[Hashable]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy
    cos cosh div empty eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul ne neg not or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
""".split()  # noqa: SIM905
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}
# These work along the axes that the named parameter gives, and leave the rest alone.
_ALONG = {"concatenate": "dimension", "rev": "dimensions", "sort": "dimension", "split": "axis", "top_k": "axis"}
_ALONG |= dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis")


@dataclass(frozen=True)
class Subscripts:
    """The results of parts of a `summed` axis add up to the result of the whole."""

    operands: Sequence[Labels]
    result: Labels
    summed: Labels = ()


def is_lookup(node: Node) -> bool:
    """Whether `node` takes whole rows of a table, as an embedding does."""
    if node.name != "gather" or node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return False
    numbers, row = node.params["dimension_numbers"], (1, *node.inputs[0].shape[1:])
    return numbers.start_index_map == numbers.collapsed_slice_dims == (0,) and node.params["slice_sizes"] == row


def subscripts(node: Node) -> Subscripts:
    """A reshape, which merges and splits axes, has no subscripts: each pass reasons about it apart."""
    name, params = node.name, node.params
    shapes, out = [value.shape for value in node.inputs], node.outputs[0].shape

    def sparing(axes: Any) -> Subscripts:
        labels = [None if axis in axes else axis for axis in range(len(out))]
        return Subscripts([labels if len(shape) == len(out) else [None] * len(shape) for shape in shapes], labels)

    def spread(shape: tuple[int, ...], axes: Sequence[int]) -> Labels:
        return [axis if size == out[axis] else None for size, axis in zip(shape, axes, strict=False)]

    if name in _ELEMENTWISE:
        return Subscripts([spread(shape, range(len(out))) for shape in shapes], range(len(out)))
    if name in _ALONG:
        axes = params[_ALONG[name]]
        return sparing([axes] if isinstance(axes, int) else axes)
    if name in _REDUCTIONS or name == "squeeze":
        gone, axes = params["dimensions" if name == "squeeze" else "axes"], range(len(shapes[0]))
        return Subscripts([axes], [axis for axis in axes if axis not in gone], gone if name == "reduce_sum" else ())
    match name:
        case "broadcast_in_dim":
            return Subscripts([spread(shapes[0], params["broadcast_dimensions"])], range(len(out)))
        case "transpose":
            return Subscripts([range(len(out))], params["permutation"])
        case "stack":
            labels = [axis for axis in range(len(out)) if axis != params["axis"]]
            return Subscripts([labels] * len(shapes), [axis if axis in labels else None for axis in range(len(out))])
        case "slice" | "dynamic_slice" | "dynamic_update_slice" | "tile":
            other = shapes[1] if name == "dynamic_update_slice" else out
            return sparing([axis for axis, size in enumerate(shapes[0]) if size != other[axis]])
        case "pad":
            return sparing([axis for axis, widths in enumerate(params["padding_config"]) if any(widths)])
        case "iota":
            return sparing([params["dimension"]])
        case "dot_general":
            return _product(params["dimension_numbers"], shapes)
        case "gather":
            return _gather(node)
        case "grouped_matmul":
            weight = (None, "in", "out") if params["transposed"] else (None, "out", "in")
            operands = [("token", "choice", "in"), weight, *[("token", "choice")] * (len(shapes) - 2)]
            return Subscripts(operands, ("token", "out") if len(out) == 2 else ("token", "choice", "out"), ["in"])
        case name if name.startswith("scatter"):
            return _scatter(params["dimension_numbers"], shapes)
        case "attention":
            return Subscripts([("token", None, None)] * 3 + [(None,)] * (len(shapes) - 3), ("token", None, None))
    return Subscripts([[None] * len(shape) for shape in shapes], [None] * len(out))


def _product(numbers: Any, shapes: Sequence[tuple[int, ...]]) -> Subscripts:
    contracted, batched = numbers
    operands: list[list[Hashable]] = [[(side, axis) for axis in range(len(shape))] for side, shape in enumerate(shapes)]
    for pairs in numbers:
        for left, right in zip(*pairs, strict=True):
            operands[1][right] = operands[0][left]
    batch, summed = ([operands[0][axis] for axis in pairs[0]] for pairs in (batched, contracted))
    return Subscripts(operands, batch + [x for x in operands[0] + operands[1] if x not in batch + summed], summed)


def _gather(node: Node) -> Subscripts:
    table, numbers, rank = node.inputs[0].shape, node.params["dimension_numbers"], len(node.outputs[0].shape)
    indices: list[Hashable] = [*(axis for axis in range(rank) if axis not in numbers.offset_dims), None]
    operand: list[Hashable] = [None] * len(table)
    for axis, paired in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        operand[axis] = indices[paired]
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    for axis, kept in zip([axis for axis in range(len(table)) if axis not in gone], numbers.offset_dims, strict=True):
        if node.params["slice_sizes"][axis] == table[axis] and axis not in numbers.start_index_map:
            operand[axis] = kept
    result = [axis if axis in operand + indices else None for axis in range(rank)]
    if is_lookup(node):
        return Subscripts([["row", *operand[1:]], indices], result, ["row"])
    return Subscripts([operand, indices], result)


def _scatter(numbers: Any, shapes: Sequence[tuple[int, ...]]) -> Subscripts:
    operand, indices, updates = ([None] * len(shape) for shape in shapes)
    rows = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for axis, paired in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        operand[axis] = indices[paired] = updates[rows[paired]] = axis
    return Subscripts([operand, indices, updates], operand)


def rebind(node: Node, operands: Sequence[Any], shape: tuple[int, ...], **options: Any) -> list[Any]:
    """Apply `node` to operands whose labelled axes have changed in length, for a result of the given shape."""
    params = node.params | options
    if rank := params.pop("low_rank", None):
        return [_adapted(replace(node, params=params), operands, shape, rank)]

    def resized(sizes: Sequence[int]) -> tuple[int, ...]:
        triples = zip(sizes, node.inputs[0].shape, operands[0].shape, strict=True)
        return tuple(new if size == old else size for size, old, new in triples)

    match node.name:
        case "grouped_matmul":
            return [grouped_matmul(*operands, **params)]
        case "reshape":
            params["new_sizes"] = shape
        case "broadcast_in_dim" | "empty" | "iota":
            params["shape"] = shape
        case "dynamic_slice" | "gather":
            params["slice_sizes"] = resized(params["slice_sizes"])
        case "slice":
            params["limit_indices"] = resized(params["limit_indices"])
    return bind(node, operands, params)


def _adapted(node: Node, operands: Sequence[Any], shape: tuple[int, ...], rank: int) -> Any:
    """A product or a lookup, plus that of each token's adapter. The factors hold all adapters side by side."""
    *own, down, up, adapters = operands
    (plain,) = rebind(node, own, shape)
    (narrow,) = rebind(node, [down, own[1]] if node.name == "gather" else [own[0], down], (*shape[:-1], len(up)))
    others = [axis for axis in range(len(shape) - 1) if axis != node.outputs[0].token_axis]
    chosen = jnp.expand_dims(adapters[:, None] == jnp.arange(len(up)) // rank + 1, others)
    change = jnp.matmul(jnp.where(chosen, narrow, 0).astype(up.dtype), up, precision=precision_for(up.dtype))
    return plain + change.astype(plain.dtype)


def bind(node: Node, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    if node.name == "dot_general" and isinstance(matrix := operands[1], Quantized):
        (left, right), batch = params["dimension_numbers"]
        if len(matrix.shape) == 2 and not batch[0] and tuple(right) == (int(matrix.transposed),):
            return [matrix.multiply(jnp.moveaxis(widened(operands[0]), left[0], -1)).astype(node.outputs[0].dtype)]
    results = node.primitive.bind(*map(widened, operands), **node.primitive.get_bind_params(params))
    return results if node.primitive.multiple_results else [results]
