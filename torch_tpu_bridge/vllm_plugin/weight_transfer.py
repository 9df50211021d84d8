"""The engines behind vLLM's weight-transfer calls. Its own need CUDA, so ours reads safetensors files."""

from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from vllm.config import VllmConfig
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

from ..errors import InputError, UnsupportedError

BACKEND = "safetensors"


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    """A part of an update: the paths of safetensors files that every host can read."""

    files: list[str]


class FileTransferEngine(WeightTransferEngine[WeightTransferInitInfo, FileUpdate]):
    """Passes the tensors of files to the model's `load_weights`, one at a time."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = FileUpdate

    def receive_weights(self, update_info: FileUpdate) -> None:
        files = update_info.files
        if not (isinstance(files, list) and all(isinstance(file, str) for file in files)):
            raise InputError("update_info's files must be a list of paths.")
        for file in files:
            try:
                tensors = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"The weights in {file} cannot be read: {error}.") from error
            model: Any = self.model
            model.load_weights((name, tensors.get_tensor(name)) for name in tensors.offset_keys())

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """A file needs no connection."""

    init_transfer_engine = start_weight_update = finish_weight_update = shutdown = _nothing


def make_engine(config: VllmConfig, model: torch.nn.Module) -> WeightTransferEngine | None:
    """The engine that `--weight-transfer-config` names: ours, or one that a plugin has registered."""
    if not (settings := config.weight_transfer_config):
        return None
    kind = (
        FileTransferEngine
        if settings.backend == BACKEND
        else WeightTransferEngineFactory._resolve_engine(settings.backend)
    )
    if kind.__module__.startswith("vllm."):
        raise UnsupportedError(
            f"The weight transfer backend {settings.backend} is not supported by torch-tpu-bridge. Use {BACKEND}."
        )
    return kind(settings, config, torch.device("cpu"), model)
