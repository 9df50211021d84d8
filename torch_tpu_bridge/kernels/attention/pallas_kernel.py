"""Ragged paged attention on a TPU: one Pallas kernel stores the new rows, one attends for decodes, one for prefills."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, pad_axis, round_up
from .cache_write import write_rows
from .decode import DecodeBlocks, decode
from .paged import AttentionConfig, Cache, RaggedMetadata, Scales, apply_kv_scales, cache_rows, locate, undo_value_scale
from .prefill import PrefillBlocks, aligned_tokens, prefill
from .streaming import KernelTarget, indices_of

_SMALLEST_VMEM = 16 * 2**20
# An eighth of SMEM, for each of two blocks of the page table.
_TABLE_BYTES = 2**17
# Loop bodies are straight-line code. Past these sizes they take longer to compile, and hardly fewer bundles for a key.
_MOST_DECODE_BYTES = 2**22
_MOST_PREFILL_BYTES = 2**22
_CHUNK = 512


class Blocks(NamedTuple):
    decode: DecodeBlocks
    prefill: PrefillBlocks


def choose_blocks(tokens: int, group: int, cache: Cache, table: tuple[int, ...], vmem: int, cores: int) -> Blocks:
    """Block sizes for `tokens` queries in groups of `group` heads, and a page table of shape `table`."""
    _, _, kv_heads, page_size, width = cache.shape
    slots, context, row_bytes = table[0], table[1] * page_size, width * cache.dtype.itemsize
    step = math.lcm(page_size, LANES)

    def whole(size: int, unit: int) -> int:
        return max(size // unit, 1) * unit

    def heads_up_to(most: int) -> int:
        return max(n for n in range(1, max(min(most, kv_heads // cores), 1) + 1) if kv_heads % n == 0)

    chunk = whole(min(_CHUNK, round_up(context, step)), step)

    # Decode: a quarter of VMEM for each buffer of pages, and an eighth for the queries and results.
    chunks = min(vmem // 4, _MOST_DECODE_BYTES) // (chunk * row_bytes)
    heads = heads_up_to(min(chunks, 8))
    query_bytes = 2 * heads * round_up(group, 16) * row_bytes
    sequences = max(min(_TABLE_BYTES // (4 * round_up(table[1], LANES)), vmem // 8 // query_bytes), 1)
    count = min(slots, tokens)
    chunks = max(min(chunks // heads, 16, count * -(-context // chunk)), 1)
    for_decode = DecodeBlocks(heads, min(sequences, count), chunk, chunks)

    # Prefill: an eighth of VMEM for a product's scores, and an eighth for the queries and results.
    heads, buffer = heads_up_to(2), chunk * min(2, -(-context // chunk))
    cost = max(row_bytes // 512, 1)  # wider rows and wider types take more passes through the matrix unit
    rows = min(vmem // 8, _MOST_PREFILL_BYTES) // (4 * heads * 2 * max(chunk, _CHUNK) * cost)
    item = min(whole(max(rows, LANES) // group, aligned_tokens(group)), round_up(tokens, aligned_tokens(group)))
    block = min(whole(vmem // 8 // (2 * heads * group * row_bytes), item), round_up(tokens, item))
    return Blocks(for_decode, PrefillBlocks(heads, block, item, buffer, chunk))


@partial(jax.jit, static_argnames=("attention_config", "blocks"))
def ragged_paged_attention(
    q: Float[Array, "tokens heads key_size"],
    k: Float[Array, "tokens kv_heads key_size"],
    v: Float[Array, "tokens kv_heads value_size"],
    cache: Cache,
    layer: Int32[Array, ""] | int,
    sequences: RaggedMetadata,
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
        out, cache = _launch(q, k, v, cache, layer, sequences, sinks, slopes, attention_config, blocks, target)
        return undo_value_scale(out, scales), cache
    # The interpreter copies every operand, so it is handed one layer.
    target = KernelTarget(_SMALLEST_VMEM, 1, pltpu.InterpretParams())
    out, pages = _launch(q, k, v, cache[layer][None], 0, sequences, sinks, slopes, attention_config, blocks, target)
    return undo_value_scale(out, scales), lax.dynamic_update_slice_in_dim(cache, pages, layer, 0)


def _launch(
    q: Array,
    k: Array,
    v: Array,
    cache: Cache,
    layer: Array | int,
    sequences: RaggedMetadata,
    sinks: Array | None,
    slopes: Array | None,
    attention_config: AttentionConfig,
    blocks: Blocks | None,
    target: KernelTarget,
) -> tuple[Array, Cache]:
    count, heads, key_size = q.shape
    layers, pages, kv_heads, page_size, _ = cache.shape
    group, value_size, starts = heads // kv_heads, v.shape[2], sequences.query_starts

    def with_layer(number: Array) -> Array:
        return jnp.stack([jnp.clip(jnp.int32(layer), 0, layers - 1), number])

    tokens = locate(sequences, count, page_size)
    cache = write_rows(
        cache_rows(q, k, v, cache, attention_config.latent), cache, with_layer(starts[-1]), tokens, target.interpret
    )

    wide: Any = jax.ShapeDtypeStruct(cache.shape, q.dtype)  # an 8-bit row is widened before it is multiplied
    blocks = blocks or choose_blocks(count, group, wide, sequences.page_table.shape, target.vmem, target.cores)
    sequences = replace(sequences, page_table=jnp.clip(sequences.page_table, 0, pages - 1))
    # The zeros cancel the lanes of a row that are not its key.
    q = pad_axis(q, 2, round_up(key_size, LANES))
    options: dict[str, Any] = {
        "value_lanes": round_up(value_size, LANES),
        "attention_config": attention_config,
        "target": target,
    }
    new, most = jnp.diff(starts), min(len(sequences.kv_lens), count)

    slots, number = indices_of(new > 1, most)
    scalars = with_layer(number)
    if attention_config.right_window:
        bidirectional = jnp.ones_like(new) if sequences.bidirectional is None else sequences.bidirectional
        scalars = jnp.concatenate([scalars, attention_config.right_window * bidirectional])
    out = prefill(q, cache, scalars, slots, sequences, sinks, slopes, blocks=blocks.prefill, **options)
    out = jnp.where((jnp.arange(count) < starts[-1])[:, None, None], out, 0)

    slots, number = indices_of(new == 1, round_up(most, blocks.decode.sequences))
    at = jnp.where(jnp.arange(len(slots)) < number, starts[slots], count)
    pasts = sequences.kv_lens[slots], sequences.page_table[slots]
    decoded = decode(q[at], cache, with_layer(number), *pasts, sinks, slopes, blocks=blocks.decode, **options)
    out = out.at[at].set(decoded, mode="drop")
    return out[..., -value_size:], cache
