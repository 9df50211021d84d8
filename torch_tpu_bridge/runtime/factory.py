"""The model factory: the one place that chooses a checkpoint's implementation, for every front door and tool."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModelForImageTextToText,
    AutoModelForSpeechSeq2Seq,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..blame import ModelCodeError
from ..compat import without_torchax_modes
from ..errors import UnsupportedError, cause_of
from ..impl import chosen_impl
from ..overrides.choice import try_override
from ..weights.architecture import skipped_positions
from ..weights.checkpoint import Checkpoint
from ..weights.in_memory import InMemoryModel
from ..weights.remote_code import failure_of, has_own_code
from ..weights.source import Source, context_length
from ..wrappers.base import CausalModel
from ..wrappers.embedded import EmbeddedModel
from ..wrappers.encoder_decoder import EncoderDecoderModel
from ..wrappers.multimodal import VisionLanguageModel
from ..wrappers.options import CompileOptions
from ..wrappers.pooling import PoolingModel
from ..wrappers.transformers import build_module, with_our_hooks
from .batch import BatchLimits
from .routes import wrap

# Builds vLLM's class for the checkpoint, or raises an `UnsupportedError` that says why it must not serve.
type VllmClass = Callable[["ModelFactory", CompileOptions], CausalModel]


def one_host_only(factory: "ModelFactory", options: CompileOptions) -> CausalModel:
    """The `VllmClass` of a model that spans hosts."""
    raise UnsupportedError("vLLM's class would read all the weights on every host")


class ModelChoice(NamedTuple):
    """A model with no weights yet. `reason` completes the sentence "It runs as this class, since ..."."""

    model: CausalModel
    reason: str

    def __str__(self) -> str:
        return f"{self.model.implementation}, since {self.reason}"


@dataclass(frozen=True)
class ModelFactory:
    """Builds the model for a checkpoint, from what is known of it and asked of it.

    Args:
        given_config: In place of the one that `source` has.
        override: Changes a config that has just been read.
        images: Whether the model is to take them.
        audio: Whether it is an encoder-decoder model for speech.
        prompt_embeds: Whether a prompt may be given as embeddings.
        pooling_class: Transformers' auto class for a model whose hidden states are pooled.
        edit: Changes a module before it is traced.
        in_memory: The model to copy, in place of building one from the config.
    """

    source: Source
    dtype: torch.dtype
    impl: str | None = None
    checkpoint: Checkpoint | None = None
    given_config: PreTrainedConfig | None = None
    override: Callable[[PreTrainedConfig], PreTrainedConfig] = lambda config: config
    images: bool = False
    audio: bool = False
    prompt_embeds: bool = False
    pooling_class: Any = None
    edit: Callable[[Any], Any] = lambda module: module
    in_memory: InMemoryModel | None = None
    warn: Callable[[str], None] = partial(warnings.warn, stacklevel=6)  # noqa: RUF009

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The model's config. It is read only when needed, since vLLM has architectures that Transformers lacks."""
        return self.given_config or self.override(self.source.unchecked_config())

    @property
    def runs_own_code(self) -> bool:
        return self.source.trust_remote_code and has_own_code(self.config)

    def without_own_code(self) -> "ModelFactory | None":
        """The factory for Transformers' class of the same name as the checkpoint's, if there is one."""
        config = self.source.transformers_config() if self.source.name else None
        return None if config is None else replace(self, given_config=self.override(config))

    def build(self, options: CompileOptions, limits: BatchLimits, vllm_class: VllmClass | None = None) -> ModelChoice:
        """The first that can serve of: a model for a serving feature, a Flax override, vLLM's class, the wrapper."""
        with without_torchax_modes():
            choice = self._choose(options, limits, vllm_class)
        choice.model.slots = limits.max_num_seqs
        return choice

    def _choose(self, options: CompileOptions, limits: BatchLimits, vllm_class: VllmClass | None) -> ModelChoice:
        if self.pooling_class:
            return ModelChoice(self._with_working_code(lambda factory: factory._pooling_model(options)), "it pools")
        if self.audio:
            return ModelChoice(self._speech_model(options), "it takes audio")
        if self.prompt_embeds:
            return ModelChoice(self._embedded_model(options), "it takes prompt embeddings")
        if self.images and (vision_model := self._vision_model(options)):
            return ModelChoice(vision_model, "it takes images")
        impl = chosen_impl(self.impl)
        if impl == "flax_nnx" and (model := self._flax_model(options)):
            return ModelChoice(model, "a Flax override was asked for")
        reason = "it was asked for" if impl == "transformers" else "vLLM is not in use"
        if vllm_class and impl != "transformers":
            vllm_class = one_host_only if options.compiler.mesh.is_multi_process else vllm_class
            try:
                return ModelChoice(vllm_class(self, options), "that is the default")
            except UnsupportedError as error:
                reason = cause_of(error)
        if skipped_positions(self.config.get_text_config(decoder=True)):  # vLLM's own check counts them in
            context_length(self.config, limits.max_model_len)
        model = self._with_working_code(lambda factory: wrap(factory.module, options, limits))
        if model.why_it_reruns:
            name = type(model.module).__name__
            warnings.warn(f"{name} reruns the whole sequence for each token. {model.why_it_reruns}.", stacklevel=5)
        return ModelChoice(model, reason)

    def module(self, paged: bool = True, auto: Any = None) -> PreTrainedModel:
        """Transformers' module, or the checkpoint's own, with no weights."""
        if self.in_memory:
            return with_our_hooks(self.in_memory.empty(self.dtype), paged)
        trust = self.source.trust_remote_code
        revision = self.source.code_revision or self.source.revision
        return self._edited(build_module(self.config, self.dtype, trust, paged, revision, auto))

    def _edited(self, module: Any) -> Any:
        return self.edit(self.checkpoint.untie(module) if self.checkpoint else module)

    def _pooling_model(self, options: CompileOptions) -> CausalModel:
        try:
            return PoolingModel(self.module(auto=self.pooling_class), options)
        except UnsupportedError as error:
            name = (self.config.architectures or [self.config.model_type])[0]
            raise type(error)(f"{name} cannot be served by --runner pooling. {cause_of(error)}.") from error

    def _embedded_model(self, options: CompileOptions) -> CausalModel:
        try:
            model = (self.images and self._vision_model(options)) or EmbeddedModel(self.module(), options)
            model.check_takes_prompt_embeddings()
        except UnsupportedError as error:
            raise type(error)(f"--enable-prompt-embeds cannot be used with this model. {cause_of(error)}.") from error
        return model

    def _vision_model(self, options: CompileOptions) -> VisionLanguageModel | None:
        try:
            return VisionLanguageModel(self.module(auto=AutoModelForImageTextToText), options)
        except UnsupportedError as error:
            self.warn(f"This model takes only text here. {cause_of(error)}.")
            return None

    def _speech_model(self, options: CompileOptions) -> CausalModel:
        with self.source.reading("the feature extractor", "*processor_config.json"):
            extractor = AutoFeatureExtractor.from_pretrained(self.source.name, **self.source.options)
        spectrogram = extractor.feature_size, extractor.nb_max_frames
        return EncoderDecoderModel(self.module(auto=AutoModelForSpeechSeq2Seq), options, spectrogram)

    def _flax_model(self, options: CompileOptions) -> CausalModel | None:
        found: CausalModel | str = "A Flax override gives EAGLE-3 no hidden states, so the model runs through PyTorch."
        if self.in_memory:
            found = "A Flax override is built from a checkpoint, so a model in memory runs through PyTorch."
        elif not options.aux_layers:
            found = try_override(self.config, self.dtype, options, self.source.trust_remote_code, self._edited)
        if isinstance(found, str):
            self.warn(found)
            return None
        return found

    def _with_working_code(self, build: Callable[["ModelFactory"], CausalModel]) -> CausalModel:
        """Build from the checkpoint's own code if that is trusted, and from Transformers' if its own then fails."""
        try:
            model = build(self)
        except ModelCodeError as error:
            if not self.runs_own_code:
                raise
            failure = failure_of(self.source.name, self.config.transformers_version, cause_of(error))
            other = self.without_own_code()
            if not other:
                raise ModelCodeError(f"{failure} Transformers has no class of its name to use instead.") from error
        else:
            if not (model.cache_failure and self.runs_own_code):
                return model
            other = self.without_own_code()
            if not other:
                return model
            failure = failure_of(self.source.name, self.config.transformers_version, model.cache_failure)
        self.warn(f"{failure} Transformers' class is used instead.")
        return build(other)
