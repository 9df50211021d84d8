"""A user's choices for a model, and the model, limits and cache that follow from them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..errors import NO_FLOAT16, InputError
from ..impl import chosen_impl
from ..overrides.registry import registered
from ..weights.adapter import Adapter
from ..weights.checkpoint import Checkpoint
from ..weights.in_memory import InMemoryModel
from ..weights.quantization.formats import format_of
from ..weights.quantization.scheme import Quantization
from ..weights.source import Source, context_length
from ..wrappers.base import CausalModel
from ..wrappers.cache_groups import WindowLimits
from ..wrappers.options import CompileOptions
from .batch import BatchLimits
from .cache import check_cache_fit, pages_within, sequence_pages, token_capacity
from .factory import ModelChoice, ModelFactory, VllmClass

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "float16": torch.float16}


@dataclass(frozen=True)
class EngineConfig:
    """The settings of one engine, as in the arguments of `load`. `steps_in_flight` is 2 for vLLM's scheduler."""

    source: Source
    dtype: str | torch.dtype = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    cache_tokens: int | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    impl: str | None = None
    steps_in_flight: int = 1
    in_memory: InMemoryModel | None = None
    has_processor: bool = False  # whether one was given, so that the model is to take images

    def __post_init__(self) -> None:
        if chosen_impl(self.impl) == "flax_nnx":
            registered()  # a package that declares a model may also teach Transformers its config
        if self.dtype not in ("auto", *_DTYPES, *_DTYPES.values()):
            raise InputError(f"dtype is {self.dtype!r}, but it must be auto, bfloat16 or float32.")
        check_size("max_num_seqs", self.max_num_seqs)
        for name in "max_model_len", "max_num_batched_tokens", "cache_tokens":
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))

    def build(
        self,
        config: PreTrainedConfig,
        options: CompileOptions,
        checkpoint: Checkpoint | None = None,
        adapter: Adapter | None = None,
    ) -> tuple[CausalModel, BatchLimits]:
        """The model, with no weights yet."""
        choice, limits = self.choose(config, options, checkpoint, adapter.untie if adapter else None)
        return choice.model, limits

    def choose(
        self,
        config: PreTrainedConfig,
        options: CompileOptions,
        checkpoint: Checkpoint | None = None,
        edit: Callable[[Any], Any] | None = None,
        vllm_class: VllmClass | None = None,
    ) -> tuple[ModelChoice, BatchLimits]:
        """As `build`, with the reason for the model's class. `edit` changes its module before the trace."""
        length = context_length(config, self.max_model_len)
        limits = BatchLimits.on(options.compiler.mesh, length, self.max_num_seqs, self.max_num_batched_tokens)
        asked = self.asked_of(config)
        longest = self.max_model_len or min(length, self.cache_tokens or length)  # the cache may lower the default
        options = options._replace(
            quantization=checkpoint.quantization(asked) if checkpoint else asked,
            window_limits=WindowLimits(longest, self.steps_in_flight * limits.max_num_batched_tokens),
            reuse_trace=not self.in_memory,
        )
        factory = ModelFactory(
            self.source,
            self._choose_dtype(config, checkpoint),
            self.impl,
            checkpoint,
            given_config=config,
            images=self.has_processor or (bool(self.source.name) and self.source.has_image_processor(config)),
            edit=edit or ModelFactory.edit,
            in_memory=self.in_memory,
        )
        return factory.build(options, limits, vllm_class), limits

    def asked_of(self, config: PreTrainedConfig) -> Quantization:
        """The quantization scheme that these settings ask for, for a checkpoint with this config."""
        return Quantization.of(self.quantization, self.kv_cache_dtype, format_of(config))

    def size_cache(self, model: CausalModel, limits: BatchLimits, free: int) -> tuple[BatchLimits, int]:
        """The limits that the cache allows, and its pages. `free` is what the weights have left on each device."""
        if self.cache_tokens:
            pages = round(limits.pages_for(int(self.cache_tokens)) / model.page_share)
        else:
            pages = min(sequence_pages(model, limits) * limits.max_num_seqs, pages_within(free // 2, model, limits))
        check_cache_fit(model, pages, limits.page_size, free)
        capacity = token_capacity(model, limits, pages)
        if capacity < limits.max_model_len:
            if self.max_model_len or not capacity:
                raise InputError(
                    f"The cache holds {capacity} tokens, fewer than max_model_len ({limits.max_model_len})."
                )
            warnings.warn(
                f"The cache holds {capacity} tokens, so max_model_len is {capacity} and not {limits.max_model_len}.",
                stacklevel=3,
            )
            limits = replace(limits, max_model_len=capacity)
        return limits, pages

    def _choose_dtype(self, config: PreTrainedConfig, checkpoint: Checkpoint | None) -> torch.dtype:
        chosen: str | torch.dtype | None = self.dtype
        if chosen == "auto":
            chosen = config.dtype or (checkpoint.dtype() if checkpoint else config.get_text_config().dtype)
        chosen = _DTYPES.get(chosen, chosen) if isinstance(chosen, str) else chosen
        if chosen == torch.float16:
            warnings.warn(NO_FLOAT16, stacklevel=4)
        return torch.bfloat16 if chosen in (torch.float16, torch.bfloat16) else torch.float32


def check_size(name: str, size: Any) -> None:
    """Raise unless the setting `name` is a whole number of at least 1."""
    if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
        raise InputError(f"{name} is {size!r}, but it must be a whole number of at least 1.")
