"""Makes one program for many traces of one structure, by padding its arrays and taking their numbers as arguments.

Nothing is assumed of a shape that was not traced. Each size and constant that differs between the samples becomes a
slot. A trace is run by the padded program only if it is that program, with some values in its slots.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ...errors import UnsupportedError
from ..affine import Slot, at, varies
from ..axes import subscripts
from ..capacities import Samples, extrapolated
from ..dynamic_shapes import growing_axes
from ..ir import DynamicForm, Node, Program, Value
from ..primitives.record import record_of
from ..reshapes import regrouped
from ..signature import SIZE_PARAMS, Signature, entries_of, substituted, values_of

type Shapes = Sequence[tuple[int, ...]]

_FROM_NOTHING = "broadcast_in_dim", "empty", "iota"  # their results have axes that no operand has
_OFFSETS = "padding", "padding_config", "reps", "start_indices"  # the size parameters that are not an axis's size
_POOLINGS = "reduce_window_max", "reduce_window_min", "reduce_window_sum"


class PaddedProgram:
    """A program with slots, and the test of whether a trace is an instance of it.

    Attributes:
        program: Its shapes are at capacity. Its context's `length` is the slots' values: the sizes, then the constants.
        capacities: That of each size.
        entries: As in a `Signature`, with the padding.
    """

    def __init__(self, program: Program, samples: Sequence[Signature], room: Shapes) -> None:
        """`samples` have one structure, and the first is that of `program`. `room` is a shape for each argument.

        This raises if some node cannot keep the padding out of its result.
        """
        self._first = samples[0]
        table = np.stack([sample.sizes for sample in samples], 1)
        self._varying = np.flatnonzero(np.ptp(table, 1))
        columns, firsts, self._slots = np.unique(table[self._varying], axis=0, return_index=True, return_inverse=True)
        self._size_sources = self._varying[firsts]
        self._constant_sources: list[int] = []  # for each constant's slot, its first use
        self._constant_slots: dict[int, int] = {}  # for each use that has a slot, the first use of that slot
        self._constant_shapes: list[Any] = []
        symbolic = self._with_slots(program, samples)
        for node in symbolic.nodes:
            if not _can_pad(node):
                raise UnsupportedError(f"Its {node.name} cannot be padded ({node.place})")

        axes: set[Slot] = {x for value in values_of(symbolic) for x in value.shape if isinstance(x, Slot)}
        self._axes = [slot.index for slot in axes]
        self.capacities = _capacities(symbolic, [tuple(column) for column in columns.tolist()], axes, room)
        merged = _merged_axes(symbolic)
        for slot, factors in merged.items():
            self.capacities[slot.index] = math.prod(at(factors, self.capacities))
        self._constant_shapes = at(self._constant_shapes, self.capacities)
        self.has_slots = bool(self.capacities or self._constant_sources)
        self.program = _at_capacity(symbolic, self.capacities, merged) if self.has_slots else program
        self.entries = entries_of(self.program)

    def numbers(self, trace: Signature) -> list[np.ndarray] | None:
        """A vector of sizes and then each constant, which make this the program of `trace`. None if none do.

        The trace must have the samples' structure.
        """
        sizes = trace.sizes[self._size_sources]
        expected = self._first.sizes.copy()
        expected[self._varying] = sizes[self._slots]
        if not np.array_equal(expected, trace.sizes) or any(sizes[x] > self.capacities[x] for x in self._axes):
            return None
        for use, constant in enumerate(trace.constants):
            source = self._constant_slots.get(use)
            like = self._first.constants[use] if source is None else trace.constants[source]
            if constant.tobytes() != like.tobytes():
                return None
        pairs = zip(self._constant_sources, self._constant_shapes, strict=True)
        return [sizes.astype(np.int32), *(_padded(trace.constants[use], shape) for use, shape in pairs)]

    def _with_slots(self, program: Program, samples: Sequence[Signature]) -> Program:
        """The program with a slot for each size and constant that varies. Those that vary alike share one."""
        slots = dict(zip(self._varying.tolist(), map(Slot, self._slots.tolist()), strict=True))
        positions = iter(range(len(self._first.sizes)))
        uses = iter(range(len(self._first.constants)))
        known: dict[Any, int] = {}

        def constant(value: Value, shape: tuple[Any, ...]) -> Slot | None:
            use = next(uses)
            contents = tuple(sample.constants[use].tobytes() for sample in samples)
            if len(set(contents)) == 1 and not varies(shape):
                return None
            index = known.setdefault((value.dtype, shape, contents), len(known))
            if index == len(self._constant_sources):
                self._constant_sources.append(use)
                self._constant_shapes.append(shape)
            self._constant_slots[use] = self._constant_sources[index]
            return Slot(len(self._size_sources) + index)

        return substituted(program, lambda size: slots.get(next(positions), size), constant)


def _padded(constant: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros(shape, constant.dtype)
    padded[tuple(map(slice, constant.shape))] = constant
    return padded


def _capacities(symbolic: Program, columns: list[Samples], axes: set[Slot], room: Shapes) -> list[int]:
    """Each slot's capacity. One that is no axis's size, such as a slice's start, needs none and keeps its value."""
    given: dict[Samples, int] = {}
    for value, shape in zip(symbolic.arguments, room, strict=True):
        for axis in growing_axes(value.shape):
            column = columns[at(value.shape[axis], range(len(columns)))]
            given[column] = max(given.get(column, 0), shape[axis], column[0])
    return [
        max(given.get(column) or extrapolated(column, given), column[0], 1) if Slot(index) in axes else column[0]
        for index, column in enumerate(columns)
    ]


