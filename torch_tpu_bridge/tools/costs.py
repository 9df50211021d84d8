"""What a step costs: the collectives in its compiled form, and the least time that its weights allow."""

import math
import re
from collections import Counter
from typing import NamedTuple

import jax

from ..runtime.cache import bytes_on_each_device
from ..wrappers.base import CausalModel
from .slices import Chip

_COLLECTIVE = re.compile(
    r" (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\(.*?(?:op_name=\"(.*?)\"|$)", re.M
)


def collectives(hlo: str) -> tuple[Counter[str], Counter[str]]:
    """How many of each kind a step runs within its layers, and for its embeddings and its head."""
    within, around = Counter[str](), Counter[str]()
    for kind, scope in _COLLECTIVE.findall(hlo):
        rounds = re.search(r"/repeat_(\d+)/", scope)
        (around if re.search("/(lookup|head|handover)/", scope) else within)[kind] += (
            int(rounds[1]) if rounds and "/handover/" not in scope else 1
        )
    return within, around


class Roofline(NamedTuple):
    """What one token needs on each device. Attention, collectives and the cache are left out, so times are bounds."""

    bytes: float
    body_flops: float
    head_flops: float

    @staticmethod
    def of(model: CausalModel) -> "Roofline":
        program, names = model.token_program()
        names, shares, flops, head = dict(names), dict[str, float](), [0.0, 0.0], program.last_matmul()
        for node in program.nodes:
            if len(node.inputs) == 1 and node.inputs[0] in names and node.outputs[0].shape:
                if math.prod(node.outputs[0].shape) == math.prod(node.inputs[0].shape):
                    names[node.outputs[0]] = names[node.inputs[0]]
            elif node.name in ("dot_general", "grouped_matmul"):
                for name in (names[value] for value in node.inputs[:2] if value in names):
                    shares[name] = 1
                    if node.name == "grouped_matmul":  # at best, every token chooses the same experts
                        shares[name] = node.inputs[2].shape[-1] / node.inputs[1].shape[0]
                    flops[node is head] += 2 * shares[name] * _local_size(model, name)
        sizes = (
            share * bytes_on_each_device(model.param_store.placements[name].abstract) for name, share in shares.items()
        )
        return Roofline(sum(sizes), *flops)

    def tokens_per_second(self, chip: Chip, tokens: int, sequences: int) -> float:
        flops = tokens * self.body_flops + sequences * self.head_flops
        return tokens / max(self.bytes / chip.bytes_per_second, flops / chip.flops)


def _local_size(model: CausalModel, name: str) -> int:
    array = jax.tree.leaves(model.param_store.placements[name].abstract)[0]
    return math.prod(array.sharding.shard_shape(array.shape))
