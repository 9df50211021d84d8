"""The step: a model as jitted functions of a batch. Weights are arguments, and the cache is donated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from ..compile_cache.jit import Call
from ..compiler.graph import HiddenStates
from ..kernels.arrays import pad_axis, round_up
from ..weights.store import Params
from ..wrappers.base import CausalModel
from ..wrappers.paged import PagedModel
from .batch import Batch, BatchLimits
from .cache import pages_by_group
from .page_table import DevicePageTable, Table, with_changes
from .sampler import Sampler
from .sampling import Logits, Logprobs, SampledTokens, sample

_ROW_TILE = 16  # the sampler's blocks divide it


class StepOutput(NamedTuple):
    """What a step gives: `logits` whose first rows are the batch's, and `hidden` states for each token.

    A program that has the sampler in it also gives what it `sampled`, as the batch asked.
    """

    logits: Float[Array, "rows vocab"]
    hidden: HiddenStates
    sampled: SampledTokens | None = None


class Step(ABC):
    """The programs that run a model on batches within `limits`, and its sampler.

    `logits` applies the head to hidden states, and `take` picks rows of those.
    """

    # Whether the KV cache stores NaN as a number. Later chunks then show no sign of it, so each one must be checked.
    loses_nan = False

    def __init__(self, model: CausalModel, limits: BatchLimits) -> None:
        self.model = model
        widths = pages_by_group(model, limits.max_model_len, limits.page_size)
        self.limits = replace(limits, group_widths=widths, has_state_table=model.has_state_table)
        self.rows = round_up(limits.max_num_seqs * (1 + limits.drafts), _ROW_TILE)
        self.compiler = model.compiler.within(self.limits)
        self.sampler = Sampler(
            model.options.compiler, limits.max_num_seqs, self.rows, model.vocab_size, limits.least_tokens, limits.drafts
        )
        self.logits = self.compiler.jit(_logits, model, self.rows)
        self.take = model.options.compiler.jit(_take)
        self.unready: set[int] = set()  # buckets whose programs cannot be run yet. The largest is never one.
        self._no_tokens = np.zeros(self.rows, np.int32)
        self._cache_shardings = [array.sharding for array in model.cache_shapes(1, limits.page_size)]

    @abstractmethod
    def run(
        self,
        params: Params,
        cache: list[Array],
        batch: Batch,
        token_inputs: Mapping[str, Any] = {},
        spare_logits: Logits | None = None,
    ) -> tuple[StepOutput, list[Array]]:
        """Return the output and the new cache. The old one is consumed.

        Those of the model's `token_inputs` that are not given are zero. `spare_logits` are an earlier step's, which
        this one may consume to write its own in their place.
        """

    @abstractmethod
    def call_for(self, tokens: int, pages: int) -> Call:
        """The program that `run` would use for `tokens`. It needs no weights, and no real devices."""

    @abstractmethod
    def _own_calls(self, pages: int) -> list[Call]: ...

    def reset(self) -> None:
        """Drop what earlier steps left on the devices."""
        self.sampler.reset()

    def samples(self, batch: Batch) -> bool:
        """Whether `run` also samples, as the batch's `sampling` asks."""
        return False

    def bucket_for(self, tokens: int) -> int:
        """The smallest bucket that holds `tokens` and is ready."""
        return next(bucket for bucket in self.limits.buckets if bucket >= tokens and bucket not in self.unready)

    def lower(self, tokens: int, pages: int) -> jax.stages.Lowered:
        function, args = self.call_for(tokens, pages)
        return function.lower(*args)

    def calls(self, pages: int, top: int = 0) -> list[Call]:
        """Every program that a request could need, the slowest to compile first."""
        return [*self._own_calls(pages), *self.sampler.calls(top), self._head_call(self.rows)]

    def take_call(self, tokens: int, rows: int) -> Call:
        return Call(self.take, (self.model.hidden_shapes(tokens), np.zeros(rows, np.int32)))

    def _head_call(self, rows: int) -> Call:
        return Call(self.logits, (self.model.param_store.shapes, self.model.hidden_shapes(rows)))

    def score(self, params: Params, output: StepOutput, first: int, targets: Sequence[int], top: int = 0) -> Logprobs:
        """The log-probabilities of `targets`, as the tokens that follow those from row `first` on, on the host.

        It takes a block of rows at a time, so a long chunk's logits are never all in memory.
        """
        wanted = np.asarray(targets, np.int32)
        blocks = []
        for start in range(0, len(targets), self.rows):
            at = np.minimum(start + np.arange(self.rows, dtype=np.int32), len(targets) - 1)
            logits = self.logits(params, self.take(output.hidden, first + at))
            blocks.append(self.sampler.logprobs(logits, wanted[at], at[-1] + 1 - start, top))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(targets)], *jax.device_get(blocks))


