"""Lets vLLM's loaders fill a module on the host, without the host ever holding all of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ...blame import delegates
from ...errors import CheckpointError, UnsupportedError

aten: Any = torch.ops.aten
_WRITES = aten.copy_, aten.fill_, aten.zero_


class WeightStreamer(TorchDispatchMode):
    """Watches the writes to `parameters`. When a matrix is full, it goes to `send` and its memory is given back.

    Memory that was never touched costs nothing, so the host holds only the matrices that are partly filled. This also
    tells exactly which parameters were never filled, which vLLM's own check does not.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], send: Callable[[str, torch.Tensor], None]) -> None:
        super().__init__()
        self._parameters, self._send = parameters, send
        self._names = {_identity(tensor): name for name, tensor in parameters.items()}
        self._written: dict[str, dict[tuple[Any, ...], int]] = {name: {} for name in parameters}
        self._sent: set[str] = set()
        self.read = Counter[int]()  # how many entries of each storage

    @delegates
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = op.overloadpacket in _WRITES
        for tensor in [] if op.is_view else pytree.tree_leaves((args[writes:], kwargs)):
            if isinstance(tensor, torch.Tensor):
                if (name := self._names.get(_identity(tensor))) in self._sent:
                    raise UnsupportedError(f"It reads {name} back while loading")
                self.read[_identity(tensor)] += tensor.numel()
        result = op(*args, **(kwargs or {}))
        if writes and args[0].numel() and (name := self._names.get(_identity(part := args[0]))):
            self._written[name][part.storage_offset(), part.shape, part.stride()] = part.numel()
            if self._full(name) and (whole := self._parameters[name]).ndim > 1:
                self._send(name, whole)
                self._sent.add(name)
                self._written[name].clear()
                give_back(whole)
        return result

    def finish(self) -> None:
        """Send the vectors, which were kept in case the model works on them, and whatever the loader replaced."""
        for name, tensor in self._parameters.items():
            if self._full(name) or _identity(tensor) not in self._names:
                self._send(name, tensor)
            elif self._written[name] or name not in self._sent:
                raise CheckpointError(f"The weight {name} is missing, in whole or in part")

    def unsent(self) -> dict[str, bool]:
        """Those that were written to and not sent, and whether each is full."""
        return {name: self._full(name) for name, parts in self._written.items() if parts}

    def noting_unread(self, tensors: Iterable[Any], note: Callable[[str, torch.Tensor], None]) -> Iterator[Any]:
        """vLLM's loaders skip some tensors, and cut others down to size."""
        for name, tensor in tensors:
            self.read.clear()
            yield name, tensor
            if self.read[_identity(tensor)] < tensor.numel():
                note(name, tensor)

    def _full(self, name: str) -> bool:
        return sum(self._written[name].values()) >= self._parameters[name].numel()


def give_back(tensor: torch.Tensor) -> None:
    """Forget its values, and so free its memory until it is next written to."""
    storage, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
    storage.resize_(0).resize_(size)


def _identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
