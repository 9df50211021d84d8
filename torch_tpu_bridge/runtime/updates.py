"""New weights for a model that is running, in whatever form a trainer holds them."""

from collections.abc import Callable, ItemsView, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from ..errors import InputError
from ..ops.tensor import to_torch

type NameMap = Mapping[str, str | None] | Callable[[str], str | None] | None
_FLAX_NAMES = "kernel", "embedding", "scale"


class Update:
    """Each pass over it brings the tensors to the host one at a time, so that it can be checked and then used."""

    def __init__(self, weights: Any, mapping: NameMap) -> None:
        if not (mapping is None or isinstance(mapping, Mapping) or callable(mapping)):
            raise InputError(f"The mapping must be a dict or a function, not {type(mapping).__name__}.")
        self._arrays: dict[str, tuple[Any, bool]] = {}
        if hasattr(weights, "peft_config"):
            raise InputError("The new weights are a PEFT model. Give its base model, or the result of merging it.")
        weights = getattr(weights, "_orig_mod", weights)  # from torch.compile
        for given, array in _named(weights.state_dict() if isinstance(weights, torch.nn.Module) else weights):
            name = mapping.get(given, given) if isinstance(mapping, Mapping) else mapping(given) if mapping else given
            if name is not None:
                path, _, last = str(name).rpartition(".")
                flax = last in _FLAX_NAMES and not isinstance(array, torch.Tensor)
                if (name := f"{path}.weight" if flax else name) in self._arrays:
                    raise InputError(f"Two of the new weights are named {name}.")
                self._arrays[name] = array, given.endswith(".kernel") and array.ndim == 2
        if not self._arrays:
            raise InputError("There are no new weights.")

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, (array, transposed) in self._arrays.items():
            if isinstance(array, torch.Tensor) and array.is_meta:
                raise InputError(f"The new {name} is on the meta device, and so has no values.")
            if not isinstance(array, torch.Tensor):
                array = to_torch(np.asarray(array), getattr(torch, array.dtype.name))
            if not (tensor := array.detach().cpu()).float().isfinite().all():
                raise InputError(f"The new {name} holds NaN or infinity.")
            yield name, tensor.T if transposed else tensor


def _joined(path: str, key: Any) -> str:
    return ".".join(map(str, [*([path] if path else []), *(key if isinstance(key, tuple) else [key])]))


def _named(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if path and hasattr(tree, "get_value"):  # a variable of Flax's
        yield path, tree.get_value()
    elif path and isinstance(tree, torch.Tensor | np.ndarray | jax.Array):
        yield path, tree
    elif isinstance(tree, Mapping) or (path and isinstance(tree, list | tuple)):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(part, _joined(path, key))
    elif not path and isinstance(tree, Iterator | list | tuple | ItemsView):
        for pair in tree:
            yield from (
                _named(pair[1], _joined("", pair[0])) if isinstance(pair, tuple) and len(pair) == 2 else _named(None)
            )
    else:
        what = f"The new {path} must be a tensor" if path else "The new weights must be a module or named tensors"
        raise InputError(f"{what}, not {type(tree).__name__}.")
