"""The list of serving features, and those of them that a config turns on."""

from collections.abc import Callable, Iterator

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from ... import compat
from ...wrappers.base import CausalModel
from ..failures import Failure, bad_request
from ..isolation import isolate_requests
from ..models.selection import logger
from ..request_state import ScheduledRequests
from ..results import AsyncStepResult
from .draft_model import DraftModelSpeculation
from .eagle import EagleSpeculation
from .images import Images
from .kv_transfer import KVTransfer
from .lora import Adapters
from .mtp import MtpSpeculation
from .offload import Offload
from .pooling import Pooling
from .protocol import LoadedModel, ServingFeature
from .recurrent_state import RecurrentState
from .speculation import NgramSpeculation
from .transcription import Transcription
from .weight_updates import WeightUpdates

FEATURES: tuple[type[ServingFeature], ...] = (
    Adapters,
    Images,
    Transcription,
    Pooling,
    NgramSpeculation,
    EagleSpeculation,
    MtpSpeculation,
    DraftModelSpeculation,
    RecurrentState,
    Offload,
    KVTransfer,
    WeightUpdates,
)


class Features:
    """The enabled serving features. `stale` tells a scheduler in another process to drop its prefix cache."""

    def __init__(self, config: VllmConfig) -> None:
        isolate_requests()
        self.enabled = [kind(config) for kind in FEATURES if kind.is_enabled(config)]
        self.stale = False
        self._config = config
        self._schedulers = compat.schedulers(Scheduler)

    def __iter__(self) -> Iterator[ServingFeature]:
        return iter(self.enabled)

    def find[F: ServingFeature](self, kind: type[F]) -> F | None:
        return next((feature for feature in self if isinstance(feature, kind)), None)

    @property
    def draft(self) -> CausalModel | None:
        return next((feature.draft for feature in self if feature.draft), None)

    def load(self, loaded: Callable[[], LoadedModel]) -> None:
        """Keep those that apply to the model, and have each load in the memory that the others have left."""
        self.enabled = [feature for feature in self if feature.applies_to(loaded().model)]
        for feature in self:
            feature.load(loaded())

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> dict[str, Failure]:
        """Have each get ready for a step. Return the failure of each request that one of them cannot serve."""
        failures = {}
        for feature in self:
            for slot, error in feature.prepare(scheduled, schedule).items():
                name = scheduled.names[scheduled.slots.tolist().index(slot)]
                logger.error("Request %s has failed. %s", name, error)
                failures[name] = bad_request(str(error))
        return failures

    def with_transfers[R: ModelRunnerOutput | AsyncStepResult](self, result: R) -> R:
        """A step's result, with what the scheduler's connector is to hear of."""
        result.kv_connector_output = next(filter(None, (feature.transfers() for feature in self)), None)
        return result

    def invalidate(self) -> None:
        """Drop all that was computed with the weights as they were."""
        for feature in self:
            feature.forget()
        if scheduler := self._schedulers.get(id(self._config)):
            compat.forget_computed(scheduler)
        else:
            self.stale = True
