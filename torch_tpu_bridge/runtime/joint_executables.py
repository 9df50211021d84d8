"""The executables of a joint program: one forward, and one backward for each set of results that get gradients."""

from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..compile_cache.jit import Jitted, ProgramMemory, XlaCompiler
from ..compiler.batch_sharding import split_batch
from ..compiler.interpreter import evaluate
from ..compiler.ir import Program, Value
from ..compiler.joint import JointProgram
from ..compiler.passes.pad_shapes import PaddedProgram
from ..compiler.primitives.record import Context
from .float64 import naming_64_bit_refusals


class JointExecutables:
    """Runs the two passes of a padded joint program that has `count` results. `numbers` are as for a `ShapeFamily`."""

    def __init__(self, padded: PaddedProgram, count: int, compiler: XlaCompiler) -> None:
        self.joint = JointProgram(padded.program, count)
        self._compiler = compiler
        self._capacities = padded.capacities
        self._arguments = padded.program.arguments
        self._needed_later = set(self.joint.backward(self.joint.results).inputs)
        self._forward = self._jit(self.joint.forward, count)
        self._backward: dict[frozenset[int], tuple[Program, list[int], Jitted]] = {}

    def forward(self, numbers: list[np.ndarray], inputs: dict[Value, Array]) -> tuple[list[Array], dict[Value, Array]]:
        """The results, and the inputs and residuals to keep for the backward pass."""
        with naming_64_bit_refusals():
            results, residuals = self._forward(numbers, [inputs[value] for value in self.joint.forward.inputs])
        kept = {value: array for value, array in inputs.items() if value in self._needed_later}
        return results, kept | dict(zip(self.joint.residuals, residuals, strict=True))

    def backward(
        self,
        numbers: list[np.ndarray],
        kept: dict[Value, Array],
        present: frozenset[int],
        cotangents: Mapping[int, Array],
    ) -> dict[int, Array]:
        """The gradients that the `present` results reach, by index."""
        if present not in self._backward:
            program = self.joint.backward(present)
            self._backward[present] = program, self.joint.reached(present), self._jit(program, len(program.outputs))
        program, reached, jitted = self._backward[present]
        known = kept | {self.joint.cotangents[index]: array for index, array in cotangents.items()}
        with naming_64_bit_refusals():
            gradients, _ = jitted(numbers, [known[value] for value in program.inputs])
        return dict(zip(reached, gradients, strict=True))

    def memory(self) -> list[ProgramMemory]:
        functions = [self._forward, *(jitted for *_, jitted in self._backward.values())]
        return [memory for function in functions for memory in function.memory.values()]

    def _jit(self, program: Program, count: int) -> Jitted:
        """The first `count` outputs go to the host, and so are replicated. XLA shards the rest as it likes."""
        compiler = self._compiler
        bound = program, count, self._arguments, compiler.mesh, self._capacities
        return compiler.jit(_run, *bound, by_content=True, out_shardings=(compiler.replicated, None))


def _run(
    program: Program,
    count: int,
    arguments: Sequence[Value],
    mesh: Mesh,
    capacities: list[int],
    numbers: list[Array],
    arrays: list[Array],
) -> tuple[list[Array], list[Array]]:
    sizes, *constants = numbers
    inputs = dict(zip(program.inputs, arrays, strict=True))
    inputs |= split_batch({value: inputs[value] for value in arguments if value in inputs}, mesh)
    outputs = evaluate(program, inputs, Context(auto_mesh=mesh, length=[*sizes, *constants], capacity=capacities))
    return outputs[:count], outputs[count:]
