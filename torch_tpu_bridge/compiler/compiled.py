"""A traced model as sharded functions over a flat batch and a paged cache."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Float

from ..errors import InputError, UnsupportedError
from ..kernels.attention import pallas_kernel, xla_reference
from ..kernels.attention.paged import Cache, RaggedMetadata, cut_into_runs
from ..parallel.layout import Layout
from ..parallel.mesh import AXIS, STAGE, stages_of
from ..tracing.named_weights import NamedWeights
from ..weights.store import Params
from ..wrappers.base import CompileOptions, Encodings
from .interpreter import Stacked, execute
from .ir import Node, Program, Value
from .passes.kv_cache import AttentionLayerSpec, KVCacheGroup, assign_pools, deal_to_stages
from .passes.loops import find_loops
from .passes.lora import ADAPTERS, attach
from .passes.sharding import make_plan
from .sharding_roles import Role, role_of

KERNELS: dict[str, Callable[..., Any]] = {
    "pallas": pallas_kernel.ragged_paged_attention,
    "xla": xla_reference.ragged_paged_attention,
}
SPANS = "spans"  # the extra that is 1 for a picture's tokens, whose runs may attend both ways
_REPLICATED = PartitionSpec()


class ModelSpec(NamedTuple):
    """All that loading and serving need to know of a trace. `rounds` has the length of each loop."""

    digest: str
    vocab_size: int
    hidden: tuple[int, Any]
    layouts: dict[str, Layout | None]
    encodings: Encodings
    stacks: list[list[str]]
    pools: dict[KVCacheGroup, int]
    sites: list[AttentionLayerSpec]
    rounds: list[int]
    factors: dict[str, tuple[tuple[int, ...], Any]]
    bidirectional: bool


def cache_spec(mesh: Mesh) -> PartitionSpec:
    """By a stage's layers, and by KV head."""
    return PartitionSpec(STAGE if stages_of(mesh) > 1 else None, None, AXIS)


def scales_name(pool: int) -> str:
    """What the scales of an 8-bit pool go by among the weights."""
    return f"(scales of cache {pool})"


