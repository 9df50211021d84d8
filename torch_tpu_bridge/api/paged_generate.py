"""A compiled model's `generate` on the paged engine. Transformers prepares the call, and we stand in for its loop."""

import logging
import threading
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation.utils import ALL_CACHE_NAMES

from ..errors import UnsupportedError, cause_of
from ..parallel.hosts import from_each
from ..parallel.mesh import DATA
from ..runtime.batch import BatchLimits
from ..runtime.cache import sequence_pages
from ..runtime.memory import bytes_on_each_device, device_memory
from ..runtime.module_executor import ModuleExecutor
from ..runtime.program_table import keep_newest
from ..runtime.step import PagedStep
from ..tracing.attributes import settings
from ..tracing.hooks import has_user_hooks
from ..tracing.named_weights import NamedWeights
from ..tracing.user_code import user_attention_or_experts, user_method
from ..weights.in_memory import weightless_copy
from ..weights.source import context_length
from ..wrappers.cache_groups import WindowLimits
from ..wrappers.calling import check_predicts_next_token, numbers_its_own_positions
from ..wrappers.options import CompileOptions
from ..wrappers.transformers import TransformersForCausalLM, with_our_hooks
from .lockstep import LockstepEngine
from .token_choice import TokensSoFar, next_tokens

_logger = logging.getLogger("torch_tpu_bridge")

