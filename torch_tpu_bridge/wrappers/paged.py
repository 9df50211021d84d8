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
from ..caching.programs import Call
from ..errors import InputError, UnsupportedError
from ..graph.program import Program, Value
from ..graph.tokens import mark_token_axes, number_by_position, telltale_count, token_indices
from ..kernels.paged import Cache, Sequences
from ..ops.dispatch import traced, value_of
from ..ops.rope import use_horizons
from .base import CausalModel, Extra, Target
from .cache_scales import measure, needs_measuring, scale_placements, scale_tables
from .low_rank import ADAPTERS
from .shelf import Params
from .staged import KERNELS, Staged, cache_spec
from .weights import Weights

_MOST_PICKS = 8  # a model may look at its first and last tokens, and do nothing with them
_TORCH_TYPES = {"int32": torch.int64, "bfloat16": torch.bfloat16, "float32": torch.float32}


def choose_attention(name: str, mesh: Mesh) -> str:
    if name == "auto":
        return "pallas" if mesh.devices.flat[0].platform == "tpu" else "xla"
    if name not in KERNELS:
        raise InputError(f"attention is {name!r}, but it must be auto, pallas or xla.")
    return name


class PagedModel(CausalModel):
    """`trace` makes a program of `weights`, and then of so many tokens' `extras`, ids, positions and horizons.

    It gives logits, and then any other hidden states that a step is to return.

    If the compile cache knows the model, it is traced only when a program is found to be missing. `settings` are
    whatever the trace depends on that the module does not hold.
    """

    route = "paged"

    def __init__(
        self,
        trace: Callable[[int], Program],
        weights: Weights,
        tp_plan: Mapping[str, str],
        target: Target,
        *settings: Any,
    ) -> None:
        self.attention = choose_attention(target.attention, target.compiler.mesh)
        self._trace, self._tp_plan, target = trace, tp_plan, target._replace(attention=self.attention)
        self._traced_extras = list(self.extras)
        options = self.attention, target.layer_loop, target.adapters, target.taps, target.expert_parallel, self.extras
        super().__init__(weights, target, *options, sorted(tp_plan.items()), settings)
        self.extras = {**self.extras, ADAPTERS: Extra()} if target.adapters else self.extras
        self.outline = outline = self._recall(lambda: self.staged.outline)
        self.vocab_size, self.hidden = outline.vocab_size, outline.hidden
        self.compiler = self.compiler.within(outline.digest)
        self._place(outline.layouts, outline.encodings, outline.stacks, outline.factors)
        self._measuring = None
        if needs_measuring(outline, target.quantization.cache_scales):
            self._measuring = Call(self.compiler.jit(measure, self.forward, outline), (dict(self.shelf.shapes),))
        self._scales = scale_placements(outline, self.mesh) if target.quantization.cache else {}
        self.shelf.shapes |= {name: placement.abstract for name, placement in self._scales.items()}

    @cached_property
    def staged(self) -> Staged:
        with jax.core.eval_context():  # a step that is being traced may be the first to ask
            program = trace_model(self._trace, self.weights)
        self._check_recalled(not hasattr(self, "outline") or program.digest() == self.outline.digest)
        return Staged(program, self.weights, self._traced_extras, self._tp_plan, self.target, self._encodings)

    def loading_calls(self) -> list[Call]:
        return super().loading_calls() + ([self._measuring] if self._measuring else [])

    def _completed(self, params: Params) -> Params:
        if not self._scales:
            return params
        weights = {name: array for name, array in params.items() if name not in self._scales}
        measured = self._measuring.function(weights) if self._measuring else None
        tables = scale_tables(self.outline, self.target.quantization.cache_scales, measured)
        return params | {name: at.put(table) for (name, at), table in zip(self._scales.items(), tables, strict=True)}

    def _specs(self, params: Params) -> Any:
        return jax.tree.map(lambda like: like.sharding.spec, {name: self.shelf.shapes[name] for name in params})

    def token_program(self) -> tuple[Program, Mapping[Value, str]]:
        return self.staged.program, self.staged.names

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        sharding = NamedSharding(self.mesh, cache_spec(self.mesh))
        return [
            jax.ShapeDtypeStruct((layers, pages, kv_heads, page_size, width), dtype, sharding=sharding)
            for (kv_heads, width, dtype), layers in self.outline.pools.items()
        ]

    def forward(
        self,
        params: Params,
        cache: list[Cache],
        token_ids: Int32[Array, " tokens"],
        positions: Int32[Array, " tokens"],
        sequences: Sequences,
        horizons: Int32[Array, " tokens"] | None = None,
        extras: Mapping[str, Array] = {},
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        """Return each token's hidden states, and the cache with the tokens' keys and values.

        A row of hidden states is what the head takes, then any others that the trace gave, and then its adapter.
        """
        horizons = positions + 1 if horizons is None else horizons
        tokens = {name: jnp.zeros((len(token_ids), *shape), dtype) for name, (shape, dtype) in self.extras.items()}
        tokens |= {**extras, "ids": token_ids, "positions": positions, "horizons": horizons}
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


def trace_module(call: Callable[..., Any], weights: Weights, extras: Mapping[str, Extra], count: int) -> Program:
    """`call` maps token ids, positions and named `extras`, each `[1, count, ...]`, to logits and any other results."""

    def results(arrays: Sequence[Array], _: Any) -> list[Array]:
        *others, token_ids, positions = (traced(x[None], _TORCH_TYPES[x.dtype.name]) for x in arrays[:-1])
        with use_horizons(weights.module, arrays[-1]), _NoLoopOver(count):
            return [*map(value_of, tree_leaves(call(token_ids, positions, **dict(zip(extras, others, strict=True)))))]

    inputs = [*extras.values(), *[Extra()] * 3]
    return weights.trace(results, [jax.ShapeDtypeStruct((count, *shape), dtype) for shape, dtype in inputs])


def trace_model(traced_at: Callable[[int], Program], weights: Weights) -> Program:
    shapes: list[Any] = [tensor.shape for tensor in weights.tensors.values()]
    program = traced_at(count := telltale_count(shapes))
    if indices := token_indices(program, count):
        if not program.same_constants(traced_at(telltale_count([*shapes, (count,)]))):
            raise UnsupportedError("The model computes with the number of tokens in a call")
        number_by_position(indices, program.inputs[-2])
    mark_token_axes(program, count)
    return program
