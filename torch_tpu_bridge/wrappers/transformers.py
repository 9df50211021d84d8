"""Any `AutoModelForCausalLM`, unmodified."""

import copy
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import accelerate
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..blame import ModelCodeError, delegates, model_code
from ..compiler.indexers import fuse_indexers
from ..compiler.ir import Program
from ..errors import UnsupportedError, cause_of
from ..ops.hooks import attention as attention_hook
from ..ops.hooks import experts as experts_hook
from ..ops.hooks.mla import watching_expansions
from ..tracing.attributes import configs
from ..tracing.empty import build_empty
from ..tracing.named_weights import NamedWeights
from .calling import call
from .options import CompileOptions
from .paged import PagedModel
from .paged_trace import trace_module


def build_module(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    paged: bool = True,
    revision: str | None = None,
    auto: Any = None,
    kind: Any = None,
    experts: str | None = None,
) -> PreTrainedModel:
    """The model as its authors define it, with no storage behind its parameters. If `paged`, with our attention.

    Its class is `kind`, or else the one that the `auto` class finds. Its `experts` are ours by default.
    """
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    multimodal = multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    own_code = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    multimodal = multimodal and "AutoModelForCausalLM" not in own_code and not config.is_encoder_decoder
    kind_of_model = "a pooling model" if auto and auto is not AutoModelForImageTextToText else "a causal language model"
    auto = auto or (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM)
    if not (kind or auto.__name__ in own_code or type(config) in auto._model_mapping):
        advice = "Check its config.json, and that it is such a model"
        advice = "It is an encoder-decoder model, which ttb.compile takes" if config.is_encoder_decoder else advice
        raise UnsupportedError(
            f"{config.model_type} cannot be built as {kind_of_model}. Transformers has no {auto.__name__} for "
            f"{type(config).__name__}. {advice}."
        )
    options = {
        "dtype": dtype,
        "attn_implementation": _paged_attention(config) if paged else "eager",
        "experts_implementation": experts or experts_hook.register(),
    }

    @delegates
    def construct() -> PreTrainedModel:
        make = kind._from_config if kind else partial(auto.from_config, trust_remote_code=False)
        if remote := own_code.get(auto.__name__):
            # `from_config` would fetch the newest code, whatever revision was asked for.
            own_class: Any = get_class_from_dynamic_module(remote, config._name_or_path, revision=revision)
            make = own_class._from_config
        with accelerate.init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            return make(copy.deepcopy(config), **options)

    try:
        with model_code():
            module = build_empty(construct)
    except ModelCodeError as error:
        if isinstance(error.__cause__, KeyError) and error.__cause__.args == (attention_hook.NAME,):
            raise UnsupportedError("It picks its attention from a table of its own") from None
        advice = "" if own_code else " Check its config.json."
        raise ModelCodeError(f"{config.model_type} cannot be built as {kind_of_model}. {error}.{advice}") from error
    for pattern, kept in module._get_dtype_plan(dtype).items():
        for name, parameter in module.named_parameters():
            if re.search(pattern.replace("*", ".*"), name):
                parameter.data = parameter.data.to(kept)
    vars(module).setdefault("all_tied_weights_keys", {})  # a model that never calls `post_init` has none
    return module.eval()


def _paged_attention(config: PreTrainedConfig) -> dict[str, str]:
    """The attention implementation of each sub-config. Some vision towers can be built only with Transformers' own."""
    ours = attention_hook.register()
    return {name: "eager" if "vision" in name else ours for name in ("", *config.sub_configs)}


def with_our_hooks(module: PreTrainedModel, paged: bool = True) -> PreTrainedModel:
    """Give a module that is already built the attention and the experts that `build_module` would have."""
    for config in configs(module):
        config._attn_implementation = attention_hook.register() if paged else "eager"
        config._experts_implementation = experts_hook.register()
    return module


class TransformersForCausalLM(PagedModel):
    """The generic wrapper: a module from `build_module`, with `forward`, `compute_logits` and `load_weights`."""

    def __init__(self, module: PreTrainedModel, options: CompileOptions) -> None:
        self.module = module
        try:
            weights = NamedWeights(module, module.all_tied_weights_keys)
            token_inputs = self.token_inputs
            longest = _length_within_top_k(module.config, options)

            def trace_at(count: int) -> Program:
                return fuse_indexers(trace_module(self._call, weights, token_inputs, count), longest)

            super().__init__(trace_at, weights, module.tp_plan or {}, options, longest)
        except UnsupportedError as error:
            raise UnsupportedError(f"{type(module).__name__} cannot be paged. {cause_of(error)}.") from error

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        aux: dict[str, torch.Tensor] = {}

        def keep_input(name: str, layer: torch.nn.Module, args: tuple[Any, ...]) -> None:
            aux[name] = args[0]

        with ExitStack() as hooks:
            if not self.options.adapters:  # they may change MLA's expansion for each token
                hooks.enter_context(watching_expansions(self.module))
            for number in self.options.aux_layers:
                hook = self._layer(number).register_forward_pre_hook(partial(keep_input, aux_output_name(number)))
                hooks.enter_context(hook)
            # With no mask, Transformers would look in the positions for packed sequences, which is the kernel's job.
            given |= {"position_ids": positions, "attention_mask": torch.ones_like(token_ids), "use_cache": False}
            return call(self.module, token_ids, **given)["logits"], aux

    def _layer(self, number: int) -> torch.nn.Module:
        """The decoder layer of that number. The one after the last layer is the final norm."""
        with model_code():
            decoder = self.module.get_decoder()
            return decoder.layers[number] if number < len(decoder.layers) else decoder.norm


def _length_within_top_k(config: PreTrainedConfig, options: CompileOptions) -> int | None:
    """`index_topk`, if no sequence is longer, so that the indexers can go. They stay if an adapter may target them."""
    top_k = getattr(config.get_text_config(), "index_topk", None)
    limits = options.window_limits
    return top_k if top_k and limits and limits.max_model_len <= top_k and not options.adapters else None


def aux_output_name(layer: int) -> str:
    """The name of the output that has a layer's input."""
    return f"input_of_layer_{layer}"
