"""The programs of a compiled module, and the shapes of arguments that each one serves."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jax import Array
from jax.sharding import Mesh

from ..blame import model_code
from ..compile_cache.jit import ProgramMemory, XlaCompiler
from ..compiler.affine import NotAffine, at, fit
from ..compiler.interpreter import evaluate
from ..compiler.ir import Program
from ..compiler.passes.fit_shapes import fit_dynamic_shapes
from ..compiler.primitives.record import Context
from ..compiler.weight_sharding import weight_layouts
from ..errors import UnsupportedError
from ..parallel.mesh import AXIS
from ..progress import waiting
from ..tracing.attributes import settings, stamp
from ..tracing.call import trace_call
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Atom, Leaf, leaves, walk
from .float64 import naming_64_bit_refusals, warn_of_float64

_LEAST_GROWTH = 128
_PATIENCE = 5  # how many lengths in a row may fail to start a family before we stop trying


class ShapeFamily:
    """The program for the arguments that `given` describes at each count from 0 to `last`."""

    def __init__(
        self, module: torch.nn.Module, weights: NamedWeights, given: Any, last: int, compiler: XlaCompiler, alone: bool
    ) -> None:
        counts = dict.fromkeys([0, 1, 2, last] if last else [0])
        with waiting("Tracing"):
            calls = {count: trace_call(module, weights, at(given, count), alone) for count in counts}
        self.given = given
        self.last = last
        self.buffers = calls[0].buffers
        self.external_modules = calls[0].external_modules
        self.self_contained = not any(call.sets_attributes or call.external_modules for call in calls.values())
        self.after, self.made = fit({count: (call.after, call.made) for count, call in calls.items()})

        program = fit_dynamic_shapes({count: call.program for count, call in calls.items()})
        tensors = dict(zip(program.arguments, leaves(at(given, last)), strict=True))
        program = program.used()
        self.layouts = weight_layouts(program, compiler.mesh.shape[AXIS])
        self.arguments = [tensors[value] for value in program.arguments]
        self.jitted = compiler.jit(_run, program, compiler.mesh, last, by_content=True)
        if compiler.platform == "tpu":
            warn_of_float64(type(module).__name__, program)

    def run(self, count: int, arrays: list[Array]) -> list[Array]:
        """`arrays` are the weights in `layouts`, and then the `arguments`."""
        with naming_64_bit_refusals():
            return self.jitted(np.int32(count), arrays)

    def count_of(self, given: Any) -> int | None:
        start = _total(at(self.given, 0))
        count = (_total(given) - start) // (_total(at(self.given, 1)) - start)
        return count if 0 <= count <= self.last and at(self.given, count) == given else None


def _run(program: Program, mesh: Mesh, capacity: int, count: Array, arrays: list[Array]) -> list[Array]:
    inputs = dict(zip(program.inputs, arrays, strict=True))
    return evaluate(program, inputs, Context(auto_mesh=mesh, length=count, capacity=capacity))


@dataclass
class _Programs:
    """The programs of one module in one configuration."""

    exact: dict[Any, ShapeFamily] = field(default_factory=dict)
    growing: list[ShapeFamily] = field(default_factory=list)
    previous: Any = None
    patience: int = _PATIENCE


class ProgramTable:
    """Finds or makes the program for a module and its arguments."""

    def __init__(self, compiler: XlaCompiler) -> None:
        self.compiler = compiler
        self._programs: dict[Any, _Programs] = {}

    def find(
        self, module: torch.nn.Module, weights: NamedWeights, given: Any, may_grow: bool, alone: bool
    ) -> tuple[ShapeFamily, int]:
        others = [x.value for x in walk(given) if isinstance(x, Atom) and isinstance(x.value, torch.nn.Module)]
        constants = [(settings(other), *map(stamp, NamedWeights(other, {}).tensors.values())) for other in others]
        key = module, alone, settings(module, root_hooks=not alone), torch.get_default_dtype(), *constants
        programs = self._programs.setdefault(key, _Programs())
        previous = programs.previous
        programs.previous = given
        for family in programs.growing:
            if (count := family.count_of(given)) is not None:
                return family, count
        if given not in programs.exact and may_grow and programs.patience and (growth := _growth(previous, given)):
            affine, length = growth
            capacity = max(length, _LEAST_GROWTH)
            while capacity > 1:
                try:
                    with model_code():
                        programs.growing.append(ShapeFamily(module, weights, affine, capacity, self.compiler, alone))
                    programs.patience = _PATIENCE
                    return programs.growing[-1], 0
                except (UnsupportedError, NotAffine) as error:  # its positions may end sooner, or a window fill up
                    capacity //= 2
                    reason = str(error)
            programs.patience -= 1
            if not programs.patience:
                warnings.warn(f"{type(module).__name__} is compiled anew for each length. {reason}.", stacklevel=4)
        if given not in programs.exact:
            programs.exact[given] = ShapeFamily(module, weights, given, 0, self.compiler, alone)
        return programs.exact[given], 0

    def program_memory(self) -> list[ProgramMemory]:
        """That of each executable so far."""
        families = (each for kept in self._programs.values() for each in (*kept.exact.values(), *kept.growing))
        return [memory for family in families for memory in family.jitted.memory.values()]


def _total(skeleton: Any) -> int:
    return sum(sum(x.shape) if isinstance(x, Leaf) else x for x in walk(skeleton) if isinstance(x, Leaf | int))


def _growth(previous: Any, given: Any) -> tuple[Any, int] | None:
    """If `given` is one step on from `previous`, their affine fit, and the longest of the axes that grew."""
    with suppress(NotAffine):
        affine = fit({0: given, -1: previous})
        pairs = zip(leaves(given), leaves(previous), strict=True)
        grown = [(new, new - old) for a, b in pairs for new, old in zip(a.shape, b.shape, strict=True) if new != old]
        if all(step == 1 for _, step in grown) and _total(given) > _total(previous):
            return affine, max((size for size, _ in grown), default=0)
    return None
