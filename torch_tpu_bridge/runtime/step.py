"""The model as jitted functions. Weights are arguments, and the cache is donated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from ..compile_cache.jit import Call
from ..kernels.arrays import pad_axis
from ..weights.store import Params
from ..wrappers.base import CausalModel
from ..wrappers.multimodal import VisionLanguageModel
from ..wrappers.paged import PagedModel
from .batch import Batch, BatchLimits, Chunk
from .images import ImageInputs
from .sampler import Sampler
from .sampling import Logprobs

_LEAST_ROWS = 16


class StepOutput(NamedTuple):
    """`logits` has a row for each slot, and then zeros."""

    logits: Float[Array, "rows vocab"]
    hidden: Float[Array, "tokens hidden"]


# From a batch, to those of the model's extras that are not zero for it.
type Feed = Callable[[Batch], Mapping[str, Any]]


class Step(ABC):
    # Whether the KV cache stores NaN as a number. Later chunks then show no sign of it, so each one must be checked.
    loses_nan = False

    def __init__(self, model: CausalModel, limits: BatchLimits) -> None:
        self.model, self.limits, self.restart = model, limits, model.restart_length()
        self.rows, self.compiler = (
            max(limits.max_num_seqs * (1 + limits.drafts), _LEAST_ROWS),
            model.compiler.within(limits),
        )
        self.sampler = Sampler(model.options.compiler, self.rows, model.vocab_size, limits.least_tokens)
        self.logits, self.take = self.compiler.jit(_logits, model, self.rows), model.options.compiler.jit(_take)
        self.pictures = ImageInputs(model) if isinstance(model, VisionLanguageModel) else None
        self.feeds: list[Feed] = [self.pictures.feed] if self.pictures else []
        self._no_tokens = np.zeros(self.rows, np.int32)
        self._cache_shardings = [array.sharding for array in model.cache_shapes(1, limits.page_size)]

    @abstractmethod
    def run(
        self, params: Params, cache: list[Array], batch: Batch, newest: Int32[Array, " rows"] | None = None
    ) -> tuple[StepOutput, list[Array]]:
        """Return the output and the new cache. The old one is consumed. `newest` is what the last step chose."""

    @abstractmethod
    def call_for(self, tokens: int, pages: int) -> Call:
        """The program that `run` would use for `tokens`. It needs no weights, and no real devices."""

    @abstractmethod
    def _own_calls(self, pages: int) -> list[Call]: ...

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        function, args = self.call_for(tokens, pages)
        return function.lower(*args)

    def calls(self, pages: int, top: int = 0) -> list[Call]:
        """Every program that a request could need, the slowest to compile first."""
        return [*self._own_calls(pages), *self.sampler.calls(top), self._head_call(self.rows)]

    def _hidden(self, tokens: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tokens, self.model.hidden[0]), self.model.hidden[1])

    def take_call(self, tokens: int, rows: int) -> Call:
        return Call(self.take, (self._hidden(tokens), np.zeros(rows, np.int32)))

    def _head_call(self, rows: int) -> Call:
        return Call(self.logits, (self.model.param_store.shapes, self._hidden(rows)))

    def prepare(
        self, params: Params, cache: list[Array], chunk: Chunk, tokens: Sequence[int], length: int
    ) -> tuple[Chunk, list[Array]]:
        """Compute again what `chunk` outdates of its sequence, which now has `length` `tokens`.

        That is the start of a picture whose tokens attend both ways, or all, once it outgrows a short context.
        """
        if self.pictures and (run := self.pictures.cut_run(chunk.state_slot, chunk.num_computed, len(chunk.token_ids))):
            whole = chunk._replace(token_ids=tokens[run.start : run.stop], num_computed=run.start)
            _, cache = self.run(params, cache, self.limits.pack([whole]))
        if self.restart is None or not chunk.horizon <= self.restart < length:
            return chunk, cache
        chunk = chunk._replace(horizon=self.restart + 1)
        return chunk, self.replay(params, cache, chunk, tokens) if chunk.num_computed == self.restart else cache

    def replay(self, params: Params, cache: list[Array], chunk: Chunk, tokens: Sequence[int]) -> list[Array]:
        """Compute again those of its sequence's `tokens` that come before `chunk`."""
        for num_computed in range(0, chunk.num_computed, most := self.limits.max_num_batched_tokens):
            again = chunk._replace(
                token_ids=tokens[num_computed : min(num_computed + most, chunk.num_computed)], num_computed=num_computed
            )
            _, cache = self.run(params, cache, self.limits.pack([again]))
        return cache

    def score(self, params: Params, output: StepOutput, first: int, targets: Sequence[int], top: int = 0) -> Logprobs:
        """Report on `targets` as the tokens that follow those from row `first` on. The result is on the host.

        It takes a block of rows at a time, so a long chunk's logits are never all in memory.
        """
        wanted, parts = np.asarray(targets, np.int32), []
        for start in range(0, len(targets), self.rows):
            at = np.minimum(start + np.arange(self.rows, dtype=np.int32), len(targets) - 1)
            logits = self.logits(params, self.take(output.hidden, first + at))
            parts.append(self.sampler.report(logits, wanted[at], at[-1] + 1 - start, top))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(targets)], *jax.device_get(parts))


