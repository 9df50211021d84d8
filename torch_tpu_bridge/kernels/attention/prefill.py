"""The Pallas kernel for sequences that have several new tokens.

Queries are laid out `[kv_heads, tokens * group, lanes]`, so all the heads that share a key meet it in one product. The
tokens of one sequence that go into a product together are an *item*. An item's pages stream through two VMEM buffers:
while one is attended to, the other is filled with the item's next pages, or with the next item's first. The page table
stays in HBM, and only the rows of those two items are in SMEM.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE, pad_axis, round_up
from .paged import AttentionConfig, Cache, RaggedMetadata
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

# Half of it is beyond `LOWEST_SCORE`, and its multiples by a row's number are exact and finite.
_FAR = 2.0**104


@dataclass(frozen=True)
class PrefillBlocks:
    """KV heads and tokens in a grid step, tokens in an item, and keys in a buffer and in a chunk that is masked."""

    heads: int
    tokens: int
    item: int
    buffer: int
    chunk: int


def aligned_tokens(group: int) -> int:
    """The fewest tokens whose rows make whole tiles."""
    return TILE // math.gcd(group, TILE)


class _Item(NamedTuple):
    """Tokens `start:stop` of the `number`th prefill, which see keys `kv_start:kv_end`.

    Its product begins at token `first`, on the edge of a tile, and that token would be at `position`. A token
    sees up to `right_window` later ones.
    """

    number: Array
    start: Array
    stop: Array
    first: Array
    position: Array
    kv_start: Array
    kv_end: Array
    right_window: Array | int


class _Scratch(NamedTuple):
    tables: Any
    buffers: Any
    semaphores: Any  # one for each buffer, then one for the tables
    turn: Any  # the item, table and buffer that come next, kept across grid steps
    softmax: Softmax


def _kernel(
    scalars: Any,
    slots: Any,
    query_starts: Any,
    kv_lens: Any,
    q: Any,
    sinks: Any,
    alibi: Any,
    page_table: Any,
    cache: Any,
    out: Any,
    s: _Scratch,
    *,
    blocks: PrefillBlocks,
    attention_config: AttentionConfig,
) -> None:
    count, page_size, group = scalars[1], cache.shape[3], q.shape[1] // blocks.tokens
    layer = cache.at[scalars[0], :, pl.ds(pl.program_id(0) * blocks.heads, blocks.heads)]
    buffers = s.buffers.at[:, :, : blocks.buffer]
    base, rows, value_lanes = pl.program_id(1) * blocks.tokens, blocks.item * group, out.shape[2]

    def item_at(index: Array, token: Array) -> _Item:
        """The item that begins at `token`, or at the next token of a prefill. Past the last, it has no keys."""
        slot = slots[jnp.minimum(index, slots.shape[0] - 1)]
        start, end = jnp.maximum(token, query_starts[slot]), query_starts[slot + 1]
        block_end = start - lax.rem(start, blocks.tokens) + blocks.tokens
        first = jnp.minimum(start - lax.rem(start, aligned_tokens(group)), block_end - blocks.item)
        stop, offset = jnp.minimum(end, first + blocks.item), kv_lens[slot] - end
        visible = attention_config.first_visible(offset + start)
        right_window = scalars[2 + slot] if attention_config.right_window else 0
        kv_end = jnp.where(
            index < count,
            offset + (jnp.minimum(stop + right_window, end) if attention_config.right_window else stop),
            0,
        )
        return _Item(
            index, start, stop, first, offset + first, visible - lax.rem(visible, page_size), kv_end, right_window
        )

    def table_copy(item: _Item, table: Array | int) -> Any:
        return pltpu.make_async_copy(page_table.at[slots[item.number]], s.tables.at[table], s.semaphores.at[2])

    def fetch(table: Array | int, buffer: Array | int, key: Array, kv_end: Array, *, unroll: bool) -> Array:
        page, place, semaphore = lax.div(key, page_size), buffers.at[buffer], s.semaphores.at[buffer]
        return start_copies(
            layer, lambda i: s.tables[table, 0, page + i], kv_end - key, place, semaphore, unroll=unroll
        )

    def own_rows(item: _Item) -> Any:
        return pl.ds(pl.multiple_of((item.first - base) * group, TILE), rows)

    def ceiling(part: slice, first_row: Array) -> Array:
        """Far below any logit before each key's `first_row`, and far above from it on. A true mask spills badly."""
        row = lax.broadcasted_iota(jnp.int32, (part.stop - part.start, LANES), 0).astype(jnp.float32)
        edge = lax.clamp(0, first_row - part.start, rows).astype(jnp.float32) - 0.5
        return across(row * _FAR, first_row.shape[1]) - edge * _FAR

    def attend(item: _Item, chunk: Any, key: Array, *, masked: bool) -> None:
        """One head's softmax runs during another's product. A lone head's rows go in two parts, to the same end."""
        size = rows if blocks.heads > 1 else round_up(rows // 2, TILE)
        parts = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
        distance = key - item.position + lax.broadcasted_iota(jnp.int32, (1, chunk.shape[1]), 1)
        for part, scores in [
            (part, logits(q.at[:, own_rows(item)][:, part], chunk, attention_config)) for part in parts
        ]:
            if alibi:
                slopes, places = (across(ref[..., part, :], chunk.shape[1]) for ref in alibi)
                scores += slopes * (distance.astype(jnp.float32) - places)
            if masked:  # a range of rows for each key, which spares a vector division by `group`
                first = distance
                if attention_config.right_window:
                    first = jnp.where(distance + item.position < item.kv_end, distance - item.right_window, blocks.item)
                scores = jnp.minimum(scores, ceiling(part, first * group))
                if (reach := attention_config.reach(distance + item.position)) is not None:
                    scores = jnp.minimum(scores, -ceiling(part, (distance + reach) * group))
            softmax = Softmax(*(ref.at[:, part] for ref in s.softmax))
            softmax.store(softmax.load().update(scores, widen(chunk[:, :, -value_lanes:], out.dtype)))

    def attend_to_buffer(item: _Item, buffer: Any, key: Array) -> None:
        def in_chunks() -> None:
            if attention_config.is_local:
                first_visible = attention_config.first_visible(item.position + (item.start - item.first))
                clear_rows_before(buffer, first_visible - key)

            @pl.loop(0, lax.div(jnp.minimum(item.kv_end - key, blocks.buffer) + blocks.chunk - 1, blocks.chunk))
            def _(i: Array) -> None:
                offset = pl.multiple_of(i * blocks.chunk, blocks.chunk)
                chunk = buffer.at[:, pl.ds(offset, blocks.chunk)]
                clear_rows(chunk, item.kv_end - key - offset)
                attend(item, chunk, key + offset, masked=True)

        end = (
            jnp.minimum(item.position + item.right_window, item.kv_end)
            if attention_config.right_window
            else item.position
        )
        seen_by_all = (key + blocks.buffer <= end) & (key >= attention_config.first_visible(item.kv_end - 1))
        lax.cond(seen_by_all, lambda: attend(item, buffer, key, masked=False), in_chunks)

    def run_item(turn: tuple[Array, ...]) -> tuple[Array, ...]:
        index, start, table, buffer, pages = turn
        item = item_at(index, start)
        following = item_at(index + (item.stop == query_starts[slots[index] + 1]), item.stop)
        more = following.number < count
        pl.when(more)(lambda: table_copy(following, 1 - table).start())

        def run_buffer(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (buffer, pages), key = state, item.kv_start + i * blocks.buffer
            last = key + blocks.buffer >= item.kv_end
            pl.when(last & more)(lambda: table_copy(following, 1 - table).wait())
            next_key = jnp.where(last, following.kv_start, key + blocks.buffer)
            next_end = jnp.where(last, following.kv_end, item.kv_end)
            next_pages = fetch(table ^ last, 1 - buffer, next_key, next_end, unroll=True)
            await_copies(pages, page_size, buffers.at[buffer], s.semaphores.at[buffer])
            attend_to_buffer(item, buffers.at[buffer], key)
            return 1 - buffer, next_pages

        steps = lax.div(item.kv_end - item.kv_start + blocks.buffer - 1, blocks.buffer)
        buffer, pages = lax.fori_loop(0, steps, run_buffer, (buffer, pages))
        # Rows before the item's keep their results. Rows after it belong to later items, or to no prefill.
        ours = lax.broadcasted_iota(jnp.int32, (rows, value_lanes), 0) >= (item.start - item.first) * group
        results = jnp.where(ours, s.softmax.load().result(), out[:, own_rows(item)].astype(jnp.float32))
        out[:, own_rows(item)] = results.astype(out.dtype)
        s.softmax.store(s.softmax.initial(sinks))
        return following.number, following.start, 1 - table, buffer, pages

    @pl.when(base == 0)
    def _() -> None:
        s.softmax.store(s.softmax.initial(sinks))
        item = item_at(base, base)
        table_copy(item, 0).start()
        table_copy(item, 0).wait()
        for i, value in enumerate((0, item.start, 0, 0, fetch(0, 0, item.kv_start, item.kv_end, unroll=False))):
            s.turn[i] = value

    turn = tuple(s.turn[i] for i in range(s.turn.shape[0]))
    turn = lax.while_loop(lambda turn: (turn[0] < count) & (turn[1] < base + blocks.tokens), run_item, turn)
    for i, value in enumerate(turn):
        s.turn[i] = value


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
    """`scalars` holds the layer, how many of `slots` to attend in, and how far each slot sees ahead, if any does.

    Other tokens' results mean nothing.
    """
    (count, heads, key_lanes), kv_heads = q.shape, cache.shape[2]
    group = heads // kv_heads
    padded, rows = round_up(count, blocks.tokens), blocks.item * group
    q = pad_axis(q, 0, padded).reshape(padded, kv_heads, group, -1).swapaxes(0, 1).reshape(kv_heads, -1, key_lanes)
    page_table = pad_axis(metadata.page_table, 1, round_up(metadata.page_table.shape[1], LANES))[:, None]

    by_head = pl.BlockSpec((blocks.heads, rows, LANES), lambda head, *_: (head, 0, 0))
    alibi, alibi_blocks = None, None
    if slopes is not None:  # with each row's token, counted from the first of its product
        places = (lax.broadcasted_iota(jnp.int32, (rows, LANES), 0) // group).astype(jnp.float32)
        alibi = for_each_row(slopes, kv_heads, rows), places
        alibi_blocks = by_head, pl.BlockSpec((rows, LANES), lambda *_: (0, 0))

    def by_token(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((blocks.heads, blocks.tokens * group, lanes), lambda head, block, *_: (head, block, 0))

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    scratch = _Scratch(
        tables=pltpu.SMEM((2, *page_table.shape[1:]), jnp.int32),
        buffers=page_buffers(cache, blocks.heads, blocks.buffer),
        semaphores=pltpu.SemaphoreType.DMA((3,)),
        turn=pltpu.SMEM((5,), jnp.int32),
        softmax=Softmax.scratch(blocks.heads, rows, value_lanes),
    )
    sinks = for_each_row(sinks, kv_heads, rows)
    out = pl.pallas_call(
        partial(_kernel, blocks=blocks, attention_config=attention_config),
        jax.ShapeDtypeStruct((kv_heads, padded * group, value_lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(kv_heads // blocks.heads, padded // blocks.tokens),
            in_specs=[by_token(key_lanes), None if sinks is None else by_head, alibi_blocks, in_hbm, in_hbm],
            out_specs=by_token(value_lanes),
            scratch_shapes=[scratch],
        ),
        **target.options("ragged_paged_attention"),
    )(scalars, slots, metadata.query_starts, metadata.kv_lens, q, sinks, alibi, page_table, cache)
    return out.reshape(kv_heads, padded, group, value_lanes)[:, :count].swapaxes(0, 1).reshape(count, heads, -1)
