"""The images feature: puts images' embeddings and positions into the batches that their tokens fall in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.primitives.paged_attention import SPANS
from ..wrappers.embedded import EMBEDDED, EMBEDDINGS, EmbeddedModel, EntryPoint
from ..wrappers.multimodal import SHIFTS
from .batch import Batch, Chunk
from .feature import Feature


@dataclass
class PromptImages:
    """The images and videos of one prompt, or the embeddings that it was given as.

    Attributes:
        positions: Those of each image's tokens.
        embeddings: Each image's, once it is encoded.
        shifts: What takes each position to its axes of M-RoPE. The last row serves for all later tokens.
        spans: The runs of tokens that attend bidirectionally, in order, if the model lets any.
        entry_point: Where `embeddings` enter the model.
    """

    positions: list[np.ndarray]
    embeddings: list[Any]
    shifts: np.ndarray | None = None
    spans: Sequence[range] = ()
    entry_point: EntryPoint = EntryPoint.TABLE

    def fill(self, index: int, offsets: np.ndarray, embeddings: np.ndarray) -> None:
        """Give an image its embeddings, for the tokens at `offsets` from its first."""
        self.positions[index] = self.positions[index][0] + offsets
        self.embeddings[index] = embeddings


class ImageInputs(Feature):
    """Feeds a vision-language model the `prompts`' images, by state slot. A request brings them as its `images`."""

    def __init__(self, model: EmbeddedModel) -> None:
        self.prompts: dict[int, PromptImages | None] = {}
        self.recomputes = model.model_spec.bidirectional
        self._rows = model.token_inputs

    def admit(self, slot: int, request: Any) -> None:
        self.prompts[slot] = request.images

    def outdated(self, chunk: Chunk) -> range | None:
        """An image whose tokens attend bidirectionally, and that began before this chunk and ends in it."""
        images = self.prompts.get(chunk.state_slot)
        if not (images and self.recomputes):
            return None
        end = chunk.num_computed + len(chunk.token_ids)
        return next((span for span in images.spans if span.start < chunk.num_computed < span.stop <= end), None)

    def feed(self, batch: Batch) -> Mapping[str, np.ndarray]:
        inputs: dict[str, np.ndarray] = {}

        def array(name: str) -> np.ndarray:
            if name not in inputs:
                inputs[name] = np.zeros((len(batch.token_ids), *self._rows[name].shape), self._rows[name].dtype)
            return inputs[name]

        for slot, start, rows in batch.chunks():
            if not (images := self.prompts.get(slot)):
                continue
            end = start + rows.stop - rows.start
            for positions, embeddings in zip(images.positions, images.embeddings, strict=True):
                here = slice(*positions.searchsorted([start, end]))
                if here.start < here.stop:
                    at = positions[here] - start + rows.start
                    array(EMBEDDINGS)[at, : embeddings.shape[1]] = embeddings[here]
                    array(EMBEDDED)[at] = images.entry_point
            for span in images.spans if images.spans and start < images.spans[-1].stop else ():
                if span.start < end and start < span.stop:
                    array(SPANS)[rows][max(span.start - start, 0) : span.stop - start] = 1
            if images.shifts is not None:
                array(SHIFTS)[rows] = images.shifts.take(range(start, end), 0, mode="clip")
        return inputs
