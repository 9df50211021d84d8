"""Predicts the calls of a sequence that grows by one token each time, since a trace costs far more than such a call."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..compiler.affine import NotAffine, at, fit
from ..compiler.capacities import bucket
from ..errors import UnsupportedError
from ..tracing.structure import Leaf, Skeleton, leaves, walk
from .call_traces import CallTrace, PreparedCall, Tracer, speculate
from .program_sharing import ProgramSharing
from .shape_buckets import LEAST_LENGTH

_REGULAR_LIBRARIES = "peft", "torch", "transformers"


class Growth(NamedTuple):
    """The arguments and the prepared call of each step, as affine functions of the step's count.

    `totals` has the sum of the arguments' sizes and integers at each step.
    """

    given: Any
    call: Any
    totals: range

    def call_for(self, given: Skeleton) -> PreparedCall | None:
        total = _total(given)
        if total not in self.totals:
            return None
        count = self.totals.index(total)
        return at(self.call, count) if at(self.given, count) == given else None


def is_regular(module: torch.nn.Module) -> bool:
    """Whether all the module's code is from libraries in which two lengths that trace alike vouch for those between."""
    pieces = (piece for part in module.modules() for piece in (type(part), part.forward))
    return all(str(getattr(piece, "__module__", "")).partition(".")[0] in _REGULAR_LIBRARIES for piece in pieces)


def step_between(previous: Any, given: Any) -> tuple[Any, int] | None:
    """If `given` is one step on from `previous`, their affine fit, and the longest of the axes that grew."""
    with suppress(NotAffine):
        affine = fit({0: given, -1: previous})
        pairs = zip(leaves(given), leaves(previous), strict=True)
        grown = [(new, new - old) for a, b in pairs for new, old in zip(a.shape, b.shape, strict=True) if new != old]
        if all(step == 1 for _, step in grown) and _total(given) > _total(previous):
            return affine, max((size for size, _ in grown), default=0)
    return None


def predict(sharing: ProgramSharing, trace: Tracer, given: Any, length: int) -> Growth | None:
    """Trace three steps and a far one. If their numbers are affine in the count, they stand for all between."""
    near = {count: speculate(trace, at(given, count)) for count in range(3)}
    last = bucket(length + LEAST_LENGTH // 2) - length if _affine(near) else 0
    while last > 2:
        if traces := _affine({**near, last: speculate(trace, at(given, last))}):
            with suppress(UnsupportedError, NotAffine):
                family = sharing.spanning(trace, traces[0], traces[last])
                calls = {count: each.run_by(family)._replace(padding=0) for count, each in traces.items()}
                first, second, final = (_total(at(given, count)) for count in (0, 1, last))
                return Growth(given, fit(calls), range(first, final + 1, second - first))
        last //= 2  # its positions may end sooner, or a window fill up
    return None


def _affine(tried: dict[int, CallTrace | None]) -> dict[int, CallTrace] | None:
    """The traces, if they all succeeded, and differ only in numbers that are affine in the count."""
    traces = {count: each for count, each in tried.items() if each}
    if len(traces) == len(tried) and len({each.signature.structure for each in traces.values()}) == 1:
        with suppress(NotAffine):
            fit({count: (each.signature.sizes, each.signature.constants) for count, each in traces.items()})
            return traces
    return None


def _total(skeleton: Any) -> int:
    return sum(sum(x.shape) if isinstance(x, Leaf) else x for x in walk(skeleton) if isinstance(x, Leaf | int))
