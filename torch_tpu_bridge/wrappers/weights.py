"""A module's parameters and buffers as named arguments."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ..errors import CheckpointError
from ..ops.tensor import to_numpy
from ..sharding.placement import Placement

type Params = dict[str, Array]


class Weights:
    """A tensor that has several names, because it is tied or its module is shared, goes by one of them."""

    def __init__(self, module: torch.nn.Module, tied: Mapping[str, str]) -> None:
        self._module = module
        named = dict(module.named_parameters(remove_duplicate=False)) | dict(
            module.named_buffers(remove_duplicate=False)
        )
        first = {id(tensor): name for name, tensor in reversed(named.items())}
        self._names = {name: first[id(named[tied.get(name, name)])] for name in named}
        self._by_identity = {id(tensor): self._names[name] for name, tensor in named.items()}
        self.tensors = {name: named[name] for name in self._names.values()}

    @contextmanager
    def replaced_by(self, stand_ins: Mapping[str, torch.Tensor]) -> Iterator[None]:
        tables: list[dict] = [
            table for module in self._module.modules() for table in (module._parameters, module._buffers)
        ]
        originals = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({key: stand_ins[self._by_identity[id(x)]] for key, x in table.items() if x is not None})
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.update(original)

    def load(self, stream: Iterable[tuple[str, torch.Tensor]], placements: Mapping[str, Placement]) -> Params:
        """Place each tensor as it arrives. Those without a placement have no effect on the output, and are skipped."""
        params: Params = {}
        for given, tensor in stream:
            if (name := self._names.get(given)) is None:
                raise CheckpointError(f"{type(self._module).__name__} has no weight named {given}.")
            if tensor.shape != (shape := self.tensors[name].shape):
                raise CheckpointError(f"The weight {given} has shape {tuple(tensor.shape)}, not {tuple(shape)}.")
            if name in placements:
                if self.tensors[name].is_floating_point() and (not tensor.is_floating_point() or tensor.itemsize < 2):
                    kind = str(tensor.dtype).removeprefix("torch.")
                    raise CheckpointError(f"The weight {given} is stored as {kind}, which means nothing unscaled.")
                array = placements[name].put(to_numpy(tensor.to(self.tensors[name].dtype)))
                if params.setdefault(name, array) is not array and not jnp.array_equal(params[name], array):
                    raise CheckpointError(f"The weight {given} is tied to another, but their values differ.")
        stored = self._module.state_dict().keys()
        if missing := [name for name in placements if name not in params and name in stored]:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise CheckpointError(f"Weights are missing: {', '.join(missing[:5])}{more}.")
        return self.with_computed(params, placements)

    def random(self, placements: Mapping[str, Placement]) -> Params:
        empty = [name for name in placements if isinstance(self.tensors[name], torch.nn.Parameter)]
        params = {name: placements[name].random(seed) for seed, name in enumerate(empty)}
        return self.with_computed(jax.block_until_ready(params), placements)

    def with_computed(self, params: Params, placements: Mapping[str, Placement]) -> Params:
        """Add the buffers that the module computed for itself, such as rotary frequencies."""
        rest = (name for name in placements if name not in params)
        return params | {name: placements[name].put(to_numpy(self.tensors[name])) for name in rest}
