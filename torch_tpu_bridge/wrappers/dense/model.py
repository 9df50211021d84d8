"""The dense route: a model that mixes tokens in its own way, run with its own cache or state in fixed shapes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from ...blame import ModelCodeError
from ...compile_cache.jit import Call, Jitted
from ...compiler.ir import Program, Value
from ...compiler.weight_sharding import dividing, weight_layouts
from ...errors import UnsupportedError, cause_of
from ...parallel.layout import Layout, partition_spec
from ...parallel.mesh import AXIS
from ...tracing.named_weights import NamedWeights
from ...weights.quantization.host import HostQuantized
from ...weights.store import Params
from ..base import CausalModel, CompileOptions, Encodings
from .forward import by_rerunning, cache_argument, with_own_cache
from .page_layout import PageLayout
from .step_program import DenseStepProgram, DenseTracer, StateSpec, StepKey, cover
from .trials import TRIAL, check_causal, takes_chunks

_CHUNKS = 16, 128, 1024


class _TraceSummary(NamedTuple):
    why_it_reruns: str | None
    cache_failure: str | None
    parts: list[StateSpec]
    vocab_size: int
    hidden: tuple[int, Any]
    recurrent: bool
    layouts: dict[str, Layout | None]
    encodings: Encodings
    step_keys: list[StepKey]  # of one token: the first of a sequence, and then those that follow


class DenseModel(CausalModel):
    """Each of `slots` sequences has its own copy of the state of fixed size. What grows is kept in pages.

    If the compile cache knows the model, it is traced only when a program is found to be missing.
    """

    route = "dense"

    def __init__(self, module: Any, options: CompileOptions, max_model_len: int, slots: int) -> None:
        self.module, self.slots, self._length = module, slots, max(max_model_len, 8)
        super().__init__(NamedWeights(module, module.all_tied_weights_keys), options, self._length)
        self._tracer_for = cache(partial(DenseTracer, module, self.weights, mesh=self.mesh))
        self._traced: dict[StepKey, DenseStepProgram] = {}
        found = self._recall(self._summarize)
        self.why_it_reruns = found.why_it_reruns
        self.cache_failure = found.cache_failure
        self.parts, self.vocab_size, self.hidden, self._recurrent = found[2:6]
        self.first, self._by_tokens = found.step_keys[0], {1: found.step_keys[1:]}
        self.compiler = self.compiler.within(found.step_keys)
        self._place(found.layouts, found.encodings)

    @property
    def _tracer(self) -> DenseTracer:
        return self._tracer_for(by_rerunning if self.why_it_reruns else with_own_cache)

    def _summarize(self) -> _TraceSummary:
        try:
            singles = self._singles()
        except UnsupportedError as error:
            self.why_it_reruns = cause_of(error)
            self.cache_failure = cause_of(error) if isinstance(error, ModelCodeError) else None
            try:
                singles = self._singles()
            except UnsupportedError as other:
                raise error if cache_argument(self.module) else other from None
        parts, decode = self._tracer.parts, singles[1]
        used = {name for each in singles for name in each.weights_read()}
        layouts = weight_layouts(decode.program, decode.weights.values(), self.mesh.size)
        return _TraceSummary(
            self.why_it_reruns,
            self.cache_failure,
            parts,
            decode.program.outputs[0].shape[-1],
            (decode.hidden.shape[-1], decode.hidden.dtype),
            any(parts[index].axis is None for each in singles for index in each.remembers()),
            {name: layouts[value] for name, value in decode.weights.items() if name in used},
            self._encodings(decode.program, {value: name for name, value in decode.weights.items()}),
            self._keys_of(singles),
        )

    def _singles(self) -> list[DenseStepProgram]:
        if not self.why_it_reruns and not cache_argument(self.module):
            raise UnsupportedError("It takes no cache")
        singles = [DenseStepProgram(self._tracer, 1, range(1)), *cover(self._tracer, 1, self._length - 1)]
        if not singles[1].remembers():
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
            self._check_recalled(self._keys_of([step_program]) == [step_key])
        return self._traced[step_key]

    def step_keys(self, most_tokens: int) -> list[StepKey]:
        """Every program for at most so many tokens, the smallest first."""
        found = [self.first, *self._by_tokens[1]]
        for tokens in _CHUNKS:
            if tokens <= most_tokens and tokens not in self._by_tokens:
                entry = self.findings("chunks", tokens)
                self._by_tokens[tokens] = entry.remember(partial(self._chunks, tokens, found[-1]))
            if tokens > most_tokens or not self._by_tokens[tokens]:
                break
            found += self._by_tokens[tokens]
        return found

    def step_key(self, num_computed: int, wanted: int) -> StepKey:
        """The program that takes the most of `wanted` tokens. None pads: a recurrence would take the padding in."""
        return next(each for each in reversed(self.step_keys(wanted)) if num_computed in each.computed_lens)

    def _chunks(self, tokens: int, smaller: StepKey) -> list[StepKey]:
        """A model may loop over a chunk's tokens in Python, or take any call with several to begin a sequence."""
        decode, size = self.traced(self._by_tokens[1][0]), len(self.traced(smaller).program.nodes)
        with suppress(UnsupportedError):  # single tokens still serve
            if smaller.tokens > 1 and len(self._tracer.trace(2 * smaller.tokens, 3).nodes) > 1.5 * size:
                return []
            chunks = cover(self._tracer, tokens, self._length - tokens)
            for chunk in chunks if not decode.head.nodes else ():
                chunk.keep_head()
            return self._keys_of(
                [
                    chunk
                    for chunk in chunks
                    if chunk.has_head_of(decode)
                    and chunk.weights_read() <= self.param_store.placements.keys()
                    and chunk.remembers() >= decode.remembers()
                ]
            )
        return []

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor | HostQuantized]]) -> Params:
        params = super().load_weights(weights)
        run = partial(self._trial, params=params)
        if not self._recurrent:
            check_causal(self.module, run, self.vocab_size)
        if self._unproven and not takes_chunks(self.module, run, self.vocab_size):
            self._by_tokens[_CHUNKS[0]] = []
        return params

    def loading_calls(self) -> list[Call]:
        cuts = [0, 1] if self._unproven else [] if self._recurrent else [0]
        return [Call(self._trial_program, (cut, self.param_store.shapes, np.zeros(TRIAL, np.int32))) for cut in cuts]

    @property
    def _unproven(self) -> bool:
        """Transformers' own classes are known to take chunks rightly, or to show in a trace that they do not."""
        return not self._known and not self.why_it_reruns

    def _trial(self, cut: int, ids: np.ndarray, params: Params) -> np.ndarray:
        return np.asarray(self._trial_program(cut, params, ids))

    @cached_property
    def _trial_program(self) -> Jitted:
        return self.compiler.jit(self._in_two_calls, static=1)

    def _in_two_calls(self, cut: int, params: Params, ids: Array) -> Array:
        """The logits of the tokens from `cut` on, after a call with those before."""
        horizons, state = np.full(len(ids), len(ids), np.int32), list[Array]()
        for start, stop in pairwise(sorted({0, cut, len(ids)})):
            with jax.core.eval_context():
                piece = DenseStepProgram(self._tracer, stop - start, range(start, start + 1), [start])
            piece.keep_head()
            logits, state = piece.run(params, start, ids[start:stop], horizons[start:stop], state, start)
        return logits

    def token_program(self) -> tuple[Program, Mapping[Value, str]]:
        decode = self.traced(self._by_tokens[1][0])
        return decode.program.between([], decode.program.outputs[:1]), {v: name for name, v in decode.weights.items()}

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        def shape_of(part: StateSpec) -> jax.ShapeDtypeStruct:
            if part.axis is None:
                layout = dividing(part.shape, self.mesh.size, range(len(part.shape) - 1))
                shape, spec = (self.slots, *part.shape), partition_spec(layout and layout.on(layout.axis + 1))
            else:
                form = PageLayout.of(part.shape, self.mesh.size)
                shape, spec = (
                    (pages, page_size, form.width),
                    PartitionSpec(None, None, AXIS if form.shares > 1 else None),
                )
            return jax.ShapeDtypeStruct(shape, part.dtype, sharding=NamedSharding(self.mesh, spec))

        return [shape_of(part) for part in self.parts]

    def compute_logits(self, params: Params, hidden: Array) -> Array:
        return jax.vmap(partial(self.traced(self._by_tokens[1][0]).logits, params))(hidden)[:, 0]

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        return "it has a recurrent state" if self._recurrent else super().why_prefixes_differ(max_model_len)
