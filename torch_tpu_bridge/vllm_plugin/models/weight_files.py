"""Has vLLM's loaders read the files that `load` reads. Left alone, they take every `.safetensors` file in a folder."""

from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from ...weights.files import find_weight_files
from ...weights.source import Source
from ..support import TRANSFORMERS_FORMATS


def weight_source(config: VllmConfig, settings: ModelConfig) -> Source:
    return Source(settings.model, settings.revision, token=settings.hf_token, cache_dir=config.load_config.download_dir)


def weight_files(config: VllmConfig, settings: ModelConfig) -> list[str]:
    """The files that hold the weights, or none for a layout or a store that only vLLM knows."""
    load_format = config.load_config.load_format
    elsewhere = settings.model_weights or (envs.VLLM_USE_MODELSCOPE and not Path(settings.model).is_dir())
    if load_format not in TRANSFORMERS_FORMATS or settings.config_format not in ("auto", "hf") or elsewhere:
        return []
    files = find_weight_files(weight_source(config, settings), settings.hf_config)
    readable = load_format in ("auto", "hf") or all(file.endswith(".safetensors") for file in files)
    return files if readable else []


def make_loader(config: VllmConfig, settings: ModelConfig) -> Any:
    """vLLM's loader for `--load-format`. It keeps its way of reading, and is told what to read."""
    loader: Any = get_model_loader(config.load_config)
    if files := weight_files(config, settings):
        prepared: Any = str(Path(files[0]).parent), files, files[0].endswith(".safetensors"), ""
        if config.load_config.load_format == "runai_streamer":
            prepared = files
        prepare = loader._prepare_weights
        loader._prepare_weights = lambda name, *rest: prepared if name == settings.model else prepare(name, *rest)
    return loader
