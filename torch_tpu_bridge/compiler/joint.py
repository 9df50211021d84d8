"""Joint programs, which hold a call's forward and backward passes, and how one is cut into a program for each.

The backward pass is traced once, with a cotangent for every result. A `gradient` node marks each value that autograd
passes on, so that the pass for any subset of the results can be cut out of it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jax import Array, lax
from jax.extend import core

from .ir import Node, Program, Value

_VIEWS = {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}

gradient_p = core.Primitive("gradient")
gradient_p.def_abstract_eval(lambda value, *causes, **params: value.update(weak_type=False))


def gradient(value: Array, *causes: Array, result: int | None = None) -> Array:
    """Say that autograd computes `value` only if it has one of `causes`, or that it is the cotangent of `result`."""
    return gradient_p.bind(value, *causes, result=result, results=() if result is None else (result,))


def resolve_causes(program: Program) -> dict[Value, frozenset[int]]:
    """Have each `gradient` node name the results that it follows from, in place of its causes. Returns `_reach`."""
    reach = _reach(program)
    for node in program.nodes:
        if node.primitive is gradient_p:
            node.inputs = node.inputs[:1]
            node.params = node.params | {"results": tuple(sorted(reach.get(node.outputs[0], ())))}
    return reach


class JointProgram:
    """A forward program that also returns residuals, and a backward program for each set of results with gradients.

    The program's outputs are `count` results, and then the gradients.

    Attributes:
        results: The indices of all results.
        cotangents: The backward pass's inputs, by the index of their result. A result has none if the gradients that
            it causes do not depend on its own, as for `floor`.
        residuals: What the forward program returns after the results.
        saved: The inputs that the backward pass reads as they are, as autograd would save them.
    """

    def __init__(self, program: Program, count: int) -> None:
        markers = [node for node in program.nodes if node.primitive is gradient_p]
        forward_nodes = program.nodes[: program.nodes.index(markers[0])] if markers else []
        self.results = range(count)
        self.cotangents = {x.params["result"]: x.outputs[0] for x in markers if x.params["result"] is not None}
        self._program = program
        self._gradients = program.outputs[count:]
        self._reach = _reach(program)

        whole = self._given(self.results)
        candidates = _worth_saving(forward_nodes, program.arguments)
        read = set(whole.between([*candidates, *self.cotangents.values()], self._gradients).inputs)
        self.residuals = [value for value in candidates if value in read]
        self.forward = program.between([], [*program.outputs[:count], *self.residuals])

        computed = [value for node in forward_nodes if node.name not in _VIEWS for value in node.outputs]
        read_directly = set(whole.between([*computed, *self.cotangents.values()], self._gradients).inputs)
        self.saved = [value for value in program.inputs if value in read_directly]

    def reached(self, present: Collection[int]) -> list[int]:
        """The indices of the gradients that autograd computes, if only the `present` results have one."""
        return [index for index, value in enumerate(self._gradients) if self._is_reached(value, present)]

    def backward(self, present: Collection[int]) -> Program:
        """The program from inputs, residuals and the `present` cotangents to the gradients that are `reached`."""
        known = [*self.residuals, *(value for index, value in self.cotangents.items() if index in present)]
        return self._given(present).between(known, [self._gradients[index] for index in self.reached(present)])

    def _is_reached(self, value: Value, present: Collection[int]) -> bool:
        return value not in self._reach or not self._reach[value].isdisjoint(present)

    def _given(self, present: Collection[int]) -> Program:
        """The joint program, with zeros for each gradient that autograd would not compute.

        Zeros for the absent cotangents alone would not do: an unused branch may turn them into NaN.
        """

        def resolved(node: Node) -> Node:
            if node.primitive is not gradient_p:
                return node
            (value,) = node.outputs
            if self._is_reached(value, present):
                return Node(lax.copy_p, {}, node.inputs, node.outputs)
            zero = Value((), value.dtype, np.zeros((), value.dtype))
            params = {"shape": value.shape, "broadcast_dimensions": (), "sharding": None}
            return Node(lax.broadcast_in_dim_p, params, [zero], node.outputs)

        return replace(self._program, nodes=list(map(resolved, self._program.nodes)))


def _reach(program: Program) -> dict[Value, frozenset[int]]:
    """For each value that depends on cotangents, the indices of their results."""
    found: dict[Value, frozenset[int]] = {}
    for node in program.nodes:
        sources = [found[value] for value in node.inputs if value in found]
        if node.primitive is gradient_p and node.params["results"]:
            sources = [frozenset(node.params["results"])]
        if sources:
            found |= dict.fromkeys(node.outputs, sources[0] if len(sources) == 1 else frozenset().union(*sources))
    return found


def _worth_saving(nodes: Sequence[Node], arguments: Sequence[Value]) -> list[Value]:
    """The candidates for residuals: all values but views, widening casts and what depends on no argument.

    The backward pass computes those again. So a weight is never held a second time, transposed or cast.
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
