"""The Pallas prefill kernel, for sequences that have several new tokens.

Queries are laid out `[kv_heads, tokens * group, lanes]`, so all the heads that share a key meet it in one matmul. The
tokens of one sequence that go into a matmul together are an *item*. An item's pages stream through two VMEM buffers:
while one is attended to, the other is filled with the item's next pages, or with the next item's first. The page table
stays in HBM, and only the rows of those two items are in SMEM.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE, ceil_div, pad_axis, round_up
from .paged import AttentionConfig, Cache, RaggedMetadata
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

# Half of it is beyond `LOWEST_SCORE`, and its multiples by a row's number are exact and finite.
_FAR = 2.0**104
# Rows that are reset or written out in one trip of a loop. Fewer would expose the latency of the sum across lanes.
_SLAB_ROWS = 256

type _Slice = pl.Slice | slice


@dataclass(frozen=True)
class PrefillBlocks:
    """The block sizes of the prefill kernel."""

    heads: int  # KV heads in a grid step
    tokens: int  # tokens in a grid step
    item: int  # tokens in an item
    buffer: int  # keys in a buffer
    chunk: int  # keys in a part of a buffer that needs a mask
    batched_heads: int = 1  # KV heads in a matmul. A loop takes the rest in turn.


def aligned_tokens(group: int) -> int:
    """The fewest tokens whose rows make whole tiles."""
    return TILE // math.gcd(group, TILE)


def _slab_rows(rows: int) -> int:
    """`rows`, halved until they are few enough, or would not make whole tiles."""
    while rows > _SLAB_ROWS and rows % (2 * TILE) == 0:
        rows //= 2
    return rows


class _Item(NamedTuple):
    """A unit of work: tokens `start:stop` of the `number`th prefill, which see keys `kv_start:kv_end`.

    Its matmul begins at token `first`, which is `row` of its block and on the edge of a tile. That token would be at
    `position`. A token sees up to `right_window` later ones.
    """

    number: Array
    start: Array
    stop: Array
    first: Array
    row: Array
    position: Array
    kv_start: Array
    kv_end: Array
    right_window: Array | int


class _Progress(NamedTuple):
    """The state of the loop over items, which is kept across grid steps."""

    number: Array  # the prefill that the next item belongs to
    start: Array  # that item's first token
    table: Array  # which of the two rows of the page table in SMEM is its own
    buffer: Array  # which of the two buffers its first pages go to
    pages: Array  # how many are on their way there


class _Scratch(NamedTuple):
    """The kernel's scratch memory."""

    tables: ScratchRef
    buffers: ScratchRef
    semaphores: ScratchRef  # one for each buffer, then one for the tables
    progress: ScratchRef
    softmax: OnlineSoftmax


