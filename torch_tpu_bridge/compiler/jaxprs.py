"""The compiler's front end: traces a JAX function, and flattens its jaxpr into the IR."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from ..errors import UnsupportedError
from .ir import Node, Program, Value
from .primitives.markers import refusal_p

# Primitives that only group or annotate a body, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def trace(function: Callable[..., Any], *args: jax.ShapeDtypeStruct, weights: Sequence[str] = ()) -> Program:
    """The program that `function` computes, with its calls inlined and its dead code dropped.

    Its first arguments are the `weights` of those names. A node's scope is the innermost named scope that is written
    in angle brackets.
    """
    inputs = [Value(arg.shape, arg.dtype) for arg in args]
    for value, name in zip(inputs, weights, strict=False):
        value.name = name
        value.is_weight = True
    nodes: list[Node] = []
    outputs = _inline(jax.make_jaxpr(function)(*args), inputs, nodes)
    _fold_transposes(nodes)
    live = Program(inputs, nodes, outputs).used().nodes
    if refusals := [node.params for node in live if node.primitive is refusal_p]:
        reasons = dict.fromkeys(each["reason"] for each in refusals)
        missing = dict.fromkeys(operator for each in refusals for operator in each["missing"])
        raise UnsupportedError(". ".join(reasons), missing_operators=tuple(missing))
    _share_tracebacks(live)
    return Program(inputs, live, outputs)


def _share_tracebacks(nodes: Sequence[Node]) -> None:
    """Keep one of each traceback. Each is about as large as its node, and every layer repeats them."""
    distinct: dict[Any, Any] = {}
    for node in nodes:
        node.traceback = distinct.setdefault(node.traceback, node.traceback)


def _inline(jaxpr: Any, inputs: Sequence[Value], nodes: list[Node], caller: Any = None, outer: str = "") -> list[Value]:
    """Append the jaxpr's equations to `nodes`, and return its results."""
    values = {var: _constant(var, x, nodes) for var, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Value:
        return _fresh(var, var.val) if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        traceback = caller or eqn.source_info.traceback
        scopes = re.findall(r"<([^<>]+)>", str(eqn.source_info.name_stack))
        scope = sys.intern(scopes[-1]) if scopes else outer
        if body := _CALLS.get(eqn.primitive.name):
            results = _inline(eqn.params[body], operands, nodes, traceback, scope)
        else:
            results = [_fresh(var) for var in eqn.outvars]
            nodes.append(Node(eqn.primitive, eqn.params, operands, results, traceback, scope))
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _constant(var: Any, constant: Any, nodes: list[Node]) -> Value:
    """The value for a jaxpr's constant. Passes read those with NumPy, so a random key is made anew from its bits."""
    if not jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return _fresh(var, constant)
    with jax.core.eval_context():
        bits = jax.random.key_data(constant)
    rebuilt = jax.make_jaxpr(lambda: jax.random.wrap_key_data(bits, impl=jax.random.key_impl(constant)))()
    return _inline(rebuilt, [], nodes)[0]


def _fresh(var: Any, constant: Any = None) -> Value:
    return Value(var.aval.shape, var.aval.dtype, constant)


def _fold_transposes(nodes: Sequence[Node]) -> None:
    """Have a matmul read a matrix itself, so that `x @ w.T` and `linear(x, w)` look alike to the passes."""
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
