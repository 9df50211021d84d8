"""The Pallas kernel for an MoE layer's experts: a grouped matmul, with any projections and activation before it.

A visit takes one tile of rows through one expert, a block of columns in each grid step. The results of the up
projections stay in VMEM, where the activation turns them into the rows of the down projection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from ..arrays import LANES, TILE, ceil_div, pad_axis, round_up
from .activation import Activation
from .chip import MatmulTarget, can_call_mosaic
from .columns import STREAMED_BYTES, ColumnBlocks, Matrices, cost, row_tiles
from .visits import Visits, visit_all_rows, visit_sorted_rows

# Up to this many rows, the MXU takes longer to load a matrix than to multiply them by it.
_FREE_ROWS = 128
_MAX_TILE_ROWS = 256
_MAX_VISITS = 2**15  # each takes 8 bytes of SMEM
_ACTIVATION_ENTRIES = 2**17  # the activation runs on so many at a time, which bounds its code and its spills


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertLayers:
    """What each expert computes: `down(activation(*ups(x), *biases))`, or with no `ups` just `down(x)`.

    A bias is any array with a row for each expert.
    """

    down: Matrices
    ups: tuple[Matrices, ...] = ()
    biases: tuple[Float[Array, "experts width"], ...] = ()
    activation: Activation | None = jax.tree.static(default=None)  # noqa: RUF009


class ExpertPlan(NamedTuple):
    """How the kernel is cut.

    Attributes:
        blocks: Those of the up projections, and then the down projection's.
        tile: The rows in a tile.
        is_sorted: Whether rows are sorted by expert. If not, all tokens stay in VMEM and go through every chosen
            expert, and the kernel sums the results by their gates. That moves each token once.
    """

    blocks: list[ColumnBlocks]
    tile: int
    is_sorted: bool


def plan_experts(layers: ExpertLayers, dtype: Any, choices: tuple[int, ...], can_sum: bool) -> ExpertPlan | None:
    """The first plan that fits the chip, or None if the kernel cannot take these experts.

    `choices` is the shape of the router's. It `can_sum` if a token has the same row for all its experts, and only
    their gated sum is wanted.
    """
    tokens, chosen = choices
    matrices = *layers.ups, layers.down
    if not (tokens and can_call_mosaic(dtype) and all(each.suits_kernels(dtype) for each in matrices)):
        return None
    int8_inputs = any(each.int8_inputs for each in matrices)
    if int8_inputs and layers.ups:  # the rows between the projections would have to be rounded
        return None
    target = MatmulTarget.current()
    least = [ColumnBlocks.of(each, target) for each in matrices]
    streamed = [each.within(STREAMED_BYTES) for each in least]
    whole = [each.within(target.vmem) for each in least]  # then an expert that spans two tiles is fetched once

    plans = []
    if can_sum and tokens <= _FREE_ROWS:
        plans += [ExpertPlan(blocks, round_up(tokens, TILE), False) for blocks in (streamed, least)]
    rows = tokens * chosen
    tallest = _MAX_TILE_ROWS if rows >= _MAX_TILE_ROWS * layers.down.count else _FREE_ROWS
    # Each tile reads its weights again, which in short tiles would cost more than fusing saves.
    most_tiles = ceil_div(rows, _FREE_ROWS) if layers.ups else rows
    most_tiles = min(most_tiles, _MAX_VISITS - target.cores * layers.down.count)
    for tile in row_tiles(rows, tallest, 2 * TILE if int8_inputs else TILE):
        if ceil_div(rows, tile) <= most_tiles:
            plans += [ExpertPlan(blocks, tile, True) for blocks in (whole, streamed, least)]
    return next((plan for plan in plans if _vmem_bytes(plan, layers, dtype) <= target.budget), None)


def _vmem_bytes(plan: ExpertPlan, layers: ExpertLayers, dtype: Any) -> int:
    *ups, down = plan.blocks
    itemsize = jnp.dtype(dtype).itemsize
    row = round_up(plan.blocks[0].inputs, LANES) * itemsize + 2 * LANES * 4
    result = down.chunks * down.chunk * (itemsize if plan.is_sorted else 4)
    biases = sum(TILE * round_up(bias.shape[1], LANES) * bias.dtype.itemsize for bias in layers.biases)
    pipelined = plan.tile * (row + result) + biases + sum(each.block_bytes for each in plan.blocks)
    between = sum(each.chunks * each.chunk for each in ups) + bool(ups) * round_up(down.inputs, LANES)
    return 2 * pipelined + plan.tile * between * itemsize


def sorted_experts(
    rows: Float[Array, "rows in"], layers: ExpertLayers, sizes: Int32[Array, " experts"], plan: ExpertPlan
) -> Float[Array, "padded_rows out"]:
    """Take the first `sizes[0]` rows through expert 0, the next through expert 1, and so on. The rest is junk."""
    cores = plan.blocks[0].target.cores
    tiles = max(ceil_div(len(rows), plan.tile), cores)
    visits = visit_sorted_rows(sizes, tiles, plan.tile, cores)
    prepared, row_scales = plan.blocks[0].prepare(rows, tiles * plan.tile)
    return _launch(_RowInputs(prepared, row_scales), layers, visits, plan, tiles, rows.dtype)


def summed_experts(
    x: Float[Array, "tokens in"],
    layers: ExpertLayers,
    sizes: Int32[Array, " experts"],
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"],
    plan: ExpertPlan,
) -> Float[Array, "tokens out"]:
    """Each token's sum over the `experts` that it chose, weighted by `gates`. `sizes` counts each expert's tokens."""
    cores = plan.blocks[0].target.cores
    visits = visit_all_rows(sizes, experts.size, cores)
    routing = (pad_axis(each, 0, plan.tile) for each in (experts.astype(jnp.int32), gates.astype(jnp.float32)))
    inputs = _RowInputs(*plan.blocks[0].prepare(x, plan.tile), *routing)
    sums = _launch(inputs, layers, visits, plan, cores, jnp.float32)
    return sums.reshape(cores, plan.tile, -1)[:, : len(x)].sum(0).astype(x.dtype)


class _RowInputs(NamedTuple):
    """The kernel's operands that have an entry for each row."""

    x: Any
    scales: Any = None
    experts: Any = None
    gates: Any = None