def _kernel(
    scalars: Ref,
    slots: Ref,
    query_starts: Ref,
    kv_lens: Ref,
    q: Ref,
    sinks: Ref | None,
    alibi: tuple[Ref, Ref] | None,
    page_table: Ref,
    cache: Ref,
    out: Ref,
    scratch: _Scratch,
    *,
    blocks: PrefillBlocks,
    attention_config: AttentionConfig,
) -> None:
    """One grid step attends for the items in a block of tokens, and a block of KV heads."""
    count = scalars[1]
    page_size = cache.shape[3]
    group = q.shape[1] // blocks.tokens
    rows = blocks.item * group
    slab = _slab_rows(rows)
    value_lanes = out.shape[2]
    layer = scalars[0]
    own_heads = pl.ds(pl.program_id(0) * blocks.heads, blocks.heads)
    base = pl.program_id(1) * blocks.tokens

    def item_at(index: Array, token: Array) -> _Item:
        """The item that begins at `token`, or at the next token of a prefill. Past the last, it has no keys."""
        slot = slots[jnp.minimum(index, slots.shape[0] - 1)]
        start = jnp.maximum(token, query_starts[slot])
        end = query_starts[slot + 1]
        block_end = start - lax.rem(start, blocks.tokens) + blocks.tokens
        first = jnp.minimum(start - lax.rem(start, aligned_tokens(group)), block_end - blocks.item)
        stop = jnp.minimum(end, first + blocks.item)
        offset = kv_lens[slot] - end  # from a token's index in the batch to its position
        visible = attention_config.first_visible(offset + start)
        right_window = scalars[2 + slot] if attention_config.right_window else 0
        exists = index < count
        visible_end = jnp.minimum(stop + right_window, end) if attention_config.right_window else stop
        kv_end = jnp.where(exists, offset + visible_end, 0)
        position = offset + first
        kv_start = visible - lax.rem(visible, page_size)
        row = pl.multiple_of((first - (block_end - blocks.tokens)) * group, TILE)
        return _Item(index, start, stop, first, row, position, kv_start, kv_end, right_window)

    def table_copy(item: _Item, table: Array | int) -> Any:
        """The DMA of the item's row of the page table into SMEM."""
        return pltpu.make_async_copy(
            page_table.at[slots[item.number]], scratch.tables.at[table], scratch.semaphores.at[2]
        )

    def rows_in(buffer: Array | int, heads: _Slice = slice(None)) -> Ref:
        return scratch.buffers.at[buffer, heads, : blocks.buffer]

    def fetch(table: Array | int, buffer: Array | int, key: Array, kv_end: Array, *, unroll: bool) -> Array:
        """Start filling `buffer` with the pages from `key` on, and return how many they are."""
        page = lax.div(key, page_size)
        return start_copies(
            lambda i: cache.at[layer, scratch.tables[table, 0, page + i], own_heads],
            page_size,
            kv_end - key,
            rows_in(buffer),
            scratch.semaphores.at[buffer],
            unroll=unroll,
        )

    def each_head(body: Callable[[_Slice], None]) -> None:
        """Loop over the heads. Mosaic unrolls an array's operations, so each batched head is a copy of the code."""
        size = blocks.batched_heads
        pl.loop(0, blocks.heads // size)(lambda i: body(pl.ds(i * size, size)))

    def each_slab(body: Callable[[_Slice, Array], None]) -> None:
        """Loop over the heads, and over slabs of an item's rows. `body` gets a slab's first row."""
        each_head(lambda heads: pl.loop(0, rows // slab)(lambda i: body(heads, pl.multiple_of(i * slab, slab))))

    def softmax_of(heads: _Slice, part: _Slice) -> OnlineSoftmax:
        return OnlineSoftmax(*(ref.at[heads, part] for ref in scratch.softmax))

    def ceiling(part: slice, first_row: Array) -> Array:
        """A mask to apply with `minimum`: far below any logit before each key's `first_row`, and far above from it on.

        A boolean mask spills badly.
        """
        row = lax.broadcasted_iota(jnp.int32, (part.stop - part.start, LANES), 0).astype(jnp.float32)
        edge = lax.clamp(0, first_row - part.start, rows).astype(jnp.float32) - 0.5
        return broadcast_lanes(row * _FAR, first_row.shape[1]) - edge * _FAR

    def attend(item: _Item, heads: _Slice, chunk: Ref, key: Array, *, masked: bool) -> None:
        """Add these heads' chunk, whose first key is at `key`, to the item's softmax.

        One head's softmax runs during another's matmul. A lone head's rows go in two parts, to the same end.
        """
        size = rows if blocks.batched_heads > 1 else round_up(rows // 2, TILE)
        parts = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
        distance = key - item.position + lax.broadcasted_iota(jnp.int32, (1, chunk.shape[1]), 1)
        all_scores = [logits(q.at[heads, pl.ds(item.row, rows)][:, part], chunk, attention_config) for part in parts]
        values = widen(chunk[:, :, -value_lanes:], out.dtype)
        for part, scores in zip(parts, all_scores, strict=True):
            if alibi:
                slopes = broadcast_lanes(alibi[0][heads, part], chunk.shape[1])
                token_offsets = broadcast_lanes(alibi[1][part], chunk.shape[1])
                scores += slopes * (distance.astype(jnp.float32) - token_offsets)
            if masked:  # a range of rows for each key, which spares a vector division by `group`
                first = distance
                if attention_config.right_window:
                    first = jnp.where(distance + item.position < item.kv_end, distance - item.right_window, blocks.item)
                scores = jnp.minimum(scores, ceiling(part, first * group))
                reach = attention_config.reach(distance + item.position)
                if reach is not None:
                    scores = jnp.minimum(scores, -ceiling(part, (distance + reach) * group))
            softmax = softmax_of(heads, part)
            softmax.store(softmax.load().update(scores, values))

    def attend_in_chunks(item: _Item, heads: _Slice, buffer: Ref, key: Array) -> None:
        """Add these heads' buffer to the item's softmax, with a mask, as far as the item's last key."""
        if attention_config.is_local:
            first_visible = attention_config.first_visible(item.position + (item.start - item.first))
            clear_rows_before(buffer, first_visible - key)

        keys = jnp.minimum(item.kv_end - key, blocks.buffer)

        @pl.loop(0, lax.div(keys + blocks.chunk - 1, blocks.chunk))
        def _(i: Array) -> None:
            offset = pl.multiple_of(i * blocks.chunk, blocks.chunk)
            chunk = buffer.at[:, pl.ds(offset, blocks.chunk)]
            clear_rows_from(chunk, item.kv_end - key - offset)
            attend(item, heads, chunk, key + offset, masked=True)

    def attend_to_buffer(item: _Item, buffer: Array, key: Array, pages: Array) -> None:
        """Wait for a buffer's pages, and attend to them. One that all the item's queries see in full needs no mask."""

        def whole() -> None:
            await_copies(blocks.buffer // page_size, page_size, rows_in(buffer), scratch.semaphores.at[buffer])
            each_head(lambda heads: attend(item, heads, rows_in(buffer, heads), key, masked=False))

        def in_chunks() -> None:
            await_copies(pages, page_size, rows_in(buffer), scratch.semaphores.at[buffer])
            each_head(lambda heads: attend_in_chunks(item, heads, rows_in(buffer, heads), key))

        end = item.position
        if attention_config.right_window:
            end = jnp.minimum(item.position + item.right_window, item.kv_end)
        seen_by_all = (key + blocks.buffer <= end) & (key >= attention_config.first_visible(item.kv_end - 1))
        lax.cond(seen_by_all, whole, in_chunks)

    def reset(heads: _Slice, row: Array) -> None:
        softmax = softmax_of(heads, pl.ds(row, slab))
        softmax.store(softmax.initial(None if sinks is None else sinks.at[heads, pl.ds(row, slab)]))

    def finish(item: _Item, heads: _Slice, row: Array) -> None:
        """Write a slab's results, and reset its softmax for the next item."""
        # Rows before the item's keep their results. Rows after it belong to later items, or to no prefill.
        results = out.at[heads, pl.ds(pl.multiple_of(item.row + row, TILE), slab)]
        in_item = lax.broadcasted_iota(jnp.int32, (slab, value_lanes), 0) >= (item.start - item.first) * group - row
        own = softmax_of(heads, pl.ds(row, slab)).load().result()
        results[...] = jnp.where(in_item, own, results[...].astype(jnp.float32)).astype(out.dtype)
        reset(heads, row)

    def run_item(progress: _Progress) -> _Progress:
        """Attend to all of an item's keys, write its results, and leave the next item's first pages on their way."""
        index, start, table, buffer, pages = progress
        item = item_at(index, start)
        next_item = item_at(index + (item.stop == query_starts[slots[index] + 1]), item.stop)
        has_next = next_item.number < count
        pl.when(has_next)(lambda: table_copy(next_item, 1 - table).start())

        def run_buffer(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            buffer, pages = state
            key = item.kv_start + i * blocks.buffer
            last = key + blocks.buffer >= item.kv_end
            pl.when(last & has_next)(lambda: table_copy(next_item, 1 - table).wait())
            next_key = jnp.where(last, next_item.kv_start, key + blocks.buffer)
            next_end = jnp.where(last, next_item.kv_end, item.kv_end)
            next_pages = fetch(table ^ last, 1 - buffer, next_key, next_end, unroll=True)
            attend_to_buffer(item, buffer, key, pages)
            return 1 - buffer, next_pages

        steps = lax.div(item.kv_end - item.kv_start + blocks.buffer - 1, blocks.buffer)
        buffer, pages = lax.fori_loop(0, steps, run_buffer, (buffer, pages))
        each_slab(partial(finish, item))
        return _Progress(next_item.number, next_item.start, 1 - table, buffer, pages)

    def is_in_block(progress: _Progress) -> Array:
        return (progress.number < count) & (progress.start < base + blocks.tokens)

    def save(progress: tuple[Array | int, ...]) -> None:
        for i, value in enumerate(progress):
            scratch.progress[i] = value

    @pl.when(base == 0)
    def _() -> None:
        each_slab(reset)
        item = item_at(base, base)
        table_copy(item, 0).start()
        table_copy(item, 0).wait()
        pages = fetch(0, 0, item.kv_start, item.kv_end, unroll=False)
        save((0, item.start, 0, 0, pages))

    saved = _Progress(*(scratch.progress[i] for i in range(len(_Progress._fields))))
    save(lax.while_loop(is_in_block, run_item, saved))


def prefill(
    q: Float[Array, "tokens heads key_lanes"],
    cache: Cache,
    scalars: Int32[Array, " scalars"],
    slots: Int32[Array, " prefills"],
    metadata: RaggedMetadata,
    sinks: Array | None,
    slopes: Array | None,
    *,
    value_lanes: int,
    attention_config: AttentionConfig,
    blocks: PrefillBlocks,
    target: KernelTarget,
) -> Float[Array, "tokens heads value_lanes"]:
    """Attention for the sequences in `slots`, whose keys and values are in the cache already.

    `scalars` holds the layer, how many of `slots` to attend in, and each slot's right window, if the layer has one.
    Other tokens' results mean nothing.
    """
    count, heads, key_lanes = q.shape
    kv_heads = cache.shape[2]
    group = heads // kv_heads
    padded = round_up(count, blocks.tokens)
    rows = blocks.item * group
    q = pad_axis(q, 0, padded).reshape(padded, kv_heads, group, -1)
    q = q.swapaxes(0, 1).reshape(kv_heads, -1, key_lanes)
    page_table = pad_axis(metadata.page_table, 1, round_up(metadata.page_table.shape[1], LANES))[:, None]

    by_head = pl.BlockSpec((blocks.heads, rows, LANES), lambda head, *_: (head, 0, 0))
    alibi = None
    alibi_blocks = None
    if slopes is not None:  # with each row's token, counted from the first of its matmul
        token_offsets = (lax.broadcasted_iota(jnp.int32, (rows, LANES), 0) // group).astype(jnp.float32)
        alibi = per_row(slopes, kv_heads, rows), token_offsets
        alibi_blocks = by_head, pl.BlockSpec((rows, LANES), lambda *_: (0, 0))

    def by_token(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((blocks.heads, blocks.tokens * group, lanes), lambda head, block, *_: (head, block, 0))

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    scratch = _Scratch(
        tables=pltpu.SMEM((2, *page_table.shape[1:]), jnp.int32),
        buffers=page_buffers(cache, blocks.heads, blocks.buffer),
        semaphores=pltpu.SemaphoreType.DMA((3,)),
        progress=pltpu.SMEM((len(_Progress._fields),), jnp.int32),
        softmax=OnlineSoftmax.scratch(blocks.heads, rows, value_lanes),
    )
    sinks = per_row(sinks, kv_heads, rows)
    # With a dynamic grid, the kernel is the same for any number of blocks, and skips those that hold only padding.
    steps = jnp.clip(ceil_div(metadata.query_starts[-1], blocks.tokens), 1, padded // blocks.tokens)
    out = pl.pallas_call(
        shared_kernel(_kernel, blocks=blocks, attention_config=attention_config),
        jax.ShapeDtypeStruct((kv_heads, padded * group, value_lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(kv_heads // blocks.heads, steps),
            in_specs=[by_token(key_lanes), None if sinks is None else by_head, alibi_blocks, in_hbm, in_hbm],
            out_specs=by_token(value_lanes),
            scratch_shapes=[scratch],
        ),
        **target.options("ragged_paged_attention"),
    )(scalars, slots, metadata.query_starts, metadata.kv_lens, q, sinks, alibi, page_table, cache)
    out = out.reshape(kv_heads, padded, group, value_lanes)[:, :count]
    return out.swapaxes(0, 1).reshape(count, heads, -1)