class PagedStep(Step):
    """One program for each bucket."""

    def __init__(self, model: PagedModel, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        placed = self.compiler.replicated, self._cache_shardings
        self.program = self.compiler.jit(_step, model, limits, donate_argnums=1, out_shardings=placed)
        self.loses_nan = _loses_nan(model.cache_shapes(1, limits.page_size))
        self._zeros = dict[int, dict[str, Array]]()

    def run(
        self, params: Params, cache: list[Array], batch: Batch, newest: Array | None = None
    ) -> tuple[StepOutput, list[Array]]:
        token_inputs = self._extras(batch) if self.model.token_inputs else {}
        return self.program(params, cache, batch.joined(), self._no_tokens if newest is None else newest, token_inputs)

    def _extras(self, batch: Batch) -> dict[str, Any]:
        if (count := len(batch.token_ids)) not in self._zeros:
            zeros = {name: np.zeros(x.shape, x.dtype) for name, x in self._extra_shapes(count).items()}
            self._zeros[count] = jax.tree.map(self.compiler.put, zeros)
        return self._zeros[count] | {name: array for feed in self.feeds for name, array in feed(batch).items()}

    def _extra_shapes(self, count: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for name, x in self.model.token_inputs.items()}

    def call_for(self, tokens: int, pages: int) -> Call:
        cache, batch = self.model.cache_shapes(pages, self.limits.page_size), self.limits.pack([], at_least=tokens)
        token_inputs = self._extra_shapes(len(batch.token_ids))
        return Call(self.program, (self.model.param_store.shapes, cache, batch.joined(), self._no_tokens, token_inputs))

    def _own_calls(self, pages: int) -> list[Call]:
        buckets = self.limits.buckets[::-1]
        takes = (self.take_call(tokens, self.rows) for tokens in buckets)
        return [*(self.call_for(tokens, pages) for tokens in buckets), *takes]


def _step(
    model: PagedModel,
    limits: BatchLimits,
    params: Params,
    cache: list[Array],
    joined: Array,
    newest: Array,
    token_inputs: dict[str, Array],
) -> tuple[StepOutput, list[Array]]:
    batch = limits.split(joined)
    token_ids = fill_in(batch.token_ids, newest)
    hidden, cache = model.forward(
        params, cache, token_ids, batch.positions, batch.sequences, batch.horizons, token_inputs
    )
    if _loses_nan(cache):
        hidden = _spread_nan(hidden, batch.sequences.query_starts)
    return StepOutput(_logits(model, len(newest), params, hidden[batch.logit_rows]), hidden), cache


def _loses_nan(cache: Sequence[Any]) -> bool:
    return any(array.dtype == jnp.int8 for array in cache)


def _spread_nan(hidden: Float[Array, "tokens hidden"], starts: Int32[Array, " slots+1"]) -> Array:
    """Pass NaN on from a token to the later ones of its sequence, as attention over a float cache does."""
    index = jnp.arange(len(hidden))
    own_start = jnp.where(starts[:, None] <= index, starts[:, None], 0).max(0)
    last_nan = jax.lax.cummax(jnp.where(jnp.isnan(hidden).any(1), index, -1))
    return jnp.where((last_nan >= own_start)[:, None], jnp.nan, hidden)


def fill_in(token_ids: Array, newest: Array) -> Array:
    return jnp.where(token_ids < 0, newest[jnp.maximum(-1 - token_ids, 0)], token_ids)


def _logits(model: CausalModel, rows: int, params: Params, hidden: Array) -> Array:
    return pad_axis(model.compute_logits(params, hidden).astype(jnp.float32), 0, max(rows, len(hidden)))


def _take(hidden: Array, rows: Array) -> Array:
    return hidden[rows]