def _launch(
    inputs: _RowInputs, layers: ExpertLayers, visits: Visits, plan: ExpertPlan, tiles: int, dtype: Any
) -> Array:
    *ups, down = plan.blocks
    target = down.target
    most = len(visits.experts) // target.cores
    *first_steps, steps = accumulate((each.count for each in plan.blocks), initial=0)

    def tile_index(core: Array, visit: Array, step: Array, visits: Visits, _: Any) -> tuple[Any, ...]:
        return visits.tiles[core * most + visit], 0

    def block_index(side: int, core: Array, visit: Array, step: Array, visits: Visits, layer: Any) -> tuple[Any, ...]:
        """A matrix's index map.

        Until its turn a matrix stays at the last visit's last block, so that each step fetches one block.
        """
        last = plan.blocks[side].count - 1
        block = jnp.where(visit < visits.counts[core], step - first_steps[side], last)
        waits = (block < 0) & (visit > 0)
        expert = visits.experts[core * most + visit - waits.astype(jnp.int32)]
        return layer[side], expert, jnp.where(waits, last, jnp.clip(block, 0, last))

    def bias_index(core: Array, visit: Array, step: Array, visits: Visits, _: Any) -> tuple[Any, ...]:
        return lax.div(visits.experts[core * most + visit], TILE), 0

    def by_row(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((plan.tile, array.shape[1]), tile_index if plan.is_sorted else lambda *_: (0, 0))

    width = down.chunks * down.chunk
    between = [each.chunks * each.chunk for each in ups] + [down.inputs] * bool(ups)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(target.cores, jnp.maximum(visits.counts.max(), 1), steps),
        in_specs=[
            jax.tree.map(by_row, inputs),
            [each.specs(partial(block_index, side)) for side, each in enumerate(plan.blocks)],
            [pl.BlockSpec((min(TILE, len(bias)), bias.shape[1]), bias_index) for bias in layers.biases],
        ],
        out_specs=pl.BlockSpec((plan.tile, width), tile_index),
        scratch_shapes=[pltpu.VMEM((plan.tile, size), inputs.x.dtype) for size in between],
    )
    out = pl.pallas_call(
        partial(_kernel, layers, plan, most, first_steps),
        jax.ShapeDtypeStruct((tiles * plan.tile, width), dtype),
        grid_spec=grid,
        cost_estimate=cost(plan.blocks, len(visits.experts) * plan.tile, len(visits.experts)),
        **target.options("expert_mlp" if ups else "grouped_matmul", "parallel", "arbitrary", "arbitrary"),
    )(visits, jnp.stack([each.layer for each in plan.blocks]), inputs, [x.stack for x in plan.blocks], [*layers.biases])
    return out[:, : layers.down.outputs]


