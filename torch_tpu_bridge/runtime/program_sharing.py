"""Decides which of a compiled module's traces share an executable, and how much padding they get."""

import warnings
from collections import Counter
from collections.abc import Hashable

from ..blame import PACKAGE
from ..compile_cache.jit import XlaCompiler
from ..compiler.capacities import bucket
from ..compiler.ir import Program
from ..compiler.signature import Signature, Structure
from ..parallel.mesh import DATA
from ..tracing.structure import Skeleton, leaves, with_shapes
from .call_traces import CallTrace, PreparedCall, Tracer, speculate
from .float64 import warn_of_float64
from .shape_buckets import LEAST_LENGTH, Shape, ShapeHistory, divisible, other_batch, within
from .shape_families import FamilyTable, ShapeFamily

_PATIENCE = 5  # how many programs a module may need for one kind of call before we stop probing, and warn
_WORTH_A_COMPILE = 2**25  # entries of padding for each node of a program
_OFTEN = 100  # calls with the very same shapes


class ProgramSharing:
    """The families of one module, and what is known of the calls that it gets."""

    def __init__(self, name: str, compiler: XlaCompiler) -> None:
        self.table = FamilyTable(compiler)
        self._name = name
        self._is_tpu = compiler.platform == "tpu"
        self._replicas = compiler.mesh.shape.get(DATA, 1)
        self._histories: dict[Hashable, ShapeHistory] = {}
        self._unshared: Counter[ShapeHistory] = Counter()
        self._latest_unshared: dict[ShapeHistory, Structure] = {}
        self._padded_calls: Counter[Hashable] = Counter()

    def shared(self, trace: Tracer, given: Skeleton) -> PreparedCall:
        """Run the call by a family that there is, or else by a new one that serves as many others as it can."""
        traced = trace(given)
        history = self._history(given)
        if family := self.table.find([traced.signature]):
            return traced.run_by(family)
        shapes = _shapes(given)
        nearby = [other_batch(shapes), history.other_lengths(shapes)]
        is_promising = history.has_varied and self._unshared[history] < _PATIENCE
        probes = _probes(trace, given, nearby) if is_promising or self._is_uneven(given) else []
        is_new_structure = not self.table.knows(traced.signature)
        family = self._widest(traced, [traced.signature], probes, _room(traced, history))
        if is_new_structure or not family.padded.has_slots:
            self._note_unshared(traced, history, None if is_new_structure else self.table.obstacle)
        return traced.run_by(family)

    def exact(self, traced: CallTrace) -> PreparedCall:
        """Run the call by a program of its own."""
        self._warn_of_float64(traced.program)
        return traced.run_by(self.table.exact(traced.program, traced.signature))

    def spanning(self, trace: Tracer, near: CallTrace, far: CallTrace) -> ShapeFamily:
        """A family for the first and the last call of a growing sequence. It raises if they cannot share one."""
        self._history(near.given)
        room = _room(far, self._history(far.given))
        # With room for an earlier, much longer sequence, each step would copy that much of a cache.
        most = [tuple(max(2 * bucket(size), LEAST_LENGTH) for size in leaf.shape) for leaf in far.arguments]
        room = within(room, most)
        traces = [far.signature, near.signature]
        if family := self.table.find(traces, most):
            return family
        probes = _probes(trace, near.given, [other_batch(_shapes(near.given))]) if self._is_uneven(near.given) else []
        return self._widest(far, traces, probes, room)

    def tightened(self, trace: Tracer, given: Skeleton, call: PreparedCall) -> PreparedCall:
        """The call with less padding, once such calls have spent on their padding about what a compile costs.

        It goes to the smallest bucket that holds it, and from there, if it comes often, to its own shapes.
        """
        shapes = self._divisible([leaf.shape for leaf in call.arguments], call.family)
        if shapes == call.family.shapes:
            return call
        room = self._divisible([tuple(map(bucket, shape)) for shape in shapes], call.family)
        least_calls = 1
        if room == call.family.shapes:
            room = shapes
            least_calls = _OFTEN
        key = call.family, *room
        self._padded_calls[key] += 1
        if self._padded_calls[key] < least_calls or self._padded_calls[key] * call.padding < _WORTH_A_COMPILE:
            return call
        traced = trace(given)
        traces = [traced.signature]
        return traced.run_by(self.table.find(traces, room) or self._widest(traced, traces, [], room))

    def _widest(
        self, traced: CallTrace, traces: list[Signature], probes: list[Signature], room: list[Shape]
    ) -> ShapeFamily:
        self._warn_of_float64(traced.program)
        return self.table.widest(traced.program, traces, probes, divisible(room, self._replicas))

    def _is_uneven(self, given: Skeleton) -> bool:
        return divisible(_shapes(given), self._replicas) != _shapes(given)

    def _divisible(self, shapes: list[Shape], family: ShapeFamily) -> list[Shape]:
        """The shapes with a batch that the replicas divide, as far as the family has room for that."""
        return within(divisible(shapes, self._replicas), family.shapes)

    def _history(self, given: Skeleton) -> ShapeHistory:
        """The shape history of the calls whose tensors have these ranks and types, this one included."""
        kind = tuple((len(leaf.shape), leaf.dtype) for leaf in leaves(given))
        history = self._histories.setdefault(kind, ShapeHistory(_shapes(given)))
        history.note(_shapes(given))
        return history

    def _note_unshared(self, traced: CallTrace, history: ShapeHistory, obstacle: str | None) -> None:
        """Count a trace that has nothing to share with the earlier ones."""
        self._unshared[history] += 1
        if self._unshared[history] < _PATIENCE:
            self._latest_unshared[history] = traced.signature.structure
        elif earlier := self._latest_unshared.pop(history, None):
            warnings.warn(
                f"{self._name} has been compiled {_PATIENCE} times, and is compiled anew for each such shape or Python "
                f"value. {obstacle or _difference(earlier, traced)}. Pad its inputs to a few lengths and "
                "batch sizes, and pass numbers that change as tensors.",
                skip_file_prefixes=(PACKAGE,),
            )

    def _warn_of_float64(self, program: Program) -> None:
        if self._is_tpu:
            warn_of_float64(self._name, program)


def _shapes(given: Skeleton) -> list[Shape]:
    return [leaf.shape for leaf in leaves(given)]


def _probes(trace: Tracer, given: Skeleton, nearby: list[list[Shape]]) -> list[Signature]:
    """Traces at other shapes, which show what follows those sizes. No result is ever taken from one."""
    others = (with_shapes(given, shapes) for shapes in nearby if shapes != _shapes(given))
    return [probe.signature for other in others if (probe := speculate(trace, other))]


def _room(traced: CallTrace, history: ShapeHistory) -> list[Shape]:
    """The history's room, for the tensors that the program reads."""
    shapes = dict(zip(leaves(traced.given), history.room(), strict=True))
    return [shapes[leaf] for leaf in traced.arguments]


def _difference(earlier: Structure, traced: CallTrace) -> str:
    """Say where a trace first does something else than an earlier one."""
    pairs = zip(earlier.nodes, traced.signature.structure.nodes, traced.program.nodes, strict=False)
    nodes = [node for old, new, node in pairs if old != new][:1] or traced.program.nodes[-1:]
    return "What it computes changes with them" + "".join(f" ({node.name} in {node.place})" for node in nodes)
