"""LSTM, GRU and RNN as a scan. PyTorch's definitions would be unrolled, and compile in time that grows with length."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor
from torch.nn import functional as F

from ...errors import UnsupportedError
from ..lowerings import Lowering, aten
from ..vjp import apply_to_arrays

type State = tuple[Array, ...]
type Cell = Callable[..., State]  # of the input's and the hidden state's parts of the gates, and then the state


def _lstm(x: Array, hidden: Array, h: Array, c: Array) -> State:
    input_gate, forget_gate, candidate, output_gate = jnp.split(x + hidden, 4, -1)
    c = jax.nn.sigmoid(forget_gate) * c + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    h = jax.nn.sigmoid(output_gate) * jnp.tanh(c)
    return h, c


def _gru(x: Array, hidden: Array, h: Array) -> State:
    reset, update, _ = jnp.split(jax.nn.sigmoid(x + hidden), 3, -1)
    candidate = jnp.tanh(jnp.split(x, 3, -1)[2] + reset * jnp.split(hidden, 3, -1)[2])
    return (candidate + update * (h - candidate),)


def _direction(
    cell: Cell, x: Tensor, initial: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """Scan one layer in one direction, and return its output and then its final state.

    `weights` are two matrices, then perhaps two biases, and then perhaps a projection.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) > 3 else (None, torch.zeros(()))
    has_projection = len(weights) % 2 == 1
    dtype = torch.promote_types(x.dtype, torch.float32)
    linear = partial(jnp.inner, precision="highest")

    def scan(input_gates: Array, matrix: Array, bias: Array, projection: Array, *initial: Array) -> State:
        def step(state: State, gates: Array) -> tuple[State, Array]:
            h, *rest = cell(gates, linear(state[0], matrix) + bias, *state)
            if has_projection:
                h = linear(h, projection)
            return (h, *rest), h

        state, out = lax.scan(step, initial, input_gates, reverse=reverse)
        return out, *state

    operands = F.linear(x, weights[0], input_bias), weights[1], hidden_bias, weights[-1], *initial
    results = apply_to_arrays(scan, [operand.to(dtype) for operand in operands], lambda _: dtype)
    return [result.to(x.dtype) for result in results]


def _run(
    cell: Cell, x: Tensor, initial: Tensor | Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """`aten.lstm` and its like: all the layers, each in one direction or both."""
    _, layers, dropout, train, bidirectional, batch_first = options
    directions = 2 if bidirectional else 1
    state_parts = [initial] if isinstance(initial, Tensor) else initial
    initial_states = zip(*state_parts, strict=True)
    scans = zip(initial_states, batched(weights, len(weights) // layers // directions), strict=True)
    if batch_first:
        x = x.transpose(0, 1)
    final_states: list[Any] = []
    for layer in batched(scans, directions):
        if final_states:
            x = F.dropout(x, dropout, train)
        results = [_direction(cell, x, *scan, reverse=index == 1) for index, scan in enumerate(layer)]
        x = torch.cat([result[0] for result in results], -1)
        final_states += [result[1:] for result in results]
    if batch_first:
        x = x.transpose(0, 1)
    return x, *map(torch.stack, zip(*final_states, strict=True))


def _refuse_packed(*_: Any) -> None:
    raise UnsupportedError("A PackedSequence (aten._pack_padded_sequence) has a shape that depends on its lengths")


_CELLS: dict[Any, Cell] = {
    aten.lstm: _lstm,
    aten.gru: _gru,
    aten.rnn_tanh: lambda x, hidden, h: (jnp.tanh(x + hidden),),
    aten.rnn_relu: lambda x, hidden, h: (jax.nn.relu(x + hidden),),
}
RECURRENT: dict[Any, Lowering] = {op.input: partial(_run, cell) for op, cell in _CELLS.items()}
RECURRENT |= dict.fromkeys(
    [aten._pack_padded_sequence, aten._pad_packed_sequence, *(op.data for op in _CELLS)], _refuse_packed
)
