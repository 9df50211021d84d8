"""New weights for a model that is running, in whatever form a trainer holds them."""

from collections.abc import Callable, ItemsView, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import InputError
from ..ops.tensor import to_torch
from ..tracing.attributes import configs
from .architecture import differences, layer_numbers, stack_of
from .conversion import Conversion
from .peft_weights import MergedWeight, adapted_layers, materialized, merged_state

type NameMap = Mapping[str, str | None] | Callable[[str], str | None] | None
_FLAX_NAMES = "kernel", "embedding", "scale"
_WAY_OUT = "Save the module and load it anew. To replace weights by name regardless, give them in a dict."


class _NewWeight(NamedTuple):
    """A weight as it was given. A Flax kernel is `transposed`: it is `[in, out]`, where PyTorch has `[out, in]`."""

    array: Any
    transposed: bool


class WeightUpdate:
    """New weights under the loaded model's names, as an iterable of named tensors.

    Each pass over it brings the tensors to the host one at a time, so that it can be checked and then used.
    """

    def __init__(self, weights: object, mapping: NameMap) -> None:
        if not (mapping is None or isinstance(mapping, Mapping) or callable(mapping)):
            raise InputError(f"The mapping must be a dict or a function, not {type(mapping).__name__}.")
        self._weights: dict[str, _NewWeight] = {}
        weights = getattr(weights, "_orig_mod", weights)  # from torch.compile
        self._module = weights if isinstance(weights, torch.nn.Module) else None
        self._drops_layers = False
        self.has_adapters = self._module is not None and bool(adapted_layers(self._module))
        tree = weights if self._module is None else merged_state(self._module)
        for given, array in _named(tree):
            name = _renamed(given, mapping)
            if name is None:
                self._drops_layers |= stack_of(given) is not None
                continue
            path, _, last = str(name).rpartition(".")
            if last in _FLAX_NAMES and not isinstance(array, torch.Tensor | MergedWeight):
                name = f"{path}.weight"
            if name in self._weights:
                raise InputError(f"Two of the new weights are named {name}.")
            self._weights[name] = _NewWeight(array, transposed=given.endswith(".kernel") and array.ndim == 2)
        if not self._weights:
            raise InputError("There are no new weights.")

    def check(self, loaded: torch.nn.Module, config: PreTrainedConfig) -> None:
        """Raise if the weights are those of a module that computes otherwise than `loaded`, whose config is given."""
        if self._module is None:
            return
        new = type(self._module).__name__
        new_config = next(iter(configs(self._module)), None)  # the outermost model's
        if new_config and (changed := differences(new_config, config)):
            raise InputError(f"{new} is not configured as the loaded model is: {'; '.join(changed)}. {_WAY_OUT}")
        self._check_ties(loaded)
        layers = _layers(self._module)
        wanted = _layers(loaded)
        if not layers and not isinstance(self._module, PreTrainedModel):
            return  # it is one part of a model, which the mapping puts in its place
        if len(layers) != len(wanted):
            raise InputError(f"{new} has {len(layers)} layers, but the loaded model has {len(wanted)}. {_WAY_OUT}")
        if missing := self._missing_from_layers(loaded):
            raise InputError(f"The layers of {new} lack {', '.join(missing[:5])}. {_WAY_OUT}")

    def _check_ties(self, loaded: torch.nn.Module) -> None:
        """Raise if an adapter breaks a tie between weights.

        An adapter on the head or the embedding alone makes two weights of what the loaded model holds as one.
        """
        for pair in getattr(loaded, "all_tied_weights_keys", {}).items():
            arrays = [self._weights[name].array for name in pair if name in self._weights]
            if len(arrays) == 2 and any(isinstance(x, MergedWeight) for x in arrays):
                first, second = (materialized(x).float() for x in arrays)
                if not first.equal(second):
                    raise InputError(
                        f"The adapter makes {' and '.join(pair)} differ, but they are tied in the loaded model. Save "
                        "the adapter and load the model with adapter=, which unties them. Then sync_weights takes it."
                    )

    def _missing_from_layers(self, loaded: torch.nn.Module) -> list[str]:
        """The weights that would keep their old values, in the lists of layers that get new ones."""
        if self._drops_layers or not isinstance(loaded, PreTrainedModel):  # vLLM's classes fuse and rename weights
            return []
        covered = self.targets(Conversion(loaded))
        stacks = set(map(stack_of, covered)) - {None}
        return [name for name in loaded.state_dict() if stack_of(name) in stacks and name not in covered]

    def targets(self, conversion: Conversion) -> set[str]:
        """The module's names for the weights that it replaces."""
        return {target for name in self._weights for target in conversion.targets(name)}

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._on_host(self._weights)

    def converted(self, conversion: Conversion, mesh: Mesh) -> Iterator[tuple[str, Any]]:
        """The weights under a module's own names. First come the JAX arrays that can stay on the devices.

        One that lies on a single device, where the mesh has others, goes through the host and needs no compile.
        """
        rest = dict(self._weights)
        for given, (array, transposed) in self._weights.items():
            if not _stays_on_devices(array, mesh):
                continue
            name, pattern = conversion.match(given)
            if not pattern:
                if not jax.device_get(jnp.isfinite(array).all()):
                    raise InputError(f"The new {given} holds NaN or infinity.")
                del rest[given]
                yield name, array.T if transposed else array
        yield from conversion(self._on_host(rest), strict=True)

    @staticmethod
    def _on_host(weights: Mapping[str, _NewWeight]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, (array, transposed) in weights.items():
            array = materialized(array)
            if isinstance(array, torch.Tensor) and array.is_meta:
                raise InputError(f"The new {name} is on the meta device, and so has no values.")
            if not isinstance(array, torch.Tensor):
                array = to_torch(np.asarray(array), getattr(torch, array.dtype.name))
            tensor = array.detach().cpu()
            if not tensor.float().isfinite().all():
                raise InputError(f"The new {name} holds NaN or infinity.")
            yield name, tensor.T if transposed else tensor


def _stays_on_devices(array: Any, mesh: Mesh) -> bool:
    """Whether it is a JAX array on several devices of the mesh's kind, or on the mesh's only one."""
    if not isinstance(array, jax.Array):
        return False
    devices: set[Any] = array.sharding.device_set
    is_same_kind = next(iter(devices)).client is mesh.devices.flat[0].client
    return is_same_kind and (len(devices) > 1 or devices == set(mesh.devices.flat))


def _renamed(name: str, mapping: NameMap) -> str | None:
    """The loaded model's name for a new weight, or None if the mapping drops it."""
    if isinstance(mapping, Mapping):
        return mapping.get(name, name)
    return mapping(name) if mapping else name


def _layers(module: torch.nn.Module) -> list[int]:
    return layer_numbers({name: x.numel() for name, x in module.named_parameters(remove_duplicate=False)})


def _joined(path: str, key: object) -> str:
    """Extend a dotted path by a key, which may itself be a tuple of keys."""
    keys = key if isinstance(key, tuple) else (key,)
    return ".".join(map(str, (path, *keys) if path else keys))


def _named(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts and lists, or an iterable of `(name, weight)`, to arrays with dotted names."""
    if path and hasattr(tree, "get_value"):  # a variable of Flax's
        yield path, tree.get_value()
    elif path and isinstance(tree, torch.Tensor | np.ndarray | jax.Array | MergedWeight):
        yield path, tree
    elif isinstance(tree, Mapping) or (path and isinstance(tree, list | tuple)):
        children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, child in children:
            yield from _named(child, _joined(path, key))
    elif not path and isinstance(tree, Iterator | list | tuple | ItemsView):
        for pair in tree:
            if not (isinstance(pair, tuple) and len(pair) == 2):
                raise _not_weights(None, path)
            key, child = pair
            yield from _named(child, _joined("", key))
    else:
        raise _not_weights(tree, path)


def _not_weights(value: object, path: str) -> InputError:
    what = f"The new {path} must be a tensor" if path else "The new weights must be a module or named tensors"
    return InputError(f"{what}, not {type(value).__name__}.")