def _at_capacity(symbolic: Program, capacities: list[int], merged: dict[Slot, Any]) -> Program:
    """Give each node whose sizes vary its dynamic form, and put the capacities in the place of the slots."""
    slots = [room if Slot(index) in merged else Slot(index) for index, room in enumerate(capacities)]
    for node in symbolic.nodes:
        sizes = {name: node.params[name] for name in SIZE_PARAMS & node.params.keys()}
        form = at(DynamicForm(sizes, [value.shape for value in node.inputs], node.outputs[0].shape), slots)
        merges = node.name == "reshape" and any(slot in merged for slot, _ in _merges(node))
        if varies([*form.params.values(), form.operands, form.result]) and not merges:
            node.dynamic = form._replace(params=node.params | form.params)
        node.params = node.params | at(sizes, capacities)
    for value in values_of(symbolic):
        value.shape = at(value.shape, capacities)
    return symbolic


def _merged_axes(symbolic: Program) -> dict[Slot, list[Any]]:
    """The axes that are several others flattened, and are only carried along until they are unflattened.

    `x.view(-1, width)` before a matmul makes one. Its padding can stay between its live entries, so nothing is moved.
    """
    factors = defaultdict(set)
    barred = {size for value in (*symbolic.inputs, *symbolic.outputs) for size in value.shape}
    for node in symbolic.nodes:
        barred.update(size for value in node.inputs if value.constant is not None for size in value.shape)
        barred.update(jax.tree.leaves([node.params.get(name) for name in _OFFSETS]))
        if node.name != "reshape":
            sizes = {size for value in (*node.inputs, *node.outputs) for size in value.shape}
            barred |= sizes if record_of(node) else _worked_along(node) if varies([*sizes]) else set()
        elif merges := list(_merges(node)):
            for slot, parts in merges:
                factors[slot].add(parts)
                barred.update(parts)
        else:
            _, old, new, _ = regrouped(node.inputs[0].shape, node.outputs[0].shape)
            barred.update(old, new)
    return {slot: list(*ways) for slot, ways in factors.items() if len(ways) == 1 and slot not in barred}


def _merges(reshape: Node) -> Iterator[tuple[Slot, tuple[Any, ...]]]:
    """The axis that a reshape flattens others into or unflattens into others, if any, with those others."""
    _, old, new, _ = regrouped(reshape.inputs[0].shape, reshape.outputs[0].shape)
    for whole, parts in (old, new), (new, old):
        if len(whole) == 1 and isinstance(whole[0], Slot) and varies(parts[1:]):
            yield whole[0], tuple(parts)


def _worked_along(node: Node) -> set[Any]:
    """The sizes of the axes that do not pass through a node entry by entry."""
    rule = subscripts(node)
    read = {label for labels in rule.operands for label in labels}
    kept = {*rule.result} - {None}
    found = set()
    for labels, value in zip(rule.operands, node.inputs, strict=True):
        found |= {size for label, size in zip(labels, value.shape, strict=True) if label not in kept}
    for label, size in zip(rule.result, node.outputs[0].shape, strict=True):
        if label is None or (label not in read and node.name not in _FROM_NOTHING):
            found.add(size)
    return found


def _can_pad(node: Node) -> bool:
    """Whether `run_at_capacity` gives the node's live entries, whatever values the slots have."""
    name = node.name
    params = node.params
    shapes = [value.shape for value in node.inputs]
    varying = {each for each in SIZE_PARAMS & params.keys() if varies(params[each])}
    if not varying and not varies([*shapes, *(value.shape for value in node.outputs)]):
        return True
    match name:
        case "concatenate" | "dot_general" | "iota" | "rev" | "scan" | "slice" | "tile" | "top_k":
            return True
        case "reshape":
            return params["dimensions"] is None
        case "pad":
            return all(not varies(inner) and not (varies(low) and inner) for low, _, inner in params["padding_config"])
        case "sort":
            return params["is_stable"] or len(shapes) == 1
        case "conv_general_dilated":
            return not varying and not varies(shapes[1]) and params["batch_group_count"] == 1
        case "fft":
            return not varies(shapes[0][-len(params["fft_lengths"]) :])
        case "gather":
            return all(
                size == whole or not varies(size) for size, whole in zip(params["slice_sizes"], shapes[0], strict=True)
            )
        case _ if name.startswith("scatter"):
            return _can_pad_scatter(params, *shapes)
        case _ if name in _POOLINGS:
            return not varies([low for low, _ in params["padding"]]) and {*params["base_dilation"]} <= {1}
        case _ if name.startswith("cum") or (name.startswith(("reduce_", "arg")) and "axes" in params):
            return True
    return varying <= {"shape", "slice_sizes"} and not varies([*_worked_along(node)])


def _can_pad_scatter(params: dict[str, Any], operand: Any, indices: Any, updates: Any) -> bool:
    """Whether a scatter can be padded.

    An update that lies in the padding is dropped by its index, so a window that varies must be a whole axis.
    """
    numbers = params["dimension_numbers"]
    gone = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows = [axis for axis in range(len(operand)) if axis not in gone]
    for axis, window in zip(windows, numbers.update_window_dims, strict=True):
        is_placed = axis in numbers.scatter_dims_to_operand_dims
        if varies(updates[window]) and (is_placed or updates[window] != operand[axis]):
            return False
        if varies(operand[axis]) and is_placed and updates[window] != 1:
            return False
    return indices[-1] != 0 and params["mode"] != lax.GatherScatterMode.CLIP
