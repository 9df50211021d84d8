"""The one place that chooses a model's implementation, and loads it."""

import copy
import re
from collections.abc import Iterator
from typing import Any, cast

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader

from ..errors import InputError, UnsupportedError, cause_of
from ..impl import chosen_impl
from ..loading.checkpoint import Checkpoint
from ..loading.conversion import Conversion, Named
from ..loading.source import Source
from ..overrides.choice import try_override
from ..quantization.formats import format_of
from ..quantization.scheme import Quantization
from ..runtime.batch import Limits
from ..runtime.cache import check_fit
from ..runtime.routes import wrap, wrap_with_images
from ..wrappers.base import CausalModel, Target
from ..wrappers.pooling import PoolingModel, auto_class
from ..wrappers.shelf import Params
from ..wrappers.transformers import build_module
from .native import VllmForCausalLM
from .registry import vllm_has
from .support import quantization_of, takes_images

logger = init_logger("vllm.torch_tpu_bridge")

# The only place that names model families: those whose class in vLLM, run eagerly, differs from Transformers'.
_DIFFERENT = {
    "ApertusForCausalLM": "rounds the activation's parameters to bfloat16",
    "Cohere2ForCausalLM": "has a sliding window one token wider than Transformers'",
    "Cohere2MoeForCausalLM": "has a sliding window one token wider than Transformers'",
    "Gemma3nForCausalLM": "does not give Transformers' logits",
}


def load_model(
    config: VllmConfig, target: Target, limits: Limits, room: int, weights: bool
) -> tuple[CausalModel, Params]:
    """`room` is how many bytes the weights may take on each device. They are loaded only if `weights` is true."""
    settings, dummy = config.model_config, config.load_config.load_format == "dummy"
    architecture, dtype, asked = settings.architectures[0], cast(torch.dtype, settings.dtype), quantization_of(config)
    checkpoint = _with_scales(config, asked) if weights and not dummy else None
    target = target._replace(quantization=checkpoint.quantization(asked) if checkpoint else asked)

    def filled(model: CausalModel, reason: str) -> tuple[CausalModel, Params]:
        check_fit(model, room)
        if dummy or not weights:
            return model, model.random_weights() if weights else {}
        if isinstance(model, VllmForCausalLM):
            return model, model.load_checkpoint()
        stream = checkpoint.stream(model.module) if checkpoint else _stream(config, model.module, reason)
        return model, model.load_weights(stream)

    revision = settings.code_revision or settings.revision

    def build(paged: bool = True, auto: Any = None) -> Any:
        return build_module(_hf_config(config), dtype, settings.trust_remote_code, paged, revision, auto)

    if settings.runner_type == "pooling":
        classifies = settings.convert_type == "classify" or architecture.endswith("Classification")
        try:
            pooling = PoolingModel(build(auto=auto_class(architecture, classifies)), target)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{architecture} cannot be served by --runner pooling. {cause_of(error)}."
            ) from error
        logger.info("%s runs as Transformers' %s, since it pools.", architecture, type(pooling.module).__name__)
        return filled(pooling, "it pools")
    if takes_images(config):
        if not isinstance(seeing := wrap_with_images(build, target), str):
            logger.info("%s runs as torch-tpu-bridge's TransformersForCausalLM, since it takes images.", architecture)
            return filled(seeing, "it takes images")
        logger.warning("%s", seeing)
    if chosen_impl() == "flax_nnx" and target.taps:
        logger.warning("A Flax override gives EAGLE-3 no hidden states, so the model runs through PyTorch.")
    elif chosen_impl() == "flax_nnx":
        own = settings.hf_config if type(settings.hf_config).__module__.startswith("vllm") else _hf_config(config)
        found = try_override(own, dtype, target, settings.trust_remote_code, lambda module: module)
        if not isinstance(found, str):
            logger.info("%s runs as the Flax override %s.", architecture, type(found.module).__name__)
            return filled(found, "a Flax override was asked for")
        logger.warning("%s", found)
    if not (reason := _why_not_native(config, target, checkpoint)):
        pristine = copy.deepcopy(settings.hf_config)
        try:
            native, params = filled(VllmForCausalLM(config, target), "")
        except InputError:
            raise
        except Exception as error:  # vLLM's classes fail in many ways off a GPU
            logger.debug("vLLM's class failed.", exc_info=True)
            reason, settings.hf_config = f"vLLM's class cannot be used: {cause_of(error)}", pristine
            config.compilation_config.static_forward_context.clear()
        else:
            kind = type(native.module)
            logger.info("%s runs as vLLM's %s.%s, the default.", architecture, kind.__module__, kind.__name__)
            return native, params
    logger.info("%s runs as torch-tpu-bridge's TransformersForCausalLM, since %s.", architecture, reason)
    if (model := wrap(build, target, limits)).why_not_paged:
        logger.info("It takes the dense route. %s.", model.why_not_paged)
    return filled(model, reason)


