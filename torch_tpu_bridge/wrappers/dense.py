"""The dense route: a model that mixes tokens in its own way, run with its own cache or state in fixed shapes."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import NamedSharding

from ..caching.programs import Call
from ..errors import UnsupportedError, cause_of
from ..graph.program import Program, Value
from ..sharding.automatic import dividing, weight_layouts
from ..sharding.layout import Layout, partition_spec
from ..sharding.shelf import Params
from .advance import Advance, Part, Stride, Tracer, cover
from .base import CausalModel, Target
from .carry import by_rerunning, cache_argument, with_own_cache
from .weights import Weights

_CHUNKS = 16, 128, 1024


class _Survey(NamedTuple):
    why_it_reruns: str | None
    parts: list[Part]
    vocab_size: int
    hidden: tuple[int, Any]
    recurrent: bool
    layouts: dict[str, Layout | None]
    strides: list[Stride]  # of one token: the first of a sequence, and then those that follow


class DenseModel(CausalModel):
    """Each of `slots` sequences has its own copy of the state of fixed size. What grows is kept in pages.

    If the compile cache knows the model, it is traced only when a program is found to be missing.
    """

    route = "dense"

    def __init__(self, module: Any, target: Target, max_model_len: int, slots: int) -> None:
        self.module, self.slots, self._length = module, slots, max(max_model_len, 8)
        super().__init__(Weights(module, module.all_tied_weights_keys), target, self._length)
        self._tracer_for = cache(partial(Tracer, module, self.weights, mesh=self.mesh))
        self._traced: dict[Stride, Advance] = {}
        found = self._recall(self._survey)
        self.why_it_reruns, self.parts, self.vocab_size, self.hidden, self._recurrent = found[:5]
        self.first, self._by_tokens = found.strides[0], {1: found.strides[1:]}
        self.compiler = self.compiler.within(found.strides)
        self._place(found.layouts)
        if self.why_it_reruns:
            name = type(module).__name__
            warnings.warn(f"{name} reruns the whole sequence for each token. {self.why_it_reruns}.", stacklevel=2)

    @property
    def _tracer(self) -> Tracer:
        return self._tracer_for(by_rerunning if self.why_it_reruns else with_own_cache)

    def _survey(self) -> _Survey:
        try:
            singles = self._singles()
        except Exception as error:  # its cached path may raise anything
            self.why_it_reruns = cause_of(error)
            try:
                singles = self._singles()
            except Exception as other:
                raise error if cache_argument(self.module) else other from None
        parts, decode = self._tracer.parts, singles[1]
        used = {name for each in singles for name in each.weights_read()}
        layouts = weight_layouts(decode.program, decode.weights.values(), self.mesh.size)
        return _Survey(
            self.why_it_reruns,
            parts,
            decode.program.outputs[0].shape[-1],
            (decode.hidden.shape[-1], decode.hidden.dtype),
            any(parts[index].axis is None for each in singles for index in each.remembers()),
            {name: layouts[value] for name, value in decode.weights.items() if name in used},
            self._strides_of(singles),
        )

    def _singles(self) -> list[Advance]:
        if not self.why_it_reruns and not cache_argument(self.module):
            raise UnsupportedError("It takes no cache")
        singles = [Advance(self._tracer, 1, range(1)), *cover(self._tracer, 1, self._length - 1)]
        if not singles[1].remembers():
            raise UnsupportedError("It does not read the cache that it is given")
        if not all(each.has_head_of(singles[1]) for each in singles):
            for each in singles:
                each.keep_head()
        return singles

    def _strides_of(self, advances: list[Advance]) -> list[Stride]:
        named = {each.stride(): each for each in advances}
        self._traced |= named
        return list(named)

    def traced(self, stride: Stride) -> Advance:
        if stride not in self._traced:
            with jax.core.eval_context():  # a step that is being traced may be the first to ask
                advance = Advance(self._tracer, *stride[:3])
            if stride.keeps_head:
                advance.keep_head()
            self._check_recalled(self._strides_of([advance]) == [stride])
        return self._traced[stride]

    def strides(self, most_tokens: int) -> list[Stride]:
        """Every program for at most so many tokens, the smallest first."""
        found = [self.first, *self._by_tokens[1]]
        for tokens in _CHUNKS:
            if tokens <= most_tokens and tokens not in self._by_tokens:
                entry = self.compiler.store.within("chunks", tokens)
                self._by_tokens[tokens] = entry.remember(partial(self._chunks, tokens, found[-1]))
            if tokens > most_tokens or not self._by_tokens[tokens]:
                break
            found += self._by_tokens[tokens]
        return found

    def stride(self, past: int, wanted: int) -> Stride:
        """The program that takes the most of `wanted` tokens. None pads: a recurrence would take the padding in."""
        return next(each for each in reversed(self.strides(wanted)) if past in each.pasts)

    def _chunks(self, tokens: int, smaller: Stride) -> list[Stride]:
        """A model may loop over a chunk's tokens in Python, or take any call with several to begin a sequence."""
        decode, size = self.traced(self._by_tokens[1][0]), len(self.traced(smaller).program.nodes)
        with suppress(Exception):  # single tokens still serve
            if smaller.tokens > 1 and len(self._tracer.trace(2 * smaller.tokens, 3).nodes) > 1.5 * size:
                return []
            chunks = cover(self._tracer, tokens, self._length - tokens)
            for chunk in chunks if not decode.head.nodes else ():
                chunk.keep_head()
            return self._strides_of(
                [
                    chunk
                    for chunk in chunks
                    if chunk.has_head_of(decode)
                    and chunk.weights_read() <= self.shelf.placements.keys()
                    and chunk.remembers() >= decode.remembers()
                ]
            )
        return []

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Params:
        params = super().load_weights(weights)
        if not self._recurrent:
            self._check_causal(params)
        return params

    def loading_calls(self) -> list[Call]:
        return (
            [] if self._recurrent else [Call(self.compiler.jit(self._pair), (self.shelf.shapes, np.zeros(2, np.int32)))]
        )

    def _pair(self, params: Params, ids: Array) -> Array:
        with jax.core.eval_context():
            pair = Advance(self._tracer, 2, range(1))
        return pair.run(params, 0, ids, np.full(2, 2, np.int32), [], 0)[0]

    def _check_causal(self, params: Params) -> None:
        """A prompt is taken in pieces, which is right only if a token's result owes nothing to the tokens after it."""
        run, ids = self.compiler.jit(self._pair), np.array([[1, 2], [1, 3]], np.int32) * (self.vocab_size // 5)
        one, other = (np.asarray(run(params, each)) for each in ids)
        first, second = np.abs(one.astype(np.float32) - other.astype(np.float32)).max(1)
        if first > second * (1e-4 if one.dtype == np.float32 else 5e-2):
            hint = (
                " Its config does not set is_decoder." if getattr(self.module.config, "is_decoder", 1) is False else ""
            )
            raise UnsupportedError(
                f"{type(self.module).__name__} is not causal: its tokens attend to later ones.{hint}"
            )

    def token_program(self) -> tuple[Program, Mapping[Value, str]]:
        decode = self.traced(self._by_tokens[1][0])
        return decode.program.between([], decode.program.outputs[:1]), {v: name for name, v in decode.weights.items()}

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        def shape_of(part: Part) -> jax.ShapeDtypeStruct:
            leading = (self.slots,) if part.axis is None else (pages, page_size)
            layout = dividing(part.shape, self.mesh.size, range(len(part.shape) - 1))
            spec = partition_spec(layout and layout.on(layout.axis + len(leading)))
            return jax.ShapeDtypeStruct((*leading, *part.shape), part.dtype, sharding=NamedSharding(self.mesh, spec))

        return [shape_of(part) for part in self.parts]

    def compute_logits(self, params: Params, hidden: Array) -> Array:
        return jax.vmap(partial(self.traced(self._by_tokens[1][0]).logits, params))(hidden)[:, 0]

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        return "it has a recurrent state" if self._recurrent else super().why_prefixes_differ(max_model_len)
