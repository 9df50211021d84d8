"""The IR: a program is a flat list of JAX primitives over values. Passes rewrite it, and annotate it in place."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from ..parallel.layout import Layout

type Labels = Sequence[Hashable]
type Column = tuple["Value", ...]  # the values that play one part in a loop, by round


@dataclass(eq=False)
class Value:
    """An array of a program: an input, a constant, or a node's result.

    Attributes:
        name: An input's name.
        is_weight: Whether it is an input that stays the same from step to step.
        token_axis: The axis whose length follows the number of tokens.
        token_run: How many entries of that axis each token has, if they lie together.
        layout: How it is partitioned over the devices. None is replicated.
        quantization: How a weight is stored, if not in `dtype`.
        fitted: In a program with dynamic shapes, a constant as an affine function of the context length, or its slot.
    """

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    name: str = ""
    is_weight: bool = False
    token_axis: int | None = None
    token_run: int | None = None
    layout: Layout | None = None
    quantization: Hashable = None
    fitted: Any = None


@dataclass(frozen=True)
class Subscripts:
    """Which axes of a node's operands and results go together, as in an einsum.

    Entry `i` of a result depends only on entry `i` of each operand that shares the label. Such an axis can be
    partitioned or made any length. `None` promises nothing. The results for parts of a `summed` axis add up.
    """

    operands: Sequence[Labels]
    result: Labels
    summed: Labels = ()


@dataclass(frozen=True)
class NodeSharding:
    """How a node runs on each device: the layouts that it needs of its operands, and that of its results.

    Attributes:
        partial: Whether a contracted axis is partitioned, so that each device computes a partial sum.
        all_reduce: Whether the result is then summed over the devices.
        scope: The name that the all-reduce goes by, in a profile and to `plan`.
        columns: For a slice along the partitioned axis, what it takes of a device's shard.
    """

    operands: tuple[Layout | None, ...]
    result: Layout | None = None
    partial: bool = False
    all_reduce: bool = False
    scope: str = "all_reduce"
    columns: tuple[int, int] | None = None


class DynamicForm(NamedTuple):
    """A node's parameters and shapes, with an `Affine` or a `Slot` for each number that varies from run to run."""

    params: dict[str, Any]
    operands: Sequence[Sequence[Any]]
    result: Sequence[Any]


@dataclass(eq=False)
class Node:
    """One application of a primitive. `scope` is the path of the module that made it."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    traceback: Any = None
    scope: str = ""
    sharding: NodeSharding | None = None
    dynamic: DynamicForm | None = None

    @property
    def name(self) -> str:
        return self.primitive.name

    def named(self) -> AbstractContextManager[Any]:
        """A context in which JAX operations go by the module's name in a profile."""
        return jax.named_scope(self.scope) if self.scope else nullcontext()

    @property
    def place(self) -> str:
        """The line of the model that this came from."""
        for frame in self.traceback.frames if self.traceback else []:
            if frame.function_name.endswith("forward") and "/torch/nn/" not in frame.file_name:
                return f"{frame.function_name}, {frame.file_name}:{frame.line_num}"
        return "an unknown place"


@dataclass(eq=False)
class Loop:
    """A stretch of nodes that repeats. The second round is the body, since the first may use a value in two parts.

    Attributes:
        carried: For each value that comes from the round before: what the first round reads, and what the next will.
        weights: The weights that differ from round to round.
        constants: The constants that do.
        results: For each value of the last round that is read later, its counterpart in the body.
    """

    rounds: list[list[Node]]
    carried: dict[Value, tuple[Value, Value]] = field(default_factory=dict)
    weights: dict[Value, Column] = field(default_factory=dict)
    constants: dict[Value, Column] = field(default_factory=dict)
    results: dict[Value, Value] = field(default_factory=dict)

    @property
    def body(self) -> list[Node]:
        return self.rounds[1]


