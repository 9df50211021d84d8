"""Runs a node whose shapes vary from run to run, in arrays of one fixed size.

An axis that varies has its size at a capacity, and its first entries are the live ones. What lies past them is padding
of any value, which each primitive that works along such an axis keeps out of its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ..kernels.quantized import widened
from .affine import Slot, at, varies
from .axes import is_lookup
from .ir import Node
from .matmuls import is_matmul
from .primitives.record import Context, record_of
from .reshapes import regrouped

_NEUTRAL = {"sum": 0, "prod": 1, "or": 0, "xor": 0}
# These give an axis a size of their own making, which need not be the capacity that was chosen for it.
_NEW_SIZES = "concatenate", "conv_general_dilated", "reduce_window_", "top_k"


def growing_axes(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if varies(size)]


def run_at_capacity(node: Node, operands: list[Any], context: Context, bind: Callable[..., list[Any]]) -> list[Any]:
    """The results of a node that has a `dynamic` form. `bind` applies a node to operands, with given parameters."""
    assert node.dynamic
    form = node.dynamic
    name = node.name
    length = context.length
    capacity = context.capacity
    params = at(form.params, capacity)
    shape = tuple(at(form.result, capacity))
    live = at(form.operands, length)
    # An affine program is also run at lengths too short to trace, where an index past the live entries is no fault.
    is_as_traced = bool(operands) and any(isinstance(size, Slot) for size in form.operands[0])
    if not (is_matmul(node) or is_lookup(node)):
        operands = list(map(widened, operands))

    def filled(side: int, axes: Sequence[int], value: Any) -> Array:
        """The operand with `value` in place of its padding along `axes`."""
        x = operands[side]
        for axis in set(axes) & set(growing_axes(form.operands[side])):
            x = jnp.where(lax.broadcasted_iota("int32", x.shape, axis) < live[side][axis], x, jnp.array(value, x.dtype))
        return x

    match name:
        case "concatenate" if varies([sizes[params["dimension"]] for sizes in form.operands[:-1]]):
            axis = params["dimension"]
            out = jnp.concatenate(operands, axis)
            offset = 0
            for part, before in zip(operands[1:], live, strict=False):
                offset += before[axis]
                out = lax.dynamic_update_slice_in_dim(out, part, offset, axis)
            return [_resized(out, shape)]
        case "slice":
            x = jnp.asarray(operands[0])
            starts = list(at(form.params["start_indices"], length))
            steps = params["strides"] or [1] * x.ndim
            for axis in growing_axes(form.params["start_indices"]):
                x = _window(x, starts[axis], (shape[axis] - 1) * steps[axis] + 1, axis)
                starts[axis] = 0
            limits = np.minimum(np.multiply(shape, steps) + starts, x.shape).tolist()
            return [_resized(lax.slice(x, starts, limits, params["strides"]), shape)]
        case "pad":
            value = operands[1]
            x = filled(0, range(len(shape)), value)
            widths = []
            for axis, (low, _, inner) in enumerate(form.params["padding_config"]):
                if varies(low):
                    x = _window(x, -at(low, length), shape[axis], axis, value)
                    low = 0
                spread = max(x.shape[axis] * (inner + 1) - inner, 0)
                widths.append((low, shape[axis] - low - spread, inner))
            return [lax.pad(x, value, widths)]
        case "reshape":
            return [_reshape(jnp.asarray(operands[0]), form.operands[0], form.result, context)]
        case "rev":
            x = lax.rev(operands[0], params["dimensions"])
            for axis in set(params["dimensions"]) & set(growing_axes(form.result)):
                x = _window(x, shape[axis] - live[0][axis], shape[axis], axis)
            return [x]
        case "tile":
            x = operands[0]
            for axis, repeats in enumerate(form.params["reps"]):
                if repeats != 1:
                    x = jnp.take(x, lax.iota("int32", shape[axis]) % live[0][axis], axis, mode="clip")
            return [x]
        case "scan":
            return _scan(operands, params, at(form.params["length"], length))
        case "dot_general":
            operands = [filled(side, axes, 0) for side, axes in enumerate(params["dimension_numbers"][0])]
        case "conv_general_dilated":
            operands[0] = filled(0, params["dimension_numbers"].lhs_spec[2:], 0)
        case "top_k":
            axis = params["axis"]
            params["k"] = min(params["k"], operands[0].shape[axis])
            if is_as_traced and varies(form.operands[0][axis]) and jnp.issubdtype(operands[0].dtype, jnp.floating):
                # A NaN with its sign bit set ranks below -inf. This is how the smallest entries are found.
                x = operands[0]
                operands[0] = _ranks(x)
                _, indices = bind(node, [filled(0, [axis], _extreme(operands[0].dtype, highest=False))], params)
                return [_resized(each, shape) for each in (jnp.take_along_axis(x, indices, axis), indices)]
            operands[0] = filled(0, [axis], _extreme(operands[0].dtype, highest=False))
        case "sort":
            for side in range(params["num_keys"]):
                last = np.nan if jnp.issubdtype(operands[side].dtype, jnp.floating) else None
                operands[side] = filled(side, [params["dimension"]], last or _extreme(operands[side].dtype, True))
        case "gather" if is_as_traced:
            sizes = at(form.params["slice_sizes"], length)
            lasts = [live[0][axis] - sizes[axis] for axis in params["dimension_numbers"].start_index_map]
            operands[1] = _within(operands[1], lasts, params["mode"])
            params["indices_are_sorted"] = params["unique_indices"] = False
        case _ if is_as_traced and record_of(node):
            operands = [filled(side, range(len(sizes)), 0) for side, sizes in enumerate(form.operands)]
        case _ if name.startswith("scatter"):
            operands[1] = filled(1, range(len(live[1])), -1)
            params["mode"] = lax.GatherScatterMode.FILL_OR_DROP
            params["indices_are_sorted"] = params["unique_indices"] = False
        case _ if name.startswith("cum") and params["reverse"]:
            operands[0] = filled(0, [params["axis"]], _neutral(name.removeprefix("cum"), operands[0].dtype))
        case _ if name.startswith("reduce_window_"):
            operands[0] = filled(0, range(len(shape)), _neutral(name[-3:], operands[0].dtype))
            params["padding"] = _window_padding(params, operands[0].shape, shape)
        case _ if name.startswith(("reduce_", "arg")) and "axes" in params:
            operands[0] = filled(0, params["axes"], _neutral(name.removeprefix("reduce_"), operands[0].dtype))
    results = bind(node, operands, params)
    return [_resized(result, shape) for result in results] if name.startswith(_NEW_SIZES) else results


def _resized(x: Array, shape: Sequence[int]) -> Array:
    """The array padded or cut to `shape`."""
    if x.shape == tuple(shape):
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])


def _reshape(x: Array, source: Sequence[Any], target: Sequence[Any], context: Context) -> Array:
    """Reshape an array that is at capacity.

    The entries stay where they are, unless padding lies between the live ones of the axes that are regrouped.
    """
    before, old, new, after = regrouped(source, target)
    outer, old_room, new_room, inner = at((before, old, new, after), context.capacity)
    x = x.reshape(math.prod(outer), math.prod(old_room), math.prod(inner))
    if varies([*old[1:], *new[1:]]):
        old_live, new_live = at((old, new), context.length)
        flat = sum(map(jnp.multiply, jnp.indices(new_room, "int32"), _strides(new_live)))
        where = [flat // stride % size for stride, size in zip(_strides(old_live), old_live, strict=True)]
        x = jnp.take(x, jnp.ravel(sum(map(jnp.multiply, where, _strides(old_room)))), 1, mode="clip")
    return _resized(x, (x.shape[0], math.prod(new_room), x.shape[2])).reshape(at(target, context.capacity))


def _scan(operands: list[Any], params: dict[str, Any], live: Any) -> list[Array]:
    """Run a scan at capacity. The rounds past the live ones leave the carry as it is."""
    constants, first, rows = map(list, params["ft_in"].update(operands).unpack())

    def one_round(carry: list[Array], given: tuple[Array, list[Array]]) -> tuple[list[Array], list[Array]]:
        index, row = given
        results = core.jaxpr_as_fun(params["jaxpr"])(*constants, *carry, *row)
        new_carry = [jnp.where(index < live, new, old) for new, old in zip(results, carry, strict=False)]
        return new_carry, results[len(carry) :]

    indices = lax.iota("int32", params["length"])
    last, stacked = lax.scan(one_round, first, (indices, rows), reverse=params["reverse"])
    return [*last, *stacked]


def _within(indices: Array, lasts: Sequence[Any], mode: lax.GatherScatterMode) -> Array:
    """A gather's indices, so that one past the live entries reads what it would read past the end."""
    if not lasts:
        return indices
    indices = jnp.asarray(indices, jnp.promote_types(indices.dtype, "int32"))
    last = jnp.array(lasts, indices.dtype)
    return jnp.where(indices > last, -1 if mode == lax.GatherScatterMode.FILL_OR_DROP else last, indices)


