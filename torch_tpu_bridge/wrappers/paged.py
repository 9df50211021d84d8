"""The paged route: a causal language model whose tokens meet only in token mixers that the kernels can express."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float, Int32

from ..compile_cache.jit import Call
from ..compiler.graph import CompiledGraph, HiddenStates, ModelSpec, cache_spec, state_shape
from ..compiler.ir import Program
from ..compiler.passes import run_passes
from ..compiler.passes.options import PassOptions
from ..compiler.passes.token_axes import POSITIONS
from ..compiler.primitives.paged_attention import SPANS
from ..compiler.sharding_roles import role_of
from ..errors import UnsupportedError
from ..kernels.attention.paged import Cache, RaggedMetadata
from ..parallel.attention_groups import TOKEN_GROUPS, token_groups
from ..parallel.mesh import AXIS, stages_of
from ..tracing.named_weights import NamedWeights
from ..weights.store import Params
from .base import CausalModel
from .cache_groups import CacheLayout, StateSlotGroup, plan_cache
from .cache_scales import CacheScales
from .options import CompileOptions, choose_attention
from .paged_trace import HORIZONS, IDS, STANDARD_INPUTS, trace_model
from .placing import place_weights
from .trace_cache import TraceCache


class PagedModel(CausalModel):
    """A model whose step is one compiled graph over a flat batch and a paged KV cache.

    Args:
        trace_at: Traces it for a number of tokens, as `trace_module` does.
        tp_plan: Transformers' sharding styles, by the pattern of a module's name.
        settings: Whatever the trace depends on that the module does not hold.
        cacheable: False if even those do not cover all that it depends on.
    """

    route = "paged"

    def __init__(
        self,
        trace_at: Callable[[int], Program],
        weights: NamedWeights,
        tp_plan: Mapping[str, str],
        options: CompileOptions,
        *settings: Any,
        cacheable: bool = True,
    ) -> None:
        self.attention = choose_attention(options.attention, options.compiler.mesh)
        super().__init__(weights, options._replace(attention=self.attention))
        self._trace_at = trace_at
        self._traced_inputs = list(self.token_inputs)
        self._tp_plan = tp_plan
        self._graph: CompiledGraph | None = None

        # Trace and compile, unless the compile cache has the result's summary.
        self.trace_cache = TraceCache(
            options.compiler, weights, (self._key(), settings), cacheable and options.reuse_trace
        )
        spec = self.trace_cache.recall(self._compile)
        self.model_spec = spec
        self.vocab_size = spec.vocab_size
        self.hidden = spec.hidden
        self.token_inputs = {name: row for name, row in spec.token_inputs.items() if name not in STANDARD_INPUTS}
        self.has_state_table = bool(spec.state_arrays)
        if self.has_state_table and spec.bidirectional and self.token_inputs.keys() & {SPANS}:
            raise UnsupportedError("A recurrent state cannot go back to the start of a span that attends both ways")

        # Place the weights and the KV cache. `load_weights` is the last stage.
        self.param_store = place_weights(spec.weights, spec.stacks, weights, options)
        self._cache_layout = self._plan_cache()
        self.cache_groups = list(self._cache_layout.groups)
        if len(self.cache_groups) > 1:
            self.page_share = self._cache_layout.token_bytes / CacheLayout(spec.cache_arrays, [], []).token_bytes
        if spec.state_arrays:
            self.cache_groups.append(StateSlotGroup(tuple(spec.state_arrays)))
        self.compiler = self.trace_cache.compiler.within(spec.digest, self.cache_groups)
        if options.quantization.cache and not spec.cache_arrays:
            warnings.warn("kv_cache_dtype has no effect: this model keeps only a recurrent state.", stacklevel=2)
        self._scales = CacheScales(self, spec, self._forward_ungrouped) if options.quantization.cache else None

    def trace(self) -> Program:
        with jax.core.eval_context():  # a step that is being traced may be the first to ask
            return trace_model(self._trace_at, self.weights, self._traced_inputs)

    def _compile(self) -> ModelSpec:
        """Trace the module, run the passes, keep the graph, and return its summary."""
        program = self.trace()
        digest = program.digest()
        options = self._pass_options()
        self._graph = CompiledGraph(run_passes(program, options), options, self.mesh)
        return self._graph.describe(digest)

    def graph(self) -> CompiledGraph:
        """The compiled graph. After a warm start it is made only here, when an executable turns out to be missing."""
        if not self._graph:
            same = self._compile().digest == self.model_spec.digest
            self._graph = self._graph if same else None
            self.trace_cache.confirm(same)
        assert self._graph
        return self._graph

    def ir(self, after: str | None = None) -> Program:
        return run_passes(self.trace(), self._pass_options(), after) if after else self.graph().program

    def forward(
        self,
        params: Params,
        cache: list[Cache],
        token_ids: Int32[Array, " tokens"],
        positions: Int32[Array, " tokens"],
        sequences: RaggedMetadata,
        horizons: Int32[Array, " tokens"] | None = None,
        token_inputs: Mapping[str, Array] = {},
        state_table: Int32[Array, "slots columns"] | None = None,
    ) -> tuple[HiddenStates, list[Cache]]:
        """Each token's hidden states, and the cache with the tokens' keys and values.

        The page table has those of the cache groups side by side, each as wide as the longest sequence.
        """
        inputs = self._inputs(token_ids, positions, horizons) | dict(token_inputs)
        inputs |= self._token_groups(sequences, len(token_ids), cache)
        layout = self._cache_layout
        specs = self._specs(params)
        groups = len(layout.groups)
        return self.graph().forward(specs, params, cache, inputs, sequences, layout.addresses, groups, state_table)

    def compute_logits(
        self, params: Params, hidden: HiddenStates, live: Array | None = None
    ) -> Float[Array, "rows vocab"]:
        """Apply the head to rows of hidden states. With `live`, only so many of the first rows are wanted."""
        return self.graph().compute_logits(self._specs(params), params, hidden, live)

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        sharding = NamedSharding(self.mesh, cache_spec(self.mesh))
        paged = [
            jax.ShapeDtypeStruct((layers, pages, kv_heads, page_size, width), dtype, sharding=sharding)
            for layers, kv_heads, width, dtype in self._cache_layout.arrays
        ]
        return paged + [state_shape(array, self.slots, self.mesh) for array in self.model_spec.state_arrays]

    def loading_calls(self) -> list[Call]:
        return super().loading_calls() + (self._scales.calls() if self._scales else [])

    def lookback(self) -> int:
        """How many of a sequence's last tokens the runtime may compute again."""
        return 0

    def _after_loading(self, params: Params) -> Params:
        return params | self._scales.arrays(params) if self._scales else params

    def _key(self) -> tuple[Any, ...]:
        """All that the passes' result depends on, beside the module and the mesh."""
        options = self.options._replace(compiler=None, window_limits=None)  # type: ignore[arg-type]
        return self.route, options, self.formats.saved, self.token_inputs, sorted(self._tp_plan.items())

    def _pass_options(self) -> PassOptions:
        options = self.options
        trained = self.weights.trained
        lora = options.adapters
        return PassOptions(
            devices=self.mesh.shape[AXIS],
            stages=stages_of(self.mesh),
            kernel=self.attention,
            roles={name: role_of(name, self._tp_plan) for name in trained},
            expert_parallel=options.expert_parallel,
            attention_groups=options.attention_groups,
            quantize=self.formats.encoding if options.quantization.weights else None,
            cache_dtype=options.quantization.cache,
            lora=lora,
            lora_targets=frozenset(name for alias, name in self.weights.names.items() if lora and lora.covers(alias)),
            layer_loop=options.layer_loop,
        )

    def _plan_cache(self) -> CacheLayout:
        limits = self.options.window_limits
        if limits and (self.has_state_table or self.why_prefixes_differ(limits.max_model_len)):
            limits = None  # such a model may compute a sequence again from its first token, in the same pages
        spec = self.model_spec
        layout = plan_cache(spec.cache_arrays, spec.cache_layers, stages_of(self.mesh), limits, self.lookback())
        return layout.in_attention_groups(self.options.attention_groups, self.mesh.shape[AXIS])

    def _forward_ungrouped(
        self, params: Params, cache: list[Cache], token_ids: Array, positions: Array, sequences: RaggedMetadata
    ) -> tuple[HiddenStates, list[Cache]]:
        """As `forward`, on a cache that has an entry for every layer, and one page table, for new sequences."""
        count = len(sequences.kv_lens)
        states = [state_shape(array, count, self.mesh) for array in self.model_spec.state_arrays]
        whole = [*cache, *(jnp.zeros(like.shape, like.dtype) for like in states)]
        table = jnp.stack([jnp.full(count, -1), jnp.arange(count)], 1)
        inputs = self._inputs(token_ids, positions) | self._token_groups(sequences, len(token_ids), cache)
        hidden, whole = self.graph().forward(self._specs(params), params, whole, inputs, sequences, state_table=table)
        return hidden, whole[: len(cache)]

    def _inputs(self, token_ids: Array, positions: Array, horizons: Array | None = None) -> dict[str, Array]:
        """The program's inputs for plain tokens."""
        zeros = {name: jnp.zeros((len(token_ids), *row.shape), row.dtype) for name, row in self.token_inputs.items()}
        return zeros | {IDS: token_ids, POSITIONS: positions, HORIZONS: positions + 1 if horizons is None else horizons}

    def _token_groups(self, sequences: RaggedMetadata, count: int, cache: list[Cache]) -> dict[str, Array]:
        """The token input that attention groups need, if there are several."""
        groups = self.options.attention_groups
        if groups == 1 or not self.model_spec.cache_arrays:
            return {}
        return {TOKEN_GROUPS: token_groups(sequences, count, cache[0].shape[3], groups)}

    def _specs(self, params: Params) -> Any:
        return jax.tree.map(lambda like: like.sharding.spec, {name: self.param_store.shapes[name] for name in params})
