"""The flat form of a jaxpr that the passes work on."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..errors import UnsupportedError

# Calls that only group or annotate their body.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    token_axis: int | None = None


@dataclass(eq=False)
class Node:
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    traceback: Any
    scope: str = ""

    @property
    def name(self) -> str:
        return self.primitive.name

    def named(self) -> AbstractContextManager[Any]:
        """Within this, what is traced goes by the module's name in a profile."""
        return jax.named_scope(self.scope) if self.scope else nullcontext()

    @property
    def place(self) -> str:
        """The line of the model that this came from."""
        frames = self.traceback.frames if self.traceback else []
        places = (
            f"{f.function_name}, {f.file_name}:{f.line_num}" for f in frames if f.function_name.endswith("forward")
        )
        return next((place for place in places if "/torch/nn/" not in place), "an unknown place")


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def same_as(self, other: "Program") -> bool:
        """Whether the two apply the same primitives, with the same parameters and constants."""
        pairs = zip(self.nodes, other.nodes, strict=False)
        return self.same_constants(other) and all(
            a.params == b.params or repr(a.params) == repr(b.params) for a, b in pairs
        )

    def same_constants(self, other: "Program") -> bool:
        """The same, but their shapes may differ."""
        names = [[node.name for node in program.nodes] for program in (self, other)]
        read = ([*(value for node in p.nodes for value in node.inputs), *p.outputs] for p in (self, other))
        return names[0] == names[1] and all(map(same_constant, *read))

    def digest(self) -> str:
        """Equal for programs that are the same, in any process."""
        numbers, found = {value: number for number, value in enumerate(self.inputs)}, hashlib.sha256()
        for node in self.nodes:
            numbers |= {value: len(numbers) + index for index, value in enumerate(node.outputs)}
            operands = [numbers[x] if x in numbers else np.asarray(x.constant).tobytes() for x in node.inputs]
            found.update(repr((node.name, re.sub(" at 0x\\w+", "", repr(node.params)), operands)).encode())
        found.update(repr([numbers.get(value) for value in self.outputs]).encode())
        return found.hexdigest()

    def origins(self) -> dict[Value, Hashable]:
        """For each value that only rearranges another, a key that is equal for the same rearrangements of it."""
        found: dict[Value, Hashable] = {}
        for node in self.nodes:
            if node.name in ("convert_element_type", "reshape", "squeeze", "transpose"):
                found[node.outputs[0]] = found.get(node.inputs[0], node.inputs[0]), node.name, repr(node.params)
        return found

    def last_matmul(self) -> Node:
        return next(node for node in reversed(self.nodes) if node.name == "dot_general")

    def between(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> "Program":
        """The part that computes `outputs` from `inputs`. Its inputs are those of either program that it reads."""
        given, outputs = dict.fromkeys(inputs), list(outputs)
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(value in needed and value not in given for value in node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        return Program([value for value in given | dict.fromkeys(self.inputs) if value in needed], nodes[::-1], outputs)


def same_constant(a: Value, b: Value) -> bool:
    if a.constant is None or b.constant is None:
        return a.constant is b.constant
    return np.array_equal(a.constant, b.constant, equal_nan=True)


def _fold_transposes(nodes: Sequence[Node]) -> None:
    """Have a product read a matrix itself, so that `x @ w.T` and `linear(x, w)` look alike to the passes."""
    sources: dict[Value, Value] = {}
    for node in nodes:
        if node.name == "transpose" and tuple(node.params["permutation"]) == (1, 0):
            sources[node.outputs[0]] = node.inputs[0]
        while node.name == "dot_general" and node.inputs[1] in sources:
            (left, right), batch = node.params["dimension_numbers"]
            if len(right) != 1:
                break
            numbers = (left, (1 - right[0],)), (batch[0], tuple(1 - axis for axis in batch[1]))
            node.params = node.params | {"dimension_numbers": numbers}
            node.inputs = [node.inputs[0], sources[node.inputs[1]]]


def trace(function: Callable[..., Any], *args: jax.ShapeDtypeStruct) -> Program:
    """Trace `function`, inline its calls, and drop what its results do not depend on.

    A node's scope is the innermost named scope that is written in angle brackets.
    """
    nodes: list[Node] = []

    def fresh(var: Any, constant: Any = None) -> Value:
        return Value(var.aval.shape, var.aval.dtype, constant)

    def inline(jaxpr: Any, inputs: Sequence[Value], caller: Any, outer: str) -> list[Value]:
        values = {var: fresh(var, constant) for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Value:
            return fresh(var, var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            operands, traceback = [read(var) for var in eqn.invars], caller or eqn.source_info.traceback
            scope = ["", *re.findall(r"<([^<>]+)>", str(eqn.source_info.name_stack))][-1] or outer
            if body := _CALLS.get(eqn.primitive.name):
                results = inline(eqn.params[body], operands, traceback, scope)
            else:
                results = [fresh(var) for var in eqn.outvars]
                nodes.append(Node(eqn.primitive, eqn.params, operands, results, traceback, scope))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    inputs = [Value(arg.shape, arg.dtype) for arg in args]
    outputs = inline(jax.make_jaxpr(function)(*args), inputs, None, "")
    _fold_transposes(nodes)
    live = Program(inputs, nodes, outputs).between(inputs, outputs).nodes
    if reasons := dict.fromkeys(node.params["reason"] for node in live if node.name == "refusal"):
        raise UnsupportedError(". ".join(reasons))
    return Program(inputs, live, outputs)
