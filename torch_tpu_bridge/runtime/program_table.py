"""Finds the executable for a call of a compiled module, and the numbers that make it that call's program.

Each new set of shapes and Python values is traced, which is what makes the result right. Only the compile is shared.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import torch

from ..compile_cache.jit import ProgramMemory, XlaCompiler
from ..tracing.attributes import settings, stamp
from ..tracing.call import trace_call
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Atom, Skeleton, walk
from .call_traces import CallTrace, CallTracer, PreparedCall
from .growth import Growth, is_regular, predict, step_between
from .program_sharing import ProgramSharing

_PATIENCE = 5  # how many steps in a row may fail to start a prediction before we stop trying
# What is dropped is traced again when it is next needed. Its executable stays.
_CALLS_KEPT = 4096
_GROWTHS_KEPT = 32
_CONFIGURATIONS_KEPT = 64


@dataclass
class _Calls:
    """The calls of one module in one configuration."""

    traced: dict[Skeleton, PreparedCall] = field(default_factory=dict)
    growths: deque[Growth] = field(default_factory=lambda: deque(maxlen=_GROWTHS_KEPT))
    previous: Skeleton | None = None
    patience: int = _PATIENCE


class ProgramTable:
    """Finds or makes the program for a module and its arguments. Without `pads`, each call has a program of its own."""

    def __init__(self, compiler: XlaCompiler, pads: bool = True, tracer: CallTracer = trace_call) -> None:
        self._tracer = tracer
        self._compiler = compiler
        self._pads = pads
        self._calls: dict[torch.nn.Module, dict[Hashable, _Calls]] = defaultdict(dict)
        self._sharings: dict[torch.nn.Module, ProgramSharing] = {}

    def find(
        self, module: torch.nn.Module, weights: NamedWeights, given: Skeleton, may_grow: bool, alone: bool
    ) -> PreparedCall:
        """The call that has these arguments: one seen before, one predicted from a growing sequence, or a new trace."""
        others = [x.value for x in walk(given) if isinstance(x, Atom) and isinstance(x.value, torch.nn.Module)]
        constants = [(settings(other), *map(stamp, NamedWeights(other, {}).tensors.values())) for other in others]
        key = alone, settings(module, root_hooks=not alone), torch.get_default_dtype(), *constants
        calls = self._calls[module].pop(key, None) or _Calls()
        keep_newest(self._calls[module], key, calls, _CONFIGURATIONS_KEPT)
        if module not in self._sharings:
            self._sharings[module] = ProgramSharing(type(module).__name__, self._compiler)
        sharing = self._sharings[module]
        trace = partial(CallTrace.of, self._tracer, module, weights, alone)
        previous = calls.previous
        calls.previous = given
        call = calls.traced.pop(given, None)
        if call is None:
            for growth in calls.growths:
                if predicted := growth.call_for(given):
                    return predicted
            if may_grow and calls.patience and (step := step_between(previous, given)) and is_regular(module):
                new = predict(sharing, trace, *step)
                calls.patience = _PATIENCE if new else calls.patience - 1
                if new and (predicted := new.call_for(given)):
                    calls.growths.appendleft(new)
                    return predicted
            call = sharing.shared(trace, given) if self._pads else sharing.exact(trace(given))
        call = sharing.tightened(trace, given, call)
        keep_newest(calls.traced, given, call, _CALLS_KEPT)
        return call

    def program_memory(self) -> list[ProgramMemory]:
        """The memory of each executable so far."""
        families = (family for sharing in self._sharings.values() for family in sharing.table.families())
        return [memory for family in families for memory in family.jitted.memory.values()]


def keep_newest[K, V](table: dict[K, V], key: K, value: V, most: int) -> None:
    """Add an entry as the newest, and drop the oldest if there are too many."""
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