class PagedStep(Step):
    """The step of the paged route: one program for each bucket."""

    def __init__(self, model: PagedModel, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        shardings = self.compiler.replicated, self._cache_shardings, self.compiler.replicated
        self.program = self.compiler.jit(_step, model, self.limits, donate_argnums=(1, 2), out_shardings=shardings)
        self.loses_nan = _loses_nan(model.cache_shapes(1, limits.page_size))
        self._page_table = DevicePageTable(self.limits)
        self._logits_shape = jax.ShapeDtypeStruct((self.rows, model.vocab_size), np.float32)
        self._zeros: dict[int, dict[str, Array]] = {}  # each bucket's token inputs, on the devices

    def run(
        self,
        params: Params,
        cache: list[Array],
        batch: Batch,
        token_inputs: Mapping[str, Any] = {},
        spare_logits: Logits | None = None,
    ) -> tuple[StepOutput, list[Array]]:
        count = len(batch.token_ids)
        if count not in self._zeros:
            shapes = self._token_input_shapes(count)
            self._zeros[count] = {name: self.compiler.put(np.zeros(x.shape, x.dtype)) for name, x in shapes.items()}
        logits = np.zeros(self._logits_shape.shape, np.float32) if spare_logits is None else spare_logits
        table = self._page_table.take(batch)
        inputs = {**self._zeros[count], **token_inputs}
        output, cache, table = self.program(params, cache, logits, table, batch.joined(), self.sampler.newest, inputs)
        self._page_table.keep(table)
        if output.sampled:
            self.sampler.newest = output.sampled.newest
        return output, cache

    def call_for(self, tokens: int, pages: int) -> Call:
        cache = self.model.cache_shapes(pages, self.limits.page_size)
        batch = self.limits.pack([], at_least=tokens)
        token_inputs = self._token_input_shapes(len(batch.token_ids))
        state = self.model.param_store.shapes, cache, self._logits_shape, np.zeros_like(self._page_table.entries)
        return Call(self.program, (*state, batch.joined(), self._no_tokens, token_inputs))

    def samples(self, batch: Batch) -> bool:
        return self.limits.bucket_samples(len(batch.token_ids))

    def reset(self) -> None:
        super().reset()
        self._page_table = DevicePageTable(self.limits)
        self._zeros = {}

    def _token_input_shapes(self, count: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: row.for_tokens(count) for name, row in self.model.token_inputs.items()}

    def _own_calls(self, pages: int) -> list[Call]:
        buckets = self.limits.buckets[::-1]
        takes = (self.take_call(tokens, self.rows) for tokens in buckets)
        return [*(self.call_for(tokens, pages) for tokens in buckets), *takes]


def _step(
    model: PagedModel,
    limits: BatchLimits,
    params: Params,
    cache: list[Array],
    spare_logits: Logits,
    table: Table,
    joined: Array,
    newest: Array,
    token_inputs: dict[str, Array],
) -> tuple[StepOutput, list[Array], Table]:
    """One step on the devices: unpack the batch, run the body on every token, and the head on each slot's last."""
    batch = limits.split(joined, None)
    token_ids = fill_in(batch.token_ids, newest)
    table = with_changes(table, batch.table_changes)
    sequences = replace(batch.sequences, page_table=limits.unrolled(table[batch.state_slots]))
    hidden, cache = model.forward(
        params, cache, token_ids, batch.positions, sequences, batch.horizons, token_inputs, batch.state_table
    )
    if _loses_nan(cache):
        hidden = hidden._replace(last=_spread_nan(hidden.last, sequences.query_starts))
    live_rows = jnp.minimum(sequences.query_starts[-1], len(batch.logit_rows))  # a row needs a token
    logits = model.compute_logits(params, _take(hidden, batch.logit_rows), live_rows).astype(jnp.float32)
    sampled = None
    if limits.bucket_samples(len(token_ids)):
        sampled = sample(limits.least_tokens, logits, batch.sampling, newest)._replace(logprobs=None)
    return StepOutput(jax.lax.dynamic_update_slice(spare_logits, logits, (0, 0)), hidden, sampled), cache, table


def _loses_nan(cache: Sequence[Any]) -> bool:
    return any(array.dtype == jnp.int8 for array in cache)


def _spread_nan(hidden: Float[Array, "tokens hidden"], starts: Int32[Array, " slots+1"]) -> Array:
    """Pass NaN on from a token to the later ones of its sequence, as attention over a float cache does."""
    index = jnp.arange(len(hidden))
    own_start = jnp.where(starts[:, None] <= index, starts[:, None], 0).max(0)
    last_nan = jax.lax.cummax(jnp.where(jnp.isnan(hidden).any(1), index, -1))
    return jnp.where((last_nan >= own_start)[:, None], jnp.nan, hidden)


def fill_in(token_ids: Array, newest: Array) -> Array:
    """Replace each `-1 - slot` by the token last sampled for that state slot."""
    return jnp.where(token_ids < 0, newest[jnp.maximum(-1 - token_ids, 0)], token_ids)


def _logits(model: CausalModel, rows: int, params: Params, hidden: HiddenStates) -> Array:
    return pad_axis(model.compute_logits(params, hidden).astype(jnp.float32), 0, max(rows, len(hidden.last)))


def _take[T](arrays: T, rows: Array) -> T:
    return jax.tree.map(lambda array: array[rows], arrays)
