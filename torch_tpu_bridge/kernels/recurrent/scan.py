"""The loops over a batch's segments and their chunks, in XLA, which every recurrence shares.

They make trips only for segments that have tokens, and touch the state array only by slots, so it is never copied.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from ..arrays import ceil_div
from .segments import Segments

# On an accelerator a loop's trip costs more than one sequence's decode. On a CPU it costs next to nothing.
_DECODES_PER_TRIP = 16

type Carry = tuple[Array, Array]  # the results and the state array


class Recurrence(NamedTuple):
    """A recurrence for one sequence. A token whose inputs are all zeros must leave the state as it is.

    Attributes:
        step: Takes the state and one token's inputs, and gives its result and the next state.
        chunk: The same for several tokens.
        chunk_size: The most that it takes.
        shape: The state's, without the padding that it has in a slot.
    """

    step: Callable[..., tuple[Array, Array]]
    chunk: Callable[..., tuple[Array, Array]]
    chunk_size: int
    shape: tuple[int, ...]


def scan_segments(
    recurrence: Recurrence,
    inputs: Sequence[Array],
    out: jax.ShapeDtypeStruct,
    state: Array,
    layer: Int32[Array, ""] | int,
    segments: Segments,
) -> Carry:
    """Run `recurrence` over each segment's rows of `inputs`, and return the results, shaped as `out`, and the state."""
    count = out.shape[0]
    carry = jnp.zeros(out.shape, out.dtype), state
    batch = recurrence, inputs, jnp.int32(layer), segments
    if count > 1:
        carry = _for_each(segments.lengths > 1, partial(_prefill, *batch), carry)
    one_by_one = partial(_for_each, segments.lengths == 1, partial(_decode, *batch))
    return lax.platform_dependent(carry, cpu=one_by_one, default=partial(_decode_in_groups, *batch))


def _for_each(chosen: Array, visit: Callable[[Array, Array, Array], Carry], carry: Carry) -> Carry:
    """Pass `carry` through `visit` with the index of each true entry of `chosen`."""
    indices = jnp.arange(len(chosen), dtype=jnp.int32)

    def first_from(start: Array | int) -> Array:
        return jnp.where(chosen & (indices >= start), indices, len(chosen)).min()

    def body(loop: tuple[Array, Carry]) -> tuple[Array, Carry]:
        i, carry = loop
        return first_from(i + 1), visit(i, *carry)

    return lax.while_loop(lambda loop: loop[0] < len(chosen), body, (first_from(0), carry))[1]


def _load(state: Array, layer: Array, source: Array, shape: tuple[int, ...]) -> Array:
    held = state[layer, jnp.maximum(source, 0)][tuple(map(slice, shape))]
    return jnp.where(source >= 0, held, 0)


def _as_slot(new: Array, state: Array) -> Array:
    return jnp.pad(new, [(0, padded - used) for padded, used in zip(state.shape[2:], new.shape, strict=True)])


def _store(state: Array, layer: Array, destination: Array, new: Array) -> Array:
    corner = layer, destination, *[jnp.int32(0)] * new.ndim
    return lax.dynamic_update_slice(state, _as_slot(new, state)[None, None], corner)


def _decode(
    recurrence: Recurrence,
    inputs: Sequence[Array],
    layer: Array,
    segments: Segments,
    i: Array,
    out: Array,
    state: Array,
) -> Carry:
    token = segments.starts[i]
    old = _load(state, layer, segments.sources[i], recurrence.shape)
    result, new = recurrence.step(old, *(x[token] for x in inputs))
    # Fused into both updates, the read of the slot would make the CPU's compiler copy the whole array.
    result, new = lax.optimization_barrier((result, new))
    out = lax.dynamic_update_index_in_dim(out, result.astype(out.dtype), token, 0)
    return out, _store(state, layer, segments.destinations[i], new)


def _decode_in_groups(
    recurrence: Recurrence, inputs: Sequence[Array], layer: Array, segments: Segments, carry: Carry
) -> Carry:
    size = min(_DECODES_PER_TRIP, len(segments.lengths), len(inputs[0]))
    rank = jnp.cumsum(segments.lengths == 1)

    def one_group(n: Array, carry: Carry) -> Carry:
        out, state = carry

        def step(token: Array, source: Array) -> tuple[Array, Array]:
            result, new = recurrence.step(_load(state, layer, source, recurrence.shape), *(x[token] for x in inputs))
            return result.astype(out.dtype), _as_slot(new, state)

        group = segments.take(rank, n * size, size)
        results, new = jax.vmap(step)(group.starts, group.sources)
        tokens = jnp.where(group.lengths > 0, group.starts, len(out))
        slots = jnp.where(group.lengths > 0, group.destinations, state.shape[1])
        return out.at[tokens].set(results, mode="drop"), state.at[layer, slots].set(new, mode="drop")

    return lax.fori_loop(0, ceil_div(rank[-1], size), one_group, carry)


def _prefill(
    recurrence: Recurrence,
    inputs: Sequence[Array],
    layer: Array,
    segments: Segments,
    i: Array,
    out: Array,
    state: Array,
) -> Carry:
    size = min(recurrence.chunk_size, len(out))

    def one_chunk(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Run one chunk of a segment.

        The window of tokens stops at the batch's end, so it may begin before the chunk.
        """
        out, current = carry
        start = segments.starts[i] + n * size
        first = jnp.minimum(start, len(out) - size)
        tokens = first + jnp.arange(size)
        owned = (tokens >= start) & (tokens < segments.starts[i] + segments.lengths[i])

        def window(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first, size)

        def select(own: Array, other: Array | int) -> Array:
            return jnp.where(lax.expand_dims(owned, range(1, own.ndim)), own, other)

        result, current = recurrence.chunk(current, *(select(window(x), 0) for x in inputs))
        result = select(result.astype(out.dtype), window(out))
        return lax.dynamic_update_slice_in_dim(out, result, first, 0), current

    old = _load(state, layer, segments.sources[i], recurrence.shape)
    out, new = lax.fori_loop(0, ceil_div(segments.lengths[i], size), one_chunk, (out, old))
    return out, _store(state, layer, segments.destinations[i], new)
