"""The worker's methods that RL frameworks call: new weights, sleep and weight transfer."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.v1.worker.worker_base import WorkerBase

from ..compile_cache.jit import compile_all
from ..errors import InputError, UnsupportedError
from ..weights.updates import NameMap
from .features.enabled import Features
from .features.weight_updates import WeightUpdates
from .runner import Runner
from .sleep import SleepingWeights
from .weight_transfer import make_engine


class WeightReceiver(torch.nn.Module):
    """What a framework finds at `model_runner.model`. It has no parameters, since the weights are on the devices."""

    def __init__(self, updates: WeightUpdates) -> None:
        super().__init__()
        self.load_weights = updates.receive


class TrainableWorker(WorkerBase):
    """A base of `BridgeWorker`, which calls `_serve_trainers` once it has a runner."""

    runner: Runner
    _features: Features
    _updates: WeightUpdates
    _sleeping_weights: SleepingWeights
    _transfer_engine: WeightTransferEngine | None = None
    _is_updating = False

    def sync_weights(self, weights: Any, mapping: NameMap = None) -> None:
        self._updates.replace(weights, mapping)

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            raise UnsupportedError("Weights in the formats of vLLM's kernels are not supported. Give a checkpoint's.")
        if weights_iterator is None:
            self._updates.reload(weights_path)
        elif weights_path:
            raise InputError("Give weights_iterator or weights_path, and not both.")
        else:
            self._updates.receive(weights_iterator)

    def synchronize_device(self) -> None:
        self.runner.settle()

    def sleep(self, level: int = 1) -> None:
        """Free the devices of all but the programs. Level 2 keeps no copy of the weights."""
        self.discard(("kv_cache",))
        self._sleeping_weights.sleep(discard=level > 1)
        self._updates.is_asleep = True

    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) != {"kv_cache"}:
            raise UnsupportedError(f"Only kv_cache can be discarded by its tag, and not {tags}.")
        self.runner.drop_caches()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if (not tags or "weights" in tags) and self._updates.is_asleep:
            self._sleeping_weights.wake_up()
            self._updates.is_asleep = False
        if not tags or "kv_cache" in tags:
            self.runner.restore_caches()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        engine = self._engine()
        engine.init_transfer_engine(engine.parse_init_info(init_info))

    def start_weight_update(self) -> None:
        if self._is_updating:
            raise InputError("A weight update is under way. Call finish_weight_update first.")
        self._engine().start_weight_update()
        self._is_updating = True

    def start_draft_weight_update(self) -> None:
        raise UnsupportedError("A draft model's weights cannot be updated.")

    def update_weights(self, update_info: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Receive one part of an update.

        A failure ends the update. The engine's own `update_weights` is passed over, since it waits for CUDA.
        """
        engine = self._updating_engine()
        if isinstance(update_info, list):
            raise UnsupportedError("update_info cannot differ by rank, since a worker takes each weight whole.")
        engine.receive_weights(engine.parse_update_info(update_info))
        self._is_updating = True

    def finish_weight_update(self) -> None:
        self._updating_engine().finish_weight_update()

    def has_incomplete_weight_update(self) -> bool:
        return self._is_updating

    def shutdown_weight_transfer_engine(self) -> None:
        if self._transfer_engine:
            self._transfer_engine.shutdown()

    @property
    def _is_awake(self) -> bool:
        return self.runner.has_caches and not self._updates.is_asleep

    def _serve_trainers(self) -> None:
        updates = self._features.find(WeightUpdates)
        assert updates
        self._updates = updates
        receiver = WeightReceiver(updates)
        calls = SimpleNamespace(model=receiver, reload_weights=self.reload_weights)
        self.model_runner = calls  # type: ignore[assignment]
        self._transfer_engine = make_engine(self.vllm_config, receiver)
        drafts = [feature.draft_params for feature in self._features if feature.draft]
        self._sleeping_weights = SleepingWeights(self.runner.step.model, self.runner.params, drafts)
        if self.model_config.enable_sleep_mode and not self.model_config.enforce_eager:
            compile_all(self._sleeping_weights.calls())

    def _engine(self) -> WeightTransferEngine:
        if not self._transfer_engine:
            raise InputError("Weight transfer needs --weight-transfer-config.")
        return self._transfer_engine

    def _updating_engine(self) -> WeightTransferEngine:
        """The engine of the update that is under way. The update counts as ended, unless the caller resumes it."""
        engine = self._engine()
        if not self._is_updating:
            raise InputError("No weight update is under way. Call start_weight_update first.")
        self._is_updating = False
        return engine
