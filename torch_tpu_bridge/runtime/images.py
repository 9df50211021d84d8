"""Puts pictures' embeddings and positions into the batches that their tokens fall in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.compiled import SPANS
from ..wrappers.multimodal import EMBEDDINGS, SHIFTS, VisionLanguageModel
from .batch import Batch


@dataclass
class PromptImages:
    """For each of a prompt's pictures, the `places` of its tokens and, once it is encoded, their `rows`.

    `shifts` take each position to its three of M-RoPE. The last serves for all later tokens.
    """

    places: list[np.ndarray]
    rows: list[Any]
    shifts: np.ndarray | None

    def runs(self) -> list[range]:
        """Of neighbouring tokens."""
        runs = (run for at in self.places for run in np.split(at, np.flatnonzero(np.diff(at) != 1) + 1))
        return [range(run[0], run[-1] + 1) for run in runs if len(run)]


class ImageInputs:
    def __init__(self, model: VisionLanguageModel) -> None:
        self._model, self.scenes = model, dict[int, PromptImages | None]()  # by state slot
        self.bidirectional = model.model_spec.bidirectional

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        token_inputs = dict[str, np.ndarray]()

        def extra(name: str) -> np.ndarray:
            if name not in token_inputs:
                token_inputs[name] = np.zeros(
                    (len(batch.token_ids), *self._model.token_inputs[name].shape), self._model.token_inputs[name].dtype
                )
            return token_inputs[name]

        for slot, num_computed, own in batch.runs():
            if scene := self.scenes.get(slot):
                end = num_computed + own.stop - own.start
                for places, rows in zip(scene.places, scene.rows, strict=True):
                    if (here := slice(*places.searchsorted([num_computed, end]))).start < here.stop:
                        at = places[here] - num_computed + own.start
                        extra(EMBEDDINGS)[at], extra(SPANS)[at] = rows[here], 1
                if scene.shifts is not None:
                    extra(SHIFTS)[own] = scene.shifts.take(range(num_computed, end), 0, mode="clip")
        return token_inputs

    def cut_run(self, slot: int, num_computed: int, count: int) -> range | None:
        """The run of tokens that attend both ways, if any, that began before this chunk and ends in it."""
        scene = self.scenes.get(slot) if self.bidirectional else None
        return next(
            (
                run
                for run in (scene.runs() if scene else ())
                if run.start < num_computed < run.stop <= num_computed + count
            ),
            None,
        )
