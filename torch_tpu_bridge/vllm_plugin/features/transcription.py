"""Speech to text: runs the encoder for each new request, into the pages that vLLM has given its cross-attention."""

import numpy as np
import torch
from jax import Array
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from ...compile_cache.jit import Call
from ...errors import InputError
from ...ops.tensor import to_numpy
from ...runtime.step import Step
from ...wrappers.cache_groups import CrossAttentionGroup
from ...wrappers.encoder_decoder import EncoderDecoderModel
from ..audio import FEATURES, transcribes
from ..request_state import ScheduledRequests, SuppressedTokens
from .protocol import LoadedModel, ServingFeature


class Transcription(ServingFeature):
    """The speech-to-text feature. A request that was preempted comes back as new, and is encoded again."""

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return transcribes(config.model_config)

    def load(self, loaded: LoadedModel) -> None:
        assert isinstance(loaded.model, EncoderDecoderModel)
        model = loaded.model
        self._model = model
        self._params = loaded.params
        self._group = [type(group) for group in model.cache_groups].index(CrossAttentionGroup)
        self._page_size = loaded.limits.page_size
        self._page_count = model.cache_groups[self._group].pages_held(1, self._page_size)
        self._failed: dict[str, Exception] = {}  # of the step's new requests
        shardings = [array.sharding for array in model.cache_shapes(1, self._page_size)]
        self._encode = model.compiler.jit(EncoderDecoderModel.encode, model, donate_argnums=1, out_shardings=shardings)
        self.suppressed = _suppressed_tokens(self.config.model_config, model.vocab_size)

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        model = self._model
        cache = model.cache_shapes(pages, self._page_size)
        unused = np.zeros(self._page_count, np.int32)  # vLLM gives page 0 to no request
        return [Call(self._encode, (model.param_store.shapes, cache, model.encoder_input, unused)), *calls]

    def move_pages(self, schedule: SchedulerOutput, cache: list[Array]) -> list[Array]:
        self._failed = {}
        for request in schedule.scheduled_new_reqs:
            try:
                features = self._features_of(request)
            except InputError as error:
                self._failed[request.req_id] = error
            else:
                pages = np.array(request.block_ids[self._group], np.int32)
                assert len(pages) == self._page_count, "vLLM has not given the request its cross-attention's pages."
                cache = self._encode(self._params, cache, features, pages)
        return cache

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> dict[int, Exception]:
        return {int(scheduled.slots[scheduled.names.index(name)]): error for name, error in self._failed.items()}

    def _features_of(self, request: NewRequestData) -> np.ndarray:
        clips = [feature.data for feature in request.mm_features]
        if len(clips) != 1 or not clips[0] or request.num_computed_tokens:
            raise InputError("A request must have one audio clip, and bring it with its first token.")
        features = clips[0][FEATURES].data
        assert isinstance(features, torch.Tensor)
        like = self._model.encoder_input
        if features.shape != like.shape:
            raise InputError(f"The audio's features have shape {tuple(features.shape)}, not {like.shape}.")
        return to_numpy(features.to(self._model.module.dtype))


def _suppressed_tokens(settings: ModelConfig, vocab_size: int) -> SuppressedTokens:
    """The tokens that Transformers' `generate` would rule out, by the generation config that vLLM's flags choose."""
    saved = {} if settings.generation_config == "vllm" else settings.try_get_generation_config()
    defaults = saved | settings.override_generation_config

    def tokens(name: str) -> tuple[int, ...]:
        return tuple(token for token in defaults.get(name) or () if 0 <= token < vocab_size)

    return SuppressedTokens(tokens("suppress_tokens"), tokens("begin_suppress_tokens"))
