"""Builds a module without allocating its large parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..blame import delegates

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_LARGE = 2**20  # entries

type Shape = tuple[int, ...]


def build_empty[M: torch.nn.Module](constructor: Callable[[], M]) -> M:
    """The module, with its large parameters on the meta device. Buffers and other tensors have their values.

    A tensor is allocated before anything says that it will be a parameter. So every large one starts on the meta
    device, and the module is built again if some shape turns out to need values. The smallest suspect goes first.
    """
    real_shapes: set[Shape] = set()
    while True:
        mode = _LargeOnMeta(real_shapes)
        try:
            with mode, torch.nn.modules.module.register_module_parameter_registration_hook(mode.note_parameter):
                module = constructor()
        except (NotImplementedError, RuntimeError, TypeError):  # as PyTorch refuses to read a meta tensor
            suspects = mode.shapes_of_other_tensors()
            if not suspects:
                raise
        else:
            lacking = _shapes_without_values(module)
            if not (lacking and mode.meta_shapes):
                return module
            suspects = (lacking & mode.meta_shapes) or mode.shapes_of_other_tensors() or mode.meta_shapes
        real_shapes.add(min(suspects, key=math.prod))


def allocate(parameter: torch.Tensor) -> None:
    """Move a meta parameter to the host in place. Its memory is not touched, so it costs none until it is written."""
    real = torch.empty_like(parameter, device="cpu").requires_grad_(parameter.requires_grad)
    real.__class__ = type(parameter)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


class _LargeOnMeta(TorchFunctionMode):
    """A mode that creates each large tensor on the meta device, unless its shape is among `real_shapes`."""

    def __init__(self, real_shapes: set[Shape]) -> None:
        super().__init__()
        self._real_shapes = real_shapes
        self._parameter_shapes: set[Shape] = set()
        self.meta_shapes: set[Shape] = set()

    @delegates
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES and "out" not in kwargs:
            empty = function(*args, **kwargs | {"device": "meta"})
            shape = tuple(empty.shape)
            if math.prod(shape) >= _LARGE and shape not in self._real_shapes:
                self.meta_shapes.add(shape)
                return empty
        return function(*args, **kwargs)

    def note_parameter(self, module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None:
            self._parameter_shapes.add(tuple(parameter.shape))

    def shapes_of_other_tensors(self) -> set[Shape]:
        """The shapes that were put on the meta device and that no parameter has."""
        return self.meta_shapes - self._parameter_shapes


def _shapes_without_values(root: torch.nn.Module) -> set[Shape]:
    """The shapes of the buffers and tensor attributes that are on the meta device."""
    attributes = (value for module in root.modules() for value in vars(module).values())
    tensors = [*root.buffers(), *filter(torch.is_tensor, attributes)]
    return {tuple(x.shape) for x in tensors if x.is_meta and not isinstance(x, torch.nn.Parameter)}
