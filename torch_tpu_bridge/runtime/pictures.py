"""Puts pictures' embeddings and positions into the batches that their tokens fall in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..wrappers.staged import SPANS
from ..wrappers.vision import EMBEDDINGS, SHIFTS, VisionLanguageModel
from .batch import Batch


@dataclass
class Scene:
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


class Pictures:
    def __init__(self, model: VisionLanguageModel) -> None:
        self._model, self.scenes = model, dict[int, Scene | None]()  # by state slot
        self.two_way = model.outline.two_way

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        extras = dict[str, np.ndarray]()

        def extra(name: str) -> np.ndarray:
            if name not in extras:
                extras[name] = np.zeros(
                    (len(batch.token_ids), *self._model.extras[name].shape), self._model.extras[name].dtype
                )
            return extras[name]

        for slot, past, own in batch.runs():
            if scene := self.scenes.get(slot):
                end = past + own.stop - own.start
                for places, rows in zip(scene.places, scene.rows, strict=True):
                    if (here := slice(*places.searchsorted([past, end]))).start < here.stop:
                        at = places[here] - past + own.start
                        extra(EMBEDDINGS)[at], extra(SPANS)[at] = rows[here], 1
                if scene.shifts is not None:
                    extra(SHIFTS)[own] = scene.shifts.take(range(past, end), 0, mode="clip")
        return extras

    def cut_run(self, slot: int, past: int, count: int) -> range | None:
        """The run of tokens that attend both ways, if any, that began before this chunk and ends in it."""
        scene = self.scenes.get(slot) if self.two_way else None
        return next(
            (run for run in (scene.runs() if scene else ()) if run.start < past < run.stop <= past + count), None
        )
