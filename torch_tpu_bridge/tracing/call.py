"""Traces one call of any module to a program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import torch
from jax import Array

from ..blame import delegates
from ..compiler.ir import Program
from ..ops.dispatch import traced, value_of
from ..ops.tensor import jax_dtype
from .attributes import Address
from .hooks import recording_external_modules
from .named_weights import NamedWeights
from .snapshot import Snapshot
from .structure import Leaf, Objects, Skeleton, leaves

type Source = str | int  # an input of a call: a weight's name, or the number of an argument's tensor


@dataclass(frozen=True)
class TracedBackward:
    """What is known of a call's backward pass. Results go by their index among the program's outputs.

    Attributes:
        differentiable: The results that require gradients.
        reached: The inputs whose gradients the program returns after its results.
        upstream_of: For a result that others were computed from, those others.
        error: What the pass raised, which is kept for a caller who asks for it. The program then has no gradients.
    """

    differentiable: list[int]
    reached: list[Source]
    upstream_of: dict[int, frozenset[int]] = field(default_factory=dict)
    error: Exception | None = None


@dataclass
class TracedCall:
    """A traced call: its program, and what is needed to rebuild its Python result and side effects.

    The program takes the weights and then the arguments' tensors. It returns `made` and then `buffers`.

    `after` is the skeleton of the arguments and the result once the call is over. `made` are its tensors that are new,
    or that the call wrote to. `external_modules` are the modules that it called and that are not its submodules.
    """

    program: Program
    after: Skeleton
    made: list[Leaf]
    buffers: list[tuple[Address, torch.dtype]]
    sets_attributes: bool
    external_modules: list[torch.nn.Module]
    backward: TracedBackward | None = None


class _Effects(NamedTuple):
    """The fields of a `TracedCall` that are noted while the module runs."""

    after: Skeleton
    made: list[Leaf]
    buffers: list[tuple[Address, torch.dtype]]
    sets_attributes: bool


def trace_call(module: torch.nn.Module, weights: NamedWeights, given: Skeleton, alone: bool = False) -> TracedCall:
    """Trace a call whose `(args, kwargs)` have the skeleton `given`. `alone` skips the module's own hooks."""
    inputs = leaves(given)
    effects: list[_Effects] = []  # the module may be traced several times, and the program is that of the first

    @delegates
    def call(arrays: Sequence[Array], before: Snapshot) -> list[Array]:
        objects = traced_objects(inputs, arrays)
        originals = {leaf.number: array for leaf, array in zip(inputs, arrays, strict=True)}
        args, kwargs = objects.build(given)
        function = module.forward if alone else module
        result = function(*args, **kwargs)
        after = objects.describe(((args, kwargs), result))
        made = [
            leaf for leaf in leaves(after) if value_of(objects.known[leaf.number]) is not originals.get(leaf.number)
        ]
        buffers = before.claim(lambda owner, name, value: name in owner._buffers and value is not None)
        buffer_types = [(address, tensor.dtype) for address, tensor in buffers.items()]
        effects.append(_Effects(after, made, buffer_types, sets_attributes=bool(before.changes())))
        outputs = [objects.known[leaf.number] for leaf in made]
        return [value_of(tensor) for tensor in (*outputs, *buffers.values())]

    with recording_external_modules(module) as external_modules:
        program = weights.trace(call, shapes_of(inputs))
    return TracedCall(program, *effects[0], external_modules)


def shapes_of(tensors: Sequence[Leaf]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(leaf.shape, jax_dtype(leaf.dtype)) for leaf in tensors]


def traced_objects(tensors: Sequence[Leaf], arrays: Sequence[Array]) -> Objects:
    """An object table in which each leaf is a traced tensor that wraps its array."""
    return Objects({leaf.number: traced(array, leaf.dtype) for leaf, array in zip(tensors, arrays, strict=True)})
