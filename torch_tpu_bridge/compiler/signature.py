"""Takes a program apart into its structure and its numbers. Programs of one structure can share an executable."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from .ir import Node, Program, Value

# The parameters that count entries of an axis. All others belong to the structure.
SIZE_PARAMS = {"k", "length", "limit_indices", "new_sizes", "padding", "padding_config", "reps", "shape", "slice_sizes"}
SIZE_PARAMS |= {"start_indices"}


class Structure(NamedTuple):
    """A program without its sizes and constants, as a key."""

    inputs: Hashable
    nodes: tuple[Hashable, ...]
    outputs: Hashable


@dataclass(frozen=True, eq=False)
class Signature:
    """All that a program computes: two programs with equal fields give equal results.

    Attributes:
        structure: Its primitives, their other parameters, which values they read, all types, and the weights' shapes.
        sizes: Each number of each shape and size parameter.
        constants: Its constants, one for each use.
        entries: How many entries a node's result has on average, as a measure of the work.
    """

    structure: Structure
    sizes: np.ndarray
    constants: list[np.ndarray]
    entries: float

    @staticmethod
    def of(program: Program) -> "Signature":
        sizes: list[int] = []
        constants: list[np.ndarray] = []

        def constant(value: Value, _: object) -> None:
            constants.append(np.asarray(value.constant, value.dtype))

        blank = substituted(program, sizes.append, constant)
        return Signature(_structure(blank), np.array(sizes, np.int64), constants, entries_of(program))


def substituted(program: Program, size: Callable[[int], Any], constant: Callable[[Value, Any], Any]) -> Program:
    """A copy with what the functions give for each number, which they are asked for in the order of a `Signature`.

    `constant` takes a constant and its new shape, and gives its `fitted`.
    """
    copies: dict[Value, Value] = {}

    def sized(x: Any) -> Any:
        return tuple(map(sized, x)) if isinstance(x, tuple | list) else size(x)

    def defined(value: Value) -> Value:
        shape = value.shape if value.is_weight else tuple(map(size, value.shape))
        copies[value] = Value(shape, value.dtype, name=value.name, is_weight=value.is_weight)
        return copies[value]

    def read(value: Value) -> Value:
        if value in copies:
            return copies[value]
        shape = tuple(map(size, value.shape))
        return Value(shape, value.dtype, value.constant, fitted=constant(value, shape))

    def copied(node: Node) -> Node:
        params = {name: sized(x) if name in SIZE_PARAMS and _is_sizes(x) else x for name, x in node.params.items()}
        return replace(node, params=params, inputs=[*map(read, node.inputs)], outputs=[*map(defined, node.outputs)])

    return Program([*map(defined, program.inputs)], [*map(copied, program.nodes)], [*map(read, program.outputs)])


def values_of(program: Program) -> Iterator[Value]:
    """Each value of a program, once for each place where it is defined or read."""
    yield from program.inputs
    for node in program.nodes:
        yield from node.inputs
        yield from node.outputs
    yield from program.outputs


def entries_of(program: Program) -> float:
    return sum(math.prod(value.shape) for node in program.nodes for value in node.outputs) / max(len(program.nodes), 1)


def _is_sizes(x: object) -> bool:
    return all(map(_is_sizes, x)) if type(x) in (tuple, list) else isinstance(x, int | np.integer)  # type: ignore[call-overload]


def _structure(blank: Program) -> Structure:
    numbers: dict[Value, int] = {}

    def described(values: list[Value]) -> Hashable:
        """A value is described where it first appears, and has its number from then on."""
        found = []
        for value in values:
            found.append(numbers.get(value, (value.shape, value.dtype, value.name)))
            numbers.setdefault(value, len(numbers))
        return tuple(found)

    inputs = described(blank.inputs)
    nodes = [(x.primitive, _key(x.params), described(x.inputs), described(x.outputs)) for x in blank.nodes]
    return Structure(inputs, tuple(nodes), described(blank.outputs))


def _key(x: Any) -> Hashable:
    """Equal only for parameters that mean the same. A jaxpr goes by its contents, since its text omits some."""
    if x is None or type(x) in (int, str, bool):
        return x
    if isinstance(x, dict):
        return tuple((name, _key(value)) for name, value in x.items())
    if isinstance(x, tuple | list):
        return type(x), *map(_key, x)
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return object()
    if isinstance(x, np.ndarray | np.generic | jax.Array | float | complex):
        array = np.asarray(x)
        return array.shape, array.dtype, array.tobytes()
    if isinstance(x, core.Jaxpr):
        return _jaxpr_key(x)
    return (type(x), x) if isinstance(x, Hashable) else object()


def _jaxpr_key(jaxpr: core.Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def described(variables: list[Any]) -> Hashable:
        return tuple(
            (x.aval, _key(np.asarray(x.val)) if isinstance(x, core.Literal) else numbers.setdefault(x, len(numbers)))
            for x in variables
        )

    inputs = described([*jaxpr.constvars, *jaxpr.invars])
    equations = [(x.primitive, _key(x.params), described(x.invars), described(x.outvars)) for x in jaxpr.eqns]
    return inputs, _key(jaxpr.consts), tuple(equations), described(jaxpr.outvars)
