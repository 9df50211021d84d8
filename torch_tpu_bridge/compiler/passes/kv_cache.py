"""Where each attention keeps its keys and values."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...errors import UnsupportedError
from ...kernels.attention.paged import row_width
from ...parallel.pipeline import share
from ..ir import Node, Program, Value
from ..matmuls import MATMULS, layer_number
from .loops import Loop
from .sharding import ShardingPlan


class KVCacheGroup(NamedTuple):
    """Layers whose rows are alike share one array, so that a loop over layers need never slice a cache."""

    kv_heads: int
    width: int
    dtype: Any


class AttentionLayerSpec(NamedTuple):
    """Where an attention keeps its rows. `number` is its layer's in the model, and `heads` are the pool's KV heads."""

    pool: int
    layer: int
    number: int
    heads: tuple[int, ...]
    key_size: int
    dtype: Any


def assign_pools(
    program: Program, plan: ShardingPlan, names: Mapping[Value, str], dtype: str | None
) -> tuple[Counter[KVCacheGroup], list[AttentionLayerSpec]]:
    """Give each attention its pool, and its layer there as a last operand. Count each pool's layers."""
    pools, origins, sites, number = Counter[KVCacheGroup](), program.origins(), dict[Hashable, AttentionLayerSpec](), -1
    for node in program.nodes:
        numbers = (layer_number(names[value]) for value in node.inputs if value in names and node.name in MATMULS)
        number = next((each for each in numbers if each is not None), number)
        if node.name == "attention":
            (_, k, v), split = node.inputs[:3], plan.splits[node]
            heads = tuple(split.operands[1].index.ravel().tolist() if split.operands[1] else range(k.shape[1]))
            width = row_width(k.shape[2], 0 if node.params["attention_config"].latent else v.shape[2])
            pool = KVCacheGroup(len(heads), width, jnp.dtype(dtype or k.dtype))
            if (origin := (origins.get(k, k), origins.get(v, v))) not in sites:  # else layers share their keys
                pools[pool] += 1
                sites[origin] = AttentionLayerSpec(
                    list(pools).index(pool), pools[pool] - 1, number, heads, k.shape[2], k.dtype
                )
            node.params = node.params | {"pool": sites[origin].pool}
            node.inputs = [*node.inputs, Value((), np.dtype(np.int32), np.int32(sites[origin].layer))]
            plan.splits[node] = replace(split, operands=[*split.operands, None])
    return pools, list(sites.values())


def deal_to_stages(
    program: Program, loops: Sequence[Loop], pools: Counter[KVCacheGroup], sites: list[AttentionLayerSpec], stages: int
) -> tuple[Counter[KVCacheGroup], list[AttentionLayerSpec]]:
    """Renumber the layers, so that equal runs of each pool are the stages'. One outside any loop has a place in all."""
    attentions = [node for node in program.nodes if node.name == "attention"]
    if len(attentions) > len(sites):
        raise UnsupportedError("Its layers share their keys, so they cannot be dealt out to a pipeline's stages")
    held, places = Counter[int](), dict[Node, tuple[int, int]]()
    for loop in loops:
        each = share(len(loop.rounds), stages)
        for peers in (peers for peers in zip(*loop.rounds, strict=True) if peers[0].name == "attention"):
            pool = peers[0].params["pool"]
            places |= {node: (at // each, held[pool] + at % each) for at, node in enumerate(peers)}
            held[pool] += each
    for node in (node for node in attentions if node not in places):
        places[node] = 0, held[node.params["pool"]]
        held[node.params["pool"]] += 1
    dealt = []
    for node, site in zip(attentions, sites, strict=True):
        dealt.append(site._replace(layer=places[node][0] * held[site.pool] + places[node][1]))
        node.inputs[-1].constant = np.int32(dealt[-1].layer)
    return Counter({pool: held[index] * stages for index, pool in enumerate(pools)}), dealt
