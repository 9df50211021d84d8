"""Weight streaming: vLLM's loaders fill a module on the host, without the host ever holding all of it."""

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

type _View = tuple[int | torch.SymInt, torch.Size, tuple[int, ...]]  # its offset, shape and strides


class WeightStreamer(TorchDispatchMode):
    """A dispatch mode that passes each matrix of `parameters` to `send` once it is filled, and then frees it.

    Memory that was never touched costs nothing, so the host holds only the matrices that are partly filled. This also
    tells exactly which parameters were never filled, which vLLM's own check does not.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], send: Callable[[str, torch.Tensor], None]) -> None:
        super().__init__()
        self._parameters = parameters
        self._send = send
        self._names = {_storage_id(tensor): name for name, tensor in parameters.items()}
        # For each parameter, the views of it that were written to, and their numbers of elements.
        self._written: dict[str, dict[_View, int]] = {name: {} for name in parameters}
        self._sent: set[str] = set()
        self.read = Counter[int]()  # how many elements of each storage

    @delegates
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = op.overloadpacket in _WRITES
        if not op.is_view:
            inputs = args[1:] if writes else args
            for leaf in pytree.tree_leaves((inputs, kwargs)):
                if isinstance(leaf, torch.Tensor):
                    self._record_read(leaf)
        result = op(*args, **(kwargs or {}))
        if writes:
            self._record_write(args[0])
        return result

    def _record_read(self, tensor: torch.Tensor) -> None:
        storage = _storage_id(tensor)
        name = self._names.get(storage)
        if name in self._sent:
            raise UnsupportedError(f"It reads {name} back while loading")
        self.read[storage] += tensor.numel()

    def _record_write(self, view: torch.Tensor) -> None:
        """Note a write, and send the matrix that it completes."""
        name = self._names.get(_storage_id(view)) if view.numel() else None
        if not name:
            return
        self._written[name][view.storage_offset(), view.shape, view.stride()] = view.numel()
        parameter = self._parameters[name]
        if self._full(name) and parameter.ndim > 1:
            self._send(name, parameter)
            self._sent.add(name)
            self._written[name].clear()
            give_back(parameter)

    def finish(self) -> None:
        """Send the vectors, which were kept in case the model works on them, and whatever the loader replaced."""
        for name, tensor in self._parameters.items():
            if self._full(name) or _storage_id(tensor) not in self._names:
                self._send(name, tensor)
            elif self._written[name] or name not in self._sent:
                raise CheckpointError(f"The weight {name} is missing, in whole or in part")

    def unsent(self) -> dict[str, bool]:
        """The parameters that were written to and not sent, and whether each is full."""
        return {name: self._full(name) for name, views in self._written.items() if views}

    def noting_unread(
        self, tensors: Iterable[tuple[str, torch.Tensor]], note: Callable[[str, torch.Tensor], None]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield `tensors` to a loader, and call `note` for each that it does not read in full.

        vLLM's loaders skip some tensors, and cut others down to size.
        """
        for name, tensor in tensors:
            self.read.clear()
            yield name, tensor
            if self.read[_storage_id(tensor)] < tensor.numel():
                note(name, tensor)

    def _full(self, name: str) -> bool:
        return sum(self._written[name].values()) >= self._parameters[name].numel()


def give_back(tensor: torch.Tensor) -> None:
    """Discard a tensor's values, and so free its memory until it is next written to."""
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)


def _storage_id(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views, and with no other tensor."""
    return tensor.untyped_storage()._cdata
