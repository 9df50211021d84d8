"""The `Subscripts` of each primitive: which axes of its operands and results go together."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

from jax import lax

from .ir import Labels, Node, Subscripts
from .primitives.record import record_of

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy
    cos cosh div empty eq erf erf_inv erfc exp exp2 expm1 floor ge gradient gt imag integer_pow is_finite le lgamma log
    log1p logistic lt max min mul ne neg not or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
""".split()  # noqa: SIM905
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}
# These work along the axes that the named parameter gives, and leave the rest alone.
_ALONG = {"concatenate": "dimension", "rev": "dimensions", "sort": "dimension", "split": "axis", "top_k": "axis"}
_ALONG |= dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis")


def is_lookup(node: Node) -> bool:
    """Whether `node` takes whole rows of a table, as an embedding does."""
    if node.name != "gather" or node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return False
    numbers = node.params["dimension_numbers"]
    row = (1, *node.inputs[0].shape[1:])
    return numbers.start_index_map == numbers.collapsed_slice_dims == (0,) and node.params["slice_sizes"] == row


def subscripts(node: Node) -> Subscripts:
    """The node's axes. An unknown primitive promises nothing, and nor does a reshape: passes reason about it apart."""
    if record := record_of(node):
        return record.subscripts(node)
    name = node.name
    params = node.params
    shapes = [value.shape for value in node.inputs]
    out = node.outputs[0].shape

    def sparing(axes: Collection[int]) -> Subscripts:
        """For a primitive that works along `axes`, and is elementwise in the rest."""
        labels = [None if axis in axes else axis for axis in range(len(out))]
        return Subscripts([labels if len(shape) == len(out) else [None] * len(shape) for shape in shapes], labels)

    def broadcast(shape: tuple[int, ...], axes: Sequence[int]) -> Labels:
        return [axis if size == out[axis] else None for size, axis in zip(shape, axes, strict=False)]

    if name in _ELEMENTWISE:
        return Subscripts([broadcast(shape, range(len(out))) for shape in shapes], range(len(out)))
    if name in _ALONG:
        axes = params[_ALONG[name]]
        return sparing([axes] if isinstance(axes, int) else axes)
    if name in _REDUCTIONS or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        axes = range(len(shapes[0]))
        return Subscripts([axes], [axis for axis in axes if axis not in gone], gone if name == "reduce_sum" else ())
    match name:
        case "broadcast_in_dim":
            return Subscripts([broadcast(shapes[0], params["broadcast_dimensions"])], range(len(out)))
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
            return _matmul(params["dimension_numbers"], shapes)
        case "gather":
            return _gather(node)
        case name if name.startswith("scatter"):
            return _scatter(params["dimension_numbers"], shapes)
    return Subscripts([[None] * len(shape) for shape in shapes], [None] * len(out))


def _matmul(numbers: Any, shapes: Sequence[tuple[int, ...]]) -> Subscripts:
    contracted, batched = numbers
    operands: list[list[Hashable]] = [[(side, axis) for axis in range(len(shape))] for side, shape in enumerate(shapes)]
    for pairs in numbers:
        for left, right in zip(*pairs, strict=True):
            operands[1][right] = operands[0][left]
    batch, summed = ([operands[0][axis] for axis in pairs[0]] for pairs in (batched, contracted))
    return Subscripts(operands, batch + [x for x in operands[0] + operands[1] if x not in batch + summed], summed)


def _gather(node: Node) -> Subscripts:
    table = node.inputs[0].shape
    numbers = node.params["dimension_numbers"]
    rank = len(node.outputs[0].shape)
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