class CompiledGraph:
    def __init__(
        self,
        program: Program,
        weights: NamedWeights,
        token_inputs: Sequence[str],
        tp_plan: Mapping[str, str],
        options: CompileOptions,
        encode: Callable[[Program, Mapping[Value, str]], Encodings],
    ) -> None:
        self._mesh = mesh = options.compiler.mesh
        self.program, self._kernel, digest = program, KERNELS[options.attention], program.digest()
        inputs, others = program.inputs[: len(weights.tensors)], program.inputs[len(weights.tensors) :]
        self._tokens = dict(zip([*token_inputs, "ids", "positions", "horizons"], others, strict=True))
        self.body, self.head = _cut_at_head(program)
        self._hidden = hidden = self.body.outputs[0]
        used = {*self.body.inputs, *self.head.inputs}
        self.names = {value: name for name, value in zip(weights.tensors, inputs, strict=True) if value in used}
        roles = {
            value: role_of(name, tp_plan) if isinstance(weights.tensors[name], torch.nn.Parameter) else Role.REPLICATED
            for value, name in self.names.items()
        }
        self.plan = plan = make_plan(program, roles, mesh.shape[AXIS], options.expert_parallel)
        if (dtype := options.quantization.cache) and dtype.startswith("float") and options.attention == "xla":
            self._kernel, dtype = partial(self._kernel, bytes_of=dtype), "uint8"
        pools, sites = assign_pools(program, plan, self.names, dtype)
        encodings, factors = encode(program, self.names), {}
        if options.adapters:
            self._tokens[ADAPTERS] = replace(self._tokens["ids"])
            covered = {name for alias, name in weights.names.items() if options.adapters.covers(alias)}
            sources = {value: name for value, name in self.names.items() if name in covered}
            factors = attach(program, plan, sources, options.adapters, self._tokens[ADAPTERS])
            self.names |= factors
        self._widths = [math.prod(value.shape[(value.token_axis or 0) + 1 :]) for value in self.body.outputs]

        def trait(part: Any) -> Hashable:
            return plan.trait(part), encodings.get(self.names.get(part, ""))

        self._loops = find_loops(self.body, self.names, trait) if options.layer_loop else []
        stacks = dict.fromkeys(column for each in self._loops for column in each.weights.values())
        self._stacked = {value: (self.names[stack[0]], at) for stack in stacks for at, value in enumerate(stack)}
        if stages_of(mesh) > 1:
            rolled = {node for each in self._loops for nodes in each.rounds for node in nodes}
            if not rolled or any(value in self._stacked for node in {*program.nodes} - rolled for value in node.inputs):
                raise InputError(
                    "Pipeline parallelism needs the layer loop, and layers that repeat with their own weights."
                )
            pools, sites = deal_to_stages(self.body, self._loops, pools, sites, stages_of(mesh))
        self.model_spec = ModelSpec(
            digest,
            program.outputs[0].shape[-1],
            (sum(self._widths) + bool(factors), hidden.dtype),
            {name: plan.layouts.get(value) for value, name in self.names.items()},
            encodings,
            [[self.names[value] for value in stack] for stack in stacks],
            dict(pools),
            sites,
            [len(each.rounds) for each in self._loops],
            {name: (value.shape, value.dtype) for value, name in factors.items()},
            any(node.params["attention_config"].right_window for node in program.nodes if node.name == "attention"),
        )

    def forward(
        self,
        specs: Any,
        params: Params,
        cache: list[Cache],
        tokens: Mapping[str, Array],
        sequences: RaggedMetadata,
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        """`specs` say how `params` are split. `tokens` are the ids, positions, horizons and extras."""

        split, stages = cache_spec(self._mesh), stages_of(self._mesh)

        @partial(self._on_each_device, inputs=(specs, split, _REPLICATED, _REPLICATED), outputs=(_REPLICATED, split))
        def run(params: Params, cache: list[Cache], tokens: dict[str, Array], sequences: RaggedMetadata) -> Any:
            pieces = (
                cut_into_runs(sequences, tokens[SPANS])
                if SPANS in tokens and self.model_spec.bidirectional
                else sequences
            )

            def attend(node: Node, operands: Sequence[Array], cache: list[Cache]) -> tuple[Array, list[Cache]]:
                (q, k, v, *others, layer), pool, cache = operands, node.params["pool"], list(cache)
                options = dict(
                    zip(node.params["per_head"], others, strict=True), attention_config=node.params["attention_config"]
                )
                if scales_name(pool) in params:
                    options["scales"] = params[scales_name(pool)][layer]
                layer = layer % len(cache[pool]) if stages > 1 else layer
                seen = pieces if node.params["attention_config"].right_window else sequences
                out, cache[pool] = self._kernel(q, k, v, cache[pool], layer, seen, **options)
                return out, cache

            data = {value: tokens[name] for name, value in self._tokens.items()}
            parts, cache = execute(
                self.body, self.plan, self._weights(params), data, self._loops, attend, cache, stages
            )
            parts += [tokens[ADAPTERS]] if self.model_spec.factors else []
            return jnp.hstack([x.reshape(len(tokens["ids"]), -1).astype(self._hidden.dtype) for x in parts]), cache

        return run(params, cache, tokens, sequences)

    def compute_logits(
        self, specs: Any, params: Params, hidden: Float[Array, "rows hidden"]
    ) -> Float[Array, "rows vocab"]:
        @partial(self._on_each_device, inputs=(specs, _REPLICATED), outputs=_REPLICATED)
        def run(params: Params, hidden: Array) -> Array:
            shape = [-1 if axis == self._hidden.token_axis else size for axis, size in enumerate(self._hidden.shape)]
            data = {self._hidden: hidden[:, : self._widths[0]].reshape(shape)}
            if self.model_spec.factors:
                data[self._tokens[ADAPTERS]] = hidden[:, -1].astype(jnp.int32)
            (logits,), _ = execute(self.head, self.plan, self._weights(params), data)
            return logits.reshape(len(hidden), -1)

        with jax.named_scope("head"):
            return run(params, hidden)

    def _on_each_device(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Any:
        return jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _weights(self, params: Params) -> dict[Value, Any]:
        alone = {value: params[name] for value, name in self.names.items() if name in params}
        return alone | {value: Stacked(params[first], at) for value, (first, at) in self._stacked.items()}


def _cut_at_head(program: Program) -> tuple[Program, Program]:
    """The head begins at the last matrix product."""
    hidden = max(program.last_matmul().inputs, key=lambda value: value.token_axis is not None)
    head = program.between([hidden], program.outputs[:1])
    alone = [value for value in head.inputs if value.token_axis is not None] == [hidden]
    if not alone or set(hidden.shape[: hidden.token_axis]) - {1}:
        raise UnsupportedError("The model's logits are not a function of each token's last hidden state")
    return program.between([], [hidden, *program.outputs[1:]]), head
