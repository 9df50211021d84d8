"""Images, videos and prompt embeddings: all that a prompt's tokens bring in place of their ids' embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from ...compile_cache.jit import ProgramMemory
from ...errors import InputError, UnsupportedError
from ...ops.tensor import to_numpy
from ...runtime.batch import Batch, Chunk
from ...runtime.images import ImageInputs, PromptImages
from ...runtime.vision.decoder_inputs import ImageRows
from ...runtime.vision.encoder import VisionEncoder
from ...weights.source import Source
from ...wrappers.embedded import EmbeddedModel
from ...wrappers.multimodal import VisionLanguageModel
from ..disaggregation.settings import is_disaggregated
from ..models.selection import logger
from ..request_state import ScheduledRequests
from ..support import takes_images
from .protocol import LoadedModel, ServingFeature

# The inputs from which M-RoPE numbers an image or a video, and the shape of each for a whole prompt.
_SIZES = {"image_grid_thw": (-1, 3), "video_grid_thw": (-1, 3), "second_per_grid_ts": (-1,)}


class Images(ServingFeature):
    """Encodes the media that vLLM's scheduler asks for, and keeps them for as long as its encoder cache says.

    If the model cannot take them here, each request that has one fails.
    """

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return takes_images(config) or config.model_config.enable_prompt_embeds

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self._encoder: VisionEncoder | None = None
        self._is_warm = False
        self._width = 0
        self._inputs: ImageInputs | None = None
        self._encoder_cache: dict[str, ImageRows] = {}
        self._requests: dict[int, NewRequestData] = {}  # those that have media or embeddings, by slot
        self._prompts: dict[int, PromptImages | None] = {}

    def load(self, loaded: LoadedModel) -> None:
        """The encoder's first run puts its weights on the devices."""
        settings = self.config.model_config
        if settings.enable_prompt_embeds and (settings.runner_type == "pooling" or is_disaggregated(self.config)):
            raise UnsupportedError("--enable-prompt-embeds cannot be used with --runner pooling or BridgeConnector.")
        if not (loaded.params and isinstance(loaded.model, EmbeddedModel)):
            return
        self._inputs = ImageInputs(loaded.model)
        self._prompts = self._inputs.prompts
        self.recomputes = self._inputs.recomputes
        self._width = loaded.model.width
        if not isinstance(loaded.model, VisionLanguageModel):
            return
        if loaded.model.is_prefix_lm and self.config.kv_transfer_config:
            flags = "--kv-transfer-config and --kv-offloading-size"
            raise UnsupportedError(f"{flags} cannot be used with a model whose prompts attend bidirectionally.")
        source = Source(settings.model, settings.revision, settings.trust_remote_code)
        overrides = settings.multimodal_config.mm_processor_kwargs if settings.multimodal_config else None
        self._encoder = VisionEncoder(loaded.model, source.processor(**overrides or {}), loaded.limits)
        logger.info("Checking and compiling the vision encoder.")
        try:
            self._encoder.check()
            if not settings.enforce_eager:
                self._encoder.warm_up()
                self._is_warm = True
        except UnsupportedError as error:
            logger.warning("%s", error)

    def program_memory(self) -> list[ProgramMemory]:
        return self._encoder.program_memory() if self._encoder else []

    def run_once(self) -> None:
        if self._encoder and self._is_warm:
            self._encoder.warm_up(only_largest=True)

    def admit(self, slot: int, request: NewRequestData) -> None:
        self._requests.pop(slot, None)
        self._prompts.pop(slot, None)
        if request.mm_features or request.prompt_embeds is not None:
            self._requests[slot] = request

    def release(self, schedule: SchedulerOutput) -> None:
        for key in schedule.free_encoder_mm_hashes:
            self._encoder_cache.pop(key, None)

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> dict[int, Exception]:
        failed = {}
        updates = schedule.encoder_input_updates if schedule else {}
        for name, slot, num_computed, count in zip(*scheduled, strict=True) if self._requests else ():
            request = self._requests.get(slot)
            if request and (num_computed < request.prompt_len or slot not in self._prompts):
                try:
                    self._encode(slot, request, updates.get(name, {}), range(num_computed, num_computed + count))
                except Exception as error:  # one request's images must not end the server
                    failed[slot] = error
                    self._prompts.pop(slot, None)
        return failed

    def outdated(self, chunk: Chunk) -> range | None:
        return self._inputs.outdated(chunk) if self._inputs else None

    def feed(self, batch: Batch) -> Mapping[str, np.ndarray]:
        return self._inputs.feed(batch) if self._inputs else {}

    def sleep(self) -> None:
        """The encoder's next run puts its weights back."""
        if self._encoder:
            self._encoder.release()

    def forget(self) -> None:
        self._encoder_cache.clear()

    def _encode(self, slot: int, request: NewRequestData, updates: dict[int, Any], chunk: range) -> None:
        """Encode those of the request's images that have tokens in `chunk`."""
        if request.prompt_embeds is not None:
            self._prompts[slot] = self._prompts.get(slot) or self._given(request, request.prompt_embeds)
            return
        if not self._encoder:
            raise UnsupportedError("This model takes only text here. The server's log says why.")
        images = self._prompts.get(slot) or _locate(self._encoder, request)
        for index, (feature, positions) in enumerate(zip(request.mm_features, images.positions, strict=True)):
            start = feature.mm_position.offset
            end = start + feature.mm_position.length
            is_needed = start < chunk.stop and chunk.start < end
            if is_needed and images.embeddings[index] is None:
                key = feature.identifier
                if key not in self._encoder_cache:
                    if not (item := updates.get(index) or feature.data):
                        raise InputError("One of its images is neither in the request nor in the encoder cache.")
                    token_ids = request.prefill_token_ids[start:end]
                    self._encoder_cache[key] = self._encoder.encode(item.get_data(), token_ids, feature.modality)
                encoded = self._encoder_cache[key]
                if encoded.num_image_tokens != len(positions):
                    raise InputError("One of its images has the identifier of another.")
                images.fill(index, encoded.offsets, encoded.rows)
        self._prompts[slot] = images

    def _given(self, request: NewRequestData, embeddings: torch.Tensor) -> PromptImages:
        """A prompt's own embeddings. Those of its tokens that are given by id have none."""
        if embeddings.shape != (request.prompt_len, self._width) or not embeddings.is_floating_point():
            shape = request.prompt_len, self._width
            raise InputError(f"prompt_embeds must be floats of shape {shape}, and not {tuple(embeddings.shape)}.")
        by_id = request.prompt_is_token_ids or [False] * request.prompt_len
        positions = np.flatnonzero(np.logical_not(by_id))
        rows = embeddings.detach()[positions].to(self.config.model_config.dtype)
        if not rows.isfinite().all():
            raise InputError("prompt_embeds has a value that is not finite.")
        return PromptImages([positions], [to_numpy(rows)])


def _locate(encoder: VisionEncoder, request: NewRequestData) -> PromptImages:
    features = request.mm_features
    extents = [(f.modality, range(f.mm_position.offset, f.mm_position.offset + f.mm_position.length)) for f in features]
    sizes = {}
    for name, shape in _SIZES.items():
        if found := [torch.as_tensor(f.data[name].data) for f in features if f.data and name in f.data]:
            sizes[name] = torch.stack(found).reshape(shape)
    return encoder.locate(request.prefill_token_ids[: request.prompt_len], extents, sizes)
