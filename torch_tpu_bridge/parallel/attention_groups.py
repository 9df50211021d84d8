"""Data-parallel attention: a stage's devices form attention groups, and a sequence's KV cache lies in only one.

Of `G` groups, device `d` is in group `d % G`. So is page `p`, as entry `p // G` of that group's cache arrays.
A device's *rank* is its place in its group. Its *peers* have that rank in the other groups, and the same KV heads.

Outside attention every device has every token, and peers divide their query heads. Within it a device has all its
peers' heads, for its group's tokens alone.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int32

from ..kernels.arrays import ceil_div, pad_axis
from ..kernels.attention.paged import RaggedMetadata, locate
from .layout import Layout, even
from .mesh import AXIS

# A token input: the attention group of the token's sequence. The runtime gives it if there are several groups.
TOKEN_GROUPS = "attention_group"


def split_page_id(page: Array, groups: int) -> tuple[Array, Array]:
    """A page's group, and its entry in that group's cache arrays."""
    return page % groups, page // groups


def token_groups(sequences: RaggedMetadata, count: int, page_size: int, groups: int) -> Int32[Array, " tokens"]:
    """The group of each token's sequence, by the page of its first new token. An earlier page may have been freed."""
    tokens = locate(sequences, count, page_size)
    return split_page_id(tokens.page[sequences.query_starts[tokens.slot]], groups)[0]


def in_every_group(layout: Layout, groups: int) -> Layout:
    """The layout over all devices in which each group has `layout`."""
    return replace(layout, index=layout.index.repeat(groups, 0))


def divided_among_peers(layout: Layout, groups: int) -> Layout:
    """The layout over all devices in which peers divide what one of them has in `layout`."""
    shares = _shares(layout.index.shape[1], groups)
    return replace(layout, index=layout.index[:, shares.index].reshape(len(layout.index) * groups, -1))


def places_by_group(places: int, devices: int, groups: int) -> np.ndarray:
    """Each group's entries of an axis that is partitioned evenly over the devices, `[groups, places / groups]`."""
    return np.arange(places).reshape(devices // groups, groups, -1).swapaxes(0, 1).reshape(groups, -1)


class TokenRouting(NamedTuple):
    """Which tokens of a batch each group has. Its methods run under `shard_map`.

    Peers exchange tokens in rounds, each of which carries an even share of the batch for every group. So the traffic
    follows the fullest group, and no shape depends on how the tokens are spread.

    Attributes:
        rows: Each group's tokens, as their indices in the batch. The rest of a row is out of range.
        rounds: How many the fullest group needs.
        sequences: The metadata of this device's group: its tokens end to end, and every other slot empty.
    """

    rows: Int32[Array, "groups room"]
    rounds: Int32[Array, ""]
    sequences: RaggedMetadata

    @staticmethod
    def of(sequences: RaggedMetadata, token_groups: Int32[Array, " tokens"], groups: int) -> "TokenRouting":
        count = len(token_groups)
        index = jnp.arange(count, dtype=jnp.int32)
        per_round = ceil_div(count, groups)
        is_member = (token_groups == jnp.arange(groups)[:, None]) & (index < sequences.query_starts[-1])
        earlier = jnp.cumulative_sum(is_member, axis=1, dtype=jnp.int32, include_initial=True)
        columns = jnp.where(is_member.any(0), (earlier[:, :-1] * is_member).sum(0), groups * per_round)
        rows = jnp.full((groups, groups * per_round), count).at[token_groups, columns].set(index, mode="drop")

        query_starts = earlier[_own_group(groups)][sequences.query_starts]
        kv_lens = jnp.where(jnp.diff(query_starts) > 0, sequences.kv_lens, 0)
        own = RaggedMetadata(split_page_id(sequences.page_table, groups)[1], kv_lens, query_starts)
        return TokenRouting(rows, ceil_div(earlier[:, -1].max(), per_round), own)

    def take(self, array: Array) -> Array:
        """This group's rows of an array that has one for each token. Zeros follow them."""
        return array.at[self._own_rows(len(array))].get(mode="fill", fill_value=0)

    def put_back(self, array: Array) -> Array:
        """Undo `take`, with zeros for the other groups' tokens."""
        return jnp.zeros_like(array).at[self._own_rows(len(array))].set(array, mode="drop")

    def dispatch(self, q: Float[Array, "tokens share size"], heads: int) -> Float[Array, "tokens heads size"]:
        """This group's queries in all `heads` of this device's rank, from the peers' shares of every token's."""
        groups, room = self.rows.shape
        count, share, size = q.shape

        def one_round(index: Array, own: Array) -> Array:
            sent = q.at[self._rows_in_round(index)].get(mode="fill", fill_value=0)
            received = lax.all_to_all(sent, AXIS, 0, 2, axis_index_groups=_peers(groups), tiled=True)
            return lax.dynamic_update_slice_in_dim(own, received[0], index * (room // groups), 0)

        own = lax.fori_loop(0, self.rounds, one_round, jnp.zeros((room, groups * share, size), q.dtype))[:count]
        return own if groups * share == heads else own[:, _shares(heads, groups).owners()]

    def combine(self, out: Float[Array, "tokens heads size"]) -> Float[Array, "tokens share size"]:
        """The reverse of `dispatch`, for attention's results. Padding gets zeros."""
        groups, room = self.rows.shape
        count, heads, size = out.shape
        shares = _shares(heads, groups).index
        own = pad_axis(out if shares.size == heads else out[:, shares.ravel()], 0, room)

        def one_round(index: Array, result: Array) -> Array:
            sent = lax.dynamic_slice_in_dim(own, index * (room // groups), room // groups)
            received = lax.all_to_all(sent[None], AXIS, 2, 0, axis_index_groups=_peers(groups), tiled=True)
            return result.at[self._rows_in_round(index)].set(received, mode="drop")

        return lax.fori_loop(0, self.rounds, one_round, jnp.zeros((count, shares.shape[1], size), out.dtype))

    def _own_rows(self, count: int) -> Int32[Array, " tokens"]:
        return self.rows[_own_group(len(self.rows)), :count]

    def _rows_in_round(self, index: Array) -> Int32[Array, "groups per_round"]:
        groups, room = self.rows.shape
        return lax.dynamic_slice_in_dim(self.rows, index * (room // groups), room // groups, axis=1)


def _shares(heads: int, groups: int) -> Layout:
    return even(0, heads, groups)


def _own_group(groups: int) -> Array:
    return lax.axis_index(AXIS) % groups


def _peers(groups: int) -> list[list[int]]:
    """The devices of each set of peers. They are neighbours on the mesh, since no collective runs within a group."""
    return np.arange(lax.axis_size(AXIS)).reshape(-1, groups).tolist()
