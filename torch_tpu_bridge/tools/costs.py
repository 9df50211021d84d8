"""What a step costs: its collectives, and the least time that its weights and its cache allow."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from jax.extend import core

from ..chips import Chip
from ..compiler.matmuls import head_matmuls, is_matmul
from ..compiler.primitives.record import PagedMixer, record_of, token_mixers
from ..compiler.primitives.sparse_attention import Indexer
from ..kernels.arrays import ceil_div
from ..parallel.mesh import AXIS, stages_of
from ..parallel.pipeline import Microbatches
from ..runtime.cache import page_bytes, state_bytes
from ..runtime.memory import bytes_on_each_device
from ..wrappers.base import CausalModel
from ..wrappers.paged import PagedModel

_COLLECTIVE = re.compile(
    r" (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\(.*?(?:op_name=\"(.*?)\"|$)", re.M
)
# JAX's collective primitives, by the HLO instruction that each is lowered to.
_LOWERED_TO = {
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "ppermute": "collective-permute",
    "reduce_scatter": "reduce-scatter",
}


def collectives(hlo: str) -> tuple[Counter[str], Counter[str]]:
    """How many collectives of each kind a compiled step runs: within its layers, and around them.

    The second count is for its embeddings, head and pipeline.
    """
    return _counted(_COLLECTIVE.findall(hlo))


def explicit_collectives(jaxpr: core.Jaxpr, axis_sizes: Mapping[str, int]) -> tuple[Counter[str], Counter[str]]:
    """As `collectives`, before compiling. Those that XLA's partitioner would add are not among them."""

    def find(jaxpr: core.Jaxpr, outer_scope: str) -> Iterator[tuple[str, str]]:
        for equation in jaxpr.eqns:
            scope = f"{outer_scope}/{equation.source_info.name_stack}/"
            if kind := _LOWERED_TO.get(equation.primitive.name):
                axes = jax.tree.leaves(equation.params.get("axes") or equation.params["axis_name"])
                if math.prod(axis_sizes[axis] for axis in axes) > 1:
                    yield kind, scope
            for inner in core.jaxprs_in_params(equation.params):
                yield from find(inner, scope)

    return _counted(find(jaxpr, ""))


def _counted(kinds_and_scopes: Iterable[tuple[str, str]]) -> tuple[Counter[str], Counter[str]]:
    within = Counter[str]()
    around = Counter[str]()
    for kind, scope in kinds_and_scopes:
        if ticks := re.search(r"/next_stage_(\d+)/", scope):
            around[kind] += int(ticks[1])
        elif "/last_stage/" in scope:
            around[kind] += 1
        else:
            (around if re.search("/(lookup|head)/", scope) else within)[kind] += _repeats(scope)
    return within, around


def _repeats(scope: str) -> int:
    """How often a full step runs what is in that scope: for each round of its loop, and each microbatch."""
    return math.prod(int(count) for count in re.findall(r"/(?:repeat|microbatches)_(\d+)(?=/)", scope))


