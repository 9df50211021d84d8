"""The executables of a compiled module, and the traces that each one serves."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..compile_cache.jit import XlaCompiler
from ..compiler.batch_sharding import batch_shardings, split_batch
from ..compiler.interpreter import evaluate
from ..compiler.ir import Program
from ..compiler.passes.pad_shapes import PaddedProgram, Shapes
from ..compiler.primitives.record import Context
from ..compiler.signature import Signature
from ..compiler.weight_sharding import weight_layouts
from ..errors import UnsupportedError
from ..parallel.mesh import AXIS
from .float64 import naming_64_bit_refusals

_SAMPLES_KEPT = 16


class ShapeFamily:
    """One executable, for each trace that is an instance of its padded program."""

    def __init__(self, padded: PaddedProgram, compiler: XlaCompiler) -> None:
        program = padded.program
        mesh = compiler.mesh
        self.padded = padded
        self.layouts = weight_layouts(program, mesh.shape[AXIS])
        self.shapes = [value.shape for value in program.arguments]
        self.shardings = batch_shardings(program, program.arguments, mesh)
        # Each of several hosts reads all of a result.
        results = batch_shardings(program, program.outputs, mesh) if jax.process_count() == 1 else compiler.replicated
        self.jitted = compiler.jit(_run, program, mesh, padded.capacities, by_content=True, out_shardings=results)

    def run(self, numbers: list[np.ndarray], arrays: list[Array]) -> list[Array]:
        """Run the executable.

        `numbers` are a trace's. `arrays` are the weights in `layouts`, and the arguments, padded to `shapes`.
        """
        with naming_64_bit_refusals():
            return self.jitted(numbers, arrays)


def _run(program: Program, mesh: Mesh, capacities: list[int], numbers: list[Array], arrays: list[Array]) -> list[Array]:
    sizes, *constants = numbers
    inputs = split_batch(dict(zip(program.inputs, arrays, strict=True)), mesh)
    return evaluate(program, inputs, Context(auto_mesh=mesh, length=[*sizes, *constants], capacity=capacities))


@dataclass
class _Alike:
    """The families of one structure, and the latest traces that they were made from."""

    families: list[ShapeFamily] = field(default_factory=list)
    samples: deque[Signature] = field(default_factory=lambda: deque(maxlen=_SAMPLES_KEPT))


class FamilyTable:
    """Finds or makes the family for a trace. A family is compiled only once it is run."""

    def __init__(self, compiler: XlaCompiler) -> None:
        self._compiler = compiler
        self._by_structure: dict[Hashable, _Alike] = {}
        self.obstacle = ""  # what last kept traces of one structure from sharing a family

    def families(self) -> list[ShapeFamily]:
        return [family for alike in self._by_structure.values() for family in alike.families]

    def knows(self, trace: Signature) -> bool:
        """Whether some family has this trace's structure."""
        return trace.structure in self._by_structure

    def find(self, traces: Sequence[Signature], room: Shapes | None = None) -> ShapeFamily | None:
        """The smallest family that serves all these traces, which have one structure. `room` bounds its arguments."""
        alike = self._by_structure.get(traces[0].structure, _Alike())
        small = (x for x in alike.families if room is None or all(map(_fits, x.shapes, room)))
        serving = (x for x in small if all(x.padded.numbers(trace) is not None for trace in traces))
        return min(serving, key=lambda family: family.padded.entries, default=None)

    def widest(
        self, program: Program, traces: Sequence[Signature], probes: Sequence[Signature], room: Shapes
    ) -> ShapeFamily:
        """A new family for `traces`, the first of which is that of `program`, with its arguments padded to `room`.

        Whatever differs in the `probes` or in earlier traces varies too, as far as it can be padded.
        """
        alike = self._by_structure.setdefault(traces[0].structure, _Alike())
        probes = [probe for probe in probes if probe.structure == traces[0].structure]
        earlier = [*alike.samples]
        choices = [[*probes, *earlier], *([probe, *earlier] for probe in probes), earlier, earlier[-1:]]
        choices += [[probe] for probe in probes]
        for others in filter(None, choices):
            try:
                padded = PaddedProgram(program, [*traces, *others], room)
            except UnsupportedError as error:
                self.obstacle = str(error)
            else:
                alike.samples.extend(probe for probe in probes if probe in others)
                break
        else:
            padded = PaddedProgram(program, traces, room)
        alike.samples.extend(traces)
        return self._add(traces[0], padded)

    def exact(self, program: Program, trace: Signature) -> ShapeFamily:
        """A new family for this trace alone."""
        padded = PaddedProgram(program, [trace], [value.shape for value in program.arguments])
        return self._add(trace, padded)

    def _add(self, trace: Signature, padded: PaddedProgram) -> ShapeFamily:
        family = ShapeFamily(padded, self._compiler)
        self._by_structure.setdefault(trace.structure, _Alike()).families.append(family)
        return family


def _fits(shape: tuple[int, ...], room: tuple[int, ...]) -> bool:
    return all(size <= most for size, most in zip(shape, room, strict=True))
