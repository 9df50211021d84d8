"""What the passes and the interpreter ask of a primitive of ours. None of them matches one by its name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import Mesh

from ...kernels.attention.paged import RaggedMetadata
from ...kernels.quantized import Quantized
from ...parallel.layout import Layout
from ...parallel.pipeline import Microbatches
from ..ir import Node, NodeSharding, Program, Subscripts, Value


class Stacked(NamedTuple):
    """A weight that is one entry of a stack. On a CPU that may be a tuple: see `cpu_matmul`."""

    stack: Any
    at: Array | int

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.stack, tuple)

    def switch(self, function: Callable[[Array], Any]) -> Any:
        """Apply `function` to the entry of a tuple, where it lies."""
        return lax.switch(self.at, [partial(function, entry) for entry in self.stack])

    def entry(self) -> Any:
        if self.is_tuple:
            return self.switch(lambda entry: entry)
        if isinstance(self.stack, Quantized):
            return self.stack[self.at]
        return lax.dynamic_index_in_dim(self.stack, self.at, keepdims=False, allow_negative_indices=False)


def with_entries(operands: Sequence[Any], function: Callable[[Sequence[Any]], Array]) -> Array:
    """Apply `function` to the operands of a loop's node, with the current entry in place of each tuple of weights."""
    tuples = {side: x for side, x in enumerate(operands) if isinstance(x, Stacked) and x.is_tuple}
    if not tuples:
        return function(operands)

    def branch(index: int) -> Array:
        return function([x.stack[index] if side in tuples else x for side, x in enumerate(operands)])

    first = next(iter(tuples.values()))
    return lax.switch(first.at, [partial(branch, index) for index in range(len(first.stack))])


class CacheRow(NamedTuple):
    """What a token mixer keeps of each token in the KV cache.

    Attributes:
        sources: The values that a row holds. Mixers with the same sources share their rows.
        heads: The KV head in each place of the devices' shards, laid end to end.
        key_size: How many of a row's `width` lanes are its key.
        window: How many tokens back it reads, its own included. None is all.
        encoder_length: For cross-attention, how many rows a sequence has. They are its encoder's, not its tokens'.
    """

    sources: tuple[Value, ...]
    heads: tuple[int, ...]
    width: int
    key_size: int
    dtype: Any
    window: int | None
    encoder_length: int = 0


class StateSpec(NamedTuple):
    """What a recurrent mixer keeps of a whole sequence, and how that is partitioned."""

    shape: tuple[int, ...]
    dtype: Any
    layout: Layout | None


class CacheAddress(NamedTuple):
    """Where a layer's pages are: its entry in a cache array, and the index of its cache group."""

    layer: Any
    group: Any


@dataclass
class Context:
    """What a run of a program is given beside its inputs.

    Attributes:
        tokens: How many tokens the inputs have, if not as many as the trace's.
        live_tokens: How many of them come before the padding, if that is known.
        stages: How many pipeline stages share each loop.
        microbatches: How the stages cut the batch, and the function from a microbatch's index to its context.
        auto_mesh: The mesh over which XLA partitions the program. None under `shard_map`, where the IR says how.
        length: For dynamic shapes, the context length, or the value of each slot.
        capacity: For dynamic shapes, the length that the arrays have room for, or that for each slot.
        kernel: "pallas" or "xla": which of its implementations a token mixer runs.
        batch: What each token mixer made of this step's batch.
        cache: The cache arrays. A token mixer replaces the one that it writes to.
        scales: Those of the 8-bit cache arrays, by the array's index.
        addresses: For each cache array, the `CacheAddress` of each of a stage's layers. Empty with one cache group.
        groups: How many cache groups have their page tables side by side in the batch's.
        state_table: The state slots that each sequence reads and writes, as in `Batch`.
    """

    tokens: int | None = None
    live_tokens: Array | None = None
    stages: int = 1
    microbatches: tuple[Microbatches, Callable[[Array], "Context"]] | None = None
    auto_mesh: Mesh | None = None
    length: Any = 0
    capacity: Any = 0
    kernel: str = "xla"
    batch: Mapping["Record", Any] = field(default_factory=dict)
    cache: list[Array] = field(default_factory=list)
    scales: Mapping[int, Array] = field(default_factory=dict)
    addresses: Sequence[CacheAddress] = ()
    groups: int = 1
    state_table: Any = None

    def locate(self, array: int, layer: Array, page_table: Array) -> tuple[Array, Array]:
        """From a mixer's last operand, its layer in this device's cache array, and its cache group's page table."""
        if self.stages > 1:
            layer = layer % (len(self.addresses[array].layer) if self.addresses else len(self.cache[array]))
        if not self.addresses:
            return layer, page_table
        address = CacheAddress(*(jnp.asarray(column)[layer] for column in self.addresses[array]))
        width = page_table.shape[1] // self.groups
        return address.layer, lax.dynamic_slice_in_dim(page_table, address.group * width, width, axis=1)


class Record(core.Primitive, ABC):
    """A primitive with one result, and its shape, axes, sharding, cost and implementations."""

    # Whether operand 1 is a matrix of weights, which is then sharded and quantized as a matmul's is.
    is_matmul = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.def_abstract_eval(self.result)

    @abstractmethod
    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        """The result's shape and dtype."""

    @abstractmethod
    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        """Compute the result, or this device's shard of it."""

    def subscripts(self, node: Node) -> Subscripts:
        """Its axes. By default nothing is promised of any."""
        return Subscripts([[None] * len(x.shape) for x in node.inputs], [None] * len(node.outputs[0].shape))

    def sharding(self, node: Node, devices: int) -> NodeSharding | None:
        """The sharding that it insists on. With None, one follows from its subscripts and its neighbours."""
        return None

    def matrix_operands(self, node: Node) -> Sequence[int]:
        """The weights that it multiplies by. `run` takes them as `Stacked`, where XLA would copy a slice of a stack."""
        return (1,) if self.is_matmul else ()

    def weight_share(self, node: Node) -> float:
        """Its cost as a matmul: the share of its weights that one token goes through."""
        return 1.0


class TokenMixer(Record):
    """A primitive through which tokens see earlier ones. Its first operand has a row for each token.

    The KV cache pass gives each node the parameter `cache_array`, and its layer in that array as a last operand.
    """

    def is_bidirectional(self, node: Node) -> bool:
        """Whether a token may also see later ones."""
        return False

    def prepare(self, nodes: Sequence[Node], sequences: RaggedMetadata, token_inputs: Mapping[str, Array]) -> Any:
        """What all its `nodes` need of a step's batch. It runs once, and `run` finds it in `context.batch`."""
        return sequences


class PagedMixer(TokenMixer):
    """A token mixer that keeps a row for each token, in pages."""

    @abstractmethod
    def cache_row(self, node: Node) -> CacheRow:
        """The row that it keeps of each token."""


class RecurrentMixer(TokenMixer):
    """A token mixer that keeps a state of fixed size for each sequence, in a state slot."""

    @abstractmethod
    def state(self, node: Node) -> StateSpec:
        """The state that it keeps of each sequence."""


def token_mixers(program: Program) -> list[tuple[Node, TokenMixer]]:
    return [(node, node.primitive) for node in program.nodes if isinstance(node.primitive, TokenMixer)]


def record_of(node: Node) -> Record | None:
    """The record of the node's primitive, or None for JAX's own primitives."""
    return node.primitive if isinstance(node.primitive, Record) else None
