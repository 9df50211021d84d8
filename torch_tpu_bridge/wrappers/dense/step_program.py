"""One sequence's step as a pure function of its state, which is whatever the model itself carries between calls."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import torch
from jax import Array
from jax.sharding import Mesh

from ...compiler.affine import Affine, NotAffine, at, fit
from ...compiler.interpreter import evaluate
from ...compiler.ir import Program, Value
from ...compiler.passes.fit_shapes import fit_dynamic_shapes
from ...compiler.passes.head import can_cut_at_head, head_input, mark_head
from ...compiler.primitives.record import Context
from ...errors import UnsupportedError
from ...ops.dispatch import traced, value_of
from ...ops.hooks.rope import use_horizons
from ...ops.tensor import jax_dtype
from ...tracing.call import shapes_of, traced_objects
from ...tracing.named_weights import NamedWeights
from ...tracing.snapshot import Snapshot
from ...tracing.structure import Objects, leaves, walk
from ...weights.store import Params
from .forward import ForwardFn

_MOST_TURNS = 3
_LONGEST_PERIOD = 1024


class StateFormError(UnsupportedError):
    """The shapes and counters of a model's state do not change at a steady rate."""


class DenseStateSpec(NamedTuple):
    """A tensor of the state. One that grows has an entry each `stride` tokens along `axis`, which `shape` omits."""

    shape: tuple[int, ...]
    dtype: Any
    axis: int | None = None
    stride: int = 1


