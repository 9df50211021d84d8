"""A module's parameters and buffers as named arguments."""

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array

from ..compiler.ir import Program, trace
from ..errors import CheckpointError, UnsupportedError
from ..ops.dispatch import traced, tracing
from ..ops.tensor import jax_dtype, to_numpy
from ..weights.quantization.host import HostQuantized
from ..weights.quantization.placement import QuantizedPlacement
from ..weights.store import Params, ParamStore
from .attributes import Address
from .scopes import module_scopes
from .snapshot import Snapshot, undoing

type Named = tuple[str, torch.Tensor | HostQuantized]

_ONE_TRACE_AT_A_TIME = threading.RLock()
_MUCH_LATER = 2**24
_MISMATCH = "Check that the config and the weights are of the same model, or download them again."


class NamedWeights:
    """A tensor that has several names, because it is tied or its module is shared, goes by one of them."""

    def __init__(self, module: torch.nn.Module, tied: Mapping[str, str]) -> None:
        self.module = module
        self.on_host: list[str] = []  # those that are loaded into the module itself, for programs other than the step
        named = dict(module.named_parameters(remove_duplicate=False)) | dict(
            module.named_buffers(remove_duplicate=False)
        )
        for path, part in module.named_modules():  # tensors that were never registered
            named |= {f"{path}.{key}".lstrip("."): x for key, x in vars(part).items() if isinstance(x, torch.Tensor)}
        first = {id(tensor): name for name, tensor in reversed(named.items())}
        self.names = {name: first[id(named[tied.get(name, name)])] for name in named}
        self._by_identity = {id(tensor): self.names[name] for name, tensor in named.items()}
        self.tensors = {name: named[name] for name in self.names.values()}

    def trace(
        self, call: Callable[[Sequence[Array], Snapshot], Any], shapes: Sequence[jax.ShapeDtypeStruct]
    ) -> Program:
        """A program of `tensors` and then of arrays with the given shapes, for which `call` runs the module.

        It always does what the module's first call does. That is right if the module only prepares itself or takes
        notes, which shows in its second and third calls being alike and owing nothing to earlier arguments. For the
        third, its counters are moved far on.
        """
        own = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in self.tensors.values()]
        count, changed = len(own) + len(shapes), list[Address]()

        def calls(earlier: int, *arrays: Array) -> Any:
            with self._traced_as(arrays[: len(own)]) as before:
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

        program = trace(partial(calls, 0), *own, *shapes)
        if changed:
            second, third = (trace(partial(calls, earlier), *own, *shapes, *shapes) for earlier in (1, 2))
            remembers = {*second.between([], second.outputs).inputs} & {*second.inputs[count:]}
            if remembers or not second.same_as(third):
                names = ", ".join(dict.fromkeys(f"{type(module).__name__}.{name}" for module, name in changed))
                raise UnsupportedError(f"Each call changes {names}, and such state would be lost")
        return program

    @contextmanager
    def _traced_as(self, arrays: Sequence[Array]) -> Iterator[Snapshot]:
        """Put an array in the place of each of `tensors`. Whatever the module then does to itself is undone."""
        stand_ins = {
            name: traced(array, x.dtype) for (name, x), array in zip(self.tensors.items(), arrays, strict=True)
        }
        with _ONE_TRACE_AT_A_TIME, undoing(self.module) as containers:
            for table in containers:
                items = table.items() if isinstance(table, dict) else enumerate(table) if type(table) is list else ()
                for key, name in [(key, self._by_identity[id(x)]) for key, x in items if id(x) in self._by_identity]:
                    table[key] = stand_ins[name]
            with tracing(), module_scopes(self.module):
                yield Snapshot(self.module)

    def checked(self, stream: Iterable[Named], param_store: ParamStore) -> Iterator[Named]:
        """Each tensor under its own name and in its own type. Those with no effect on the output are skipped."""
        checksums, aliases = dict[str, int](), Counter(self.names.values())
        for given, tensor in stream:
            if (name := self.names.get(given)) is None:
                raise CheckpointError(f"{type(self.module).__name__} has no weight named {given}.")
            placement, like = param_store.placements.get(name), self.tensors[name]
            if isinstance(tensor, HostQuantized) and not isinstance(placement, QuantizedPlacement):
                tensor = tensor.to(like.dtype)  # the model does more than multiply by it
            if tensor.shape != like.shape:
                shapes = f"{tuple(tensor.shape)}, not {tuple(like.shape)}"
                raise CheckpointError(f"The weight {given} has shape {shapes}. {_MISMATCH}")
            if placement or name in self.on_host:
                checksum = 0
                if isinstance(tensor, torch.Tensor):
                    if like.is_floating_point() and (not tensor.is_floating_point() or tensor.itemsize < 2):
                        kind = str(tensor.dtype).removeprefix("torch.")
                        raise CheckpointError(f"The weight {given} is stored as {kind}, which means nothing unscaled.")
                    tensor = tensor.to(like.dtype)
                    checksum = zlib.crc32(to_numpy(tensor).ravel().view(np.uint8)) if aliases[name] > 1 else 0
                if checksums.setdefault(name, checksum) != checksum:
                    raise CheckpointError(f"The weight {given} is tied to another, but their values differ.")
                yield name, tensor

    def put(self, params: Params, param_store: ParamStore, name: str, tensor: Any) -> None:
        if name in param_store.placements:
            param_store.put(params, name, tensor)
        if name in self.on_host and (own := self.tensors[name]).is_meta:
            torch.utils.swap_tensors(own, torch.nn.Parameter(tensor.clone(), requires_grad=False))
        elif name in self.on_host:
            own.detach().copy_(tensor)

    def load(self, stream: Iterable[Named], param_store: ParamStore) -> Params:
        """Place each tensor as it arrives."""
        params, placed = dict[str, Any](), set[str]()
        for name, tensor in self.checked(stream, param_store):
            self.put(params, param_store, name, tensor)
            placed.add(name)
        self.check_whole(placed, param_store)
        return self.with_computed(params, param_store, placed)

    def check_whole(self, given: Iterable[str], param_store: ParamStore) -> None:
        lacking = self.module.state_dict().keys() - map(self.names.get, given)
        if missing := [name for name in (*param_store.placements, *self.on_host) if name in lacking]:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise CheckpointError(f"Weights are missing: {', '.join(missing[:5])}{more}. {_MISMATCH}")

    def random(self, param_store: ParamStore) -> Params:
        params: Params = {}
        empty = [name for name in param_store.placements if isinstance(self.tensors.get(name), torch.nn.Parameter)]
        for seed, name in enumerate(empty):
            param_store.put_random(params, name, seed)
        for name in self.on_host:
            if (like := self.tensors[name]).is_meta:
                self.put(
                    {}, param_store, name, torch.rand(like.shape, generator=torch.Generator()).to(like.dtype) * 0.03
                )
        return self.with_computed(params, param_store, empty)

    def with_computed(self, params: Params, param_store: ParamStore, placed: Iterable[str]) -> Params:
        """Add the buffers that the module computed for itself, such as rotary frequencies, and zeros for adapters."""
        for name in sorted(param_store.placements.keys() - placed):
            param_store.put(
                params, name, self.tensors[name] if name in self.tensors else np.zeros(param_store.shape_of(name))
            )
        return params
