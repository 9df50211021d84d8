"""Model selection and loading for the vLLM worker.

The model factory is given vLLM's config and a way to build vLLM's class, and what it chooses is loaded.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, cast

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader

from ...errors import CheckpointError, InputError, UnsupportedError, cause_of
from ...parallel.mesh import stages_of
from ...runtime.batch import BatchLimits
from ...runtime.cache import check_fit, size_state_pool, weight_bytes
from ...runtime.factory import ModelChoice, ModelFactory
from ...weights.checkpoint import Checkpoint
from ...weights.conversion import Conversion, Named
from ...weights.quantization.formats import format_of
from ...weights.remote_code import has_own_code, transformers_name
from ...weights.source import Source
from ...weights.store import Params
from ...wrappers.base import CausalModel
from ...wrappers.options import CompileOptions
from ...wrappers.pooling import auto_class
from ..audio import transcribes
from ..hf_overrides import complete_vllms_rope, overridden
from ..support import CHECKPOINT_FORMATS, quantization_of, serves_a_trainer, takes_images
from .agreement import check_agreement
from .native import VllmForCausalLM
from .registry import why_no_class
from .weight_files import make_loader, weight_files, weight_source

logger = init_logger("vllm.torch_tpu_bridge")

_LARGEST_ROPE_TABLE = 2**26  # entries


def load_model(
    config: VllmConfig, options: CompileOptions, limits: BatchLimits, free_bytes: int, weights: bool
) -> tuple[CausalModel, Params]:
    """Build the model that serves the config, and load its weights if `weights` is true.

    They may take `free_bytes` on each device. If vLLM's class fails to load them, the next choice is built instead.
    """
    dummy = config.load_config.load_format == "dummy"
    complete_vllms_rope(config.model_config)
    checkpoint = _checkpoint(config) if weights and not dummy else None
    asked = quantization_of(config)
    options = options._replace(quantization=checkpoint.quantization(asked) if checkpoint else asked)
    factory = make_factory(config, checkpoint)

    def load(choice: ModelChoice) -> Params:
        model = choice.model
        size_state_pool(free_bytes - weight_bytes(model), model, limits, config.cache_config.enable_prefix_caching)
        check_fit(model, free_bytes)
        if not weights:
            return {}
        if dummy:
            return model.random_weights()
        if isinstance(model, VllmForCausalLM):
            return model.load_checkpoint()
        return model.load_weights(_weights_for(config, model, checkpoint, choice.reason))

    choice = factory.build(options, limits, partial(vllm_class, config))
    try:
        params = load(choice)
    except (CheckpointError, UnsupportedError) as error:
        if not isinstance(choice.model, VllmForCausalLM):
            raise
        logger.debug("vLLM's class failed to load.", exc_info=True)
        choice = factory.build(options, limits, partial(_refuse, _cannot_be_used(error)))
        params = load(choice)
    logger.info("%s runs as %s.", config.model_config.architectures[0], choice)
    if choice.model.why_not_paged:
        logger.info("It takes the dense route. %s.", choice.model.why_not_paged)
    return choice.model, params


def saved_weights(config: VllmConfig, model: CausalModel) -> Iterable[Any]:
    """The checkpoint's weights, read anew, under the names that the model's `update_weights` takes."""
    if isinstance(model, VllmForCausalLM):
        return make_loader(config, config.model_config).get_all_weights(config.model_config, model.module)
    return _weights_for(config, model, _checkpoint(config), "the model was loaded as another")


def make_factory(config: VllmConfig, checkpoint: Checkpoint | None = None) -> ModelFactory:
    """The model factory for vLLM's config."""
    settings = config.model_config
    source = Source(
        settings.hf_config_path or settings.model,
        settings.revision,
        settings.trust_remote_code,
        code_revision=settings.code_revision,
        token=settings.hf_token,
    )
    # vLLM has rewritten its copy of the config to suit its own classes, so the file is read again if it can be.
    overrides_type = isinstance(settings.hf_overrides, dict) and "model_type" in settings.hf_overrides
    given_config = None
    if overrides_type or not source.find("config.json"):
        given_config = copy.deepcopy(settings.hf_config)
    pooling_class = None
    if settings.runner_type == "pooling":
        architecture = settings.architectures[0]
        classifies = settings.convert_type == "classify" or architecture.endswith("Classification")
        pooling_class = auto_class(architecture, classifies)
    return ModelFactory(
        source,
        cast(torch.dtype, settings.dtype),
        impl="transformers" if settings.model_impl == "transformers" else None,
        checkpoint=checkpoint,
        given_config=given_config,
        override=partial(overridden, settings),
        images=takes_images(config),
        audio=transcribes(settings),
        prompt_embeds=settings.enable_prompt_embeds,
        pooling_class=pooling_class,
        warn=partial(logger.warning, "%s"),
    )


def transformers_config(config: VllmConfig) -> PreTrainedConfig:
    """The config as Transformers reads it, or as vLLM does if Transformers has no such model."""
    factory = make_factory(config)
    return factory.config if _transformers_reads(config, factory) else config.model_config.hf_config