class DenseTracer:
    """Traces a model's step at any context length that is a multiple of `period`.

    It learns the form of the state from the first two periods.
    """

    def __init__(self, module: Any, weights: NamedWeights, forward: ForwardFn, period: int, mesh: Mesh) -> None:
        self.module = module
        self.weights = weights
        self.period = period
        self.mesh = mesh
        self._forward = forward
        self._trace = lru_cache(8)(self._trace_afresh)
        self._first_state = self._trace(period, 0, None)[1]

    @cached_property
    def _state(self) -> Any:
        """The skeleton of the state, fitted to the number of periods."""
        try:
            return fit({1: self._first_state, 2: self._trace(self.period, self.period, self._first_state)[1]})
        except NotAffine:
            raise StateFormError("Its state changes form from one token to the next") from None

    @cached_property
    def state_specs(self) -> list[DenseStateSpec]:
        tensors = {leaf.number: leaf for leaf in leaves(self._state)}  # a cache may hold one as its keys and its values
        return [_state_spec(leaf.shape, jax_dtype(leaf.dtype), self.period) for leaf in tensors.values()]

    def likely_period(self) -> int:
        """A guess at how many tokens bring the state back to its form: a cache that pools tokens holds its rates."""
        rates = {each for each in walk(self._first_state) if type(each) is int and 1 < each <= _LONGEST_PERIOD}
        period = math.lcm(*rates)
        return period if period <= _LONGEST_PERIOD else 1

    def trace(self, tokens: int, num_computed: int) -> Program:
        """From weights, token ids, horizons and the state's tensors, to logits and the new state's tensors."""
        before = at(self._state, num_computed // self.period) if num_computed else None
        program, after = self._trace(tokens, num_computed, before)
        if after != at(self._state, (num_computed + tokens) // self.period):
            raise StateFormError(
                f"Its state has another form after {num_computed + tokens} tokens than it has at first"
            )
        return program

    def _trace_afresh(self, tokens: int, num_computed: int, state: Any) -> tuple[Program, Any]:
        """The program, and the skeleton of the state that it leaves."""
        paths = {part: path for path, part in self.module.named_modules()}
        found = []

        def is_state(part: torch.nn.Module, name: str, value: Any) -> bool:
            held = type(value) is int or leaves(Objects().describe(value))
            return bool(held) and part in paths and name not in part._parameters

        def call(arrays: Sequence[Array], before: Snapshot) -> list[Array]:
            token_ids, horizons, *tensors = arrays
            cache, attributes = traced_objects(leaves(state), tensors).build(state) if num_computed else (None, {})
            for (path, name), value in attributes.items():  # some models keep their state on their layers
                setattr(self.module.get_submodule(path), name, value)
            with use_horizons(self.module, horizons):
                logits, cache = self._forward(self.module, traced(token_ids[None], torch.int64), num_computed, cache)
            attributes = {(paths[part], name): value for (part, name), value in before.claim(is_state).items()}
            objects = Objects()
            found.append(objects.describe((cache, attributes)))
            return [value_of(logits)[0], *(value_of(objects.known[leaf.number]) for leaf in leaves(found[-1]))]

        ids = jax.ShapeDtypeStruct((tokens,), "int32")
        program = self.weights.trace(call, [ids, ids, *shapes_of(leaves(state))])
        program.tokens = tokens
        return program, found[0]


class StepKey(NamedTuple):
    """Key of one dense-route program: its chunk length, and the context lengths that it covers."""

    tokens: int
    computed_lens: range
    samples: tuple[int, ...]
    keeps_head: bool
    digest: str


class DenseStepProgram:
    """The program for `tokens` more tokens after any of `computed_lens`. It is traced at the `samples` among those."""

    def __init__(self, tracer: DenseTracer, tokens: int, computed_lens: range, samples: Sequence[int] = (0,)) -> None:
        self.tokens = tokens
        self.computed_lens = computed_lens
        self._samples = tuple(samples)
        self._mesh = tracer.mesh
        self._period = tracer.period
        traces = {length // tracer.period: mark_head(tracer.trace(tokens, length).copy()) for length in samples}
        program = fit_dynamic_shapes(traces)
        self.program = program
        self._state = program.arguments[2:]
        logits, *after = program.outputs
        self._kept = [
            _appended(program, self._state[index], value) if self._state and spec.axis is not None else value
            for index, (spec, value) in enumerate(zip(tracer.state_specs, after, strict=True))
        ]
        self.hidden = head_input(program) if can_cut_at_head(program) else logits
        self.head = program.between([self.hidden], [logits])

    def step_key(self) -> StepKey:
        return StepKey(self.tokens, self.computed_lens, self._samples, not self.head.nodes, self.program.digest())

    def has_head_of(self, other: "DenseStepProgram") -> bool:
        """Whether the other's head can make our logits from our hidden states."""
        ours, theirs = ((x.head.weights.keys(), x.hidden.shape[-1], x.hidden.dtype) for x in (self, other))
        return ours == theirs

    def keep_head(self) -> None:
        """Give the logits in place of hidden states."""
        self.hidden = self.program.outputs[0]
        self.head = self.program.between([self.hidden], [self.hidden])

    def weights_read(self) -> set[str]:
        return set(self.program.used().weights)

    def state_read(self) -> set[int]:
        """The tensors of the state that the logits depend on."""
        read = {*self.program.between([], self.program.outputs[:1]).inputs}
        return {index for index, value in enumerate(self._state) if value in read}

    def run(
        self, params: Params, capacity: int, token_ids: Any, horizons: Any, state: list[Array], num_computed: Any
    ) -> tuple[Array, list[Array]]:
        """Return the hidden states and the new state. Of a tensor that grows, that is only the new tokens' entries."""
        inputs = dict(zip(self.program.arguments, [token_ids, horizons, *state], strict=True))
        body = self.program.between([], [self.hidden, *self._kept])
        hidden, *kept = evaluate(body, self._weights(params) | inputs, self._context(num_computed, capacity))
        return hidden.reshape(self.tokens, -1), kept

    def logits(self, params: Params, hidden: Array) -> Array:
        inputs = self._weights(params) | {self.hidden: hidden.reshape(self.hidden.shape)}
        return evaluate(self.head, inputs, self._context(self.computed_lens[0], self.computed_lens[-1]))[0]

    def _context(self, num_computed: Any, capacity: int) -> Context:
        """The interpreter's context, with lengths counted in periods, in which the program's shapes are affine."""
        return Context(auto_mesh=self._mesh, length=num_computed // self._period, capacity=capacity // self._period)

    def _weights(self, params: Params) -> dict[Value, Array]:
        values = self.program.weights
        return {values[name]: array for name, array in params.items()}


def cover(tracer: DenseTracer, tokens: int, longest: int) -> list[DenseStepProgram]:
    """Programs for every context up to `longest`. It takes several if the code changes course, as at a top-k."""
    period = tracer.period
    longest = max(longest // period, 1) if period > 1 else longest  # from here on, lengths are in periods

    def between(first: int, last: int) -> DenseStepProgram:
        # Very short axes and the very longest can make a broadcast or a slice vanish from the trace.
        # Whole periods are too long to be left out: the code may well turn within them.
        low = max(first, 3) if period == 1 else first
        high = max(min(last, longest - 1), low) if period == 1 else last
        samples = [period * length for length in sorted({low, min(low + 1, high), high})]
        return DenseStepProgram(tracer, tokens, range(period * first, period * last + 1, period), samples)

    def fails(last: int) -> bool:
        try:
            between(first, last)
        except UnsupportedError:
            return True
        return False

    first = 1
    found: list[DenseStepProgram] = []
    # A loop over the context shows here, and would take very long to trace at length.
    if period == 1:
        between(1, min(5, longest))
    elif longest > 3:
        between(2, 3)
    while first <= longest:
        try:
            return [*found, between(first, longest)]
        except UnsupportedError:
            if len(found) == _MOST_TURNS:
                raise
        # The code most likely turns where the sequence, or a tensor of the state, reaches a size in its config.
        sizes = vars(tracer.module.config.get_text_config(decoder=True)).values()
        strides = {1, *(spec.stride for spec in tracer.state_specs)}
        likely = {(size * stride - tokens) // period - 1 for size in sizes if type(size) is int for stride in strides}
        last = _last_before_failure(first, longest, fails, likely)
        found.append(between(first, last))
        first = last + 1
    return found


def _last_before_failure(first: int, end: int, fails: Callable[[int], bool], likely: set[int]) -> int:
    """The greatest length from `first` and below `end` that does not fail.

    Each try traces the model, so the `likely` lengths and the few after them go before a plain bisection.
    """
    guesses = sorted(length for length in likely if first < length < end)
    at = bisect_left(guesses, True, key=fails)
    last = [first, *guesses][at]
    end = [*guesses, end][at]
    for _ in range(3):
        if last + 1 == end or fails(last + 1):
            return last
        last += 1
    return last + bisect_left(range(last + 1, end), True, key=fails)


def _state_spec(shape: Sequence[Any], dtype: Any, period: int) -> DenseStateSpec:
    growing = [axis for axis, size in enumerate(shape) if isinstance(size, Affine)]
    if not growing:
        return DenseStateSpec(tuple(shape), dtype)
    axis = growing[0]
    entries = shape[axis].slope  # in a period
    if len(growing) > 1 or entries < 1 or shape[axis].start != entries or period % entries:
        raise UnsupportedError("Its state grows by other than one entry for each token")
    return DenseStateSpec((*shape[:axis], *shape[axis + 1 :]), dtype, axis, period // entries)


def _appended(program: Program, old: Value, new: Value) -> Value:
    """What `new` has at the end of `old`."""
    makers: Mapping[Value, Any] = {value: node for node in program.nodes for value in node.outputs}

    def source(value: Value) -> Value:
        if (node := makers.get(value)) and node.name in ("slice", "copy") and node.inputs[0].shape == value.shape:
            return source(node.inputs[0])
        return value

    node = makers.get(source(new))
    if not (node and node.name == "concatenate" and len(node.inputs) == 2 and source(node.inputs[0]) is old):
        raise UnsupportedError("It changes the entries of earlier tokens in its cache")
    return node.inputs[1]
