"""What a step costs: the collectives in its compiled form, and the least time that its weights allow."""

import math
import re
from collections import Counter
from typing import NamedTuple

import jax

from ..compiler.matmuls import head_matmuls, is_matmul
from ..compiler.primitives.record import record_of
from ..runtime.cache import bytes_on_each_device
from ..wrappers.base import CausalModel
from .slices import Chip

_COLLECTIVE = re.compile(
    r" (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\(.*?(?:op_name=\"(.*?)\"|$)", re.M
)


def collectives(hlo: str) -> tuple[Counter[str], Counter[str]]:
    """How many of each kind a step runs within its layers, and for its embeddings and its head."""
    within = Counter[str]()
    around = Counter[str]()
    for kind, scope in _COLLECTIVE.findall(hlo):
        loop = re.search(r"/repeat_(\d+)/", scope)
        count = int(loop[1]) if loop and "/next_stage/" not in scope else 1
        (around if re.search("/(lookup|head|next_stage)/", scope) else within)[kind] += count
    return within, around


class Roofline(NamedTuple):
    """What one token needs on each device. Attention, collectives and the cache are left out, so times are bounds."""

    bytes: float
    body_flops: float
    head_flops: float

    @staticmethod
    def of(model: CausalModel) -> "Roofline":
        program = model.ir()
        program = program.between([], program.outputs[:1])
        head = head_matmuls(program)
        names = {value: name for name, value in program.weights.items()}
        shares: dict[str, float] = {}  # of each matrix, at best: when every token chooses the same experts
        flops = {False: 0.0, True: 0.0}  # by whether they are the head's
        for node in program.nodes:
            if len(node.inputs) == 1 and node.inputs[0] in names and node.outputs[0].shape:
                if math.prod(node.outputs[0].shape) == math.prod(node.inputs[0].shape):
                    names[node.outputs[0]] = names[node.inputs[0]]
            elif is_matmul(node):
                record = record_of(node)
                for name in (names[value] for value in node.inputs[:2] if value in names):
                    shares[name] = record.weight_share(node) if record else 1
                    flops[node in head] += 2 * shares[name] * _local_size(model, name)
        placements = model.param_store.placements
        size = sum(share * bytes_on_each_device(placements[name].abstract) for name, share in shares.items())
        return Roofline(size, flops[False], flops[True])

    def tokens_per_second(self, chip: Chip, tokens: int, sequences: int) -> float:
        flops = tokens * self.body_flops + sequences * self.head_flops
        return tokens / max(self.bytes / chip.bytes_per_second, flops / chip.flops)


def _local_size(model: CausalModel, name: str) -> int:
    array = jax.tree.leaves(model.param_store.placements[name].abstract)[0]
    return math.prod(array.sharding.shard_shape(array.shape))
