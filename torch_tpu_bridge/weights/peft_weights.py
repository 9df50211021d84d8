"""A module's weights with its PEFT adapters merged and its pruning masks applied. It is left as it is."""

import copy
import sys
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn.utils import prune

from ..errors import InputError, cause_of


class MergedWeight(partial[torch.Tensor]):
    """A weight that is merged when it is called for, so that only one layer is copied at a time."""


def materialized(weight: Any) -> Any:
    """The weight itself, or its values if it is a `MergedWeight`."""
    return weight() if isinstance(weight, MergedWeight) else weight


def adapted_layers(module: torch.nn.Module) -> dict[str, Any]:
    """The outermost layers that PEFT has wrapped, by their paths."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    layers: dict[str, Any] = {}
    for path, submodule in module.named_modules(remove_duplicate=False):
        if isinstance(submodule, BaseTunerLayer | AuxiliaryTrainingWrapper) and not _inside(path, layers):
            layers[path] = submodule
    return layers


def merged_state(module: torch.nn.Module) -> dict[str, torch.Tensor | MergedWeight]:
    """The `state_dict` with adapters merged and masks applied, under the base model's names."""
    layers = adapted_layers(module)
    state = {name: tensor for name, tensor in _masked_state(module).items() if not _inside(name, layers)}
    merge = lru_cache(1)(_merged)  # a layer's weight and bias are asked for in turn

    def merged(layer: torch.nn.Module, name: str) -> torch.Tensor:
        return merge(layer)[name]

    for path, layer in layers.items():
        state |= {f"{path}.{name}": MergedWeight(merged, layer, name) for name in _masked_state(base_layer(layer))}
    for wrapped_prefix, prefix in _wrapped_paths(module).items():
        state = {_with_prefix(name, wrapped_prefix, prefix): weight for name, weight in state.items()}
    return state


def pruned_names(layer: torch.nn.Module) -> list[str]:
    """The layer's weights that `torch.nn.utils.prune` has given a mask."""
    hooks = layer._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


def _masked_state(module: torch.nn.Module) -> dict[str, torch.Tensor | MergedWeight]:
    """The `state_dict` with one entry for each pruned weight, under its own name."""
    state: dict[str, Any] = module.state_dict()
    for path, layer in module.named_modules(remove_duplicate=False):
        for name in (f"{path}.{own}".removeprefix(".") for own in pruned_names(layer)):
            state[name] = MergedWeight(torch.mul, state.pop(f"{name}_orig"), state.pop(f"{name}_mask"))
    return state


def _masked_copy(layer: torch.nn.Module) -> Any:
    """A deep copy in which pruning is permanent."""
    masked = [getattr(part, name) for part in layer.modules() for name in pruned_names(part)]
    layer = copy.deepcopy(layer, {id(x): x.detach() for x in masked})  # a result of autograd cannot be copied
    for part in layer.modules():
        for name in pruned_names(part):
            prune.remove(part, name)
    return layer


def _with_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _inside(path: str, layers: dict[str, Any]) -> bool:
    """Whether `path` is below one of the paths in `layers`."""
    return any(path[:end] in layers for end, letter in enumerate(path) if letter == ".")


def _wrapped_paths(root: torch.nn.Module) -> dict[str, str]:
    """For each PEFT model in `root`: the prefix of its base model's names, and the prefix that they had before."""
    if "peft" not in sys.modules:
        return {}
    from peft import PeftMixedModel, PeftModel

    paths = {}
    for path, submodule in root.named_modules():
        if isinstance(submodule, PeftModel | PeftMixedModel):
            for config in submodule.peft_config.values():
                if config.is_prompt_learning or config.is_adaption_prompt or config.peft_type == "XLORA":
                    raise _unmergeable(f"{type(config).__name__} adds more than weights")
            prefix = f"{path}." if path else ""
            paths[f"{prefix}base_model.model."] = prefix
    return paths


def base_layer(layer: Any) -> torch.nn.Module:
    """The layer that PEFT wrapped."""
    layer = getattr(layer, "original_module", layer)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _merged(layer: Any) -> dict[str, torch.Tensor]:
    """A layer's weights with its adapters merged. PEFT merges a copy, in float32 so that the sum is rounded once."""
    try:
        layer = _masked_copy(layer).float()
        if layer.disable_adapters:
            for submodule in layer.modules():
                if vars(submodule).get("merged_adapters"):
                    submodule.unmerge()
            return base_layer(layer).state_dict()
        if vars(layer).get("merged_adapters"):
            return base_layer(layer).state_dict()
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(True, False, None).state_dict()
        layer.merge()
        return base_layer(layer).state_dict()
    except Exception as error:  # each of PEFT's methods refuses in its own way
        raise _unmergeable(cause_of(error)) from error


def _unmergeable(cause: str) -> InputError:
    return InputError(f"The PEFT adapter cannot be merged into weights. {cause}. Generate with the PEFT model itself.")
