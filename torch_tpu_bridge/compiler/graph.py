"""A compiled program as sharded functions: the body, over a flat batch and the KV cache, the head and any encoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from ..errors import UnsupportedError
from ..kernels.attention.paged import Cache, RaggedMetadata
from ..parallel.layout import Layout
from ..parallel.mesh import AXIS, STAGE, stages_of
from ..parallel.pipeline import Microbatches
from ..parallel.placement import Placement
from .axes import is_lookup
from .cpu_matmul import LARGE_MATRIX
from .interpreter import evaluate
from .ir import Program, Value
from .microbatches import FlatBatch, microbatches_for
from .passes.encoder import encoder_of
from .passes.head import head_input
from .passes.kv_cache import AttentionLayerSpec, CacheArraySpec, StateArraySpec, describe_kv_cache, describe_states
from .passes.options import PassOptions
from .primitives.cross_attention import store_encoded_p
from .primitives.record import CacheAddress, Context, Record, Stacked, token_mixers

_REPLICATED = PartitionSpec()


class RowSpec(NamedTuple):
    """The shape and dtype of one token's entry, in an array that has one for each token."""

    shape: tuple[int, ...] = ()
    dtype: Any = np.int32

    def for_tokens(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.shape), self.dtype)


class HiddenStates(NamedTuple):
    """What a model's body gives for each token.

    `last` goes into the head. `named` has the model's other outputs, and the token inputs that the head reads.
    """

    last: Any
    named: dict[str, Any]


class WeightSpec(NamedTuple):
    """How a program wants one of its weights: its shape and dtype, its layout, and any `QuantizedAs`.

    It `is_table` if rows are looked up in it.
    """

    shape: tuple[int, ...]
    dtype: Any
    layout: Layout | None
    quantization: Any
    is_table: bool


def weight_specs(program: Program) -> dict[str, WeightSpec]:
    tables = {node.inputs[0] for node in program.nodes if is_lookup(node)}
    return {n: WeightSpec(x.shape, x.dtype, x.layout, x.quantization, x in tables) for n, x in program.weights.items()}


class ModelSpec(NamedTuple):
    """All that loading and serving need to know of a compiled program. The compile cache keeps it.

    Attributes:
        digest: That of the traced program.
        hidden: The `RowSpec` of each of the body's outputs.
        token_inputs: What the program takes of each token.
        stacks: The weights that a loop reads in turn, and that therefore share an array.
        rounds: The length of each loop.
    """

    digest: str
    vocab_size: int
    hidden: HiddenStates
    token_inputs: dict[str, RowSpec]
    weights: dict[str, WeightSpec]
    stacks: list[list[str]]
    cache_arrays: list[CacheArraySpec]
    cache_layers: list[AttentionLayerSpec]
    state_arrays: list[StateArraySpec]
    rounds: list[int]
    bidirectional: bool


def cache_spec(mesh: Mesh) -> PartitionSpec:
    """The sharding of a cache array: by pipeline stage and by KV head."""
    return PartitionSpec(STAGE if stages_of(mesh) > 1 else None, None, AXIS)


