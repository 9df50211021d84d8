"""Multiplies each token by the experts chosen for it. Experts that nobody chose are not read.

`lax.ragged_dot` would not do: on CPUs and on every TPU but v5p, XLA multiplies each row by every expert and masks.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from .paged import TILE, pad_axis, precision_for, round_up

_MOST_ROWS = 256


@partial(jax.jit, static_argnames="transposed")
def grouped_matmul(
    x: Float[Array, "tokens chosen in"],
    weights: Float[Array, "*layers experts out in"],
    experts: Int32[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"] | None = None,
    *,
    layer: Int32[Array, ""] | int | None = None,
    transposed: bool = False,
) -> Float[Array, "tokens *chosen out"]:
    """With `gates`, return each token's weighted sum over its experts. `transposed` weights are `[experts, in, out]`.

    A choice past the last expert gives zeros. With `layer`, the weights are a stack, which is read where it lies.
    """
    stack, layer = (weights[None], 0) if layer is None else (weights, layer)
    weights = stack[0]
    count, order = experts.size, jnp.argsort(experts.ravel())
    tile = min(round_up(-(-2 * count // len(weights)), TILE), _MOST_ROWS)
    rows = pad_axis(x.reshape(count, -1)[order], 0, count + tile)
    sizes = (experts.reshape(-1, 1) == jnp.arange(len(weights))).sum(0, dtype=jnp.int32)
    tiles = -(-sizes // tile)
    first_row, tiles_through = jnp.cumsum(sizes) - sizes, jnp.cumsum(tiles)

    def one_tile(i: Array, out: Array) -> Array:
        """What runs on into the next expert's rows is overwritten by that expert's tile."""
        expert = (i >= tiles_through).sum()
        start = first_row[expert] + (i - tiles_through[expert] + tiles[expert]) * tile
        part, axes = lax.dynamic_slice_in_dim(rows, start, tile), (1, 0 if transposed else 1)
        product = jnp.tensordot(part, stack[layer, expert], axes, precision=precision_for(x.dtype))
        return lax.dynamic_update_slice_in_dim(out, product, start, 0)

    out = jnp.zeros((len(rows), weights.shape[2 if transposed else 1]), x.dtype)
    out = lax.fori_loop(0, tiles_through[-1], one_tile, out)[jnp.argsort(order)].reshape(*experts.shape, -1)
    out = jnp.where((experts < len(weights))[..., None], out, 0)
    return out if gates is None else (out * gates[..., None].astype(jnp.float32)).sum(1).astype(x.dtype)


def batchable_grouped_matmul(x: Array, weights: Array, *choices: Array, transposed: bool) -> Array:
    """The same, except that under `vmap` all the sequences' tokens share one pass over the weights."""
    kernel = jax.custom_batching.custom_vmap(partial(grouped_matmul, transposed=transposed))

    @kernel.def_vmap
    def _(size: int, mapped: list[bool], x: Array, weights: Array, *choices: Array) -> tuple[Array, bool]:
        assert not mapped[1]
        pairs = zip((x, *choices), (mapped[0], *mapped[2:]), strict=True)
        x, *rest = (lax.collapse(a if has_axis else lax.broadcast(a, [size]), 0, 2) for a, has_axis in pairs)
        out = grouped_matmul(x, weights, *rest, transposed=transposed)
        return out.reshape(size, -1, *out.shape[1:]), True

    return kernel(x, weights, *choices)
