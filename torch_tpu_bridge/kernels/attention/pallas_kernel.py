"""Ragged paged attention on a TPU: one Pallas kernel stores the new rows, one attends for decodes, one for prefills."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ...errors import InputError
from ..arrays import LANES, ceil_div, pad_axis, round_up
from .cache_write import write_rows
from .decode import DecodeBlocks, decode
from .paged import (
    AttentionConfig,
    Cache,
    CacheLike,
    RaggedMetadata,
    Scales,
    apply_kv_scales,
    cache_rows,
    locate,
    undo_value_scale,
)
from .prefill import PrefillBlocks, aligned_tokens, prefill
from .streaming import KernelTarget, indices_of

_SMALLEST_VMEM = 16 * 2**20
# An eighth of SMEM, for each of two blocks of the page table.
_TABLE_BYTES = 2**17
# Each kernel holds at least two rows of the page table, which may take three quarters of SMEM.
_MAX_TABLE_WIDTH = 3 * 2**15
# An eighth of SMEM, since the prefill kernel holds four numbers for each slot.
_MAX_SLOTS = 2**13
# Loop bodies are straight-line code. Past these sizes they take longer to compile, and hardly fewer bundles for a key.
_MAX_DECODE_BYTES = 2**22
_MAX_PREFILL_BYTES = 2**22
_CHUNK = 512
# Buckets of at least a block share one prefill kernel. A sequence that crosses an edge may take one more item, so a
# block has several.
_PREFILL_BLOCK_TOKENS = 512
_PREFILL_BLOCK_ITEMS = 4
# A head that is taken alone has its rows halved. Fewer would not hide the loading of keys into the matrix unit.
_MIN_LONE_ROWS = 192


class Blocks(NamedTuple):
    """The block sizes of both attention kernels, and the most slots that one call of them takes."""

    decode: DecodeBlocks
    prefill: PrefillBlocks
    slots: int = _MAX_SLOTS


def choose_blocks(
    tokens: int, group: int, cache: CacheLike, table: tuple[int, ...], vmem: int, cores: int, alibi: bool = False
) -> Blocks:
    """Block sizes for `tokens` queries in groups of `group` heads, and a page table of shape `table`."""
    _, _, kv_heads, page_size, width = cache.shape
    slots, pages_per_slot = table
    context = pages_per_slot * page_size
    row_bytes = width * cache.dtype.itemsize

    def round_down(size: int, unit: int) -> int:
        """Round down to a multiple of `unit`, but not to zero."""
        return max(size // unit, 1) * unit

    def heads_up_to(limit: int) -> int:
        """The largest divisor of the KV heads, up to `limit`, that leaves work for each core."""
        limit = max(min(limit, kv_heads // cores), 1)
        return max(n for n in range(1, limit + 1) if kv_heads % n == 0)

    key_unit = math.lcm(page_size, LANES)
    chunk = round_down(min(_CHUNK, round_up(context, key_unit)), key_unit)
    chunks_per_slot = ceil_div(context, chunk)

    # Decode: a quarter of VMEM for each buffer of pages, and an eighth for the queries and results.
    chunks = min(vmem // 4, _MAX_DECODE_BYTES) // (chunk * row_bytes)
    heads = heads_up_to(min(chunks, 8))
    query_bytes = 2 * heads * round_up(group, 16) * row_bytes
    table_row_bytes = 4 * round_up(pages_per_slot, LANES)
    sequences = max(min(_TABLE_BYTES // table_row_bytes, vmem // 8 // query_bytes), 1)
    max_decodes = min(slots, tokens)
    chunks = max(min(chunks // heads, 16, max_decodes * chunks_per_slot), 1)
    for_decode = DecodeBlocks(heads, min(sequences, max_decodes), chunk, chunks)

    # Prefill: an eighth of VMEM for a matmul's scores, and an eighth for the queries and results.
    heads = heads_up_to(2)
    buffer = chunk * min(2, chunks_per_slot)
    cost = max(row_bytes // 512, 1)  # wider rows and wider types take more passes through the matrix unit
    rows = min(vmem // 8, _MAX_PREFILL_BYTES) // (4 * heads * 2 * max(chunk, _CHUNK) * cost)
    token_unit = aligned_tokens(group)
    item = min(round_down(max(rows, LANES) // group, token_unit), round_up(tokens, token_unit))
    token_bytes = 2 * heads * group * row_bytes
    wanted = min(tokens, max(_PREFILL_BLOCK_TOKENS, _PREFILL_BLOCK_ITEMS * item))
    block = min(round_down(vmem // 8 // token_bytes, item), round_up(wanted, item))
    # Heads that are batched share ALiBi's distances, which a loop would compute for each.
    batched_heads = heads if alibi or item * group < _MIN_LONE_ROWS else 1
    return Blocks(for_decode, PrefillBlocks(heads, block, item, buffer, chunk, batched_heads))


@partial(jax.jit, static_argnames=("attention_config", "blocks"))
def ragged_paged_attention(
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    cache: Cache,
    layer: Int32[Array, ""] | int,
    metadata: RaggedMetadata,
    sinks: Float[Array, " heads"] | None = None,
    slopes: Float[Array, " heads"] | None = None,
    scales: Scales | None = None,
    *,
    attention_config: AttentionConfig,
    blocks: Blocks | None = None,
) -> tuple[Float[Array, "tokens heads value_size"], Cache]:
    """As `xla_reference.ragged_paged_attention`. Compiled if the current mesh is of TPUs, and interpreted if not."""
    q, k, v = apply_kv_scales(q, k, v, cache, scales)
    if pltpu.is_tpu_device():
        chip = pltpu.get_tpu_info()
        target = KernelTarget(chip.vmem_capacity_bytes, chip.num_cores, interpret=False)
        out, cache = _launch(q, k, v, cache, layer, metadata, sinks, slopes, attention_config, blocks, target)
        return undo_value_scale(out, scales), cache
    # The interpreter copies every operand, so it is handed one layer.
    target = KernelTarget(_SMALLEST_VMEM, 1, pltpu.InterpretParams())
    out, pages = _launch(q, k, v, cache[layer][None], 0, metadata, sinks, slopes, attention_config, blocks, target)
    return undo_value_scale(out, scales), lax.dynamic_update_slice_in_dim(cache, pages, layer, 0)


def _launch(
    q: Array,
    k: Array,
    v: Array,
    cache: Cache,
    layer: Array | int,
    metadata: RaggedMetadata,
    sinks: Array | None,
    slopes: Array | None,
    attention_config: AttentionConfig,
    blocks: Blocks | None,
    target: KernelTarget,
) -> tuple[Array, Cache]:
    """Write the new rows to the cache, and attend for as many slots at a time as SMEM has room for."""
    count, heads, key_size = q.shape
    layers, pages, kv_heads, page_size, _ = cache.shape
    value_size = v.shape[2]
    layer = jnp.clip(jnp.int32(layer), 0, layers - 1)
    _check_table_fits(metadata.page_table.shape[1], page_size)

    if not attention_config.read_only:
        tokens = locate(metadata, count, page_size)
        rows = cache_rows(q, k, v, cache, attention_config.latent)
        cache = write_rows(rows, cache, jnp.stack([layer, metadata.query_starts[-1]]), tokens, target.interpret)

    if blocks is None:
        widened = jax.ShapeDtypeStruct(cache.shape, q.dtype)  # an 8-bit row is widened before it is multiplied
        table = metadata.page_table.shape
        blocks = choose_blocks(count, heads // kv_heads, widened, table, target.vmem, target.cores, slopes is not None)
    metadata = replace(metadata, page_table=jnp.clip(metadata.page_table, 0, pages - 1))
    # The zeros cancel the lanes of a row that are not its key.
    q = pad_axis(q, 2, round_up(key_size, LANES))
    value_lanes = round_up(value_size, LANES)

    def attend(slots: RaggedMetadata, out: Array) -> Array:
        return _attend(q, cache, layer, slots, sinks, slopes, out, attention_config, blocks, target)

    out = _fold_slots(attend, metadata, blocks.slots, jnp.zeros((count, heads, value_lanes), q.dtype))
    return out[..., -value_size:], cache


def _check_table_fits(pages: int, page_size: int) -> None:
    if pages > _MAX_TABLE_WIDTH:
        raise InputError(
            f"A sequence of {pages * page_size:,} tokens has {pages:,} pages of {page_size}, and a TPU's SMEM has room "
            f"for {_MAX_TABLE_WIDTH:,}. Lower max_model_len, or raise vLLM's --block-size."
        )


def _fold_slots(
    attend: Callable[[RaggedMetadata, Array], Array], metadata: RaggedMetadata, size: int, out: Array
) -> Array:
    """Pass `out` through `attend` for each `size` slots, up to the last slot that has tokens."""
    starts = metadata.query_starts
    if len(metadata.kv_lens) <= size:
        return attend(metadata, out)

    def step(i: Array, out: Array) -> Array:
        first = jnp.minimum(i * size, len(metadata.kv_lens) - size)  # a slot that is taken twice gives the same twice
        part = jax.tree.map(lambda per_slot: lax.dynamic_slice_in_dim(per_slot, first, size), metadata)
        return attend(replace(part, query_starts=lax.dynamic_slice_in_dim(starts, first, size + 1)), out)

    used_slots = (starts < starts[-1]).sum()
    return lax.fori_loop(0, ceil_div(used_slots, size), step, out)


def _attend(
    q: Float[Array, "tokens heads key_lanes"],
    cache: Cache,
    layer: Array,
    metadata: RaggedMetadata,
    sinks: Array | None,
    slopes: Array | None,
    out: Float[Array, "tokens heads value_lanes"],
    attention_config: AttentionConfig,
    blocks: Blocks,
    target: KernelTarget,
) -> Float[Array, "tokens heads value_lanes"]:
    """Run the prefill kernel and the decode kernel, and put their results in the rows of `out` that the slots own."""
    count, _, value_lanes = out.shape
    starts = metadata.query_starts
    query_lens = jnp.diff(starts)
    max_sequences = min(len(metadata.kv_lens), count)

    slots, num_prefills = indices_of(query_lens > 1, max_sequences)
    scalars = jnp.stack([layer, num_prefills])
    if attention_config.right_window:
        bidirectional = jnp.ones_like(query_lens) if metadata.bidirectional is None else metadata.bidirectional
        scalars = jnp.concatenate([scalars, attention_config.right_window * bidirectional])
    prefilled = prefill(
        q,
        cache,
        scalars,
        slots,
        metadata,
        sinks,
        slopes,
        value_lanes=value_lanes,
        attention_config=attention_config,
        blocks=blocks.prefill,
        target=target,
    )
    owned = (jnp.arange(count) >= starts[0]) & (jnp.arange(count) < starts[-1])
    out = jnp.where(owned[:, None, None], prefilled, out)

    slots, num_decodes = indices_of(query_lens == 1, round_up(max_sequences, blocks.decode.sequences))
    decode_tokens = jnp.where(jnp.arange(len(slots)) < num_decodes, starts[slots], count)
    kv_lens = metadata.kv_lens[slots]
    page_table = metadata.page_table[slots]
    decoded = decode(
        q[decode_tokens],
        cache,
        jnp.stack([layer, num_decodes]),
        kv_lens,
        page_table,
        sinks,
        slopes,
        value_lanes=value_lanes,
        attention_config=attention_config,
        blocks=blocks.decode,
        target=target,
    )
    return out.at[decode_tokens].set(decoded, mode="drop")
