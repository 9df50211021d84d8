"""The Pallas kernel for sequences that have one new token.

A product takes hundreds of cycles to come out of the matrix unit, and one token's chunk of keys is too little work to
hide that. So the sequences' chunks are laid end to end, and each step takes several, whoever they belong to, while the
next step's pages arrive.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, pad_axis, round_up
from .paged import AttentionConfig, Cache
from .streaming import (
    KernelTarget,
    Softmax,
    across,
    await_copies,
    clear_rows,
    clear_rows_before,
    for_each_row,
    logits,
    page_buffers,
    start_copies,
    widen,
)


@dataclass(frozen=True)
class DecodeBlocks:
    """KV heads and sequences in a grid step, keys in a chunk, and chunks in a step of the loop."""

    heads: int
    sequences: int
    chunk: int
    chunks: int


class _Cursor(NamedTuple):
    """The next chunk to fetch. Then the pages on their way to this buffer, and the chunks that they leave short."""

    sequence: Array
    key: Array
    pages: Array
    shorts: Array


class _DecodeSchedule(NamedTuple):
    """For each buffer: its chunks' sequences and first keys, which chunks are short, and the cursor's two counts."""

    sequence: Any
    key: Any
    short: Any
    counts: Any


def _kernel(
    scalars: Any,
    lengths: Any,
    table: Any,
    q: Any,
    sinks: Any,
    slopes: Any,
    cache: Any,
    out: Any,
    buffers: Any,
    semaphores: Any,
    plan: _DecodeSchedule,
    softmax: Softmax,
    *,
    blocks: DecodeBlocks,
    attention_config: AttentionConfig,
) -> None:
    page_size, base = cache.shape[3], pl.program_id(1) * blocks.sequences
    layer = cache.at[scalars[0], :, pl.ds(pl.program_id(0) * blocks.heads, blocks.heads)]
    last = jnp.minimum(scalars[1] - base, blocks.sequences) - 1

    def first_visible(sequence: Array) -> Array:
        return attention_config.first_visible(lengths[base + sequence] - 1)

    def first_key(sequence: Array) -> Array:
        visible = first_visible(sequence)
        return visible - lax.rem(visible, page_size)

    def chunk_in(buffer: Array, i: Any) -> Any:
        return buffers.at[buffer, :, pl.ds(pl.multiple_of(i * blocks.chunk, blocks.chunk), blocks.chunk)]

    def fetch(buffer: Array, i: Array | int, cursor: _Cursor, *, unroll: bool) -> _Cursor:
        """Chunks past the end of the last sequence have no pages, and change nothing."""
        sequence, key, pages, shorts = cursor
        left, page = lengths[base + sequence] - key, lax.div(key, page_size)
        place, semaphore = chunk_in(buffer, i), semaphores.at[buffer]
        pages += start_copies(layer, lambda j: table[sequence, 0, page + j], left, place, semaphore, unroll=unroll)
        plan.sequence[buffer, i], plan.key[buffer, i], plan.short[buffer, shorts] = sequence, key, i
        short = left < blocks.chunk
        if attention_config.is_local:
            short |= key < first_visible(sequence)
        following = jnp.minimum(sequence + (left <= blocks.chunk), last)
        key = jnp.where(following > sequence, first_key(following), key + blocks.chunk)
        return _Cursor(following, key, pages, shorts + short)

    def close(buffer: Array, cursor: _Cursor) -> _Cursor:
        plan.counts[buffer, 0], plan.counts[buffer, 1] = cursor.pages, cursor.shorts
        return cursor._replace(pages=zero, shorts=zero)

    def attend(state: Softmax, sequence: Array, key: Array, scores: Array, chunk: Any) -> Softmax:
        position = lengths[base + sequence] - 1
        distance = key - position + lax.broadcasted_iota(jnp.int32, scores.shape[1:], 1)
        visible = distance <= 0
        if attention_config.is_local:
            visible &= distance >= attention_config.first_visible(position) - position
        if slopes is not None:
            scores += across(slopes[...], blocks.chunk) * distance.astype(jnp.float32)
        state = jax.tree.map(partial(jnp.where, key == first_key(sequence)), softmax.initial(sinks), state)
        state = state.update(jnp.where(visible, scores, -jnp.inf), widen(chunk[:, :, -out.shape[3] :], out.dtype))
        out[sequence] = state.result().astype(out.dtype)  # storing every time is cheaper than a branch
        return state

    def step(turn: tuple[Array, _Cursor]) -> tuple[Array, _Cursor]:
        buffer, cursor = turn
        await_copies(plan.counts[buffer, 0], page_size, buffers.at[buffer], semaphores.at[buffer])

        @pl.loop(0, plan.counts[buffer, 1])
        def _(n: Array) -> None:
            i = plan.short[buffer, n]
            sequence = plan.sequence[buffer, i]
            key = plan.key[buffer, i]
            values = chunk_in(buffer, i).at[:, :, -out.shape[3] :]
            clear_rows(values, lengths[base + sequence] - key)
            if attention_config.is_local:
                clear_rows_before(values, first_visible(sequence) - key)

        work = [(plan.sequence[buffer, i], plan.key[buffer, i], chunk_in(buffer, i)) for i in range(blocks.chunks)]
        # The matrix unit works in the order written, so every score is asked for before the first is needed.
        scores = [logits(q[sequence], chunk, attention_config) for sequence, _, chunk in work]
        state = softmax.load()
        for i, (sequence, key, chunk) in enumerate(work):
            state = attend(state, sequence, key, scores[i], chunk)
            cursor = fetch(buffer, i, cursor, unroll=True)
        softmax.store(state)
        return 1 - buffer, close(buffer, cursor)

    def fill(buffer: Array, cursor: _Cursor) -> _Cursor:
        return close(buffer, lax.fori_loop(0, blocks.chunks, partial(fetch, buffer, unroll=False), cursor))

    zero = jnp.int32(0)

    @pl.when(last >= 0)
    def _() -> None:
        cursor = lax.fori_loop(0, 2, fill, _Cursor(zero, first_key(zero), zero, zero))
        lax.while_loop(lambda turn: plan.counts[turn[0], 0] > 0, step, (zero, cursor))


def decode(
    q: Float[Array, "sequences heads key_lanes"],
    cache: Cache,
    scalars: Int32[Array, "2"],
    lengths: Int32[Array, " sequences"],
    table: Int32[Array, "sequences pages"],
    sinks: Array | None,
    slopes: Array | None,
    *,
    value_lanes: int,
    attention_config: AttentionConfig,
    blocks: DecodeBlocks,
    target: KernelTarget,
) -> Float[Array, "sequences heads value_lanes"]:
    """`scalars` holds the layer and the number of sequences. The results of those past that number are not written."""
    (count, heads, key_lanes), kv_heads = q.shape, cache.shape[2]
    group = heads // kv_heads
    q, rows = q.reshape(count, kv_heads, group, key_lanes), round_up(group, 8)
    sinks, slopes = for_each_row(sinks, kv_heads, rows), for_each_row(slopes, kv_heads, rows)

    def by_sequence(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((blocks.sequences, blocks.heads, rows, lanes), lambda head, block, *_: (block, head, 0, 0))

    by_head = pl.BlockSpec((blocks.heads, rows, LANES), lambda head, *_: (head, 0, 0))
    out = pl.pallas_call(
        partial(_kernel, blocks=blocks, attention_config=attention_config),
        jax.ShapeDtypeStruct((count, kv_heads, rows, value_lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(kv_heads // blocks.heads, count // blocks.sequences),
            in_specs=[
                pl.BlockSpec(
                    (blocks.sequences, 1, table.shape[1]), lambda _, block, *__: (block, 0, 0), memory_space=pltpu.SMEM
                ),
                by_sequence(key_lanes),
                *(None if array is None else by_head for array in (sinks, slopes)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_sequence(value_lanes),
            scratch_shapes=[
                page_buffers(cache, blocks.heads, blocks.chunks * blocks.chunk),
                pltpu.SemaphoreType.DMA((2,)),
                _DecodeSchedule(*(pltpu.SMEM((2, size), jnp.int32) for size in (*[blocks.chunks] * 3, 2))),
                Softmax.scratch(blocks.heads, rows, value_lanes),
            ],
        ),
        **target.options("paged_decode"),
    )(scalars, lengths, table[:, None], pad_axis(q, 2, rows), sinks, slopes, cache)
    return out[:, :, :group].reshape(count, heads, value_lanes)
