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
from .advance import Advance, Part, Tracer, cover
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
        self._remembered = self.decode.remembers()
        read = {index for each in self.advances(1) for index in each.remembers()}
        self._recurrent = any(self.parts[index].axis is None for index in read)

        values, used = self.decode.weights, {name for each in self.advances(1) for name in each.weights_read()}
        layouts = weight_layouts(self.decode.program, values.values(), mesh.size)
        self.placements = {
            name: Placement(v.shape, v.dtype, layouts[v], mesh) for name, v in values.items() if name in used
        }

    def _start(self, carry: Carry) -> None:
        if carry is with_own_cache and not cache_argument(self.module):
            raise UnsupportedError("It takes no cache")
        self._tracer = Tracer(self.module, self.weights, carry, self.mesh)
        self.first, decodes = Advance(self._tracer, 1, range(1)), cover(self._tracer, 1, self._length - 1)
        self.decode, self._by_tokens = decodes[0], {1: decodes}
        if not self.decode.remembers():
            raise UnsupportedError("It does not read the cache that it is given")
        if not all(each.has_head_of(self.decode) for each in (self.first, *decodes)):
            for each in self.first, *decodes:
                each.keep_head()

    def advances(self, most_tokens: int) -> list[Advance]:
        """Every program for at most so many tokens, the smallest first."""
        found = [self.first, *self._by_tokens[1]]
        for tokens in _CHUNKS:
            if tokens <= most_tokens and tokens not in self._by_tokens:
                self._by_tokens[tokens] = self._chunks(tokens, found[-1])
            if tokens > most_tokens or not self._by_tokens[tokens]:
                break
            found += self._by_tokens[tokens]
        return found

    def advance(self, past: int, wanted: int) -> Advance:
        """The program that takes the most of `wanted` tokens. None pads: a recurrence would take the padding in."""
        return next(each for each in reversed(self.advances(wanted)) if past in each.pasts)

    def _chunks(self, tokens: int, smaller: Advance) -> list[Advance]:
        """A model may loop over a chunk's tokens in Python, or take any call with several to begin a sequence."""
        with suppress(Exception):  # single tokens still serve
            if smaller.tokens > 1 and len(self._tracer.trace(2 * smaller.tokens, 3).nodes) > 1.5 * len(
                smaller.program.nodes
            ):
                return []
            chunks = cover(self._tracer, tokens, self._length - tokens)
            for chunk in chunks if not self.decode.head.nodes else ():
                chunk.keep_head()
            return [
                chunk
                for chunk in chunks
                if chunk.has_head_of(self.decode)
                and chunk.weights_read() <= self.placements.keys()
                and chunk.remembers() >= self._remembered
            ]
        return []

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Params:
        params = super().load_weights(weights)
        if not self._recurrent:
            self._check_causal(params)
        return params

    def _check_causal(self, params: Params) -> None:
        """A prompt is taken in pieces, which is right only if a token's result owes nothing to the tokens after it."""
        pair = Advance(self._tracer, 2, range(1))
        run = jax.jit(lambda params, ids: pair.run(params, 0, ids, np.full(2, 2, np.int32), [], 0)[0])
        ids = np.array([[1, 2], [1, 3]], np.int32) * (self.vocab_size // 5)
        one, other = (np.asarray(run(params, each), np.float32) for each in ids)
        first, second = np.abs(one - other).max(1)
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
