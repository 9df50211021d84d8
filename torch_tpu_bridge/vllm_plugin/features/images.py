"""Encodes the pictures that vLLM's scheduler asks for, and keeps them for as long as its encoder cache says."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from ...errors import InputError, UnsupportedError
from ...runtime.images import ImageInputs
from ...runtime.vision_encoder import VisionEncoder
from ..request_state import ScheduledRequests


class Images:
    """With no `encoder`, each request that has a picture fails."""

    def __init__(self, encoder: VisionEncoder | None) -> None:
        self._encoder, self._cache, self._requests = encoder, dict[str, np.ndarray](), dict[int, NewRequestData]()
        self.pictures: ImageInputs | None = None

    def clear(self, keys: Iterable[str] | None = None) -> None:
        for key in list(self._cache) if keys is None else keys:
            self._cache.pop(key, None)

    def admit(self, slot: int, data: NewRequestData) -> None:
        self._requests.pop(slot, None)
        if self.pictures:
            self.pictures.scenes.pop(slot, None)
        if data.mm_features:
            self._requests[slot] = data

    def prepare(self, work: ScheduledRequests, schedule: SchedulerOutput | None) -> dict[int, Exception]:
        """Return the error for each slot whose pictures cannot be encoded."""
        failed, updates = {}, schedule.encoder_input_updates if schedule else {}
        for name, slot, num_computed, count in zip(*work, strict=True) if self._requests else ():
            if (data := self._requests.get(slot)) and (num_computed < data.prompt_len or not self._has_scene(slot)):
                try:
                    self._encode(slot, data, updates.get(name, {}), range(num_computed, num_computed + count))
                except Exception as error:
                    failed[slot] = error
                    if self.pictures:
                        self.pictures.scenes.pop(slot, None)
        return failed

    def _has_scene(self, slot: int) -> bool:
        return bool(self.pictures and slot in self.pictures.scenes)

    def _encode(self, slot: int, data: NewRequestData, updates: dict[int, Any], chunk: range) -> None:
        if not (self._encoder and self.pictures):
            raise UnsupportedError("This model takes only text here. The server's log says why.")
        features = data.mm_features
        if not (scene := self.pictures.scenes.get(slot)):
            extents = [range(f.mm_position.offset, f.mm_position.offset + f.mm_position.length) for f in features]
            grids = [f.data["image_grid_thw"].data for f in features if f.data and "image_grid_thw" in f.data]
            sizes = {"image_grid_thw": torch.stack(grids).reshape(-1, 3)} if grids else {}  # type: ignore[arg-type]
            scene = self._encoder.scene(data.prefill_token_ids[: data.prompt_len], extents, sizes)
        for index, (feature, places) in enumerate(zip(features, scene.places, strict=True)):
            start, key = feature.mm_position.offset, feature.identifier
            if start < chunk.stop and chunk.start < start + feature.mm_position.length and scene.rows[index] is None:
                if key not in self._cache:
                    if not (item := updates.get(index) or feature.data):
                        raise InputError("One of its pictures is neither in the request nor in the encoder cache.")
                    self._cache[key] = self._encoder.encode(item.get_data(), len(places))
                if len(self._cache[key]) != len(places):
                    raise InputError("One of its pictures has the identifier of another.")
                scene.rows[index] = self._cache[key]
        self.pictures.scenes[slot] = scene
