"""Finds the LM head, so that a step computes logits only for the tokens that need them."""

import math

from ...errors import UnsupportedError
from ..ir import Node, Program, Value
from ..primitives.markers import head_p
from .options import PassOptions


def mark_head(program: Program, options: PassOptions | None = None) -> Program:
    """Put a `head` marker on the activations of the last matmul that the logits depend on, unless there is one.

    The logits are the first output. If no matmul leads to them, the marker goes on the logits themselves.
    """
    if any(node.primitive is head_p for node in program.nodes):
        return program
    activations = set(program.arguments)
    reader = None
    for node in program.between([], program.outputs[:1]).nodes:
        if not activations.isdisjoint(node.inputs):
            activations.update(node.outputs)
            reader = node if node.name == "dot_general" else reader
    operands = reader.inputs if reader else program.outputs
    side = next((side for side, value in enumerate(operands) if value in activations), 0)
    hidden = operands[side]
    operands[side] = Value(hidden.shape, hidden.dtype)
    at = program.nodes.index(reader) if reader else len(program.nodes)
    program.nodes.insert(at, Node(head_p, {}, [hidden], [operands[side]]))
    return program


def head_input(program: Program) -> Value:
    """The hidden states that the marker is on."""
    return next(node.inputs[0] for node in program.nodes if node.primitive is head_p)


def can_cut_at_head(program: Program) -> bool:
    """Whether the marked hidden states have a row for each token, and the head needs only them and the weights."""
    hidden = head_input(program)
    head = program.between([hidden], program.outputs[:1])
    by_token = math.prod(hidden.shape[:-1]) == max(hidden.shape[:-1], default=0) == program.tokens
    return by_token and head.arguments == [hidden]


def check_head(program: Program, options: PassOptions) -> Program:
    """Raise unless the program can be cut at its head. It changes nothing."""
    if not can_cut_at_head(program):
        raise UnsupportedError("The model's logits are not a function of each token's last hidden state")
    return program