def _kernel(
    layers: ExpertLayers,
    plan: ExpertPlan,
    most: int,
    first_steps: Sequence[int],
    visits: Visits,
    _: Any,
    inputs: _RowInputs,
    blocks: Sequence[Any],
    biases: Sequence[Any],
    out: Any,
    *between: Any,
) -> None:
    core, visit, step = (pl.program_id(axis) for axis in range(3))
    expert = visits.experts[core * most + visit]
    is_live = visit < visits.counts[core]
    *projected, inner = between or [inputs.x]

    if not plan.is_sorted:

        @pl.when((visit == 0) & (step == 0))
        def _() -> None:
            out[...] = jnp.zeros_like(out)

    def project_up(side: int, index: Array) -> None:
        def keep(_: Any, columns: Any, result: Array) -> None:
            projected[side][:, columns] = result.astype(inner.dtype)

        plan.blocks[side].multiply(inputs.x, blocks[side], index, keep)

    def project_down(index: Array) -> None:
        if layers.ups:
            pl.when(index == 0)(partial(_activate, layers, expert, projected, biases, inner))
        if plan.is_sorted:
            first_row = visits.tiles[core * most + visit] * plan.tile
            emit = partial(
                _store_own_rows, out, inputs, visits.starts[expert] - first_row, visits.starts[expert + 1] - first_row
            )
        else:
            gate = jnp.where(inputs.experts[...] == expert, inputs.gates[...], 0).sum(1, keepdims=True)
            emit = partial(_add_gated, out, gate, inner.dtype)
        plan.blocks[-1].multiply(inner, blocks[-1], index, emit)

    stages: list[Any] = [*(partial(project_up, side) for side in range(len(layers.ups))), project_down]
    for stage, first, each in zip(stages, first_steps, plan.blocks, strict=True):
        pl.when(is_live & (step >= first) & (step < first + each.count))(partial(stage, step - first))


def _activate(layers: ExpertLayers, expert: Array, projected: Sequence[Any], biases: Sequence[Any], inner: Any) -> None:
    """Fill `inner` with the activation of the up projections' results, and with zeros where the matrix is padded."""
    tile = inner.shape[0]
    most_rows = _ACTIVATION_ENTRIES // sum(each.shape[1] for each in projected)
    height = max(size for size in range(TILE, tile + 1, TILE) if tile % size == 0 and size <= max(most_rows, TILE))

    def own_row(bias: Any) -> Array:
        is_own = lax.broadcasted_iota(jnp.int32, bias.shape, 0) == lax.rem(expert, TILE)
        return jnp.where(is_own, bias[...].astype(jnp.float32), 0).sum(0, keepdims=True)

    bias_rows = [own_row(bias) for bias in biases]

    @pl.loop(0, tile // height)
    def _(index: Array) -> None:
        assert layers.activation
        rows = pl.ds(pl.multiple_of(index * height, height), height)
        results = [ref[rows, : up.outputs] for ref, up in zip(projected, layers.ups, strict=True)]
        x = layers.activation.in_kernel(*results, *(jnp.broadcast_to(x, (height, x.shape[1])) for x in bias_rows))
        if padding := inner.shape[1] - x.shape[1]:
            x = jnp.concatenate([x, jnp.zeros((height, padding), x.dtype)], 1)
        inner[rows, :] = x.astype(inner.dtype)


def _store_own_rows(
    out: Any, inputs: _RowInputs, start: Array, end: Array, _: Any, columns: Any, result: Array
) -> None:
    """Store this visit's rows of a tile. The tile's other rows are those of the visits before and after."""
    if inputs.scales is not None:
        result *= inputs.scales[...]
    row = lax.broadcasted_iota(jnp.int32, result.shape, 0)
    merged = jnp.where((row >= start) & (row < end), result, out[:, columns].astype(jnp.float32))
    out[:, columns] = merged.astype(out.dtype)


def _add_gated(out: Any, gate: Array, dtype: Any, _: Any, columns: Any, result: Array) -> None:
    """Add an expert's results, times their gates.

    A token that did not choose the expert gains nothing, even if its result overflowed.
    """
    gate = jnp.broadcast_to(gate, result.shape)
    out[:, columns] += jnp.where(gate != 0, gate * result.astype(dtype).astype(jnp.float32), 0)