def state_shape(array: StateArraySpec, slots: int, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The shape of a state array, which is partitioned by pipeline stage, and by heads or channels."""
    one = Placement(*array.state, mesh).abstract
    spec = PartitionSpec(STAGE if stages_of(mesh) > 1 else None, None, *one.sharding.spec)
    return jax.ShapeDtypeStruct((array.layers, slots, *one.shape), one.dtype, sharding=NamedSharding(mesh, spec))


def scales_name(array: int) -> str:
    """The name, among the weights, of an 8-bit cache array's scales."""
    return f"(scales of cache {array})"


class CompiledGraph:
    """Runs a program that has been through the passes, under `shard_map`."""

    def __init__(self, program: Program, options: PassOptions, mesh: Mesh) -> None:
        self.program = program
        self._options = options
        self._mesh = mesh
        self._hidden = head_input(program)
        self.head = program.between([self._hidden], program.outputs[:1])
        self._named = dict(zip(program.output_names, program.outputs[1:], strict=True))
        self._named |= {value.name: value for value in self.head.arguments if value is not self._hidden}
        self.body = program.between([], [self._hidden, *self._named.values()])
        self.encoder = encoder_of(program)
        self._stacks = list(dict.fromkeys(column for loop in program.loops for column in loop.weights.values()))

    def describe(self, digest: str) -> ModelSpec:
        program = self.program
        cache_arrays, cache_layers = describe_kv_cache(program, self._options)
        by_token = [value for value in program.arguments if value not in self.encoder.arguments]
        return ModelSpec(
            digest=digest,
            vocab_size=program.outputs[0].shape[-1],
            hidden=HiddenStates(_row(self._hidden), {name: _row(value) for name, value in self._named.items()}),
            token_inputs={value.name: RowSpec(value.shape[1:], value.dtype) for value in by_token},
            weights=weight_specs(program.between([], [*program.outputs, *self.encoder.outputs])),
            stacks=[[value.name for value in stack] for stack in self._stacks],
            cache_arrays=cache_arrays,
            cache_layers=cache_layers,
            state_arrays=describe_states(program, self._options),
            rounds=[len(loop.rounds) for loop in program.loops],
            bidirectional=any(mixer.is_bidirectional(node) for node, mixer in token_mixers(program)),
        )

    def microbatches(self, tokens: int) -> Microbatches:
        """How the pipeline's stages cut a bucket of `tokens`."""
        return microbatches_for(self.body, tokens, self._mesh)

    def forward(
        self,
        specs: Mapping[str, Any],
        params: Mapping[str, Any],
        cache: list[Cache],
        token_inputs: Mapping[str, Array],
        sequences: RaggedMetadata,
        addresses: Sequence[CacheAddress] = (),
        groups: int = 1,
        state_table: Array | None = None,
    ) -> tuple[HiddenStates, list[Cache]]:
        """Run the body. `specs` say how `params` are partitioned, and the last three arguments are as in `Context`."""
        mixers = token_mixers(self.body)

        def context_of(params: Any, cache: list[Cache], batch: FlatBatch) -> Context:
            token_inputs, sequences, state_table = batch
            prepared: dict[Record, Any] = {
                mixer: mixer.prepare([node for node, each in mixers if each is mixer], sequences, token_inputs)
                for mixer in dict.fromkeys(mixer for _, mixer in mixers)
            }
            return Context(
                tokens=batch.tokens,
                live_tokens=sequences.query_starts[-1],
                stages=self._options.stages,
                kernel=self._options.kernel,
                batch=prepared,
                cache=list(cache),
                scales={at: params[scales_name(at)] for at in range(len(cache)) if scales_name(at) in params},
                addresses=addresses,
                groups=groups,
                state_table=state_table,
            )

        def run(params: Any, cache: list[Cache], token_inputs: Any, sequences: RaggedMetadata, state_table: Any) -> Any:
            batch = FlatBatch(token_inputs, sequences, state_table)
            count = batch.tokens
            context = context_of(params, cache, batch)
            if self._options.stages > 1:
                cut = self.microbatches(count)
                context.microbatches = cut, lambda index: context_of(params, cache, batch.microbatch(cut, index))
            inputs = {value: token_inputs[value.name] for value in self.body.arguments}
            outputs = evaluate(self.body, self._weights(params) | inputs, context)
            last, *named = (x.reshape(count, *_row(v).shape) for x, v in zip(outputs, self.body.outputs, strict=True))
            return HiddenStates(last, dict(zip(self._named, named, strict=True))), context.cache

        states = [
            state_shape(each, 1, self._mesh).sharding.spec for each in describe_states(self.program, self._options)
        ]
        partitioned = [cache_spec(self._mesh)] * (len(cache) - len(states)) + states
        sharded = self._on_each_device(run, (specs, partitioned, *[_REPLICATED] * 3), (_REPLICATED, partitioned))
        return sharded(params, cache, token_inputs, sequences, state_table)

    def encode(
        self,
        specs: Mapping[str, Any],
        params: Mapping[str, Any],
        cache: list[Cache],
        inputs: Mapping[str, Array],
        pages: Array,
        addresses: Sequence[CacheAddress],
    ) -> list[Cache]:
        """Run the encoder on one sequence's `inputs`, and write what cross-attention reads of it to `pages`."""

        def run(params: Any, cache: list[Cache], inputs: Any, pages: Array) -> list[Cache]:
            kernel = self._options.kernel
            context = Context(kernel=kernel, batch={store_encoded_p: pages}, cache=list(cache), addresses=addresses)
            given = {value: inputs[value.name] for value in self.encoder.arguments}
            evaluate(self.encoder, self._weights(params) | given, context)
            return context.cache

        partitioned = [cache_spec(self._mesh)] * len(cache)
        sharded = self._on_each_device(run, (specs, partitioned, _REPLICATED, _REPLICATED), partitioned)
        with jax.named_scope("encoder"):
            return sharded(params, cache, inputs, pages)

    def compute_logits(
        self, specs: Mapping[str, Any], params: Mapping[str, Any], hidden: HiddenStates, live: Array | None = None
    ) -> Float[Array, "rows vocab"]:
        """Run the head on any rows of what the body gave. Only the first `live` are wanted, if that is given."""

        def run(params: Any, hidden: HiddenStates, live: Array | None) -> Array:
            count = len(hidden.last)
            shape = [count if axis == self._hidden.token_axis else size for axis, size in enumerate(self._hidden.shape)]
            inputs = {value: hidden.named[value.name] for value in self.head.arguments if value is not self._hidden}
            inputs[self._hidden] = hidden.last.reshape(shape)
            (logits,) = evaluate(self.head, self._weights(params) | inputs, Context(tokens=count, live_tokens=live))
            return logits.reshape(count, -1)

        with jax.named_scope("head"):
            return self._on_each_device(run, (specs, _REPLICATED, _REPLICATED), _REPLICATED)(params, hidden, live)

    def _on_each_device(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Any:
        return jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _weights(self, params: Mapping[str, Any]) -> dict[Value, Any]:
        """The array of each of the program's weights.

        In `params`, a stack goes by the name of its first weight, unless each of its weights is there.
        """
        weights = {value: params[name] for name, value in self.program.weights.items() if name in params}
        for stack in self._stacks:
            held = params[stack[0].name]
            if len(stack) > 1 and all(value.name in params for value in stack):
                entries = tuple(params[value.name] for value in stack)
                held = entries if held.size >= LARGE_MATRIX else jnp.stack(entries)
            weights |= {value: Stacked(held, at) for at, value in enumerate(stack)}
        return weights


def _row(value: Value) -> RowSpec:
    """A token's entry in an output: a number, or a flat vector."""
    if value.token_axis is None or math.prod(value.shape[: value.token_axis]) != 1:
        raise UnsupportedError("One of the model's outputs does not have a row for each token")
    rest = value.shape[value.token_axis + 1 :]
    return RowSpec((math.prod(rest),) if rest else (), value.dtype)
