"""Cuts a joint program, which has a call's forward and backward passes, into a program for each."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from .ir import Node, Program, Value
from .primitives.gradient import gradient_p

_VIEWS = {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}


class JointProgram:
    """A forward program that also returns residuals, and a backward program for each set of results with gradients.

    Attributes:
        cotangents: The backward pass's inputs, by the index of their result.
        gradients: Its outputs, by the index of their input.
        residuals: What the forward program returns after the results.
        inputs: The program's inputs that either pass reads, with their indices.
        saved: The indices of the inputs that the backward pass reads as they are, as autograd would save them.
    """

    def __init__(
        self, program: Program, results: Sequence[Value], cotangents: dict[int, Value], gradients: dict[int, Value]
    ) -> None:
        self.cotangents = cotangents
        self.gradients = gradients
        self._program = program
        self._reached_from = _reach(program, cotangents)
        first = next((at for at, node in enumerate(program.nodes) if node.primitive is gradient_p), 0)
        forward_nodes = program.nodes[:first]

        self.residuals = _worth_saving(forward_nodes, program.arguments)
        read = set(self.backward(cotangents).inputs)
        self.residuals = [value for value in self.residuals if value in read]
        self.forward = program.between([], [*results, *self.residuals])
        read.update(self.forward.inputs)
        self.inputs = {value: index for index, value in enumerate(program.inputs) if value in read}

        computed = [value for node in forward_nodes if node.name not in _VIEWS for value in node.outputs]
        read_directly = self._given(cotangents).between([*computed, *cotangents.values()], gradients.values()).inputs
        self.saved = [self.inputs[value] for value in read_directly if value in self.inputs]

    def reached(self, present: Collection[int]) -> list[int]:
        """The inputs that get a gradient, if only the `present` results have one."""
        return [index for index, value in self.gradients.items() if self._is_reached(value, present)]

    def reached_from(self, value: Value) -> frozenset[int]:
        """The results whose gradients contribute to `value`."""
        return self._reached_from.get(value, frozenset())

    def backward(self, present: Collection[int]) -> Program:
        """The program from inputs, residuals and the `present` cotangents to the gradients of the inputs `reached`."""
        known = [*self.residuals, *(self.cotangents[index] for index in present)]
        return self._given(present).between(known, [self.gradients[index] for index in self.reached(present)])

    def _is_reached(self, value: Value, present: Collection[int]) -> bool:
        sources = self.reached_from(value)
        return not sources or not sources.isdisjoint(present)

    def _given(self, present: Collection[int]) -> Program:
        """The joint program, with zeros for each gradient that autograd would not compute.

        Zeros for the absent cotangents alone would not do: an unused branch may turn them into NaN.
        """

        def resolved(node: Node) -> Node:
            if node.primitive is not gradient_p:
                return node
            return replace(node, inputs=node.inputs[:1] if self._is_reached(node.outputs[0], present) else [])

        return replace(self._program, nodes=list(map(resolved, self._program.nodes)))


def _reach(program: Program, cotangents: dict[int, Value]) -> dict[Value, frozenset[int]]:
    """For each value that depends on cotangents, their indices."""
    found = {value: frozenset([index]) for index, value in cotangents.items()}
    for node in program.nodes:
        if sources := [found[value] for value in node.inputs if value in found]:
            union = sources[0] if len(sources) == 1 else frozenset().union(*sources)
            found |= dict.fromkeys(node.outputs, union)
    return found


def _worth_saving(nodes: Sequence[Node], arguments: Sequence[Value]) -> list[Value]:
    """All but views, widening casts and what depends on no argument. The backward pass computes those again.

    So a weight is never held a second time, transposed or cast.
    """
    varying = set(arguments)
    values = []
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            if node.name not in _VIEWS and not _widens(node):
                values += node.outputs
    return values


def _widens(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    return np.dtype(node.outputs[0].dtype).itemsize > np.dtype(node.inputs[0].dtype).itemsize