# The engine's shapes are in its programs, so they only grow, and by this factor.
_GROWTH = 4
_LEAST_SEQUENCES = 16
_LEAST_CACHE_TOKENS = 2048
_MOST_VARIANTS = 4  # of one module, such as with an adapter and without
_UNDERSTOOD = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *ALL_CACHE_NAMES}
_LOOP_METHODS = "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class PagedGenerate:
    """Greedy search and sampling for one module. Its weights are the `executor`'s copies, so they are held once."""

    def __init__(self, module: Any, executor: ModuleExecutor) -> None:
        self._module = module
        self._executor = executor
        # By the module's settings. A string says why there is none.
        self._variants: dict[Any, _PagedVariant | str] = {}
        self._variants_made = 0
        self._lock = threading.RLock()
        self._is_running = False

    def __call__(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> torch.Tensor | None:
        """What `GenerationMixin._sample` would return, or None if the call must take the general path."""
        with self._lock:
            try:
                self._check_call(generation_config, stopping_criteria.max_length, model_kwargs)
                prompts = _unpadded(input_ids, model_kwargs)
                new_tokens = max(stopping_criteria.max_length - input_ids.shape[1], 1)
                variant = self._variant()
                variant.check(prompts, stopping_criteria.max_length)
                params = self._params(variant.model)
                engine = variant.engine_for(prompts, new_tokens)
            except UnsupportedError as error:
                _logger.info("This generate call takes the general path. %s.", cause_of(error))
                return None
            self._is_running = True
            try:
                with engine.prefilled(params, prompts, new_tokens):
                    return _decode(engine, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
            finally:
                self._is_running = False

    def _check_call(self, config: GenerationConfig, max_length: int | None, model_kwargs: Mapping[str, Any]) -> None:
        module = self._module
        others = [name for name, value in model_kwargs.items() if value is not None and name not in _UNDERSTOOD]
        has_own_cache = any(getattr(model_kwargs.get(name), "_is_user_defined", False) for name in ALL_CACHE_NAMES)
        homes = [str(getattr(getattr(module, name), "__module__", "")) for name in _LOOP_METHODS]
        own_code = user_method(module) or user_attention_or_experts(module)
        reasons = {
            f"It has the input {', '.join(others)}": others,
            "It takes or returns Transformers' cache": has_own_cache or config.return_dict_in_generate,
            "Its cache is quantized": config.cache_implementation == "quantized",
            "It has no greatest length": max_length is None,
            "It is within another": self._is_running,
            "It is under autocast": torch.is_autocast_enabled("cpu"),
            "The model has forward hooks": has_user_hooks(module),
            "Its loop is not Transformers' own": not all(home.startswith("transformers.") for home in homes),
            f"The model has code of its own, such as {own_code}": own_code,
            "The model is split over replicas": DATA in self._executor.mesh.shape,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            raise UnsupportedError(reason)

    def _variant(self) -> "_PagedVariant":
        key = settings(self._module), torch.get_default_dtype()
        found = self._variants.pop(key, None)
        if found is None:
            self._count_new_variant()
            try:
                with torch.inference_mode(False):
                    found = _PagedVariant(self._module, self._executor)
            except UnsupportedError as error:
                found = cause_of(error)
        keep_newest(self._variants, key, found, _MOST_VARIANTS)
        if isinstance(found, str):
            raise UnsupportedError(found)
        return found

    def _count_new_variant(self) -> None:
        self._variants_made += 1
        if self._variants_made == _MOST_VARIANTS + 1:
            warnings.warn(
                f"The attributes of {type(self._module).__name__} keep changing, and generate is compiled again for "
                "each setting. Hold a number that changes in a tensor, and write to that.",
                stacklevel=1,
            )

    def _params(self, model: TransformersForCausalLM) -> dict[str, Any]:
        tensors = NamedWeights(self._module, {}).tensors
        placements = model.param_store.placements.items()
        with torch.inference_mode(False):
            return {name: self._executor.copies.placed(name, tensors[name], where) for name, where in placements}


class _PagedVariant:
    """A module as it is set at one time, traced for the paged route, with an engine for the largest batch so far."""

    def __init__(self, module: Any, executor: ModuleExecutor) -> None:
        if module.config.is_encoder_decoder or numbers_its_own_positions(module):
            raise UnsupportedError("The model has an encoder, or is one")
        if not {parameter.dtype for parameter in module.parameters()} <= {torch.bfloat16, torch.float32}:
            raise UnsupportedError("The model's weights are not all in bfloat16 or float32")
        if not all(parameter.is_cpu and type(parameter) is torch.nn.Parameter for parameter in module.parameters()):
            raise UnsupportedError("The model's weights are not plain parameters on the host")
        empty = with_our_hooks(weightless_copy(module))
        empty._tp_plan = {f"{name}{end}": x for name, x in (empty.tp_plan or {}).items() for end in ("", ".base_layer")}
        check_predicts_next_token(empty)
        limits = BatchLimits.on(executor.mesh, context_length(module.config, None), _LEAST_SEQUENCES)
        self._limits = limits
        options = CompileOptions(
            executor.compiler,
            layer_loop=executor.compiler.platform == "cpu",  # with no stacks, a loop branches at each matmul
            window_limits=WindowLimits(limits.max_model_len, limits.max_num_batched_tokens),
            reuse_trace=False,
            stack_weights=False,
        )
        self.model = TransformersForCausalLM(empty, options)
        self._engine: LockstepEngine | None = None

    def check(self, prompts: list[list[int]], max_length: int) -> None:
        if max_length > self._limits.max_model_len or self.model.why_prefixes_differ(max_length):
            raise UnsupportedError("It may run past the model's positions, or to where its RoPE changes")
        if len(prompts) > self._limits.max_num_batched_tokens:
            raise UnsupportedError(f"It has more than {self._limits.max_num_batched_tokens} sequences")
        if not all(0 <= min(prompt) <= max(prompt) < self.model.vocab_size for prompt in prompts):
            raise UnsupportedError("A token id is not among the model's logits")

    def engine_for(self, prompts: list[list[int]], new_tokens: int) -> LockstepEngine:
        engine = self._engine
        if not engine or engine.step.limits.max_num_seqs < len(prompts):
            sequences = min(_grown(_LEAST_SEQUENCES, len(prompts)), self._limits.max_num_batched_tokens)
            self.model.slots = sequences
            step = PagedStep(self.model, replace(self._limits, max_num_seqs=sequences))
            engine = LockstepEngine(step, self._limits.pages_for(_LEAST_CACHE_TOKENS))
            self._engine = engine
        needed = sum(sequence_pages(self.model, self._limits, len(prompt) + new_tokens) for prompt in prompts)
        free = min(from_each(device_memory(self.model.mesh).free))
        shapes = partial(self.model.cache_shapes, page_size=self._limits.page_size)
        sizes = _grown(engine.pages, needed), _grown(1, needed, 2), needed
        pages = next((size for size in sizes if bytes_on_each_device(shapes(size)) <= free * 3 // 4), None)
        if pages is None:
            raise UnsupportedError("The devices have no room for a KV cache of its greatest length")
        if pages != engine.pages:
            engine = LockstepEngine(engine.step, pages)
            self._engine = engine
        return engine


def _grown(size: int, needed: int, factor: int = _GROWTH) -> int:
    while size < needed:
        size *= factor
    return size


def _unpadded(input_ids: torch.Tensor, model_kwargs: Mapping[str, Any]) -> list[list[int]]:
    """The prompts without their padding, if the model would compute the same for them."""
    mask = model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask
    if mask.shape != input_ids.shape or input_ids.ndim != 2 or not input_ids.numel():
        raise UnsupportedError("Its token ids are not a batch with a mask of the same shape")
    lengths = (mask == 1).sum(1)
    positions = torch.arange(-input_ids.shape[1], 0) + lengths[:, None]
    is_token = positions >= 0
    if not (lengths.all() and (mask == is_token).all()):
        raise UnsupportedError("Its padding is not all on the left")
    given = model_kwargs.get("position_ids")
    given = torch.arange(input_ids.shape[1])[None] if given is None else given
    if given.ndim != 2 or given.shape[1] != input_ids.shape[1] or ((given != positions) & is_token).any():
        raise UnsupportedError("Its positions do not count each prompt's tokens from 0")
    return [row[-length:] for row, length in zip(input_ids.tolist(), lengths.tolist(), strict=True)]


def _decode(
    engine: LockstepEngine, input_ids: torch.Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> torch.Tensor:
    """Extend `input_ids` until every sequence has stopped. If there is an end token, one that has stopped is padded."""
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    stopped = torch.zeros(len(input_ids), dtype=torch.bool)
    progress = TokensSoFar(input_ids, [*range(len(input_ids))])
    with closing(next_tokens(engine, progress, processors, bool(config.do_sample), criteria.max_length)) as source:
        tokens = next(source)
        while True:
            if pads:
                tokens = torch.where(stopped, config._pad_token_tensor, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            stopped |= criteria(input_ids, None)
            if streamer is not None:
                streamer.put(tokens)
            if stopped.all():
                break
            wanted = (~stopped).nonzero()[:, 0].tolist() if pads else progress.wanted
            tokens = source.send(TokensSoFar(input_ids, wanted))
    if streamer is not None:
        streamer.end()
    return input_ids
