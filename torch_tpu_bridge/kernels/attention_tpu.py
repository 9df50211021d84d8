"""Ragged paged attention as a Pallas TPU kernel.

The grid walks blocks of KV heads and of tokens. The tokens that one sequence has in one block are an *item*. An item's
pages stream through two VMEM buffers: while one is attended to, the other is filled with the item's next pages, or
with the next item's first. The page table stays in HBM, and only the rows of those two items are in SMEM.

Queries are laid out `[kv_heads, tokens * group, lanes]`, so all the heads that share a key meet it in one product.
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

from .cache_write import write_rows
from .paged import (
    LANES,
    LOWEST_SCORE,
    TILE,
    Cache,
    Scoring,
    Sequences,
    cache_rows,
    locate,
    pad_axis,
    precision_for,
    round_up,
)

_SMALLEST_VMEM = 16 * 2**20


@dataclass(frozen=True)
class Blocks:
    """KV heads and tokens in a grid step, keys in one product, and keys in one buffer."""

    heads: int
    tokens: int
    chunk: int
    buffer: int


def choose_blocks(count: int, group: int, cache: Cache, context: int, vmem: int, cores: int) -> Blocks:
    """Give a quarter of VMEM to the queries and their running sums, and up to a quarter to the two page buffers."""
    _, _, kv_heads, page_size, width = cache.shape
    query_bytes = 4 * (4 * LANES + 3 * width)
    unit = TILE // math.gcd(group, TILE)  # tokens whose rows make whole tiles
    most_heads = min(8, max(kv_heads // cores, 1), max(vmem // 4 // (max(unit * group, LANES) * query_bytes), 1))
    heads = max(n for n in range(1, most_heads + 1) if kv_heads % n == 0)
    rows = min(512, vmem // 4 // (heads * query_bytes))
    tokens = min(round_up(count, unit), max(rows // group // unit, 1) * unit)
    keys = min(vmem // 8, 2**21) // (heads * width * cache.dtype.itemsize)
    step = math.lcm(page_size, LANES)
    chunk = max(min(512, keys, round_up(context, step)) // step, 1) * step
    return Blocks(heads, tokens, chunk, max(min(keys, context) // chunk, 1) * chunk)


class _Item(NamedTuple):
    """Tokens `start:stop`, the first of them at `position`, which together see keys `kv_start:kv_end`."""

    start: Array
    stop: Array
    position: Array
    kv_start: Array
    kv_end: Array


class _Scratch(NamedTuple):
    tables: Any
    pages: Any
    semaphores: Any  # one for each page buffer, then one for the tables
    turn: Any  # the table and the page buffer in use, kept across grid steps
    top: Any
    total: Any
    weighted: Any


def _across(column: Array, lanes: int) -> Array:
    """Widen a statistic that is held once in each of 128 lanes."""
    return jnp.tile(column, (1, lanes // LANES))


def _attend(
    q: Any,
    keys: Any,
    s: _Scratch,
    first_row: Array | int,
    rows: int,
    bounds: tuple[Array, ...],
    scoring: Scoring,
    alibi: Any,
) -> None:
    """One online-softmax update, of `rows` queries of every head by one chunk of `keys`."""
    lowest, highest, item_start, item_stop = bounds
    at = pl.ds(first_row, rows)
    key_lanes, value_lanes = q.shape[2], s.weighted.shape[2]
    dot = partial(lax.dot_general, precision=precision_for(q.dtype), preferred_element_type=jnp.float32)

    def one_head(head: Array, _: None) -> None:
        row = first_row + lax.broadcasted_iota(jnp.int32, (rows, keys.shape[1]), 0)
        scores = scoring.logits(dot(q[head, at], keys[head, :, :key_lanes], (((1,), (1,)), ((), ()))))
        if alibi:
            slopes, places, distance = alibi
            scores += _across(slopes[head, at], scores.shape[1]) * (distance - _across(places[at], scores.shape[1]))
        scores = jnp.where((row >= lowest) & (row < highest), scores, -jnp.inf)
        old_top = s.top[head, at]
        top = jnp.maximum(old_top, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - _across(top, scores.shape[1])), jnp.exp(old_top - top)
        values = keys[head, :, keys.shape[2] - value_lanes :]
        update = dot(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        # Other sequences' rows have weights of 0, which would not stop a NaN among this one's values.
        row = first_row + lax.broadcasted_iota(jnp.int32, update.shape, 0)
        update = jnp.where((row >= item_start) & (row < item_stop), update, 0)
        s.top[head, at] = top
        s.total[head, at] = s.total[head, at] * decay + weights.sum(1, keepdims=True)
        s.weighted[head, at] = s.weighted[head, at] * _across(decay, value_lanes) + update

    # A decode has too few rows to keep the units busy, so its heads are unrolled to overlap.
    lax.fori_loop(0, q.shape[0], one_head, None, unroll=rows < LANES)


def _kernel(
    scalars: Any,
    tokens: Any,
    q: Any,
    sinks: Any,
    alibi: Any,
    page_table: Any,
    cache: Any,
    out: Any,
    s: _Scratch,
    *,
    blocks: Blocks,
    scoring: Scoring,
) -> None:
    layer, count = scalars[0], scalars[1]
    page_size, block_rows = cache.shape[3], q.shape[1]
    group = block_rows // blocks.tokens
    decode_rows = min(round_up(group + TILE - math.gcd(group, TILE), TILE), block_rows)
    heads = pl.ds(pl.program_id(0) * blocks.heads, blocks.heads)
    base = pl.program_id(1) * blocks.tokens

    def item_at(start: Array) -> _Item:
        position = tokens.position[start]
        stop = jnp.minimum(tokens.end[start], start - lax.rem(start, blocks.tokens) + blocks.tokens)
        visible = scoring.first_visible(position)
        return _Item(start, stop, position, visible - lax.rem(visible, page_size), position + stop - start)

    def table_copy(item: _Item, table: Array | int) -> Any:
        return pltpu.make_async_copy(page_table.at[tokens.slot[item.start]], s.tables.at[table], s.semaphores.at[2])

    def copy_pages(table: Array | int, buffer: Array | int, kv_start: Array, kv_end: Array, *, wait: bool) -> None:
        @pl.loop(0, lax.div(jnp.minimum(kv_end - kv_start, blocks.buffer) + page_size - 1, page_size))
        def _(i: Array) -> None:
            page = 0 if wait else s.tables[table, 0, lax.div(kv_start, page_size) + i]
            target = s.pages.at[buffer, :, pl.ds(pl.multiple_of(i * page_size, page_size), page_size)]
            copy = pltpu.make_async_copy(cache.at[layer, page, heads], target, s.semaphores.at[buffer])
            copy.wait() if wait else copy.start()

    def attend_to_chunk(item: _Item, keys: Any, kv_start: Array) -> None:
        @pl.when(kv_start + blocks.chunk > item.kv_end)
        def _() -> None:  # what lies past the end may be NaN
            @pl.loop(0, blocks.heads)
            def _(head: Array) -> None:
                at = kv_start + lax.broadcasted_iota(jnp.int32, keys.shape[1:], 0)
                keys[head] = jnp.where(at < item.kv_end, keys[head].astype(jnp.float32), 0).astype(keys.dtype)

        # The mask is a range of query rows for each key, which spares a vector division by `group`.
        start, stop = (item.start - base) * group, (item.stop - base) * group
        distance = kv_start - item.position + lax.broadcasted_iota(jnp.int32, (1, blocks.chunk), 1)
        lowest = start + jnp.maximum(distance, 0) * group
        reach = scoring.reach(distance + item.position)
        highest = stop if reach is None else jnp.minimum(start + (distance + reach) * group, stop)
        bias = alibi and (*alibi, (distance + item.start - base).astype(jnp.float32))
        attend = partial(_attend, q, keys, s, bounds=(lowest, highest, start, stop), scoring=scoring, alibi=bias)
        if decode_rows == block_rows:
            attend(0, block_rows)
        else:
            near = pl.multiple_of(jnp.minimum(start - lax.rem(start, TILE), block_rows - decode_rows), TILE)
            lax.cond(stop <= near + decode_rows, lambda: attend(near, decode_rows), lambda: attend(0, block_rows))

    def run_item(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, table, buffer = state
        item = item_at(start)
        more = item.stop < count
        following = item_at(jnp.minimum(item.stop, count - 1))
        pl.when(more)(lambda: table_copy(following, 1 - table).start())

        def run_buffer(i: Array, buffer: Array) -> Array:
            kv_start = item.kv_start + i * blocks.buffer
            last = kv_start + blocks.buffer >= item.kv_end
            pl.when(last & more)(lambda: table_copy(following, 1 - table).wait())
            copy_pages(
                jnp.where(last, 1 - table, table),
                1 - buffer,
                jnp.where(last, following.kv_start, kv_start + blocks.buffer),
                jnp.where(last, jnp.where(more, following.kv_end, following.kv_start), item.kv_end),
                wait=False,
            )
            copy_pages(table, buffer, kv_start, item.kv_end, wait=True)

            @pl.loop(0, lax.div(jnp.minimum(item.kv_end - kv_start, blocks.buffer) + blocks.chunk - 1, blocks.chunk))
            def _(j: Array) -> None:
                offset = pl.multiple_of(j * blocks.chunk, blocks.chunk)
                attend_to_chunk(item, s.pages.at[buffer, :, pl.ds(offset, blocks.chunk)], kv_start + offset)

            return 1 - buffer

        buffers = lax.div(item.kv_end - item.kv_start + blocks.buffer - 1, blocks.buffer)
        return item.stop, 1 - table, lax.fori_loop(0, buffers, run_buffer, buffer)

    @pl.when(base == 0)
    def _() -> None:
        s.turn[0], s.turn[1] = 0, 0

        @pl.when(count > 0)
        def _() -> None:
            item = item_at(base)
            table_copy(item, 0).start()
            table_copy(item, 0).wait()
            copy_pages(0, 0, item.kv_start, item.kv_end, wait=False)

    # A sink is a first logit that has no value. Without one, the first real logit decays this start to nothing.
    s.top[...] = jnp.full(s.top.shape, LOWEST_SCORE) if sinks is None else sinks[...]
    s.total[...] = jnp.ones(s.total.shape)
    s.weighted[...] = jnp.zeros(s.weighted.shape)
    stop = jnp.minimum(base + blocks.tokens, count)
    s.turn[0], s.turn[1] = lax.while_loop(lambda state: state[0] < stop, run_item, (base, s.turn[0], s.turn[1]))[1:]

    @pl.loop(0, blocks.heads)
    def _(head: Array) -> None:
        out[head] = (s.weighted[head] / _across(s.total[head], out.shape[2])).astype(out.dtype)


@partial(jax.jit, static_argnames=("scoring", "blocks"))
def ragged_paged_attention(
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    cache: Cache,
    layer: Int32[Array, ""] | int,
    sequences: Sequences,
    sinks: Float[Array, " heads"] | None = None,
    slopes: Float[Array, " heads"] | None = None,
    *,
    scoring: Scoring,
    blocks: Blocks | None = None,
) -> tuple[Float[Array, "tokens heads value_size"], Cache]:
    """As `attention_xla.ragged_paged_attention`. Compiled if the current mesh is of TPUs, and interpreted if not."""
    if pltpu.is_tpu_device():
        chip = pltpu.get_tpu_info()
        target = _Target(chip.vmem_capacity_bytes, chip.num_cores, interpret=False)
        return _launch(q, k, v, cache, layer, sequences, sinks, slopes, scoring, blocks, target)
    # The interpreter copies every operand, so it is handed one layer.
    target = _Target(_SMALLEST_VMEM, 1, pltpu.InterpretParams())
    out, pages = _launch(q, k, v, cache[layer][None], 0, sequences, sinks, slopes, scoring, blocks, target)
    return out, lax.dynamic_update_slice_in_dim(cache, pages, layer, 0)


class _Target(NamedTuple):
    vmem: int
    cores: int
    interpret: pltpu.InterpretParams | bool


def _launch(
    q: Array,
    k: Array,
    v: Array,
    cache: Cache,
    layer: Array | int,
    sequences: Sequences,
    sinks: Array | None,
    slopes: Array | None,
    scoring: Scoring,
    blocks: Blocks | None,
    target: _Target,
) -> tuple[Array, Cache]:
    count, heads, key_size = q.shape
    _, _, kv_heads, page_size, width = cache.shape
    group, value_size = heads // kv_heads, v.shape[2]
    tokens = locate(sequences, count, page_size)
    scalars = jnp.stack([jnp.int32(layer), sequences.query_starts[-1]])
    cache = write_rows(cache_rows(q, k, v, cache), cache, scalars, tokens, target.interpret)

    table_size = sequences.page_table.shape[1]
    blocks = blocks or choose_blocks(count, group, cache, table_size * page_size, target.vmem, target.cores)
    page_table = pad_axis(sequences.page_table, 1, round_up(table_size, LANES))[:, None]
    key_lanes, value_lanes = round_up(key_size, LANES), round_up(value_size, LANES)
    padded, rows = round_up(count, blocks.tokens), blocks.tokens * group
    q = pad_axis(pad_axis(q, 0, padded), 2, key_lanes)  # the zeros cancel the lanes of a row that are not its key
    q = q.reshape(padded, kv_heads, group, key_lanes).swapaxes(0, 1).reshape(kv_heads, -1, key_lanes)

    def for_each_row(per_head: Array) -> Array:
        return jnp.tile(per_head.astype(jnp.float32).reshape(kv_heads, group, 1), (1, blocks.tokens, LANES))

    by_head = pl.BlockSpec((blocks.heads, rows, LANES), lambda head, *_: (head, 0, 0))
    sinks = None if sinks is None else jnp.maximum(for_each_row(sinks), LOWEST_SCORE)
    alibi, alibi_blocks = None, None
    if slopes is not None:  # with each row's token, counted from the start of its block
        alibi = for_each_row(slopes), (lax.broadcasted_iota(jnp.int32, (rows, LANES), 0) // group).astype(jnp.float32)
        alibi_blocks = by_head, pl.BlockSpec((rows, LANES), lambda *_: (0, 0))

    def query_block(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((blocks.heads, rows, lanes), lambda head, block, *_: (head, block, 0))

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    scratch = _Scratch(
        tables=pltpu.SMEM((2, *page_table.shape[1:]), jnp.int32),
        pages=pltpu.VMEM((2, blocks.heads, blocks.buffer, width), cache.dtype),
        semaphores=pltpu.SemaphoreType.DMA((3,)),
        turn=pltpu.SMEM((2,), jnp.int32),
        top=pltpu.VMEM((blocks.heads, rows, LANES), jnp.float32),
        total=pltpu.VMEM((blocks.heads, rows, LANES), jnp.float32),
        weighted=pltpu.VMEM((blocks.heads, rows, value_lanes), jnp.float32),
    )
    out = pl.pallas_call(
        partial(_kernel, blocks=blocks, scoring=scoring),
        jax.ShapeDtypeStruct((kv_heads, padded * group, value_lanes), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(kv_heads // blocks.heads, padded // blocks.tokens),
            in_specs=[query_block(key_lanes), None if sinks is None else by_head, alibi_blocks, in_hbm, in_hbm],
            out_specs=query_block(value_lanes),
            scratch_shapes=[scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=target.vmem * 7 // 8
        ),
        interpret=target.interpret,
        name="ragged_paged_attention",
    )(scalars, tokens, q, sinks, alibi, page_table, cache)
    out = out.reshape(kv_heads, padded, group, value_lanes)[:, :count, :, -value_size:]
    return out.swapaxes(0, 1).reshape(count, heads, value_size), cache
