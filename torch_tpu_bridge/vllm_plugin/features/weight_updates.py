"""New weights for a running server: all at once, a few at a time, or from a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from ... import compat
from ...errors import InputError
from ...weights.conversion import Conversion, Named
from ...weights.updates import NameMap, WeightUpdate
from ..models.native import VllmForCausalLM
from ..models.selection import saved_weights, transformers_config
from ..request_state import ScheduledRequests
from .protocol import LoadedModel, ServingFeature


class WeightUpdates(ServingFeature):
    """The feature of live weights. No request is answered while a weight is lacking, in whole or in part.

    Attributes:
        is_asleep: Whether the weights are off the devices.
    """

    is_asleep = False

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self._pieces: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # of the weights that are not yet whole
        self._has_stepped = True  # since the caches were last cleared

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return True

    def load(self, loaded: LoadedModel) -> None:
        self._model = loaded.model
        self._params = loaded.params
        self._invalidate = loaded.invalidate

    def release(self, schedule: SchedulerOutput) -> None:
        self._has_stepped = True

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> Mapping[int, Exception]:
        if not (self._model.param_store.discarded or self._pieces):
            return {}
        lacking = sorted({*self._model.param_store.discarded, *self._pieces})
        problem = f"{len(lacking)} weight(s) are lacking since a sleep at level 2 or an unfinished update"
        return dict.fromkeys(scheduled.slots.tolist(), InputError(f"{problem}, such as {lacking[0]}. Load them first."))

    def forget(self) -> None:
        self._has_stepped = False

    def replace(self, weights: Any, mapping: NameMap = None) -> None:
        """Replace weights, as `Model.sync_weights` does. Requests that are under way compute their tokens again."""
        self._check_awake()
        model = self._model
        update = WeightUpdate(weights, mapping)
        if isinstance(model, VllmForCausalLM):
            update.check(model.module, transformers_config(self.config))
            model.update_weights(self._params, lambda: update)
        else:
            update.check(model.module, model.module.config)
            model.update_weights(self._params, lambda: update.converted(self._conversion, model.mesh))
            for target in update.targets(self._conversion):  # they are whole now
                self._pieces.pop(target, None)
        self._invalidate_once()

    def receive(self, weights: Iterable[tuple[str, Any]]) -> set[str]:
        """Take some of an update's tensors, and return their names. The pieces of a weight may come in many calls."""
        self._check_awake()
        names = set()
        for name, tensor in weights:
            names.add(name)
            if whole := self._completed_by(name, tensor):
                self.replace(whole)
        return names

    def reload(self, path: str | None) -> None:
        """Read the served checkpoint again, or another one of the same model."""
        self._check_awake()
        model = self._model
        settings = self.config.model_config
        saved = partial(saved_weights, self.config, model)

        def whole_checkpoint() -> Iterator[Named]:
            names = []
            for name, tensor in saved():
                names.append(name)
                yield name, tensor
            model.loader.check_complete(names)

        checks_itself = isinstance(model, VllmForCausalLM)  # only vLLM's loader knows which weights a name fills
        with compat.replaced(settings, "model", path or settings.model):
            model.reload_weights(self._params, saved if checks_itself else whole_checkpoint)
        self._pieces.clear()
        self._invalidate_once()

    @cached_property
    def _conversion(self) -> Conversion:
        return Conversion(self._model.module)

    def _completed_by(self, name: str, tensor: Any) -> dict[str, Any]:
        """This tensor, or all the pieces of its weight if it is the last of them. Until then, a copy is kept."""
        if isinstance(self._model, VllmForCausalLM) or not isinstance(tensor, torch.Tensor):
            return {name: tensor}
        target, pattern = self._conversion.match(name)
        if pattern is None or target not in self._model.weights.names:
            return {name: tensor}
        weights = self._model.weights
        pieces = self._pieces[target]
        pieces[name] = tensor.detach().to("cpu", copy=True)  # a trainer reuses its buffers
        size = sum(weights.tensors[weights.names[each]].numel() for each in self._conversion.targets(name))
        return self._pieces.pop(target) if sum(piece.numel() for piece in pieces.values()) >= size else {}

    def _invalidate_once(self) -> None:
        """Clear the caches, once for all the parts of an update."""
        if self._has_stepped:
            self._invalidate()

    def _check_awake(self) -> None:
        if self.is_asleep:
            raise InputError('The weights are asleep. Call wake_up(tags=["weights"]) first.')
