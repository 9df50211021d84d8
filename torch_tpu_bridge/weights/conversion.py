"""Gives saved tensors the names and forms that Transformers' own loader would."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from ..errors import CheckpointError
from .quantization.host import HostQuantized

type Named = tuple[str, torch.Tensor | HostQuantized]

# Older releases of Transformers saved these buffers, which models now compute.
OBSOLETE = r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$"


class Conversion:
    def __init__(self, module: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(module)
        self._module, self._wanted = module, module.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def match(self, key: str) -> tuple[str, str | None]:
        """The module's name for a saved key, and the pattern of the converter that it goes through, if any."""
        prefix = self._module.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._wanted)
        return (key, None) if name not in self._wanted and key in self._wanted else (name, pattern)

    def targets(self, key: str) -> list[str]:
        """The weights that a saved key goes into."""
        name, pattern = self.match(key)
        patterns = self._converter(pattern).target_patterns if pattern else []
        return [name.replace(patterns[0], each) for each in patterns] or [name]

    def __call__(self, saved: Iterable[Named], strict: bool = False) -> Iterator[Named]:
        """The parts of a weight, such as its experts, may come in any order, and are held until they are all there."""
        parts: dict[str, dict[str, Named]] = defaultdict(dict)
        strangers = []
        for key, tensor in saved:
            name, pattern = self.match(key)
            if name not in self._wanted:
                strangers.append(key)
            elif pattern is None:
                yield name, self._oriented(name, tensor)
            else:
                parts[name][key] = pattern, tensor
                if self._complete(name, parts[name]):
                    yield from self._convert(name, parts.pop(name))
        for name, held in parts.items():
            yield from self._convert(name, held)
        ignored = "|".join([*OBSOLETE, *(self._module._keys_to_ignore_on_load_unexpected or ())])
        if strangers := [key for key in strangers if not re.search(ignored, key)]:
            model, some = type(self._module).__name__, ", ".join(strangers[:5])
            if strict:
                raise CheckpointError(f"{model} has no weights named {some}.")
            warnings.warn(f"{model} has no use for {len(strangers)} saved weights: {some}", stacklevel=2)

    def _oriented(self, name: str, weight: torch.Tensor | HostQuantized) -> torch.Tensor | HostQuantized:
        if not (isinstance(weight, HostQuantized) and weight.by_output and weight.axis == -1):
            return weight
        owner = self._module.get_submodule(name.rpartition(".")[0])
        return weight.swapped() if isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False) else weight

    def _converter(self, pattern: str) -> Any:
        return next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)

    def _complete(self, name: str, held: dict[str, Named]) -> bool:
        patterns = {pattern for pattern, _ in held.values()}
        converter = self._converter(next(iter(patterns)))
        if len(converter.target_patterns) > 1:
            return len(converter.source_patterns) == 1 and "*" not in converter.source_patterns[0]
        return sum(tensor.numel() for _, tensor in held.values()) == self._wanted[name].numel()

    def _convert(self, name: str, held: dict[str, Any]) -> Iterator[Named]:
        """Values, scales and zeros are each stacked and joined as the weight would be."""
        kinds = {x.encoding if isinstance(x, HostQuantized) else None for _, x in held.values()}
        if len(kinds) > 1:
            raise CheckpointError(f"The saved parts of the weight {name} are not quantized alike.")
        if not isinstance(first := next(iter(held.values()))[1], HostQuantized):
            yield from self._join(name, held)
            return
        each = {
            part: dict(self._join(name, {key: (pattern, x.parts[part]) for key, (pattern, x) in held.items()}))
            for part in first.parts
        }
        for target, values in each["values"].items():
            parts: dict[str, Any] = {part: made[target] for part, made in each.items()}
            axes = [axis for axis in range(-values.ndim, 0) if parts["scales"].shape[axis] != values.shape[axis]]
            if axes not in ([-1], [-2]):
                raise CheckpointError(f"The weight {target} is rearranged in a way that its scales cannot follow.")
            yield target, self._oriented(target, replace(first, **parts, axis=axes[0]))

    def _join(self, name: str, held: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        converter = copy.deepcopy(self._converter(next(iter(held.values()))[0]))
        for key in sorted(held, key=dot_natural_key):
            converter.add_tensor(name, key, *held[key])
        try:
            made = converter.convert(name, model=self._module, config=self._module.config)
        except Exception as error:  # whatever PyTorch raises for parts that do not fit together
            raise CheckpointError(f"Cannot make the weight {name} from its {len(held)} saved parts: {error}") from error
        for target, tensor in made.items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor
