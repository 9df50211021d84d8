"""The Pallas decode kernel, for sequences that have one new token.

A matmul takes hundreds of cycles to come out of the matrix unit, and one token's chunk of keys is too little work to
hide that. So the sequences' chunks are laid end to end, and each step takes several, whoever they belong to, while the
next step's pages arrive.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, pad_axis, round_up
from .paged import AttentionConfig, Cache
from .streaming import (
    KernelTarget,
    OnlineSoftmax,
    ScratchRef,
    await_copies,
    broadcast_lanes,
    clear_rows_before,
    clear_rows_from,
    logits,
    page_buffers,
    per_row,
    shared_kernel,
    start_copies,
    widen,
)


@dataclass(frozen=True)
class DecodeBlocks:
    """The block sizes of the decode kernel."""

    heads: int  # KV heads in a grid step
    sequences: int  # sequences in a grid step
    chunk: int  # keys in a chunk
    chunks: int  # chunks in a step of the loop


class _Cursor(NamedTuple):
    """How far the prefetch has come: the next chunk to fetch, and counts for the buffer that is being filled."""

    sequence: Array
    key: Array
    pages: Array  # on their way to the buffer
    partial_chunks: Array  # those with rows to clear: past the sequence's end, or behind its window


class _DecodeSchedule(NamedTuple):
    """SMEM scratch that says what each of the two buffers holds. Each field has a row for each buffer."""

    sequence: ScratchRef  # of each chunk
    key: ScratchRef  # the position of each chunk's first key
    partial_chunks: ScratchRef  # their indices
    counts: ScratchRef  # the cursor's `pages` and `partial_chunks`


def _kernel(
    scalars: Ref,
    lengths: Ref,
    table: Ref,
    q: Ref,
    sinks: Ref | None,
    slopes: Ref | None,
    cache: Ref,
    out: Ref,
    buffers: Ref,
    semaphores: Ref,
    schedule: _DecodeSchedule,
    softmax: OnlineSoftmax,
    *,
    blocks: DecodeBlocks,
    attention_config: AttentionConfig,
) -> None:
    """One grid step attends for a block of sequences and of KV heads. Sequences count from the block's first."""
    page_size = cache.shape[3]
    value_lanes = out.shape[3]
    base = pl.program_id(1) * blocks.sequences
    layer = cache.at[scalars[0], :, pl.ds(pl.program_id(0) * blocks.heads, blocks.heads)]
    last = jnp.minimum(scalars[1] - base, blocks.sequences) - 1
    zero = jnp.int32(0)

    def first_visible(sequence: Array) -> Array:
        return attention_config.first_visible(lengths[base + sequence] - 1)

    def first_key(sequence: Array) -> Array:
        """The start of the first page that the sequence's query sees."""
        visible = first_visible(sequence)
        return visible - lax.rem(visible, page_size)

    def chunk_in(buffer: Array, i: Array | int) -> Ref:
        start = pl.multiple_of(i * blocks.chunk, blocks.chunk)  # type: ignore[arg-type]
        return buffers.at[buffer, :, pl.ds(start, blocks.chunk)]

    def fetch(buffer: Array, i: Array | int, cursor: _Cursor, *, unroll: bool) -> _Cursor:
        """Start copying the cursor's chunk to chunk `i` of `buffer`, and move the cursor on.

        Chunks past the end of the last sequence have no pages, and change nothing.
        """
        sequence, key, pages, partial_chunks = cursor
        keys_left = lengths[base + sequence] - key
        page = lax.div(key, page_size)
        pages += start_copies(
            lambda j: layer.at[table[sequence, 0, page + j]],
            page_size,
            keys_left,
            chunk_in(buffer, i),
            semaphores.at[buffer],
            unroll=unroll,
        )
        schedule.sequence[buffer, i] = sequence
        schedule.key[buffer, i] = key
        schedule.partial_chunks[buffer, partial_chunks] = i  # it counts only if the chunk turns out partial
        is_partial = keys_left < blocks.chunk
        if attention_config.is_local:
            is_partial |= key < first_visible(sequence)
        next_sequence = jnp.minimum(sequence + (keys_left <= blocks.chunk), last)
        next_key = jnp.where(next_sequence > sequence, first_key(next_sequence), key + blocks.chunk)
        return _Cursor(next_sequence, next_key, pages, partial_chunks + is_partial)

    def close(buffer: Array, cursor: _Cursor) -> _Cursor:
        """Record the counts of a buffer whose copies have all started, and reset them for the next."""
        schedule.counts[buffer, 0] = cursor.pages
        schedule.counts[buffer, 1] = cursor.partial_chunks
        return cursor._replace(pages=zero, partial_chunks=zero)

    def attend(state: OnlineSoftmax, sequence: Array, key: Array, scores: Array, chunk: Ref) -> OnlineSoftmax:
        """Mask a chunk's scores and add it to the softmax, which starts anew at a sequence's first chunk."""
        position = lengths[base + sequence] - 1
        distance = key - position + lax.broadcasted_iota(jnp.int32, scores.shape[1:], 1)
        visible = distance <= 0
        if attention_config.is_local:
            visible &= distance >= attention_config.first_visible(position) - position
        if slopes is not None:
            scores += broadcast_lanes(slopes[...], blocks.chunk) * distance.astype(jnp.float32)
        state = jax.tree.map(partial(jnp.where, key == first_key(sequence)), softmax.initial(sinks), state)
        scores = jnp.where(visible, scores, -jnp.inf)
        state = state.update(scores, widen(chunk[:, :, -value_lanes:], out.dtype))
        out[sequence] = state.result().astype(out.dtype)  # storing every time is cheaper than a branch
        return state

    def has_pages(carry: tuple[Array, _Cursor]) -> Array:
        buffer, _ = carry
        return schedule.counts[buffer, 0] > 0

    def step(carry: tuple[Array, _Cursor]) -> tuple[Array, _Cursor]:
        """Attend to the chunks of one buffer, and refill each as soon as it is used."""
        buffer, cursor = carry
        await_copies(schedule.counts[buffer, 0], page_size, buffers.at[buffer], semaphores.at[buffer])

        @pl.loop(0, schedule.counts[buffer, 1])
        def _(n: Array) -> None:
            i = schedule.partial_chunks[buffer, n]
            sequence = schedule.sequence[buffer, i]
            key = schedule.key[buffer, i]
            values = chunk_in(buffer, i).at[:, :, -value_lanes:]
            clear_rows_from(values, lengths[base + sequence] - key)
            if attention_config.is_local:
                clear_rows_before(values, first_visible(sequence) - key)

        work = [
            (schedule.sequence[buffer, i], schedule.key[buffer, i], chunk_in(buffer, i)) for i in range(blocks.chunks)
        ]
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

    @pl.when(last >= 0)
    def _() -> None:
        cursor = lax.fori_loop(0, 2, fill, _Cursor(zero, first_key(zero), zero, zero))
        lax.while_loop(has_pages, step, (zero, cursor))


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
    """Attention for one query a sequence, whose key and value are in the cache already.

    `scalars` holds the layer and the number of sequences. The results of those past that number are not written.
    """
    count, heads, key_lanes = q.shape
    kv_heads = cache.shape[2]
    group = heads // kv_heads
    rows = round_up(group, 8)
    q = q.reshape(count, kv_heads, group, key_lanes)
    sinks = per_row(sinks, kv_heads, rows)
    slopes = per_row(slopes, kv_heads, rows)

    def by_sequence(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((blocks.sequences, blocks.heads, rows, lanes), lambda head, block, *_: (block, head, 0, 0))

    by_head = pl.BlockSpec((blocks.heads, rows, LANES), lambda head, *_: (head, 0, 0))
    table_rows = pl.BlockSpec(
        (blocks.sequences, 1, table.shape[1]), lambda _, block, *__: (block, 0, 0), memory_space=pltpu.SMEM
    )
    per_chunk = pltpu.SMEM((2, blocks.chunks), jnp.int32)
    schedule = _DecodeSchedule(per_chunk, per_chunk, per_chunk, counts=pltpu.SMEM((2, 2), jnp.int32))
    out = pl.pallas_call(
        shared_kernel(_kernel, blocks=blocks, attention_config=attention_config),
        jax.ShapeDtypeStruct((count, kv_heads, rows, value_lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(kv_heads // blocks.heads, count // blocks.sequences),
            in_specs=[
                table_rows,
                by_sequence(key_lanes),
                None if sinks is None else by_head,
                None if slopes is None else by_head,
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_sequence(value_lanes),
            scratch_shapes=[
                page_buffers(cache, blocks.heads, blocks.chunks * blocks.chunk),
                pltpu.SemaphoreType.DMA((2,)),
                schedule,
                OnlineSoftmax.scratch(blocks.heads, rows, value_lanes),
            ],
        ),
        **target.options("paged_decode"),
    )(scalars, lengths, table[:, None], pad_axis(q, 2, rows), sinks, slopes, cache)
    return out[:, :, :group].reshape(count, heads, value_lanes)
