"""The one place that chooses a model's implementation, and loads it."""

import copy
import re
from functools import partial
from typing import cast

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader

from ..errors import InputError, UnsupportedError, cause_of
from ..impl import chosen_impl
from ..loading.conversion import Conversion
from ..loading.source import Source
from ..runtime.batch import Limits
from ..runtime.cache import check_fit
from ..runtime.routes import wrap
from ..wrappers.base import CausalModel, Target
from ..wrappers.shelf import Params
from ..wrappers.transformers import build_module
from .native import VllmForCausalLM
from .registry import vllm_has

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
    architecture, dummy = config.model_config.architectures[0], config.load_config.load_format == "dummy"
    impl = chosen_impl()
    if impl == "flax_nnx":
        logger.warning("No Flax override is registered for %s, so MODEL_IMPL_TYPE is taken as vllm.", architecture)
    if impl == "transformers" or config.model_config.model_impl == "transformers":
        reason = "it was asked for"
    elif architecture in _DIFFERENT:
        reason = f"vLLM's class {_DIFFERENT[architecture]}"
    elif re.search("'(dynamic|longrope)'", str(getattr(config.model_config.hf_text_config, "rope_parameters", ""))):
        reason = "vLLM's class fixes its rotary frequencies at start-up, and Transformers' follow each sequence"
    elif not vllm_has(architecture):
        reason = "vLLM has no class for it"
    else:
        pristine = copy.deepcopy(config.model_config.hf_config)
        try:
            native = VllmForCausalLM(config, target)
            check_fit(native, room)
            params = {} if not weights else native.random_weights() if dummy else native.load_checkpoint()
        except InputError:
            raise
        except Exception as error:  # vLLM's classes fail in many ways off a GPU
            logger.debug("vLLM's class failed.", exc_info=True)
            reason = f"vLLM's class cannot be used: {cause_of(error)}"
            config.model_config.hf_config = pristine
            config.compilation_config.static_forward_context.clear()
        else:
            kind = type(native.module)
            logger.info("%s runs as vLLM's %s.%s, the default.", architecture, kind.__module__, kind.__name__)
            return native, params
    logger.info("%s runs as torch-tpu-bridge's TransformersForCausalLM, since %s.", architecture, reason)
    model = _generic(config, target, limits)
    check_fit(model, room)
    if dummy or not weights:
        return model, model.random_weights() if weights else {}
    loader = get_model_loader(config.load_config)
    if type(loader).get_all_weights is BaseModelLoader.get_all_weights:
        name = config.load_config.load_format
        raise UnsupportedError(
            f"--load-format ({name}) loads only vLLM's own classes, and none is used since {reason}."
        )
    saved = loader.get_all_weights(config.model_config, model.module)
    return model, model.load_weights(Conversion(model.module)(saved))


def _generic(config: VllmConfig, target: Target, limits: Limits) -> CausalModel:
    settings, hf_config = config.model_config, config.model_config.hf_config
    source = Source(settings.hf_config_path or settings.model, settings.revision, settings.trust_remote_code)
    if not settings.hf_overrides and source.find("config.json"):  # vLLM has rewritten its copy to suit its own classes
        hf_config = source.config()
        if type(hf_config).__module__.startswith("vllm") and (own := CONFIG_MAPPING_NAMES.get(hf_config.model_type)):
            # vLLM has put a class of its own in the place of Transformers', and it may read the file differently.
            hf_config = getattr(transformers, own).from_pretrained(source.name, revision=source.revision)
    elif type(hf_config).__module__.startswith("vllm") and type(hf_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"--hf-overrides is not supported for {hf_config.model_type}.")
    dtype, revision = cast(torch.dtype, settings.dtype), settings.code_revision or settings.revision
    model = wrap(partial(build_module, hf_config, dtype, settings.trust_remote_code, revision=revision), target, limits)
    if model.why_not_paged:
        logger.info("It takes the dense route. %s.", model.why_not_paged)
    return model