def vllm_class(config: VllmConfig, factory: ModelFactory, options: CompileOptions) -> VllmForCausalLM:
    """vLLM's class, if nothing speaks against it. Otherwise raise, and say what does."""
    settings = config.model_config
    has_reference = _transformers_reads(config, factory)
    if reason := _why_not_vllms(config, factory, options, has_reference):
        raise UnsupportedError(reason)
    pristine = copy.deepcopy(settings.hf_config)
    try:
        model = VllmForCausalLM(config, options)
        model.check_weights_are_used()
        if has_reference:
            check_agreement(model, config, pristine, factory)
    except UnsupportedError as error:
        logger.debug("vLLM's class failed.", exc_info=True)
        settings.hf_config = pristine
        raise UnsupportedError(_cannot_be_used(error)) from error
    return model


def _cannot_be_used(error: Exception) -> str:
    return f"vLLM's class cannot be used: {cause_of(error)}"


def _refuse(reason: str, factory: ModelFactory, options: CompileOptions) -> NoReturn:
    """With `reason` bound, a `VllmClass` that makes the factory pass over vLLM's class."""
    raise UnsupportedError(reason)


def _transformers_reads(config: VllmConfig, factory: ModelFactory) -> bool:
    """Whether Transformers, or trusted code of the checkpoint's own, has the architecture and reads its config."""
    settings = config.model_config
    if factory.given_config is not None:
        return type(factory.given_config) in MODEL_FOR_CAUSAL_LM_MAPPING and bool(factory.source.find("config.json"))
    if settings.config_format != "hf" and factory.source.find("params.json") and not factory.checkpoint:
        return False  # vLLM has read Mistral's layout
    runs_remote_code = settings.trust_remote_code and has_own_code(settings.hf_config)
    if not (runs_remote_code or transformers_name(settings.architectures[0])):
        return False
    try:
        return factory.config is not None
    except (CheckpointError, InputError):  # vLLM reads some configs that Transformers refuses
        return False


def _why_not_vllms(
    config: VllmConfig, factory: ModelFactory, options: CompileOptions, has_reference: bool
) -> str | None:
    """A reason not to use vLLM's class that is known without building it, if there is one."""
    settings = config.model_config
    rope = getattr(settings.hf_text_config, "rope_parameters", None)
    if options.adapters:
        return "adapters are made for Transformers' modules"
    if has_reference and serves_a_trainer(config):
        return "trainers send weights one at a time, under Transformers' names"
    if options.aux_layers:
        return "EAGLE-3 drafts are made for Transformers' modules"
    if re.search("'(dynamic|longrope)'", str(rope)):
        return "vLLM's class fixes its rotary frequencies at start-up, and Transformers' follow each sequence"
    if format_of(settings.hf_config) or (factory.checkpoint and _has_scales(config, factory.checkpoint)):
        return "vLLM's class reads a quantized checkpoint only into GPU kernels"
    tied = getattr(settings.hf_config, "tie_word_embeddings", False)
    if tied and factory.checkpoint and factory.checkpoint.has_head():
        return "vLLM's class would tie its head to the embeddings, and pass over the one that is saved"
    if reason := why_no_class(settings.architectures[0]):
        return reason
    positions = getattr(settings.hf_text_config, "max_position_embeddings", 0) if rope and has_reference else 0
    rotary_size = getattr(settings.hf_text_config, "qk_rope_head_dim", None) or settings.get_head_size()
    if positions and positions * rotary_size > _LARGEST_ROPE_TABLE:
        return f"vLLM's class would keep a RoPE table of {positions:,} positions on every device"
    return None


def _checkpoint(config: VllmConfig) -> Checkpoint | None:
    """The weights' files, if they are as Transformers saves them."""
    settings = config.model_config
    quantized = format_of(settings.hf_config)
    load_format = config.load_config.load_format
    if quantized and load_format not in CHECKPOINT_FORMATS:
        raise UnsupportedError(f"--load-format ({load_format}) is not supported for a quantized checkpoint.")
    if quantized or weight_files(config, settings):
        return Checkpoint(weight_source(config, settings), settings.hf_config)
    return None


def _has_scales(config: VllmConfig, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has scales for its weights, or scales that a quantized KV cache will use.

    We read such a checkpoint ourselves, since the shapes of the scales decide those of the programs.
    """
    if format_of(config.model_config.hf_config):
        return True
    return bool(quantization_of(config).cache and checkpoint.cache_scales)


def _weights_for(config: VllmConfig, model: CausalModel, checkpoint: Checkpoint | None, reason: str) -> Iterable[Named]:
    """Through vLLM's loader, unless ours is needed: for scales, or to skip the layers of other hosts' stages."""
    is_by_stage = model.mesh.is_multi_process and stages_of(model.mesh) > 1
    if checkpoint and (is_by_stage or _has_scales(config, checkpoint)):
        return checkpoint.stream(model.module)
    return _stream(config, model.module, reason)


def _stream(config: VllmConfig, module: Any, reason: str) -> Iterator[Named]:
    """The weights of a module that is not vLLM's, as vLLM's loader reads them. `reason` says why it is not."""
    loader = make_loader(config, config.model_config)
    if type(loader).get_all_weights is BaseModelLoader.get_all_weights:
        name = config.load_config.load_format
        raise UnsupportedError(
            f"--load-format ({name}) loads only vLLM's own classes, and none is used since {reason}."
        )
    return Conversion(module)(loader.get_all_weights(config.model_config, module))
