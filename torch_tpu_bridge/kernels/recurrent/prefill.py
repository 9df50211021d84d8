"""The Pallas kernel for segments of several tokens, which takes them a chunk at a time on the matrix unit.

The batch is cut into aligned chunks. A grid step is one segment's part of one chunk, with the other tokens zeroed, and
the state stays in VMEM from the segment's first step to its last.
"""

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, ceil_div, pad_axis, round_up
from ..attention.streaming import KernelTarget, shared_kernel
from .blocks import heads_per_step, state_blocks
from .linear_attention import GatedInputs, chunk, chunk_layout
from .segments import Segments

# Values and results have their tokens along the lanes.
_CHUNK = LANES
# The heads of a grid step hide each other's waits for the matrix unit. More than this would only lengthen the code.
_MAX_HEADS = 4


def _kernel(
    _layer: Ref,
    sources: Ref,
    _destinations: Ref,
    chunks: Ref,
    starts: Ref,
    ends: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    g: Ref,
    beta: Ref,
    old: Ref,
    out: Ref,
    state: Ref,
    *,
    delta: bool,
) -> None:
    """One grid step. The scalars after the layer are those of `_schedule`."""
    i = pl.program_id(1)
    start = starts[i] - chunks[i] * _CHUNK
    end = ends[i] - chunks[i] * _CHUNK

    @pl.when(start >= 0)
    def _() -> None:
        state[...] = jnp.where(sources[i] >= 0, old[...], 0)

    def select(own: Array, axis: int, other: Array | int = 0) -> Array:
        token = lax.broadcasted_iota(jnp.int32, own.shape, axis)
        return jnp.where((token >= start) & (token < end), own, other)

    token_axes = 1, 1, 2, (1 if g.shape[1] > 1 else 2), 2
    operands = (
        select(x[...].astype(jnp.float32), axis) for x, axis in zip((q, k, v, g, beta), token_axes, strict=True)
    )
    # A short segment, such as a few draft tokens, needs few levels.
    differing = jnp.maximum(start, 0) ^ (jnp.minimum(end, _CHUNK) - 1)
    levels = sum(jnp.minimum(differing >> bit, 1) for bit in range((_CHUNK - 1).bit_length()))
    result, state[...] = chunk(state[...], *operands, delta=delta, dtype=v.dtype, levels=levels)
    out[...] = select(result, 2, out[...].astype(jnp.float32)).astype(out.dtype)


def _schedule(segments: Segments, chunks: int) -> tuple[Array, tuple[Array, ...]]:
    """The number of grid steps, and for each its source, destination, chunk, and its segment's start and end."""
    ends = segments.starts + segments.lengths
    steps = jnp.where(segments.lengths > 0, ceil_div(ends, _CHUNK) - segments.starts // _CHUNK, 0)
    through = jnp.cumsum(steps)
    most = round_up(chunks + len(steps), LANES)  # rounded, so that several buckets share a kernel
    step = jnp.minimum(jnp.arange(most), through[-1] - 1)
    owner = (through <= step[:, None]).sum(1)
    chunk_index = jnp.clip(ceil_div(ends, _CHUNK)[owner] - (through[owner] - step), 0, chunks - 1)
    slots = segments.sources[owner], segments.destinations[owner]
    return jnp.minimum(through[-1], most), (*slots, chunk_index, segments.starts[owner], ends[owner])


def prefill(
    inputs: GatedInputs,
    layer: Int32[Array, "1"],
    segments: Segments,
    out: Float[Array, "tokens heads value_size"],
    state: Array,
    *,
    delta: bool,
    target: KernelTarget,
) -> tuple[Array, Array]:
    """Update `out` and `state` for `segments`, of which at least one has tokens."""
    count, heads, value_size = out.shape
    height, lanes = state.shape[3:]
    group = heads // inputs.k.shape[1]
    block = heads_per_step(heads, _MAX_HEADS, target.cores, group)
    chunks = ceil_div(count, _CHUNK)
    steps, schedule = _schedule(segments, chunks)

    per_channel = inputs.g.shape[2] > 1
    sizes = lanes, lanes, height, (lanes if per_channel else 1)
    padded = *(pad_axis(x, 2, size) for x, size in zip(inputs, sizes, strict=False)), inputs.beta
    operands = chunk_layout(GatedInputs(*(pad_axis(x, 0, chunks * _CHUNK) for x in padded)))

    def tokens_first(sharing: int) -> pl.BlockSpec:
        """A chunk of an array in which `sharing` heads have one entry."""
        shape = ceil_div(block, sharing), _CHUNK, lanes
        return pl.BlockSpec(
            shape, lambda head, i, *scalars: (lax.div(head, ceil_div(sharing, block)), scalars[3][i], 0)
        )

    def tokens_last(rows: int) -> pl.BlockSpec:
        return pl.BlockSpec((block, rows, _CHUNK), lambda head, i, *scalars: (head, 0, scalars[3][i]))

    by_key = tokens_first(group)
    by_value = tokens_last(height)
    by_gate = tokens_first(1) if per_channel else tokens_last(1)
    old, new = state_blocks(state, block)
    results, state = pl.pallas_call(
        shared_kernel(_kernel, delta=delta),
        [jax.ShapeDtypeStruct(operands[2].shape, out.dtype), jax.ShapeDtypeStruct(state.shape, state.dtype)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=6,
            grid=(heads // block, steps),
            in_specs=[by_key, by_key, by_value, by_gate, tokens_last(1), old],
            out_specs=[by_value, new],
        ),
        input_output_aliases={11: 1},
        **target.options("delta_rule_prefill" if delta else "mamba2_prefill"),
    )(layer, *schedule, *operands, state)

    offsets = jnp.arange(count)[:, None] - segments.starts
    owned = ((offsets >= 0) & (offsets < segments.lengths)).any(1)
    return jnp.where(owned[:, None, None], results[:, :value_size, :count].transpose(2, 0, 1), out), state
