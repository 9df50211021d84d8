"""Cuts an encoder-decoder model at its cross-attention, so that its encoder runs once for each sequence."""

from dataclasses import replace

import numpy as np

from ...errors import UnsupportedError
from ..ir import Node, Program, Value
from ..primitives.cross_attention import cross_attention_p, store_encoded_p
from .options import PassOptions


def split_encoder(program: Program, options: PassOptions) -> Program:
    """Have each cross-attention's keys and values go to the KV cache, where it then finds them.

    The nodes that lead to them stay in the program, and its outputs no longer depend on those.
    """
    for node in [node for node in program.nodes if node.primitive is cross_attention_p]:
        q, k, v, layer = node.inputs
        sharding = node.sharding and replace(node.sharding, operands=node.sharding.operands[1:], result=None)
        params = {"cache_array": node.params["cache_array"]}
        done = Value((), np.dtype(np.int32))
        store = Node(store_encoded_p, params, [k, v, replace(layer)], [done], node.traceback, node.scope, sharding)
        program.nodes.insert(program.nodes.index(node), store)
        node.inputs = [q, _row_of_zeros(k), _row_of_zeros(v), layer]
    if shared := {*encoder_of(program).arguments} & {*program.used().arguments}:
        raise UnsupportedError(f"Its encoder and its decoder both read {', '.join(sorted(x.name for x in shared))}")
    return program


def encoder_of(program: Program) -> Program:
    """The part that fills the cross-attention's pages. It is empty if the model has no encoder."""
    return program.between([], [node.outputs[0] for node in program.nodes if node.primitive is store_encoded_p])


def _row_of_zeros(like: Value) -> Value:
    shape = 1, *like.shape[1:]
    return Value(shape, like.dtype, np.zeros(shape, like.dtype))
