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
from ..lowerings import aten
from ..tensor import traced, value_of

type State = tuple[Array, ...]
type Cell = Callable[..., State]  # of the input's and the hidden state's parts of the gates, and then the state


def _lstm(x: Array, hidden: Array, h: Array, c: Array) -> State:
    keep, forget, new, show = jnp.split(x + hidden, 4, -1)
    c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(keep) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(c), c


def _gru(x: Array, hidden: Array, h: Array) -> State:
    reset, update, _ = jnp.split(jax.nn.sigmoid(x + hidden), 3, -1)
    new = jnp.tanh(jnp.split(x, 3, -1)[2] + reset * jnp.split(hidden, 3, -1)[2])
    return (new + update * (h - new),)


def _direction(
    cell: Cell, x: Tensor, start: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """`weights` are two matrices, then perhaps two biases, and then perhaps a projection."""
    biases = weights[2:4] if len(weights) > 3 else (None, torch.zeros(()))
    gates = F.linear(x, weights[0], biases[0])
    wide = torch.promote_types(x.dtype, torch.float32)
    gates, matrix, bias, last, *first = (
        value_of(t.to(wide)) for t in (gates, weights[1], biases[1], weights[-1], *start)
    )
    times = partial(jnp.inner, precision="highest")

    def step(state: State, gates: Array) -> tuple[State, Array]:
        h, *rest = cell(gates, times(state[0], matrix) + bias, *state)
        h = times(h, last) if len(weights) % 2 else h
        return (h, *rest), h

    state, out = lax.scan(step, tuple(first), gates, reverse=reverse)
    return [traced(array, wide).to(x.dtype) for array in (out, *state)]


def _run(cell: Cell, x: Tensor, start: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    _, layers, dropout, train, bidirectional, batch_first = options
    if dropout and train and layers > 1:
        raise UnsupportedError("A recurrent layer draws random numbers for dropout. Call the module's eval()")
    starts = zip(*([start] if torch.is_tensor(start) else start), strict=True)
    parts = zip(starts, batched(weights, len(weights) // layers // (1 + bidirectional)), strict=True)
    x, states = x.transpose(0, 1) if batch_first else x, []
    for layer in batched(parts, 1 + bidirectional):
        results = [_direction(cell, x, *part, reverse=bool(way)) for way, part in enumerate(layer)]
        x = torch.cat([result[0] for result in results], -1)
        states += [result[1:] for result in results]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*states, strict=True))


def _packed(*_: Any) -> None:
    raise UnsupportedError("A PackedSequence (aten._pack_padded_sequence) has a shape that depends on its lengths")


_CELLS: dict[Any, Cell] = {
    aten.lstm: _lstm,
    aten.gru: _gru,
    aten.rnn_tanh: lambda x, hidden, h: (jnp.tanh(x + hidden),),
    aten.rnn_relu: lambda x, hidden, h: (jax.nn.relu(x + hidden),),
}
RECURRENT: dict[Any, Any] = {op.input: partial(_run, cell) for op, cell in _CELLS.items()}
RECURRENT |= dict.fromkeys(
    [aten._pack_padded_sequence, aten._pad_packed_sequence, *(op.data for op in _CELLS)], _packed
)
