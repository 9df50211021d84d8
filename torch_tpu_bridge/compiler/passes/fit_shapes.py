"""Makes one program for every context length, from traces at a few. The dense route and `compile` use it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ..affine import NotAffine, fit, varies
from ..axes import subscripts
from ..dynamic_shapes import growing_axes
from ..ir import DynamicForm, Node, Program, Value

_SIZES = {"shape", "slice_sizes", "sizes"}  # the parameters that only restate a result's shape


def fit_dynamic_shapes(traces: Mapping[int, Program]) -> Program:
    """A copy of the first trace, with a `dynamic` form on each node that changes with the length.

    `traces` are by length, and the first two lengths are neighbours. If they differ only in numbers that are affine in
    the length, they stand for every length. Otherwise this raises. One trace alone is returned as it is.
    """
    first = next(iter(traces.values()))
    if len(traces) == 1:
        return first
    program = first.copy()
    wirings = [_wiring(each) for each in traces.values()]
    for index, node in enumerate(program.nodes):
        try:
            if any(wiring[index : index + 1] != wirings[0][index : index + 1] for wiring in wirings):
                raise NotAffine
            form = fit({length: _form(each.nodes[index]) for length, each in traces.items()})
            constants = fit({length: _constants(each.nodes[index].inputs) for length, each in traces.items()})
        except NotAffine:
            raise _irregular(node) from None
        if varies((*form.params.values(), form.operands, form.result, constants)):
            if not _can_run_at_capacity(node, form):
                raise _irregular(node)
            node.dynamic = form
            _set_constants(node.inputs, constants)
    try:
        if any(wiring != wirings[0] for wiring in wirings):
            raise NotAffine
        _set_constants(program.outputs, fit({length: _constants(each.outputs) for length, each in traces.items()}))
    except NotAffine:
        raise UnsupportedError("What it returns changes with the length of the sequence") from None
    return program


def _set_constants(values: list[Value], constants: Sequence[Any]) -> None:
    """Give each constant among `values` its fitted form.

    Each use gets a value of its own, since a constant that is shared in one trace need not be in the others.
    """
    for index, constant in enumerate(constants):
        if constant is not None:
            values[index] = replace(values[index], fitted=constant)


def _irregular(node: Node) -> UnsupportedError:
    return UnsupportedError(f"What it computes changes with the length of the sequence ({node.name} in {node.place})")


def _wiring(program: Program) -> list[Any]:
    """For each node, and then for the outputs: its primitive, and which values it reads."""
    values = [*program.inputs, *(value for node in program.nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    steps = [(node.name, node.inputs) for node in program.nodes] + [("", program.outputs)]
    return [(name, [(numbers.get(value), value.dtype) for value in inputs]) for name, inputs in steps]


def _form(node: Node) -> DynamicForm:
    return DynamicForm(node.params, [value.shape for value in node.inputs], node.outputs[0].shape)


def _constants(values: Sequence[Value]) -> list[Any]:
    return [None if value.constant is None else np.asarray(value.constant, value.dtype) for value in values]


def _can_run_at_capacity(node: Node, form: DynamicForm) -> bool:
    """Whether `run_at_capacity` can keep the padding out of its result."""
    name = node.name
    params = form.params
    if any(shape[axis].slope < 0 for shape in (*form.operands, form.result) for axis in growing_axes(shape)):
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
        return not (params["reverse"] and params["axis"] in growing_axes(form.result))
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return True
    if name.startswith("scatter") or name in ("concatenate", "dot_general", "gather", "iota", "rev", "top_k"):
        return True
    rule = subscripts(node)
    carried = {
        labels[axis] for labels, shape in zip(rule.operands, form.operands, strict=True) for axis in growing_axes(shape)
    }
    return None not in carried and carried <= {*rule.result} and not varies([params[p] for p in params.keys() - _SIZES])