class Roofline(NamedTuple):
    """What a step reads and multiplies on each device, summed over any pipeline stages.

    Attention's FLOPs and the collectives are left out.

    Attributes:
        weights: The matrices' bytes, by the share of them that one token goes through: less than 1 for experts.
        cache: The KV cache's bytes for a token of context, by the most tokens that its layers read. None is all.
        indexer: The bytes of the indexers' keys for a token of context, by their `top_k`.
        devices: How many devices share the sequences' indexing.
        state: The bytes of a sequence's recurrent state.
        body_flops: For each token.
        head_flops: For each sequence.
        head_bytes: The part of `weights` that is the head's.
        stages: How many pipeline stages share the layers.
        microbatches: How they cut a step of so many tokens. None with one stage.
    """

    weights: Mapping[float, int]
    cache: Mapping[int | None, int]
    indexer: Mapping[int, int]
    devices: int
    state: int
    body_flops: float
    head_flops: float
    head_bytes: int
    stages: int
    microbatches: Callable[[int], Microbatches] | None

    @staticmethod
    def of(model: CausalModel) -> "Roofline":
        program = model.ir()
        program = program.between([], program.outputs[:1])
        head = head_matmuls(program)
        names = {value: name for name, value in program.weights.items()}
        shares: dict[str, float] = {}
        of_head = set()
        flops = {False: 0.0, True: 0.0}  # by whether they are the head's
        for node in program.nodes:
            if len(node.inputs) == 1 and node.inputs[0] in names and node.outputs[0].shape:
                if math.prod(node.outputs[0].shape) == math.prod(node.inputs[0].shape):
                    names[node.outputs[0]] = names[node.inputs[0]]
            elif (record := record_of(node)) or is_matmul(node):
                sides = record.matrix_operands(node) if record else (0, 1)
                for name in (names[node.inputs[side]] for side in sides if node.inputs[side] in names):
                    shares[name] = record.weight_share(node) if record else 1
                    flops[node in head] += 2 * shares[name] * _local_size(model, name)
                    if node in head:
                        of_head.add(name)
        placements = model.param_store.placements
        weights = Counter[float]()
        for name, share in shares.items():
            weights[share] += bytes_on_each_device(placements[name].abstract)
        stages = stages_of(model.mesh)
        return Roofline(
            weights,
            *_cache_reads(model),
            devices=model.mesh.shape[AXIS],
            state=state_bytes(model) // model.slots * stages,
            body_flops=flops[False],
            head_flops=flops[True],
            head_bytes=sum(bytes_on_each_device(placements[name].abstract) for name in of_head),
            stages=stages,
            microbatches=model.graph().microbatches if isinstance(model, PagedModel) and stages > 1 else None,
        )

    def bytes_moved(self, tokens: int, sequences: int, context: int) -> float:
        """The bytes that a step moves through each device's memory.

        Each sequence has `context` tokens. Tokens choose experts evenly and independently.
        """
        weights = sum(size * (1 - (1 - share) ** tokens) for share, size in self.weights.items())
        cache = sum(size * min(context, window or context) for window, size in self.cache.items())
        keys = sum(size * context for top_k, size in self.indexer.items() if context > top_k)
        state = 2 * self.state  # it is read, and written back
        return weights + sequences * (cache + state) + ceil_div(sequences, self.devices) * keys

    def tokens_per_second(self, chip: Chip, tokens: int, sequences: int, context: int) -> float:
        def seconds(moved: float, flops: float) -> float:
            return max(moved / chip.bytes_per_second, flops / chip.flops)

        moved = self.bytes_moved(tokens, sequences, context)
        number, size = self.microbatches(tokens) if self.microbatches else (1, tokens)
        if number == 1:
            return tokens / seconds(moved, tokens * self.body_flops + sequences * self.head_flops)
        # Each microbatch reads the layers' weights, and its share of the cache. A tick takes it through one stage.
        cache = moved - self.bytes_moved(tokens, 0, 0)
        weights = self.bytes_moved(size, 0, 0) - self.head_bytes
        tick = seconds(weights + cache / number, size * self.body_flops) / self.stages
        return tokens / ((number + self.stages - 1) * tick + seconds(self.head_bytes, sequences * self.head_flops))


def _cache_reads(model: CausalModel) -> tuple[Mapping[int | None, int], Mapping[int, int]]:
    """The `cache` and `indexer` of a `Roofline`.

    Layers that share their keys each read them. The layers of all a pipeline's stages are added up.
    """
    if not isinstance(model, PagedModel):
        return {None: page_bytes(model, 1)}, {}
    reads = Counter[int | None]()
    indexer = Counter[int]()
    for node, mixer in token_mixers(model.ir()):
        if isinstance(mixer, PagedMixer):
            array = model.model_spec.cache_arrays[node.params["cache_array"]]
            heads = array.kv_heads // model.mesh.shape[AXIS]
            size = heads * array.width * array.dtype.itemsize
            if isinstance(mixer, Indexer):
                indexer[node.params["top_k"]] += size
            else:
                reads[node.params.get("top_k") or mixer.cache_row(node).window] += size
    return reads, indexer


def _local_size(model: CausalModel, name: str) -> int:
    placement = model.param_store.placements[name]
    array = getattr(placement, "plain", placement).abstract  # without any padding
    return math.prod(array.sharding.shard_shape(array.shape))