def _why_not_native(config: VllmConfig, target: Target, checkpoint: Checkpoint | None) -> str | None:
    settings, architecture = config.model_config, config.model_config.architectures[0]
    if chosen_impl() == "transformers" or settings.model_impl == "transformers":
        return "it was asked for"
    if target.adapters or target.taps:
        return f"{'adapters' if target.adapters else 'EAGLE-3 drafts'} are made for Transformers' modules"
    if target.compiler.mesh.is_multi_process:
        return "vLLM's class would read all the weights on every host"
    if architecture in _DIFFERENT:
        return f"vLLM's class {_DIFFERENT[architecture]}"
    if re.search("'(dynamic|longrope)'", str(getattr(settings.hf_text_config, "rope_parameters", ""))):
        return "vLLM's class fixes its rotary frequencies at start-up, and Transformers' follow each sequence"
    if checkpoint or format_of(settings.hf_config):
        return "vLLM's class reads a quantized checkpoint only into GPU kernels"
    return None if vllm_has(architecture) else "vLLM has no class for it"


def _with_scales(config: VllmConfig, asked: Quantization) -> Checkpoint | None:
    """The checkpoint, if it has scales. We read those ourselves, since their shapes decide those of the programs."""
    settings = config.model_config
    source, quantized = Source(settings.model, settings.revision), format_of(settings.hf_config)
    if quantized and (name := config.load_config.load_format) not in ("auto", "hf", "safetensors"):
        raise UnsupportedError(f"--load-format ({name}) is not supported for a quantized checkpoint.")
    if not quantized and not (asked.cache and any(map(source.find, (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)))):
        return None
    checkpoint = Checkpoint(source, settings.hf_config)
    return checkpoint if quantized or checkpoint.cache_scales else None


def _stream(config: VllmConfig, module: Any, reason: str) -> Iterator[Named]:
    loader = get_model_loader(config.load_config)
    if type(loader).get_all_weights is BaseModelLoader.get_all_weights:
        name = config.load_config.load_format
        raise UnsupportedError(
            f"--load-format ({name}) loads only vLLM's own classes, and none is used since {reason}."
        )
    return Conversion(module)(loader.get_all_weights(config.model_config, module))


def _hf_config(config: VllmConfig) -> PreTrainedConfig:
    settings, hf_config = config.model_config, config.model_config.hf_config
    source = Source(settings.hf_config_path or settings.model, settings.revision, settings.trust_remote_code)
    if not settings.hf_overrides and source.find("config.json"):  # vLLM has rewritten its copy to suit its own classes
        hf_config = source.config()
        if type(hf_config).__module__.startswith("vllm") and (own := CONFIG_MAPPING_NAMES.get(hf_config.model_type)):
            # vLLM has put a class of its own in the place of Transformers', and it may read the file differently.
            hf_config = getattr(transformers, own).from_pretrained(source.name, **source.where)
    elif type(hf_config).__module__.startswith("vllm") and type(hf_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"--hf-overrides is not supported for {hf_config.model_type}.")
    return hf_config
