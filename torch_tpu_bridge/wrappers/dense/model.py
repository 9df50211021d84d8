"""The dense route: a model that mixes tokens in its own way, run with its own cache or state in fixed shapes."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from ...blame import ModelCodeError
from ...compile_cache.jit import Call
from ...compiler.graph import HiddenStates, RowSpec, WeightSpec, weight_specs
from ...compiler.ir import Program
from ...compiler.passes import TRACE, check_pass_name
from ...compiler.passes.fit_shapes import fit_dynamic_shapes
from ...compiler.passes.head import mark_head
from ...compiler.passes.options import PassOptions
from ...compiler.passes.quantize import quantize_weights
from ...compiler.weight_sharding import dividing, weight_layouts
from ...errors import UnsupportedError, cause_of
from ...kernels.arrays import ceil_div, pad_axis, round_up
from ...parallel.layout import partition_spec
from ...parallel.mesh import AXIS
from ...tracing.named_weights import NamedWeights
from ...weights.conversion import Named
from ...weights.store import Params
from ..base import CausalModel
from ..options import CompileOptions
from ..placing import place_weights
from ..trace_cache import TraceCache
from .cache_groups import DenseKVGroup, RecurrentStateGroup
from .forward import by_rerunning, cache_argument, with_own_cache
from .page_layout import PageLayout
from .step_program import DenseStateSpec, DenseStepProgram, DenseTracer, StateFormError, StepKey, cover
from .trials import TRIAL, check_causal, takes_chunks

_CHUNKS = 16, 128, 1024


class _TraceSummary(NamedTuple):
    """What tracing found, which the compile cache keeps."""

    why_it_reruns: str | None
    cache_failure: str | None
    period: int
    state_specs: list[DenseStateSpec]
    vocab_size: int
    hidden: RowSpec
    recurrent: bool
    weights: dict[str, WeightSpec]
    step_keys: list[StepKey]  # of one period: the first of a sequence, and then those that follow


class DenseModel(CausalModel):
    """A model that is run one sequence at a time, under `vmap`, with the state that its own code keeps.

    Each of `slots` sequences has a copy of the state of fixed size. What grows is kept in pages.

    Attributes:
        period: How many tokens the state advances by at a time. It is above 1 for a model that pools tokens, whose
            state has a steady form only at multiples of that. The last two state tensors then hold the token ids and
            horizons of the unfinished period, which each step pads and computes again.
    """

    route = "dense"
    period = 1

    def __init__(self, module: Any, options: CompileOptions, max_model_len: int, slots: int) -> None:
        super().__init__(NamedWeights(module, module.all_tied_weights_keys), options)
        self.module = module
        self.slots = slots
        self._length = max(max_model_len, 8)
        self._tracer_for = cache(partial(DenseTracer, module, self.weights, mesh=self.mesh))
        self._traced: dict[StepKey, DenseStepProgram] = {}

        # Trace and compile, unless the compile cache has the result's summary.
        settings = self.route, self._length, options.quantization, self.formats.saved
        self.trace_cache = TraceCache(options.compiler, self.weights, settings, options.reuse_trace)
        summary = self.trace_cache.recall(self._summarize)
        self.why_it_reruns = summary.why_it_reruns
        self.cache_failure = summary.cache_failure
        self.period = summary.period
        unfinished = [DenseStateSpec((self.period,), np.dtype("int32"))] * 2 if self.period > 1 else []
        self.state_specs = [*summary.state_specs, *unfinished]
        self.vocab_size = summary.vocab_size
        self.hidden = HiddenStates(summary.hidden, {})
        self._recurrent = summary.recurrent
        self.first = summary.step_keys[0]
        self._decodes = summary.step_keys[1:]
        self._by_tokens: dict[int, list[StepKey]] = {}
        self.compiler = self.trace_cache.compiler.within(summary.step_keys)
        self._trial_program = self.compiler.jit(self._in_two_calls, static=1)

        # Place the weights and the state. `load_weights` is the last stage.
        self.param_store = place_weights(summary.weights, (), self.weights, options)
        specs = dict(enumerate(self.state_specs))
        paged = {at: PageLayout.of(spec.shape, self.mesh.size) for at, spec in specs.items() if spec.axis is not None}
        self.kv_group = DenseKVGroup(paged)
        self.cache_groups = [self.kv_group]
        if len(paged) < len(specs):
            self.cache_groups.append(RecurrentStateGroup(tuple(at for at in specs if at not in paged)))

    @property
    def _tracer(self) -> DenseTracer:
        return self._tracer_for(by_rerunning if self.why_it_reruns else with_own_cache, self.period)

    def _summarize(self) -> _TraceSummary:
        try:
            singles = self._singles_with_cache()
        except UnsupportedError as error:
            self.period = 1
            self.why_it_reruns = cause_of(error)
            self.cache_failure = cause_of(error) if isinstance(error, ModelCodeError) else None
            try:
                singles = self._singles()
            except UnsupportedError as other:
                raise error if cache_argument(self.module) else other from None
        specs = self._tracer.state_specs
        decode = singles[1]
        used = {name for each in singles for name in each.weights_read()}
        layouts = weight_layouts(decode.program, self.mesh.size)
        quantize = self.formats.encoding if self.options.quantization.weights else None
        weights = weight_specs(quantize_weights(decode.program, PassOptions(quantize=quantize)))
        return _TraceSummary(
            self.why_it_reruns,
            self.cache_failure,
            self.period,
            specs,
            decode.program.outputs[0].shape[-1],
            RowSpec(decode.hidden.shape[-1:], decode.hidden.dtype),
            any(specs[index].axis is None for each in singles for index in each.state_read()),
            {name: spec._replace(layout=layouts[name]) for name, spec in weights.items() if name in used},
            self._keys_of(singles),
        )

    def _singles_with_cache(self) -> list[DenseStepProgram]:
        """The programs for one period of a model that is given its cache.

        By single tokens, or else by the period that the state suggests. The traces confirm either.
        """
        try:
            return self._singles()
        except StateFormError:
            self.period = self._tracer.likely_period()
            if self.period == 1:
                raise
        return self._singles()

    def _singles(self) -> list[DenseStepProgram]:
        """The programs for one period: the first of a sequence, and then those that follow."""
        if not self.why_it_reruns and not cache_argument(self.module):
            raise UnsupportedError("It takes no cache")
        first = DenseStepProgram(self._tracer, self.period, range(1))
        singles = [first, *cover(self._tracer, self.period, self._length - 1)]
        if not singles[1].state_read():
            raise UnsupportedError("It does not read the cache that it is given")
        if not all(each.has_head_of(singles[1]) for each in singles):
            for each in singles:
                each.keep_head()
        return singles

    def _keys_of(self, step_programs: list[DenseStepProgram]) -> list[StepKey]:
        named = {each.step_key(): each for each in step_programs}
        self._traced |= named
        return list(named)

    def traced(self, step_key: StepKey) -> DenseStepProgram:
        if step_key not in self._traced:
            with jax.core.eval_context():  # a step that is being traced may be the first to ask
                step_program = DenseStepProgram(self._tracer, *step_key[:3])
            if step_key.keeps_head:
                step_program.keep_head()
            self.trace_cache.confirm(self._keys_of([step_program]) == [step_key])
        return self._traced[step_key]

    def step_keys(self, most_tokens: int) -> list[StepKey]:
        """Every program for at most so many tokens, or for one period, the smallest first."""
        found = [self.first, *self._decodes]
        for tokens in _CHUNKS if self.period == 1 else ():
            if tokens <= most_tokens and tokens not in self._by_tokens:
                entry = self.trace_cache.entry("chunks", tokens)
                self._by_tokens[tokens] = entry.remember(partial(self._chunks, tokens, found[-1]))
            if tokens > most_tokens or not self._by_tokens[tokens]:
                break
            found += self._by_tokens[tokens]
        return found

    def step_key(self, num_computed: int, wanted: int) -> StepKey:
        """The program that takes the most of `wanted` tokens. A recurrence would take any padding into its state."""
        start = num_computed - num_computed % self.period
        return next(each for each in reversed(self.step_keys(wanted)) if start in each.computed_lens)

    def _chunks(self, tokens: int, smaller: StepKey) -> list[StepKey]:
        """The programs for chunks of so many tokens, if the model can take them.

        It may loop over a chunk's tokens in Python, or take any call with several to begin a sequence.
        """
        decode = self.traced(self._decodes[0])
        size = len(self.traced(smaller).program.nodes)
        with suppress(UnsupportedError):  # single tokens still serve
            if smaller.tokens > 1 and len(self._tracer.trace(2 * smaller.tokens, 3).nodes) > 1.5 * size:
                return []
            chunks = cover(self._tracer, tokens, self._length - tokens)
            for chunk in chunks if not decode.head.nodes else ():
                chunk.keep_head()
            return self._keys_of(list(filter(partial(self._can_replace, decode), chunks)))
        return []

    def _can_replace(self, decode: DenseStepProgram, chunk: DenseStepProgram) -> bool:
        """Whether a chunk's program has the decode step's head and weights, and reads all the state that it does."""
        has_weights = chunk.weights_read() <= self.param_store.placements.keys()
        return chunk.has_head_of(decode) and has_weights and chunk.state_read() >= decode.state_read()

    def load_weights(self, weights: Iterable[Named]) -> Params:
        params = super().load_weights(weights)
        run = partial(self._trial, params=params)
        if self._needs_causality:
            check_causal(self.module, run, self.vocab_size)
        if self._unproven and not takes_chunks(self.module, run, self.vocab_size):
            if self.period > 1:
                name = type(self.module).__name__
                raise UnsupportedError(f"{name} gives other logits for several tokens after cached ones than without.")
            self._by_tokens[_CHUNKS[0]] = []
        return params

    def loading_calls(self) -> list[Call]:
        cuts = [0, 1] if self._unproven else [0] if self._needs_causality else []
        return [Call(self._trial_program, (cut, self.param_store.shapes, np.zeros(TRIAL, np.int32))) for cut in cuts]

    @property
    def _needs_causality(self) -> bool:
        """Whether causality needs a trial. With a period, the padding must not reach the tokens before it."""
        return self.period > 1 or not self._recurrent

    @property
    def _unproven(self) -> bool:
        """Whether chunks need a trial. Transformers' own classes either take them rightly, or fail in a trace."""
        return not self.trace_cache.enabled and not self.why_it_reruns

    def _trial(self, cut: int, ids: np.ndarray, params: Params) -> np.ndarray:
        return np.asarray(self._trial_program(cut, params, ids))

    def _in_two_calls(self, cut: int, params: Params, ids: Array) -> Array:
        """The logits of the tokens from `cut` on, after a call with those before.

        With a period, the first and last ids are repeated to fill whole ones, and any cut is after the first id.
        """
        before = self.period - 1
        end = before + len(ids)
        ids = jnp.pad(ids, (before, -end % self.period), "edge")
        horizons = np.full(len(ids), len(ids), np.int32)
        state: list[Array] = []
        boundary = (before + cut) // self.period * self.period
        for start, stop in pairwise(sorted({0, boundary, len(ids)})):
            with jax.core.eval_context():
                piece = DenseStepProgram(self._tracer, stop - start, range(start, start + 1), [start])
            piece.keep_head()
            logits, state = piece.run(params, start, ids[start:stop], horizons[start:stop], state, start)
        return logits[before + cut - boundary : end - boundary]

    def ir(self, after: str | None = None) -> Program:
        """The program of a decode step."""
        check_pass_name(after, [TRACE, mark_head.__name__, fit_dynamic_shapes.__name__])
        key = self._decodes[0]
        if after in (None, fit_dynamic_shapes.__name__):
            return self.traced(key).program
        program = self._tracer.trace(key.tokens, key.samples[0]).copy()
        return program if after == TRACE else mark_head(program)

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        def shape_of(array: int, state: DenseStateSpec) -> jax.ShapeDtypeStruct:
            if state.axis is None:
                layout = dividing(state.shape, self.mesh.size, range(len(state.shape) - 1))
                shape = (self.slots, *state.shape)
                spec = partition_spec(layout and layout.on(layout.axis + 1))
            else:
                page = self.kv_group.layouts[array]
                shape = (pages, ceil_div(page_size, state.stride), page.width)
                spec = PartitionSpec(None, None, AXIS if page.shares > 1 else None)
            return jax.ShapeDtypeStruct(shape, state.dtype, sharding=NamedSharding(self.mesh, spec))

        return [shape_of(array, state) for array, state in enumerate(self.state_specs)]

    def compute_logits(self, params: Params, hidden: HiddenStates) -> Array:
        rows, width = hidden.last.shape
        periods = pad_axis(hidden.last, 0, round_up(rows, self.period)).reshape(-1, self.period, width)
        logits = jax.vmap(partial(self.traced(self._decodes[0]).logits, params))(periods)
        return jax.lax.collapse(logits, 0, 2)[:rows]

    def route_reasons(self) -> tuple[str, ...]:
        by_periods = f"Its state advances {self.period} tokens at a time, so each step computes that many."
        return (*super().route_reasons(), by_periods) if self.period > 1 else super().route_reasons()

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        if self.period > 1:
            return f"its state advances {self.period} tokens at a time"
        return "it has a recurrent state" if self._recurrent else super().why_prefixes_differ(max_model_len)
