"""A model's weight files, single or sharded, as tensors by name."""

from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from ..errors import CheckpointError
from .faults import damage
from .source import Source

_NAMES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME


class WeightFiles:
    """`homes` gives each tensor's file. `filename` is the one that a config names in place of the usual ones."""

    def __init__(self, source: Source, filename: str | None = None) -> None:
        names = [Path(filename).name] if filename else _NAMES
        if not (found := next(filter(None, map(source.find, names)), None)):
            raise source.lacks(" or ".join(names[::2]))
        files = [found]
        if found.endswith(".json"):
            with source.reading("the weights", Path(found).name):
                files, _ = get_checkpoint_shard_files(source.name, found, **source.where)
        self._open: dict[str, dict[str, torch.Tensor]] = {}
        self.homes = {key: file for file in files for key in self._keys(file)}

    def read(self, key: str) -> torch.Tensor:
        if not (file := self.homes[key]).endswith(".safetensors"):
            return self._unpickled(file)[key]
        with safe_open(file, "pt") as tensors:  # closed at once, so that the pages read do not add up
            return tensors.get_tensor(key)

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
        """One file is open at a time."""
        if file not in self._open:
            self._open.clear()
            saved = dict(load_state_dict(file, weights_only=True))
            self._open[file] = {key: torch.Tensor.detach(tensor) for key, tensor in saved.items()}
        return self._open[file]
