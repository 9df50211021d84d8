"""Streams safetensors under the names and in the forms that Transformers' own loader would give them."""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from ..errors import CheckpointError
from .source import Source

# Older releases of Transformers saved these buffers, which models now compute.
_OBSOLETE = r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$"


class Checkpoint:
    """Reads only the files' headers until asked for tensors, and then holds one at a time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        if single := source.find(SAFE_WEIGHTS_NAME):
            files = [single]
        elif index := source.find(SAFE_WEIGHTS_INDEX_NAME):
            with source.reading("the weights"):
                files, _ = get_checkpoint_shard_files(source.name, index, revision=source.revision)
        else:
            raise CheckpointError(f"{source.name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}.")
        self._files: dict[str, str] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files.update(dict.fromkeys(tensors.keys(), file))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"Cannot read {file}: {_first_cut_off(file) or error}.") from error

    def dtype(self) -> torch.dtype:
        tensors = map(self._read, self._files)
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)

    def untie(self, module: PreTrainedModel) -> None:
        """As Transformers does, keep apart weights that the config ties if they were saved with different values."""
        stored, _ = self._match(module)
        for target, source in list(module.all_tied_weights_keys.items()):
            if target in stored and source in stored:
                first, second = (dict(self._convert(name, stored[name], module))[name] for name in (target, source))
                if not torch.equal(first, second):
                    warnings.warn(
                        f"The config ties {target} to {source}, but they differ, so both are loaded.", stacklevel=2
                    )
                    del module.all_tied_weights_keys[target]

    def stream(self, module: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
        stored, strangers = self._match(module)
        ignored = "|".join([*_OBSOLETE, *(module._keys_to_ignore_on_load_unexpected or ())])
        if strangers := [key for key in strangers if not re.search(ignored, key)]:
            some = ", ".join(strangers[:5])
            warnings.warn(
                f"{type(module).__name__} has no use for {len(strangers)} saved weights: {some}", stacklevel=2
            )
        for name, transform in tqdm(stored.items(), "Loading weights", unit=" tensors", leave=False, mininterval=0.5):
            yield from self._convert(name, transform, module)

    def _read(self, key: str) -> torch.Tensor:
        with safe_open(self._files[key], "pt") as tensors:  # closed at once, so that the pages read do not add up
            return tensors.get_tensor(key)

    def _match(self, module: PreTrainedModel) -> tuple[dict[str, Any], list[str]]:
        """For each of the module's names, the transform that makes it. Also the keys that match none."""
        rules, wanted = get_model_conversion_mapping(module), module.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        stored: dict[str, Any] = {}
        strangers = []
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, module.base_model_prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                strangers.append(key)
                continue
            if name not in stored:
                stored[name] = copy.deepcopy(by_pattern[pattern]) if pattern else WeightRenaming(key, name)
            stored[name].add_tensor(name, key, pattern or key, partial(self._read, key))
        return stored, strangers

    def _convert(self, name: str, transform: Any, module: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
        with self._source.reading(f"the weight {name}"):
            made = copy.deepcopy(transform).convert(name, model=module, config=module.config)
        for target, tensor in made.items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor


def _first_cut_off(file: str) -> str | None:
    """safetensors says only that a short file is incomplete. Its header, if that is whole, says what was lost."""
    try:
        with open(file, "rb") as stream:
            size, length = Path(file).stat().st_size, int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length if length < size else 0))
        ends = {name: 8 + length + entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        name = min((name for name, end in ends.items() if end > size), key=ends.__getitem__)
    except (OSError, ValueError, LookupError):
        return None
    return f"it is cut off in the weight {name}, at {size:,} of {max(ends.values()):,} bytes"
