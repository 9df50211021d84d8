"""The Pallas kernel for segments of one token. A state comes into VMEM once, is updated and read there, and leaves."""

import jax
import jax.numpy as jnp
from jax import Ref
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import pad_axis
from ..attention.streaming import KernelTarget, shared_kernel
from .blocks import heads_per_step, state_blocks
from .linear_attention import GatedInputs, step, step_rows
from .segments import Segments

# Enough for a DMA to hide a grid step's overhead. Four such buffers and the spills fit the smallest VMEM.
_BLOCK_BYTES = 2**20


def _kernel(
    _layer: Ref, sources: Ref, _destinations: Ref, rows: Ref, v: Ref, old: Ref, out: Ref, new: Ref, *, delta: bool
) -> None:
    """One grid step takes one token through some of its heads."""
    state = jnp.where(sources[pl.program_id(1)] >= 0, old[...], 0)
    q, k, beta_k, decay = (rows[:, i : i + 1] for i in range(4))
    out[...], new[...] = step(state, v[...], q, k, beta_k, decay, delta=delta)


def decode(
    inputs: GatedInputs,
    layer: Int32[Array, "1"],
    segments: Segments,
    out: Float[Array, "tokens heads value_size"],
    state: Array,
    *,
    delta: bool,
    target: KernelTarget,
) -> tuple[Array, Array]:
    """Update `out` and `state` for segments of one token, which only empty segments may follow."""
    count = len(segments.starts)
    _, _, heads, height, lanes = state.shape
    block = heads_per_step(heads, _BLOCK_BYTES // (4 * height * lanes), target.cores)
    live = segments.lengths > 0
    tokens = GatedInputs(*(x[segments.starts] for x in inputs))
    rows = pad_axis(jnp.concatenate(step_rows(tokens), 2), 3, lanes)
    v = pad_axis(tokens.v.astype(jnp.float32), 2, height).reshape(count, -1, block, height)

    by_key = pl.BlockSpec((None, block, 4, lanes), lambda head, i, *_: (i, head, 0, 0))
    by_value = pl.BlockSpec((None, None, block, height), lambda head, i, *_: (i, head, 0, 0))
    old, new = state_blocks(state, block)
    results, state = pl.pallas_call(
        shared_kernel(_kernel, delta=delta),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // block, live.sum()),
            in_specs=[by_key, by_value, old],
            out_specs=[by_value, new],
        ),
        input_output_aliases={5: 1},
        **target.options("delta_rule_decode" if delta else "mamba2_decode"),
    )(layer, segments.sources, segments.destinations, rows, v, state)
    results = results.reshape(count, heads, height)[..., : out.shape[2]].astype(out.dtype)
    return out.at[jnp.where(live, segments.starts, len(out))].set(results, mode="drop"), state
