"""The paged route: a causal language model whose tokens meet only in attention that the kernel can express."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Float, Int32
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..blame import delegates
from ..compile_cache.jit import Call
from ..compiler.compiled import KERNELS, CompiledGraph, cache_spec
from ..compiler.ir import Program, Value
from ..compiler.passes.lora import ADAPTERS
from ..compiler.passes.token_axes import mark_token_axes, number_by_position, prime_token_count, token_indices
from ..errors import InputError, UnsupportedError
from ..kernels.attention.paged import Cache, RaggedMetadata
from ..ops.dispatch import traced, value_of
from ..ops.hooks.rope import use_horizons
from ..tracing.named_weights import NamedWeights
from ..weights.store import Params
from .base import CausalModel, CompileOptions, TokenInput
from .cache_scales import measure, needs_measuring, scale_placements, scale_tables

_MOST_PICKS = 8  # a model may look at its first and last tokens, and do nothing with them
_TORCH_TYPES = {"int32": torch.int64, "bfloat16": torch.bfloat16, "float32": torch.float32}


def choose_attention(name: str, mesh: Mesh) -> str:
    if name == "auto":
        return "pallas" if mesh.devices.flat[0].platform == "tpu" else "xla"
    if name not in KERNELS:
        raise InputError(f"attention is {name!r}, but it must be auto, pallas or xla.")
    return name


class PagedModel(CausalModel):
    """`trace` makes a program of `weights`, and then of so many tokens' `token_inputs`, ids, positions and horizons.

    It gives logits, and then any other hidden states that a step is to return.

    If the compile cache knows the model, it is traced only when a program is found to be missing. `settings` are
    whatever the trace depends on that the module does not hold.
    """

    route = "paged"

    def __init__(
        self,
        trace: Callable[[int], Program],
        weights: NamedWeights,
        tp_plan: Mapping[str, str],
        options: CompileOptions,
        *settings: Any,
    ) -> None:
        self.attention = choose_attention(options.attention, options.compiler.mesh)
        self._trace, self._tp_plan, options = trace, tp_plan, options._replace(attention=self.attention)
        self._traced_extras = list(self.token_inputs)
        settings_key = (
            self.attention,
            options.layer_loop,
            options.adapters,
            options.aux_layers,
            options.expert_parallel,
            self.token_inputs,
        )
        super().__init__(weights, options, *settings_key, sorted(tp_plan.items()), settings)
        self.token_inputs = {**self.token_inputs, ADAPTERS: TokenInput()} if options.adapters else self.token_inputs
        self.model_spec = model_spec = self._recall(lambda: self.staged.model_spec)
        self.vocab_size, self.hidden = model_spec.vocab_size, model_spec.hidden
        self.compiler = self.compiler.within(model_spec.digest)
        self._place(model_spec.layouts, model_spec.encodings, model_spec.stacks, model_spec.factors)
        self._measuring = None
        if needs_measuring(model_spec, options.quantization.cache_scales):
            self._measuring = Call(
                self.compiler.jit(measure, self.forward, model_spec), (dict(self.param_store.shapes),)
            )
        self._scales = scale_placements(model_spec, self.mesh) if options.quantization.cache else {}
        self.param_store.shapes |= {name: placement.abstract for name, placement in self._scales.items()}

    @cached_property
    def staged(self) -> CompiledGraph:
        with jax.core.eval_context():  # a step that is being traced may be the first to ask
            program = trace_model(self._trace, self.weights)
        self._check_recalled(not hasattr(self, "model_spec") or program.digest() == self.model_spec.digest)
        return CompiledGraph(program, self.weights, self._traced_extras, self._tp_plan, self.options, self._encodings)

    def loading_calls(self) -> list[Call]:
        return super().loading_calls() + ([self._measuring] if self._measuring else [])

    def _completed(self, params: Params) -> Params:
        if not self._scales:
            return params
        weights = {name: array for name, array in params.items() if name not in self._scales}
        measured = self._measuring.function(weights) if self._measuring else None
        tables = scale_tables(self.model_spec, self.options.quantization.cache_scales, measured)
        return params | {name: at.put(table) for (name, at), table in zip(self._scales.items(), tables, strict=True)}

    def _specs(self, params: Params) -> Any:
        return jax.tree.map(lambda like: like.sharding.spec, {name: self.param_store.shapes[name] for name in params})

    def token_program(self) -> tuple[Program, Mapping[Value, str]]:
        return self.staged.program, self.staged.names

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        sharding = NamedSharding(self.mesh, cache_spec(self.mesh))
        return [
            jax.ShapeDtypeStruct((layers, pages, kv_heads, page_size, width), dtype, sharding=sharding)
            for (kv_heads, width, dtype), layers in self.model_spec.pools.items()
        ]

    def forward(
        self,
        params: Params,
        cache: list[Cache],
        token_ids: Int32[Array, " tokens"],
        positions: Int32[Array, " tokens"],
        sequences: RaggedMetadata,
        horizons: Int32[Array, " tokens"] | None = None,
        token_inputs: Mapping[str, Array] = {},
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        """Return each token's hidden states, and the cache with the tokens' keys and values.

        A row of hidden states is what the head takes, then any others that the trace gave, and then its adapter.
        """
        horizons = positions + 1 if horizons is None else horizons
        tokens = {
            name: jnp.zeros((len(token_ids), *shape), dtype) for name, (shape, dtype) in self.token_inputs.items()
        }
        tokens |= {**token_inputs, "ids": token_ids, "positions": positions, "horizons": horizons}
        return self.staged.forward(self._specs(params), params, cache, tokens, sequences)

    def compute_logits(self, params: Params, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        return self.staged.compute_logits(self._specs(params), params, hidden)


class _NoLoopOver(TorchFunctionMode):
    """A Python loop over the tokens would fail the proof, but only after a very long trace. This ends it at once."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self._picks = tokens, set[tuple[int, ...]]()

    @delegates
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.__getitem__ and self._tokens in {*args[0].shape} - {*result.shape}:
            self._picks.add(tuple(i for i in tree_leaves(args[1]) if isinstance(i, int)))
            if len(self._picks) > _MOST_PICKS:
                raise UnsupportedError("The model takes its tokens one at a time")
        return result


def trace_module(
    call: Callable[..., Any], weights: NamedWeights, token_inputs: Mapping[str, TokenInput], count: int
) -> Program:
    """`call` maps token ids, positions and named `token_inputs`, each `[1, count, ...]`, to logits and any others."""

    def results(arrays: Sequence[Array], _: Any) -> list[Array]:
        *others, token_ids, positions = (traced(x[None], _TORCH_TYPES[x.dtype.name]) for x in arrays[:-1])
        with use_horizons(weights.module, arrays[-1]), _NoLoopOver(count):
            return [
                *map(value_of, tree_leaves(call(token_ids, positions, **dict(zip(token_inputs, others, strict=True)))))
            ]

    inputs = [*token_inputs.values(), *[TokenInput()] * 3]
    return weights.trace(results, [jax.ShapeDtypeStruct((count, *shape), dtype) for shape, dtype in inputs])


def trace_model(traced_at: Callable[[int], Program], weights: NamedWeights) -> Program:
    shapes: list[Any] = [tensor.shape for tensor in weights.tensors.values()]
    program = traced_at(count := prime_token_count(shapes))
    if indices := token_indices(program, count):
        if not program.same_constants(traced_at(prime_token_count([*shapes, (count,)]))):
            raise UnsupportedError("The model computes with the number of tokens in a call")
        number_by_position(indices, program.inputs[-2])
    mark_token_axes(program, count)
    return program
