"""One call of any module, traced to a program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from jax import Array

from ..blame import delegates
from ..compiler.ir import Program
from ..ops.dispatch import traced, value_of
from ..ops.tensor import jax_dtype
from .attributes import Address
from .hooks import recording_outsiders
from .named_weights import NamedWeights
from .snapshot import Snapshot
from .structure import Leaf, Objects, leaves


@dataclass
class TracedCall:
    """The program takes the weights and then the arguments' tensors. It returns `made` and then `buffers`.

    `after` is the skeleton of the arguments and the result once the call is over. `made` are its tensors that are new,
    or that the call wrote to. `outsiders` are the modules that it called and that are not its submodules.
    """

    program: Program
    after: Any
    made: list[Leaf]
    buffers: list[tuple[Address, torch.dtype]]
    sets_attributes: bool
    outsiders: list[torch.nn.Module]


def trace_call(module: torch.nn.Module, weights: NamedWeights, given: Any, alone: bool = False) -> TracedCall:
    """`given` is the skeleton of `(args, kwargs)`. With `alone`, the module's own hooks are left out."""
    inputs, found = leaves(given), []

    @delegates
    def call(arrays: Sequence[Array], before: Snapshot) -> list[Array]:
        objects = traced_objects(inputs, arrays)
        untouched = {leaf.number: array for leaf, array in zip(inputs, arrays, strict=True)}
        args, kwargs = objects.build(given)
        after = objects.describe(((args, kwargs), (module.forward if alone else module)(*args, **kwargs)))
        made = [
            leaf for leaf in leaves(after) if value_of(objects.known[leaf.number]) is not untouched.get(leaf.number)
        ]
        buffers = before.claim(lambda part, name, value: name in part._buffers and value is not None)
        found.append((after, made, [(at, tensor.dtype) for at, tensor in buffers.items()], bool(before.changes())))
        return [value_of(tensor) for tensor in (*(objects.known[leaf.number] for leaf in made), *buffers.values())]

    with recording_outsiders(module) as outsiders:
        program = weights.trace(call, shapes_of(inputs))
    return TracedCall(program, *found[0], outsiders)


def shapes_of(tensors: Sequence[Leaf]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(leaf.shape, jax_dtype(leaf.dtype)) for leaf in tensors]


def traced_objects(tensors: Sequence[Leaf], arrays: Sequence[Array]) -> Objects:
    return Objects({leaf.number: traced(array, leaf.dtype) for leaf, array in zip(tensors, arrays, strict=True)})
