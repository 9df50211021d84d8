"""The grouped matmul of an MoE layer: each token times the experts it is routed to. Other experts are not read.

Rows are sorted by expert. Tiled quantized weights take our own Pallas kernel, and plain ones JAX's, megablox, on a TPU.
The reference is a loop over tiles.
`lax.ragged_dot` would not do: on CPUs and on every TPU but v5p, XLA multiplies each row by every expert and masks.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from .arrays import LANES, TILE, ceil_div, pad_axis, precision_for, round_up, stored_transposed
from .matmul.columns import Matrices
from .matmul.experts import ExpertLayers, plan_experts, sorted_experts, summed_experts
from .quantized import Quantized

_MAX_TILE_ROWS = 256
# megablox sets no VMEM limit, so two of each block and the sums must fit in the 16 MiB that a kernel gets by default.
_BLOCK_BYTES = 2**21
_ROW_BYTES = 2**12
# It also keeps 8 bytes of SMEM for each tile of rows. This many take half of SMEM.
_MAX_ROWS = 2**16 * _MAX_TILE_ROWS


@partial(jax.jit, static_argnames="transposed")
def grouped_matmul(
    x: Float[Array, "tokens chosen in"],
    weights: Float[Array, "*layers experts out in"] | Quantized,
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"] | None = None,
    *,
    layer: Int32[Array, ""] | int | None = None,
    transposed: bool = False,
) -> Float[Array, "tokens *chosen out"]:
    """Multiply `x[t, i]` by the weights of expert `experts[t, i]`. With `gates`, return each token's weighted sum.

    `transposed` weights are `[experts, in, out]`. An id past the last expert gives zeros. With `layer`, the weights are
    a stack of layers, which is read in place.
    """
    layers = ExpertLayers(Matrices(weights, layer, transposed))
    count = layers.down.count
    sizes = _group_sizes(experts, count)
    if isinstance(weights, Quantized) and (plan := plan_experts(layers, x.dtype, experts.shape, can_sum=False)):
        matmul = partial(sorted_experts, layers=layers, sizes=sizes, plan=plan)
    else:
        implementation: Callable[..., Array] = _with_megablox if _can_use_megablox(x, weights) else _with_xla
        matmul = partial(
            implementation,
            stack=weights[None] if layer is None else weights,
            layer=0 if layer is None else layer,
            sizes=sizes,
            tile=min(round_up(ceil_div(2 * experts.size, count), TILE), _MAX_TILE_ROWS),
            transposed=transposed,
        )
    return _in_sorted_order(lambda order: matmul(x.reshape(experts.size, -1)[order]), experts, gates, count)


@jax.jit
def expert_mlp(
    x: Float[Array, "tokens *chosen in"],
    layers: ExpertLayers,
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"] | None = None,
) -> Float[Array, "tokens *chosen out"]:
    """As `unfused_expert_mlp`, in one Pallas kernel if they fit the chip. Off a TPU it is interpreted."""
    plan = plan_experts(layers, x.dtype, experts.shape, can_sum=gates is not None and x.ndim == 2)
    if not plan:
        return unfused_expert_mlp(x, layers, experts, gates)
    count = layers.down.count
    sizes = _group_sizes(experts, count)
    if gates is not None and not plan.is_sorted:
        return summed_experts(x, layers, sizes, experts, gates, plan)
    rows = x.reshape(-1, x.shape[-1])
    copies = experts.size // len(rows)

    def compute(order: Array) -> Array:
        return sorted_experts(rows[order // copies], layers, sizes, plan)

    return _in_sorted_order(compute, experts, gates, count)


def unfused_expert_mlp(
    x: Float[Array, "tokens *chosen in"],
    layers: ExpertLayers,
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"] | None = None,
) -> Float[Array, "tokens *chosen out"]:
    """Take each token through its experts, with a grouped matmul for each projection.

    `x` has a row for each token, or for each of its choices. The rest is as for `grouped_matmul`.
    """

    def project(rows: Array, matrices: Matrices, gates: Array | None = None) -> Array:
        options = {"layer": matrices.layer, "transposed": matrices.transposed}
        return grouped_matmul(rows, matrices.weights, experts, gates, **options)

    assert layers.activation
    rows = jnp.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*experts.shape, x.shape[-1]))
    projected = [project(rows, up).reshape(experts.size, -1) for up in layers.ups]
    biases = [bias.take(experts.ravel(), 0, mode="clip") for bias in layers.biases]
    inner = layers.activation(*projected, *biases).astype(x.dtype)
    return project(inner.reshape(*experts.shape, -1), layers.down, gates)


def _group_sizes(experts: Array, count: int) -> Int32[Array, " count"]:
    return (experts.reshape(-1, 1) == jnp.arange(count)).sum(0, dtype=jnp.int32)


def _in_sorted_order(compute: Callable[[Array], Array], experts: Array, gates: Array | None, count: int) -> Array:
    """Have `compute` make a row for each choice, in an order that sorts them by expert, and put the rows back."""
    order = jnp.argsort(experts.ravel())
    out = compute(order)[jnp.argsort(order)].reshape(*experts.shape, -1)
    out = jnp.where((experts < count)[..., None], out, 0)
    if gates is None:
        return out
    return (out * gates[..., None].astype(jnp.float32)).sum(1).astype(out.dtype)


def _can_use_megablox(x: Array, weights: Array | Quantized) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    unpartitioned = mesh.size == 1 or mesh.are_all_axes_manual  # XLA cannot partition a Mosaic call
    supported = (
        not isinstance(weights, Quantized) and x.dtype == weights.dtype and x.dtype in (jnp.bfloat16, jnp.float32)
    )
    fits_smem = x.shape[0] * x.shape[1] <= _MAX_ROWS
    return pltpu.is_tpu_device() and not mesh.empty and unpartitioned and supported and fits_smem


def _with_megablox(rows: Array, stack: Array, layer: Array | int, sizes: Array, tile: int, transposed: bool) -> Array:
    def block_size(size: int, limit: int) -> int:
        """The size of the fewest equal blocks of at most `limit`, in whole lanes."""
        if size <= limit:
            return size
        num_blocks = ceil_div(size, limit)
        return round_up(ceil_div(size, num_blocks), LANES)

    if stored_transposed(*stack.shape[2:]):  # this swap moves nothing, and without it XLA would copy the stack
        stack = stack.swapaxes(2, 3)
        transposed = not transposed
    max_side = _ROW_BYTES // stack.dtype.itemsize
    max_entries = _BLOCK_BYTES // stack.dtype.itemsize
    out_size = stack.shape[3 if transposed else 2]
    tile_k = block_size(rows.shape[1], max_side)
    tile_n = block_size(out_size, min(max_entries // tile_k // LANES * LANES, max_side))
    with jax.default_matmul_precision(precision_for(rows.dtype).name.lower()):
        return gmm(
            pad_axis(rows, 0, round_up(len(rows), tile)),
            lax.collapse(stack, 0, 2),
            sizes,
            rows.dtype,
            (tile, tile_k, tile_n),
            group_offset=jnp.int32(-layer * len(sizes)),  # group `i` is multiplied by matrix `i - group_offset`
            transpose_rhs=not transposed,
        )


def _with_xla(
    rows: Array, stack: Array | Quantized, layer: Array | int, sizes: Array, tile: int, transposed: bool
) -> Array:
    """The reference implementation: a loop over tiles of rows, each of which begins within one expert's group."""
    rows = pad_axis(rows, 0, len(rows) + tile)
    tiles = ceil_div(sizes, tile)
    first_row = jnp.cumsum(sizes) - sizes
    tiles_through = jnp.cumsum(tiles)

    def one_tile(i: Array, out: Array) -> Array:
        """Multiply one tile of rows. What runs on into the next expert's rows is overwritten by that expert's tile."""
        expert = (i >= tiles_through).sum()
        start = first_row[expert] + (i - tiles_through[expert] + tiles[expert]) * tile
        x = lax.dynamic_slice_in_dim(rows, start, tile)
        matrix = stack[layer, expert]
        if isinstance(matrix, Quantized):
            result = matrix.multiply(x)
        else:
            result = jnp.tensordot(x, matrix, (1, 0 if transposed else 1), precision=precision_for(rows.dtype))
        return lax.dynamic_update_slice_in_dim(out, result, start, 0)

    out = jnp.zeros((len(rows), stack.shape[3 if transposed else 2]), rows.dtype)
    return lax.fori_loop(0, tiles_through[-1], one_tile, out)


def batchable_grouped_matmul(x: Array, weights: Array, *choices: Array, transposed: bool) -> Array:
    """`grouped_matmul`, except that under `vmap` all the sequences' tokens share one pass over the weights."""
    kernel = jax.custom_batching.custom_vmap(partial(grouped_matmul, transposed=transposed))

    @kernel.def_vmap
    def _(size: int, mapped: list[bool], x: Array, weights: Array, *choices: Array) -> tuple[Array, bool]:
        assert not any(jax.tree.leaves(mapped[1]))

        def flatten(array: Array, has_batch_axis: bool) -> Array:
            batched = array if has_batch_axis else lax.broadcast(array, [size])
            return lax.collapse(batched, 0, 2)

        x = flatten(x, mapped[0])
        routing = [flatten(*pair) for pair in zip(choices, mapped[2:], strict=True)]
        out = grouped_matmul(x, weights, *routing, transposed=transposed)
        return out.reshape(size, -1, *out.shape[1:]), True

    return kernel(x, weights, *choices)
