"""The dense route: a model that mixes tokens in its own way, run with its own cache or state in fixed shapes."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import Mesh, NamedSharding

from ..errors import UnsupportedError, cause_of
from ..sharding.automatic import dividing, weight_layouts
from ..sharding.layout import partition_spec
from ..sharding.placement import Placement
from .advance import Advance, Part, Tracer
from .base import CausalModel
from .carry import Carry, by_rerunning, cache_argument, with_own_cache
from .weights import Params, Weights

_CHUNKS = 16, 128, 1024


class DenseModel(CausalModel):
    """Each of `slots` sequences has its own copy of the state of fixed size. What grows is kept in pages."""

    route = "dense"

    def __init__(self, module: Any, mesh: Mesh, max_model_len: int, slots: int) -> None:
        self.module, self.mesh, self.slots, self._length = module, mesh, slots, max(max_model_len, 8)
        self.weights = Weights(module, module.all_tied_weights_keys)
        try:
            self._start(with_own_cache)
        except Exception as error:  # its cached path may raise anything
            self.why_it_reruns = cause_of(error)
            try:
                self._start(by_rerunning)
            except Exception as other:
                raise error if cache_argument(module) else other from None
            name = type(module).__name__
            warnings.warn(f"{name} reruns the whole sequence for each token. {self.why_it_reruns}.", stacklevel=2)
        self.parts, self.vocab_size = self._tracer.parts, self.decode.program.outputs[0].shape[-1]
        self._recurrent = any(self.parts[index].axis is None for index in self.decode.remembers())
        self._chunks: dict[int, Advance | None] = {}

        values, used = self.decode.weights, self.first.weights_read() | self.decode.weights_read()
        layouts = weight_layouts(self.decode.program, values.values(), mesh.size)
        self.placements = {
            name: Placement(v.shape, v.dtype, layouts[v], mesh) for name, v in values.items() if name in used
        }

    def _start(self, carry: Carry) -> None:
        if carry is with_own_cache and not cache_argument(self.module):
            raise UnsupportedError("It takes no cache")
        self._tracer = Tracer(self.module, self.weights, carry, self.mesh)
        self.first, self.decode = Advance(self._tracer, 1, range(1)), Advance(self._tracer, 1, range(1, self._length))
        if not self.decode.remembers():
            raise UnsupportedError("It does not read the cache that it is given")
        if not self.first.has_head_of(self.decode):
            self.first.keep_head()
            self.decode.keep_head()

    def advance(self, past: int, wanted: int) -> Advance:
        """The program that takes the most of `wanted` tokens. None pads: a recurrence would take the padding in."""
        best = self.decode if past else self.first
        for tokens in _CHUNKS if past else ():
            if tokens <= wanted and tokens not in self._chunks:
                self._chunks[tokens] = self._chunk(tokens, best)
            if tokens > wanted or not (chunk := self._chunks[tokens]):
                break
            best = chunk
        return best

    def _chunk(self, tokens: int, smaller: Advance) -> Advance | None:
        """A model may loop over a chunk's tokens in Python, or take any call with several to begin a sequence."""
        with suppress(Exception):  # single tokens still serve
            size = len(smaller.program.nodes)
            if smaller.tokens > 1 and len(self._tracer.trace(2 * smaller.tokens, 3).nodes) > 1.5 * size:
                return None
            chunk = Advance(self._tracer, tokens, range(1, self._length - tokens + 1))
            if not self.decode.head.nodes:
                chunk.keep_head()
            alike = chunk.has_head_of(self.decode) and chunk.weights_read() <= self.placements.keys()
            return chunk if alike and chunk.remembers() >= self.decode.remembers() else None
        return None

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Params:
        params = super().load_weights(weights)
        if not self._recurrent:
            self._check_causal(params)
        return params

    def _check_causal(self, params: Params) -> None:
        """A prompt is taken in pieces, which is right only if a token's result owes nothing to the tokens after it."""
        pair = Advance(self._tracer, 2, range(1))
        run = jax.jit(lambda params, ids: pair.run(params, ids, np.full(2, 2, np.int32), [], np.int32(0), 0)[0])
        ids = np.array([[1, 2], [1, 3]], np.int32) * (self.vocab_size // 5)
        first, second = np.abs(np.subtract(*(np.float32(run(params, each)) for each in ids))).max(1)
        if first > second * (1e-4 if pair.hidden.dtype == np.float32 else 5e-2):
            hint = (
                " Its config does not set is_decoder." if getattr(self.module.config, "is_decoder", 1) is False else ""
            )
            raise UnsupportedError(
                f"{type(self.module).__name__} is not causal: its tokens attend to later ones.{hint}"
            )

    def cache_shapes(self, pages: int, page_size: int) -> list[jax.ShapeDtypeStruct]:
        def shape_of(part: Part) -> jax.ShapeDtypeStruct:
            leading = (self.slots,) if part.axis is None else (pages, page_size)
            layout = dividing(part.shape, self.mesh.size, range(len(part.shape) - 1))
            spec = partition_spec(layout and layout.on(layout.axis + len(leading)))
            return jax.ShapeDtypeStruct((*leading, *part.shape), part.dtype, sharding=NamedSharding(self.mesh, spec))

        return [shape_of(part) for part in self.parts]

    def compute_logits(self, params: Params, hidden: Array) -> Array:
        return jax.vmap(partial(self.decode.logits, params))(hidden)[:, 0]

    def why_prefixes_differ(self, max_model_len: int) -> str | None:
        return "it has a recurrent state" if self._recurrent else super().why_prefixes_differ(max_model_len)
