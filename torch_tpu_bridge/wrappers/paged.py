"""A causal language model, traced once, as sharded functions over a flat batch and a paged cache."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import torch
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int32

from ..errors import InputError, UnsupportedError
from ..graph.program import Node, Program
from ..graph.tokens import mark_token_axes, number_by_position, telltale_count, token_indices
from ..kernels import attention_tpu, attention_xla
from ..kernels.paged import Cache, Sequences, row_width
from ..ops.dispatch import traced, value_of
from ..ops.rope import use_horizons
from ..sharding.execute import execute
from ..sharding.layout import local_shape, partition_spec
from ..sharding.mesh import AXIS
from ..sharding.placement import Placement
from ..sharding.plan import make_plan
from ..sharding.roles import Role, role_of
from .base import CausalModel
from .weights import Params, Weights

_KERNELS = {"pallas": attention_tpu.ragged_paged_attention, "xla": attention_xla.ragged_paged_attention}
_BY_KV_HEAD = PartitionSpec(None, None, AXIS)
_WHOLE = PartitionSpec()


def choose_attention(name: str, mesh: Mesh) -> str:
    if name == "auto":
        return "pallas" if mesh.devices.flat[0].platform == "tpu" else "xla"
    if name not in _KERNELS:
        raise InputError(f"attention is {name!r}, but it must be auto, pallas or xla.")
    return name


class PagedModel(CausalModel):
    """`call` maps token ids and positions, each `[1, tokens]`, to logits. It reads the tensors in `weights`."""

    route = "paged"

    def __init__(
        self,
        call: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        weights: Weights,
        tp_plan: Mapping[str, str],
        mesh: Mesh,
        attention: str = "auto",
    ) -> None:
        self.mesh, self.attention, self.weights = mesh, choose_attention(attention, mesh), weights
        self.program = program = trace_model(call, weights)
        *inputs, self._token_ids, self._positions, self._horizons = program.inputs
        self._body, self._head = _cut_at_head(program)
        self._hidden = self._body.outputs[0]
        self.vocab_size = program.outputs[0].shape[-1]

        used = {*self._body.inputs, *self._head.inputs}
        self._inputs = {name: value for name, value in zip(weights.tensors, inputs, strict=True) if value in used}
        roles = {
            value: role_of(name, tp_plan) if isinstance(weights.tensors[name], torch.nn.Parameter) else Role.WHOLE
            for name, value in self._inputs.items()
        }
        self._plan = make_plan(program, roles, mesh.size)
        self.placements = {
            name: Placement(value.shape, value.dtype, self._plan.layouts.get(value), mesh)
            for name, value in self._inputs.items()
        }

        # Layers whose rows are alike share one array, a pool, so that a loop over layers need never slice a cache.
        self._pools: Counter[tuple[int, int, Any]] = Counter()
        self._slots: dict[Node, tuple[int, int]] = {}
        origins, by_origin = program.origins(), {}  # layers that attend to the same keys and values share them
        for node in program.nodes:
            if node.name == "attention":
                (_, k, v), layout = node.inputs[:3], self._plan.splits[node].operands[1]
                kind = local_shape(k.shape, layout)[1] * mesh.size, row_width(k.shape[2], v.shape[2]), k.dtype
                if (origin := (origins.get(k, k), origins.get(v, v))) not in by_origin:
                    self._pools[kind] += 1
                    by_origin[origin] = list(self._pools).index(kind), self._pools[kind] - 1
                self._slots[node] = by_origin[origin]

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        sharding = NamedSharding(self.mesh, _BY_KV_HEAD)
        return [
            jax.ShapeDtypeStruct((layers, pages, kv_heads, page_size, width), dtype, sharding=sharding)
            for (kv_heads, width, dtype), layers in self._pools.items()
        ]

    def forward(
        self,
        params: Params,
        cache: list[Cache],
        token_ids: Int32[Array, " tokens"],
        positions: Int32[Array, " tokens"],
        sequences: Sequences,
        horizons: Int32[Array, " tokens"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        """Return what the head would be given for each token, and the cache with the tokens' keys and values."""

        @partial(self._on_each_device, inputs=(_BY_KV_HEAD, _WHOLE, _WHOLE), outputs=(_WHOLE, _BY_KV_HEAD))
        def run(weights: Any, cache: list[Cache], tokens: list[Array], sequences: Sequences) -> Any:
            cache = list(cache)

            def attend(node: Node, operands: Sequence[Array]) -> Array:
                (pool, layer), (q, k, v, *others) = self._slots[node], operands
                options = dict(zip(node.params["per_head"], others, strict=True), scoring=node.params["scoring"])
                out, cache[pool] = _KERNELS[self.attention](q, k, v, cache[pool], layer, sequences, **options)
                return out

            data = dict(zip((self._token_ids, self._positions, self._horizons), tokens, strict=True))
            (hidden,) = execute(self._body, self._plan, weights, data, attend)
            return hidden.reshape(len(token_ids), -1), cache

        return run(params, cache, [token_ids, positions, positions + 1 if horizons is None else horizons], sequences)

    def compute_logits(self, params: Params, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        @partial(self._on_each_device, inputs=(_WHOLE,), outputs=_WHOLE)
        def run(weights: Any, hidden: Array) -> Array:
            shape = [-1 if axis == self._hidden.token_axis else size for axis, size in enumerate(self._hidden.shape)]
            (logits,) = execute(self._head, self._plan, weights, {self._hidden: hidden.reshape(shape)})
            return logits.reshape(len(hidden), self.vocab_size)

        return run(params, hidden)

    def _on_each_device(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Any:
        def local(params: Params, *args: Any) -> Any:
            return function({value: params[name] for name, value in self._inputs.items()}, *args)

        specs = {name: partition_spec(placement.layout) for name, placement in self.placements.items()}
        return jax.shard_map(local, mesh=self.mesh, in_specs=(specs, *inputs), out_specs=outputs, check_vma=False)


def trace_model(call: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], weights: Weights) -> Program:
    def logits(arrays: Sequence[Array], _: Any) -> Array:
        with use_horizons(weights.module, arrays[2]):
            return value_of(call(*(traced(array[None], torch.int64) for array in arrays[:2])))

    def traced_at(count: int) -> Program:
        return weights.trace(logits, [jax.ShapeDtypeStruct((count,), "int32")] * 3)

    shapes: list[Any] = [tensor.shape for tensor in weights.tensors.values()]
    program = traced_at(count := telltale_count(shapes))
    if indices := token_indices(program, count):
        if not program.same_constants(traced_at(telltale_count([*shapes, (count,)]))):
            raise UnsupportedError("The model computes with the number of tokens in a call")
        number_by_position(indices, program.inputs[-2])
    mark_token_axes(program, count)
    return program


def _cut_at_head(program: Program) -> tuple[Program, Program]:
    """The head begins at the last matrix product."""
    hidden = max(program.last_product().inputs, key=lambda value: value.token_axis is not None)
    head = program.between([hidden], program.outputs)
    alone = [value for value in head.inputs if value.token_axis is not None] == [hidden]
    if not alone or set(hidden.shape[: hidden.token_axis]) - {1}:
        raise UnsupportedError("The model's logits are not a function of each token's last hidden state")
    return program.between([], [hidden]), head