def _window_padding(params: dict[str, Any], operand: Sequence[int], result: Sequence[int]) -> tuple[Any, ...]:
    """The padding that gives a pooling `result` windows, or more."""
    extents = np.multiply(np.subtract(params["window_dimensions"], 1), params["window_dilation"]) + 1
    reaches = np.multiply(np.subtract(result, 1), params["window_strides"]) + extents
    triples = zip(params["padding"], reaches.tolist(), operand, strict=True)
    return tuple((low, max(reach - low - size, 0)) for (low, _), reach, size in triples)


def _ranks(x: Array) -> Array:
    """Integers that are ordered as `top_k` orders these floats."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _window(x: Array, start: Any, size: int, axis: int, outside: Any = 0) -> Array:
    """`size` entries from `start`. They may begin before the first entry and end after the last."""
    widths = [(size, size, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.dynamic_slice_in_dim(lax.pad(x, jnp.array(outside, x.dtype), widths), start + size, size, axis)


def _strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _neutral(reduction: str, dtype: Any) -> Any:
    if reduction == "and":
        return ~jnp.zeros((), dtype)
    return _NEUTRAL[reduction] if reduction in _NEUTRAL else _extreme(dtype, highest=reduction.endswith("min"))


def _extreme(dtype: Any, highest: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.inf if highest else -np.inf
    return highest if dtype == np.bool_ else jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min
