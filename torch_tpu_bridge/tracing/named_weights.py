"""A module's parameters and buffers as named arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import torch
from jax import Array

from ..compiler.ir import Program
from ..compiler.jaxprs import trace
from ..errors import UnsupportedError
from ..ops.dispatch import traced, tracing
from ..ops.tensor import jax_dtype
from .attributes import Address
from .scopes import module_scopes
from .snapshot import ONE_TRACE_AT_A_TIME, Snapshot, undoing

type Tracing = Callable[[], AbstractContextManager[None]]

_MUCH_LATER = 2**24


class NamedWeights:
    """A module's `tensors` by name, and the way to trace it as a function of them.

    A tensor that has several names, because it is tied or its module is shared, goes by the one that `names` maps
    them all to.
    """

    def __init__(self, module: torch.nn.Module, tied: Mapping[str, str]) -> None:
        self.module = module
        self.on_host: list[str] = []  # those that are loaded into the module itself, for programs other than the step
        named: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        named |= dict(module.named_buffers(remove_duplicate=False))
        for path, part in module.named_modules():  # tensors that were never registered
            named |= {f"{path}.{key}".lstrip("."): x for key, x in vars(part).items() if isinstance(x, torch.Tensor)}
        first = {id(tensor): name for name, tensor in reversed(named.items())}
        self.names = {name: first[id(named[tied.get(name, name)])] for name in named}
        self._by_identity = {id(tensor): self.names[name] for name, tensor in named.items()}
        self.tensors = {name: named[name] for name in self.names.values()}
        self.stand_ins: dict[str, torch.Tensor] = {}  # for `tensors`, in the trace under way

    @property
    def trained(self) -> list[str]:
        """The names of those `tensors` that are parameters, not buffers or plain attributes."""
        return [name for name, tensor in self.tensors.items() if isinstance(tensor, torch.nn.Parameter)]

    def trace(
        self,
        call: Callable[[Sequence[Array], Snapshot], Any],
        shapes: Sequence[jax.ShapeDtypeStruct],
        mode: Tracing = tracing,
    ) -> Program:
        """A program of `tensors` and then of arrays with the given shapes, for which `call` runs the module.

        It always does what the module's first call does. That is right if the module only prepares itself or takes
        notes, which shows in its second and third calls being alike and owing nothing to earlier arguments. For the
        third, its counters are moved far on.
        """
        own = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in self.tensors.values()]
        count = len(own) + len(shapes)
        changed: list[Address] = []

        def calls(earlier: int, *arrays: Array) -> Any:
            with self._traced_as(arrays[: len(own)], mode) as before:
                notes = []
                for _ in range(earlier):
                    call(arrays[count:], before)
                    notes.append(before.changes())
                for (part, name), value in notes[1].items() if earlier > 1 else ():
                    if type(value) is int and value != notes[0].get((part, name)):
                        setattr(part, name, value + _MUCH_LATER)
                results = call(arrays[len(own) : count], before)
                changed.extend(before.changes())
                return results

        program = trace(partial(calls, 0), *own, *shapes, weights=list(self.tensors))
        if changed:
            second, third = (trace(partial(calls, earlier), *own, *shapes, *shapes) for earlier in (1, 2))
            remembers = {*second.used().inputs} & {*second.inputs[count:]}
            if remembers or not second.same_as(third):
                names = ", ".join(dict.fromkeys(f"{type(module).__name__}.{name}" for module, name in changed))
                raise UnsupportedError(f"Each call changes {names}, and such state would be lost")
        return program

    @contextmanager
    def _traced_as(self, arrays: Sequence[Array], mode: Tracing) -> Iterator[Snapshot]:
        """Put an array in the place of each of `tensors`. Whatever the module then does to itself is undone."""
        self.stand_ins = {
            name: traced(array, x.dtype) for (name, x), array in zip(self.tensors.items(), arrays, strict=True)
        }
        with ONE_TRACE_AT_A_TIME, undoing(self.module) as containers:
            for table in containers:
                items = table.items() if isinstance(table, dict) else enumerate(table) if type(table) is list else ()
                for key, name in [(key, self._by_identity[id(x)]) for key, x in items if id(x) in self._by_identity]:
                    table[key] = self.stand_ins[name]
            with mode(), module_scopes(self.module):
                yield Snapshot(self.module)