@dataclass(eq=False)
class Program:
    """A function from `inputs` to `outputs`.

    A language model's first output is its logits, and `output_names` are those of the rest. `tokens` is how many
    tokens it was traced with.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    tokens: int = 1
    loops: list[Loop] = field(default_factory=list)
    output_names: tuple[str, ...] = ()

    @property
    def weights(self) -> dict[str, Value]:
        return {value.name: value for value in self.inputs if value.is_weight}

    @property
    def arguments(self) -> list[Value]:
        """The inputs that are not weights."""
        return [value for value in self.inputs if not value.is_weight]

    def rolled(self) -> set[Node]:
        """The nodes that lie in a loop."""
        return {node for loop in self.loops for nodes in loop.rounds for node in nodes}

    def statements(self) -> list[Node | Loop]:
        """The nodes in order, with each loop in the place of its own."""
        starts: dict[Node, Node | Loop] = {loop.rounds[0][0]: loop for loop in self.loops}
        rolled = self.rolled()
        return [starts.get(node, node) for node in self.nodes if node in starts or node not in rolled]

    def argument(self, name: str) -> Value:
        return next(value for value in self.arguments if value.name == name)

    def between(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> "Program":
        """The part that computes `outputs` from `inputs`. Its inputs are those of either program that it reads."""
        given = dict.fromkeys(inputs)
        outputs = list(outputs)
        needed = set(outputs)
        nodes = []
        for node in reversed(self.nodes):
            if any(value in needed and value not in given for value in node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        read = [value for value in given | dict.fromkeys(self.inputs) if value in needed]
        kept = set(nodes)
        loops = [loop for loop in self.loops if loop.body[0] in kept]
        return Program(read, nodes[::-1], outputs, self.tokens, loops)

    def used(self) -> "Program":
        """The same program, without the inputs and nodes that no output depends on."""
        return self.between([], self.outputs)

    def copy(self) -> "Program":
        """A copy that shares no value or node, and has no loops."""
        copies: dict[Value, Value] = {}

        def copied(values: list[Value]) -> list[Value]:
            return [copies.setdefault(value, replace(value)) for value in values]

        nodes = [replace(node, inputs=copied(node.inputs), outputs=copied(node.outputs)) for node in self.nodes]
        return Program(copied(self.inputs), nodes, copied(self.outputs), self.tokens)

    def same_as(self, other: "Program") -> bool:
        """Whether the two apply the same primitives, with the same parameters and constants."""
        if not self.same_constants(other):
            return False
        pairs = zip(self.nodes, other.nodes, strict=True)
        return all(a.params == b.params or repr(a.params) == repr(b.params) for a, b in pairs)

    def same_constants(self, other: "Program") -> bool:
        """Whether the two apply the same primitives to the same constants. Their shapes may differ."""
        if [node.name for node in self.nodes] != [node.name for node in other.nodes]:
            return False
        return all(map(same_constant, self._values_read(), other._values_read()))

    def digest(self) -> str:
        """A hash that is equal for programs that are the same, in any process."""
        numbers = {value: number for number, value in enumerate(self.inputs)}
        found = hashlib.sha256()
        for node in self.nodes:
            numbers |= {value: len(numbers) + index for index, value in enumerate(node.outputs)}
            operands = [numbers[x] if x in numbers else np.asarray(x.constant).tobytes() for x in node.inputs]
            params = re.sub(" at 0x\\w+", "", repr(node.params))
            found.update(repr((node.name, params, operands)).encode())
        found.update(repr([numbers.get(value) for value in self.outputs]).encode())
        return found.hexdigest()

    def _values_read(self) -> list[Value]:
        return [*(value for node in self.nodes for value in node.inputs), *self.outputs]


def same_constant(a: Value, b: Value) -> bool:
    if a.constant is None or b.constant is None:
        return a.constant is b.constant
    return np.array_equal(a.constant, b.constant, equal_nan=True)
