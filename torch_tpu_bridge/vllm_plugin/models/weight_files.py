"""The weight files of a served checkpoint, which are those that `load` reads, and vLLM's loader for them."""

from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from ... import compat
from ...weights.files import find_weight_files
from ...weights.source import Source
from ..support import TRANSFORMERS_FORMATS


def weight_source(config: VllmConfig, settings: ModelConfig) -> Source:
    """Where the weights of the model that `settings` describes come from."""
    return Source(settings.model, settings.revision, token=settings.hf_token, cache_dir=config.load_config.download_dir)


def weight_files(config: VllmConfig, settings: ModelConfig) -> list[str]:
    """The files that hold the weights, or none for a layout or a store that only vLLM knows."""
    load_format = config.load_config.load_format
    if load_format not in TRANSFORMERS_FORMATS or settings.config_format not in ("auto", "hf"):
        return []
    on_modelscope = envs.VLLM_USE_MODELSCOPE and not Path(settings.model).is_dir()
    if settings.model_weights or on_modelscope:
        return []
    files = find_weight_files(weight_source(config, settings), settings.hf_config)
    readable = load_format in ("auto", "hf") or all(file.endswith(".safetensors") for file in files)
    return files if readable else []


def make_loader(config: VllmConfig, settings: ModelConfig) -> Any:
    """vLLM's loader for `--load-format`. It keeps its way of reading, and is told what to read."""
    loader = get_model_loader(config.load_config)
    if files := weight_files(config, settings):
        compat.set_weight_files(loader, settings.model, files)
    return loader
