"""The IR as text. docs/architecture.md explains the notation."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .affine import Affine
from .ir import Loop, Node, Program, Value

_LONGEST_PARAMETER = 120
# Parameters that restate a result's type, or that only XLA cares about.
_HIDDEN = {"new_dtype", "new_sizes", "precision", "preferred_element_type", "shape", "weak_type"}


def to_text(program: Program) -> str:
    """A line for each input and node. A loop's body is printed once."""
    return "\n".join(_Printer(program).lines())


class _Printer:
    """Numbers a program's values in the order in which it prints them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._names = {value: f"%{value.name}" for value in program.inputs if value.name}
        self._count = 0

    def lines(self) -> Iterator[str]:
        program = self._program
        for value in program.used().inputs:
            stored = f" stored as {value.quantization}" if value.quantization else ""
            yield f"{'weight' if value.is_weight else 'input'} {self._defined(value)}{stored}"
        for statement in program.statements():
            if isinstance(statement, Loop):
                yield from self._loop(statement)
            else:
                yield self._node(statement)
        yield f"return {self._all(program.outputs)}"

    def _loop(self, loop: Loop) -> Iterator[str]:
        outer = dict(self._names)
        carried = [f"{self._name(value)} = {self._name(first)}" for value, (first, _) in loop.carried.items()]
        yield f"repeat {len(loop.rounds)} times, from {', '.join(carried)} {{"
        for value, column in (loop.weights | loop.constants).items():
            self._names[value] = f"each({self._name(column[0])} .. {self._name(column[-1])})"
        for node in loop.body:
            yield f"  {self._node(node)}"
        yield f"  continue with {self._all(following for _, following in loop.carried.values())}"
        yield "}"
        results = {value: self._name(counterpart) for value, counterpart in loop.results.items()}
        self._names = outer | results

    def _node(self, node: Node) -> str:
        params = {name: value for name, value in node.params.items() if name not in _HIDDEN and value is not None}
        arguments = [*map(self._name, node.inputs), *(f"{name}={_short(value)}" for name, value in params.items())]
        shape = node.dynamic.result if node.dynamic else None
        results = ", ".join(self._defined(value, shape) for value in node.outputs)
        call = f"{node.name}({', '.join(arguments)})"
        if node.sharding and node.sharding.all_reduce:
            call = f"all_reduce({call})"
        return f"{results} = {call}" + (f"  # {node.scope}" if node.scope else "")

    def _defined(self, value: Value, shape: Iterable[Any] | None = None) -> str:
        sizes = [self._size(value, axis, size) for axis, size in enumerate(shape or value.shape)]
        return f"{self._name(value)}: {value.dtype}[{', '.join(sizes)}]"

    def _size(self, value: Value, axis: int, size: int | Affine) -> str:
        if isinstance(size, Affine):
            return f"{size.slope}*context{size.start - size.slope * size.origin:+}"
        text = str(size)
        if axis == value.token_axis:
            each = size // self._program.tokens
            text = "tokens" if each == 1 else f"{each}*tokens"
        if value.layout and value.layout.axis == axis:
            text += f"/{len(value.layout.index)}"
        return text

    def _all(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._name, values))

    def _name(self, value: Value) -> str:
        if value not in self._names:
            if value.constant is None:
                self._names[value] = f"%{self._count}"
                self._count += 1
            elif value.shape:
                self._names[value] = f"constant{list(value.shape)}"
            else:
                self._names[value] = str(np.asarray(value.constant))
        return self._names[value]


def _short(parameter: Any) -> str:
    text = " ".join(str(parameter).split())
    return text if len(text) <= _LONGEST_PARAMETER else f"{text[:_LONGEST_PARAMETER]}..."
