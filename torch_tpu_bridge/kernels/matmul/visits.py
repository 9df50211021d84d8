"""The order in which each core visits experts and tiles of rows. XLA works it out for the kernel's SMEM."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from ..arrays import ceil_div


class Visits(NamedTuple):
    """Each core's visits, in equally long runs that are laid end to end. A visit is one expert and one tile of rows.

    Past its count, a core's run repeats its last visit, so that nothing more is fetched. No two cores share a tile.

    Attributes:
        starts: Where each expert's rows begin, and where the last one's end, if the rows are sorted.
    """

    experts: Int32[Array, " cores*most"]
    tiles: Int32[Array, " cores*most"]
    counts: Int32[Array, " cores"]
    starts: Int32[Array, " experts+1"]


def visit_all_rows(sizes: Int32[Array, " experts"], rows: int, cores: int) -> Visits:
    """Each expert that any of `rows` chose, once. The cores share out the experts, and each has a tile of its own."""
    through = jnp.cumsum(sizes > 0)
    bounds = ceil_div(through[-1] * jnp.arange(cores + 1), cores)
    numbers = _numbers(bounds, ceil_div(min(len(sizes), rows), cores))
    tiles = jnp.broadcast_to(jnp.arange(cores)[:, None], numbers.shape)
    return Visits(_owners(through, numbers).ravel(), tiles.ravel(), jnp.diff(bounds), _starts(sizes))


def visit_sorted_rows(sizes: Int32[Array, " experts"], tiles: int, tile: int, cores: int) -> Visits:
    """Each expert with each tile that holds rows of its own. The cores share out the tiles, which are no fewer."""
    starts = _starts(sizes)
    first = starts[:-1] // tile
    spans = jnp.where(sizes > 0, ceil_div(starts[1:], tile) - first, 0)
    through = jnp.cumsum(spans)

    tile_bounds = jnp.maximum(ceil_div(starts[-1], tile), cores) * jnp.arange(cores + 1) // cores
    bounds = jnp.clip(tile_bounds[:, None] - first, 0, spans).sum(1)
    numbers = _numbers(bounds, ceil_div(tiles, cores) + min(len(sizes), tiles * tile) - 1)
    experts = _owners(through, numbers)
    counts = jnp.diff(bounds)
    visited = numbers + (first + spans - through)[experts]
    visited = jnp.where(counts[:, None] > 0, visited, tile_bounds[:-1, None])
    return Visits(experts.ravel(), visited.ravel(), counts, starts)


def _starts(sizes: Array) -> Array:
    return jnp.pad(jnp.cumsum(sizes), (1, 0))


def _numbers(bounds: Int32[Array, " cores+1"], most: int) -> Int32[Array, "cores most"]:
    """The numbers of each core's visits among all of them."""
    return jnp.minimum(bounds[:-1, None] + jnp.arange(most), bounds[1:, None] - 1)


def _owners(through: Int32[Array, " experts"], numbers: Array) -> Array:
    """The expert of each visit, from the running count of the experts' visits."""
    return (numbers[..., None] >= through[:-1]).sum(-1, dtype=jnp.int32)
