"""A model's weight files, single or sharded, as tensors by name."""

from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from ..errors import CheckpointError
from .faults import damage
from .source import Source

_NAMES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME


def find_weight_files(source: Source, config: PreTrainedConfig) -> list[str]:
    """The files that hold a model's weights, by Transformers' rule. Any others in its folder are passed over.

    That is the first there is of `model.safetensors`, the shards in its index, and the same two as `.bin` files.
    """
    found = next(filter(None, map(source.find, _names(config))), None)
    if not found:
        return []
    if not found.endswith(".json"):
        return [found]
    with source.reading("the weights", Path(found).name):
        return get_checkpoint_shard_files(source.name, found, **source.hub_kwargs)[0]


def _names(config: PreTrainedConfig) -> Sequence[str]:
    """The file names to try, in order. A config may name a file in place of the usual ones."""
    named = getattr(config, "transformers_weights", None)
    return [Path(named).name] if named else _NAMES


class WeightFiles:
    """A model's tensors by name. `homes` gives each tensor's file."""

    def __init__(self, source: Source, config: PreTrainedConfig) -> None:
        files = find_weight_files(source, config)
        if not files:
            without_indexes = _names(config)[::2]
            raise source.lacks(" or ".join(without_indexes))
        self._open: dict[str, dict[str, torch.Tensor]] = {}
        self.homes = {key: file for file in files for key in self._keys(file)}

    def read(self, key: str) -> torch.Tensor:
        file = self.homes[key]
        if not file.endswith(".safetensors"):
            return self._unpickled(file)[key]
        with safe_open(file, "pt") as tensors:  # closed at once, so that the pages read do not add up
            return tensors.get_tensor(key)

    def describe(self, key: str) -> torch.Tensor:
        """A tensor's shape and dtype, on the meta device. None of its values is read."""
        file = self.homes[key]
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as tensors:
                header = tensors.get_slice(key)
                if dtype := str_to_torch_dtype.get(header.get_dtype()):
                    return torch.empty(header.get_shape(), dtype=dtype, device="meta")
        return self.read(key).to("meta")  # it is only mapped into memory

    def _keys(self, file: str) -> list[str]:
        try:
            if not file.endswith(".safetensors"):
                return list(self._unpickled(file))
            with safe_open(file, "pt") as tensors:
                return tensors.keys()
        except Exception as error:  # each format has its own
            cause = f"{str(error).partition('. ')[0] or 'it ends early'}. Download or copy it again"
            if isinstance(error, UnpicklingError | TypeError):
                cause = "PyTorch's weights-only loader refuses it, and a pickle is never run. Get it as safetensors"
            raise CheckpointError(damage([Path(file)]) or f"Cannot read {file}: {cause}.") from error

    def _unpickled(self, file: str) -> dict[str, torch.Tensor]:
        """The tensors of a `.bin` file. One file is open at a time."""
        if file not in self._open:
            self._open.clear()
            saved = dict(load_state_dict(file, weights_only=True))
            self._open[file] = {key: torch.Tensor.detach(tensor) for key, tensor in saved.items()}
        return self._open[file]
