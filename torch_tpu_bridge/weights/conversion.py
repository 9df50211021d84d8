"""Converts saved tensors to the names and layouts that Transformers' own loader would give them."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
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
# The saved tensors that make up one weight. By each one's key: the converter's pattern that it fits, and the tensor.
type _Pieces = Mapping[str, tuple[str, Any]]

# Older releases of Transformers saved these buffers, which models now compute.
OBSOLETE = r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$"
# Where a multimodal checkpoint keeps its text model, which is all that some causal classes are.
_TEXT_MODELS = "language_model", "text_model"


class Conversion:
    """Transformers' renaming and merging rules for one module, applied to a stream of saved tensors."""

    def __init__(self, module: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(module)
        self._module = module
        self._wanted = module.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def match(self, key: str) -> tuple[str, str | None]:
        """The module's name for a saved key, and the pattern of the converter that it goes through, if any."""
        prefix = self._module.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._wanted)
        if name not in self._wanted and key in self._wanted:
            return key, None
        owner, _, within = key.partition(".")
        if name not in self._wanted and owner in _TEXT_MODELS:
            inner_name, inner_pattern = self.match(within)
            if inner_name in self._wanted:
                return inner_name, inner_pattern
        return name, pattern

    def targets(self, key: str) -> list[str]:
        """The weights that a saved key goes into."""
        name, pattern = self.match(key)
        patterns = self._converter(pattern).target_patterns if pattern else []
        return [name.replace(patterns[0], each) for each in patterns] or [name]

    def __call__(self, saved: Iterable[Named], strict: bool = False) -> Iterator[Named]:
        """Convert saved tensors to the module's weights. Unexpected ones raise if `strict`, and otherwise warn.

        The pieces of a weight, such as its experts, may come in any order, and are held until they are all there.
        """
        pending: dict[str, dict[str, Named]] = defaultdict(dict)
        unexpected = []
        for key, tensor in saved:
            name, pattern = self.match(key)
            if name not in self._wanted:
                unexpected.append(key)
            elif pattern is None:
                yield name, self._oriented(name, tensor)
            else:
                pending[name][key] = pattern, tensor
                if self._is_complete(name, pending[name]):
                    yield from self._convert(name, pending.pop(name))
        for name, pieces in pending.items():
            yield from self._convert(name, pieces)

        ignored = "|".join([*OBSOLETE, *(self._module._keys_to_ignore_on_load_unexpected or ())])
        unexpected = [key for key in unexpected if not re.search(ignored, key)]
        if unexpected:
            model = type(self._module).__name__
            examples = ", ".join(unexpected[:5])
            if strict:
                raise CheckpointError(f"{model} has no weights named {examples}.")
            warnings.warn(f"{model} has no use for {len(unexpected)} saved weights: {examples}", stacklevel=2)

    def _oriented(self, name: str, weight: torch.Tensor | HostQuantized) -> torch.Tensor | HostQuantized:
        """Transpose a quantized matrix that was saved as `[out, in]` if its module holds it as `[in, out]`."""
        if not (isinstance(weight, HostQuantized) and weight.by_output and weight.axis == -1):
            return weight
        owner = self._module.get_submodule(name.rpartition(".")[0])
        return weight.swapped() if isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False) else weight

    def _converter(self, pattern: str) -> WeightConverter:
        return next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)

    def _is_complete(self, name: str, pieces: _Pieces) -> bool:
        """Whether these are all the pieces of a weight, so that it can be converted before the stream ends."""
        patterns = {pattern for pattern, _ in pieces.values()}
        converter = self._converter(next(iter(patterns)))
        if len(converter.target_patterns) > 1:
            return len(converter.source_patterns) == 1 and "*" not in converter.source_patterns[0]
        return sum(tensor.numel() for _, tensor in pieces.values()) == self._wanted[name].numel()

    def _convert(self, name: str, pieces: _Pieces) -> Iterator[Named]:
        """Merge a weight's pieces. Quantized values, scales and zeros are each merged as the weight would be."""
        tensors = [tensor for _, tensor in pieces.values()]
        encodings = {tensor.encoding if isinstance(tensor, HostQuantized) else None for tensor in tensors}
        if len(encodings) > 1:
            raise CheckpointError(f"The saved parts of the weight {name} are not quantized alike.")
        first = tensors[0]
        if not isinstance(first, HostQuantized):
            yield from self._join(name, pieces)
            return
        joined = {}
        for role in first.parts:
            of_role = {key: (pattern, tensor.parts[role]) for key, (pattern, tensor) in pieces.items()}
            joined[role] = dict(self._join(name, of_role))
        for target, values in joined["values"].items():
            parts: dict[str, Any] = {role: by_target[target] for role, by_target in joined.items()}
            axes = [axis for axis in range(-values.ndim, 0) if parts["scales"].shape[axis] != values.shape[axis]]
            if axes not in ([-1], [-2]):
                raise CheckpointError(f"The weight {target} is rearranged in a way that its scales cannot follow.")
            yield target, self._oriented(target, replace(first, **parts, axis=axes[0]))

    def _join(self, name: str, pieces: _Pieces) -> Iterator[tuple[str, torch.Tensor]]:
        """Run Transformers' converter on plain tensors."""
        pattern, _ = next(iter(pieces.values()))
        converter = copy.deepcopy(self._converter(pattern))
        for key in sorted(pieces, key=dot_natural_key):
            converter.add_tensor(name, key, *pieces[key])
        try:
            converted = converter.convert(name, model=self._module, config=self._module.config)
        except Exception as error:  # whatever PyTorch raises for parts that do not fit together
            raise CheckpointError(
                f"Cannot make the weight {name} from its {len(pieces)} saved parts: {error}"
            ) from error
        for target, tensor in converted.items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor
