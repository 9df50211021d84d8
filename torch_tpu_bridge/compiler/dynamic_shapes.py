"""Runs a program whose shapes grow with a count, such as the length of a cache, in arrays of one fixed size.

The program is traced at several counts. If the traces differ only in numbers that follow the count on a straight line,
they stand for every count. An axis that grows is then given its size at a capacity, and its first entries are the live
ones. What lies past them is junk, which each primitive that works along such an axis keeps out of its result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import UnsupportedError
from ..kernels.grouped_matmul import batchable_grouped_matmul
from ..kernels.quantized import widened
from .affine import Affine, NotAffine, at, fit, varies
from .axes import bind, subscripts
from .ir import Node, Program, Value
from .matmuls import MATMULS

_SIZES = {"shape", "slice_sizes", "sizes"}  # the parameters that only restate a result's shape
_NEUTRAL = {"sum": 0, "prod": 1, "or": 0, "and": 1, "xor": 0}


class _Form(NamedTuple):
    """A node's numbers. Those that follow the count are lines."""

    params: dict[str, Any]
    operands: Sequence[Sequence[Any]]
    result: Sequence[Any]
    constants: Sequence[Any]


class DynamicShapeProgram:
    """`traces` are by count, and the first two are at neighbouring counts. One trace alone is run as it is."""

    def __init__(self, traces: Mapping[int, Program], mesh: Mesh) -> None:
        self.program, self._whole = next(iter(traces.values())), NamedSharding(mesh, PartitionSpec())
        self._forms: dict[Node, _Form] = {}
        self._constants: dict[Value, Any] = {}  # of the results that are nothing but
        if len(traces) == 1:
            return
        wirings = [_wiring(program) for program in traces.values()]
        for index, node in enumerate(self.program.nodes):
            try:
                if any(wiring[index : index + 1] != wirings[0][index : index + 1] for wiring in wirings):
                    raise NotAffine
                form = fit({t: _form(program.nodes[index]) for t, program in traces.items()})
            except NotAffine:
                raise _irregular(node) from None
            if varies((*form.params.values(), *form[1:])):
                self._forms[node] = form
                if not _can_stretch(node, form):
                    raise _irregular(node)
        try:
            if any(wiring != wirings[0] for wiring in wirings):
                raise NotAffine
            constants = fit({t: _constants(program.outputs) for t, program in traces.items()})
        except NotAffine:
            raise UnsupportedError("What it returns changes with the length of the sequence") from None
        self._constants = dict(zip(self.program.outputs, constants, strict=True))

    def run(self, arrays: Mapping[Value, Any], count: Any = 0, capacity: int = 0, part: Program | None = None) -> list:
        """`part` is a piece of `self.program`. The arrays that grow have their shapes at `capacity`."""
        program, arrays = part or self.program, dict(arrays)
        for node in program.nodes:
            form = self._forms.get(node)
            constants = at(form.constants, count) if form else [value.constant for value in node.inputs]
            operands = [arrays.get(value, constant) for value, constant in zip(node.inputs, constants, strict=True)]
            pin = self._pin(node)
            operands = pin(operands if node.name in MATMULS else [*map(widened, operands)])
            with node.named():
                results = (
                    _stretch(node, form, operands, count, capacity) if form else _bind(node, operands, node.params)
                )
            arrays.update(zip(node.outputs, pin(results), strict=True))
        return [arrays.get(v, at(self._constants.get(v, v.constant), count)) for v in program.outputs]

    def _pin(self, node: Node) -> Callable[[list[Any]], list[Any]]:
        """Keeps arrays whole on each device, where XLA's partitioner is not to be trusted with them."""
        if _is_partitioned_wrongly(node):
            return lambda arrays: lax.with_sharding_constraint(arrays, self._whole)
        return list


def _is_partitioned_wrongly(node: Node) -> bool:
    """XLA takes a convolution that does not slide for a matrix product, and splits it with no regard to its groups."""
    if node.name != "conv_general_dilated" or node.params["feature_group_count"] == 1:
        return False
    numbers, kernel, result = node.params["dimension_numbers"], node.inputs[1].shape, node.outputs[0].shape
    return all(1 in (kernel[k], result[r]) for k, r in zip(numbers.rhs_spec[2:], numbers.out_spec[2:], strict=True))


def _irregular(node: Node) -> UnsupportedError:
    return UnsupportedError(f"What it computes changes with the length of the sequence ({node.name} in {node.place})")


def _wiring(program: Program) -> list[Any]:
    values = [*program.inputs, *(value for node in program.nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    steps = [(node.name, node.inputs) for node in program.nodes] + [("", program.outputs)]
    return [(name, [(numbers.get(value), value.dtype) for value in inputs]) for name, inputs in steps]


def _form(node: Node) -> _Form:
    return _Form(node.params, [value.shape for value in node.inputs], node.outputs[0].shape, _constants(node.inputs))


def _constants(values: Sequence[Value]) -> list[Any]:
    return [None if value.constant is None else np.asarray(value.constant, value.dtype) for value in values]


def _growing(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Affine)]


def _can_stretch(node: Node, form: _Form) -> bool:
    name, params = node.name, form.params
    if any(shape[axis].slope < 0 for shape in (*form.operands, form.result) for axis in _growing(shape)):
        return False
    if name == "reshape":
        return params["dimensions"] is None
    if name == "slice":
        return not varies(params["strides"] or ())
    if name == "pad":
        return all(not varies(inner) and not (varies(low) and inner) for low, _, inner in params["padding_config"])
    if name == "sort":
        return params["is_stable"] or len(form.operands) == 1
    if name.startswith("cum"):
        return not (params["reverse"] and params["axis"] in _growing(form.result))
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return True
    if name.startswith("scatter") or name in ("concatenate", "dot_general", "gather", "iota", "rev", "top_k"):
        return True
    rule = subscripts(node)
    carried = {
        labels[axis] for labels, shape in zip(rule.operands, form.operands, strict=True) for axis in _growing(shape)
    }
    return None not in carried and carried <= {*rule.result} and not varies([params[p] for p in params.keys() - _SIZES])


def _bind(node: Node, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    if node.name == "grouped_matmul":
        return [batchable_grouped_matmul(*operands, **params)]
    return bind(node, operands, params)


def _extreme(dtype: Any, highest: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.inf if highest else -np.inf
    return highest if dtype == np.bool_ else jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min


def _stretch(node: Node, form: _Form, operands: list[Any], count: Any, capacity: int) -> list[Any]:
    name, params, shape = node.name, at(form.params, capacity), tuple(at(form.result, capacity))
    live = at(form.operands, count)

    def filled(side: int, axes: Sequence[int], value: Any) -> Array:
        """The operand with `value` in place of its junk along `axes`."""
        x = operands[side]
        for axis in set(axes) & set(_growing(form.operands[side])):
            x = jnp.where(lax.broadcasted_iota("int32", x.shape, axis) < live[side][axis], x, jnp.array(value, x.dtype))
        return x

    match name:
        case "concatenate" if varies([sizes[params["dimension"]] for sizes in form.operands[:-1]]):
            axis, offset, out = params["dimension"], 0, jnp.concatenate(operands, params["dimension"])
            for part, before in zip(operands[1:], live, strict=False):
                out = lax.dynamic_update_slice_in_dim(out, part, offset := offset + before[axis], axis)
            return [out]
        case "slice" if varies(form.params["start_indices"]):
            x, starts = operands[0], at(form.params["start_indices"], count)
            for axis, (start, step) in enumerate(zip(starts, params["strides"] or [1] * x.ndim, strict=True)):
                if varies(form.params["start_indices"][axis]):
                    x = _window(x, start, (shape[axis] - 1) * step + 1, axis)
                    start = 0
                x = lax.slice_in_dim(x, start, min(start + shape[axis] * step, x.shape[axis]), step, axis)
            return [x]
        case "pad":
            x, value = filled(0, range(len(shape)), operands[1]), operands[1]
            lows = [low for low, *_ in form.params["padding_config"]]
            for axis in _growing(lows):
                x = _window(x, -at(lows[axis], count), shape[axis], axis, value)
            widths = [
                (0, 0, 0) if varies(low) else each for low, each in zip(lows, params["padding_config"], strict=True)
            ]
            return [lax.pad(x, value, widths)]
        case "reshape" if _before_growing(form.operands[0], capacity) != _before_growing(form.result, capacity):
            flat = sum(map(jnp.multiply, jnp.indices(shape, "int32"), _strides(at(form.result, count))))
            where = tuple(flat // stride % size for stride, size in zip(_strides(live[0]), live[0], strict=True))
            return [jnp.asarray(operands[0]).at[where].get(mode="clip")]
        case "rev":
            x = lax.rev(operands[0], params["dimensions"])
            for axis in set(params["dimensions"]) & set(_growing(form.result)):
                x = _window(x, shape[axis] - live[0][axis], shape[axis], axis)
            return [x]
        case "dot_general":
            operands = [filled(side, axes, 0) for side, axes in enumerate(params["dimension_numbers"][0])]
        case "top_k":
            operands[0] = filled(0, [params["axis"]], _extreme(operands[0].dtype, highest=False))
        case "sort":
            for side in range(params["num_keys"]):
                last = np.nan if jnp.issubdtype(operands[side].dtype, jnp.floating) else None
                operands[side] = filled(side, [params["dimension"]], last or _extreme(operands[side].dtype, True))
        case _ if name.startswith("scatter"):
            operands[1], params["mode"] = filled(1, range(len(live[1])), -1), lax.GatherScatterMode.FILL_OR_DROP
            params["indices_are_sorted"] = params["unique_indices"] = False
        case _ if name.startswith(("reduce_", "arg")) and "axes" in params:
            neutral = _NEUTRAL.get(name.removeprefix("reduce_"), _extreme(operands[0].dtype, name.endswith("min")))
            operands[0] = filled(0, params["axes"], neutral)
    return _bind(node, operands, params)


def _window(x: Array, start: Any, size: int, axis: int, outside: Any = 0) -> Array:
    """`size` entries from `start`. They may begin before the first entry and end after the last."""
    widths = [(size, size, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.dynamic_slice_in_dim(lax.pad(x, jnp.array(outside, x.dtype), widths), start + size, size, axis)


def _before_growing(shape: Sequence[Any], capacity: int) -> list[int]:
    return [math.prod(at(shape[:axis], capacity)) for axis in _growing(shape)]


def _strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
