"""One call of a module as a pure JAX function, whose reverse-mode derivative is PyTorch's backward pass."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ..compiler.interpreter import evaluate
from ..compiler.ir import Program, Value
from ..compiler.joint import JointProgram
from ..compiler.primitives.record import Context
from ..errors import UnsupportedError
from ..tracing.call import Source, TracedCall
from ..tracing.joint import SEED_NAME
from ..tracing.structure import Skeleton, leaves

_NO_MESH = AbstractMesh((), ())


class PureCall:
    """A function from a call's inputs to the tensors that it makes. `trace` takes the inputs to differentiate.

    Gradients reach the `trainable` weights and the arguments.
    """

    def __init__(
        self, trace: Callable[[Sequence[Source]], TracedCall], given: Skeleton, trainable: Collection[str]
    ) -> None:
        self._trace = trace
        self._trainable = trainable
        self._passes = cache(self._cut)
        self.traced = self._passes(()).traced
        self.is_random = SEED_NAME in self.traced.program.used().weights
        self._sources: list[Source] = [*self.traced.program.weights, *(leaf.number for leaf in leaves(given))]
        function = jax.custom_vjp(lambda *arrays: self._passes(()).forward(arrays)[0])
        function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self._function = jax.jit(function)

    def __call__(self, inputs: Mapping[Source, Array]) -> list[Array]:
        """The call's results.

        A trace says nothing of shardings, so on a mesh with explicit axes XLA's partitioner still chooses them.
        """
        arrays = [jnp.asarray(inputs[source]) for source in self._sources]
        mesh = _mesh_of(arrays)
        if not mesh.explicit_axes:
            return self._function(*arrays)
        replicated = NamedSharding(mesh, PartitionSpec())
        return jax.jit(jax.sharding.auto_axes(self._function, out_sharding=replicated))(*arrays)

    def _cut(self, sources: tuple[Source, ...]) -> "_Passes":
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return _Passes(self._trace(sources))

    def _forward(self, *primals: Any) -> tuple[list[Array], "_Kept"]:
        pairs = zip(self._sources, primals, strict=True)
        perturbed = [source for source, x in pairs if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact)]
        passes = self._passes(tuple(x for x in perturbed if isinstance(x, int) or x in self._trainable))
        if passes.traced.made != self.traced.made:
            raise UnsupportedError("The module returns other tensors when gradients are on than when they are off.")
        results, kept = passes.forward([x.value for x in primals])
        return results, _Kept(passes, kept)

    def _backward(self, kept: "_Kept", cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
        gradients = kept.passes.backward(kept.arrays, cotangents)
        return tuple(gradients.get(source) for source in self._sources)


@jax.tree_util.register_static
class _Passes:
    """The forward and backward passes of one trace."""

    def __init__(self, traced: TracedCall) -> None:
        self.traced = traced
        self._joint = JointProgram(traced.program.used(), len(traced.made) + len(traced.buffers))
        self._kept = [
            x for x in self._joint.backward(self._joint.results).inputs if x not in self._joint.cotangents.values()
        ]

    def forward(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The results, and what the backward pass needs."""
        known = dict(zip(self.traced.program.inputs, arrays, strict=True))
        outputs = _run(self._joint.forward, known)
        known |= dict(zip(self._joint.forward.outputs, outputs, strict=True))
        return outputs[: len(self.traced.made)], [known[value] for value in self._kept]

    def backward(self, kept: Sequence[Array], cotangents: Sequence[Any]) -> dict[Source, Array]:
        """The gradient of each source that is reached. JAX's are the complex conjugates of PyTorch's."""
        traced = self.traced.backward
        assert traced
        present = {index: x for index, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        if traced.error:
            raise copy.copy(traced.error)
        known = dict(zip(self._kept, kept, strict=True))
        known |= {
            value: jnp.conj(present[index]) for index, value in self._joint.cotangents.items() if index in present
        }
        gradients = _run(self._joint.backward(present), known)
        pairs = zip(self._joint.reached(present), gradients, strict=True)
        return {traced.reached[index]: jnp.conj(gradient) for index, gradient in pairs}


class _Kept(NamedTuple):
    """What JAX carries from the forward pass to the backward one."""

    passes: _Passes
    arrays: list[Array]


def _run(program: Program, known: Mapping[Value, Array]) -> list[Array]:
    """Evaluate a program, with its derivatives refused.

    JAX may not differentiate the program itself, which knows nothing of `detach` or of a custom `backward`.
    """
    function = jax.custom_jvp(partial(_evaluate, program))
    function.defjvp(_refuse_second_derivatives)
    return function(*(known[value] for value in program.inputs))


def _evaluate(program: Program, *arrays: Array) -> list[Array]:
    mesh: Any = _mesh_of(arrays)
    context = Context(auto_mesh=mesh if mesh.auto_axes and not mesh.manual_axes else None)
    return list(map(jnp.asarray, evaluate(program, dict(zip(program.inputs, arrays, strict=True)), context)))


def _refuse_second_derivatives(*_: Any) -> NoReturn:
    raise UnsupportedError("A function from ttb.to_jax has first derivatives only, in reverse mode.")


def _mesh_of(arrays: Sequence[Array]) -> AbstractMesh:
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
