"""The features that a config turns on, and the stages at which the worker and the runner call them."""

from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from ... import compat
from ...compile_cache.jit import Call
from ...errors import InputError, UnsupportedError
from ...runtime.batch import BatchLimits
from ...runtime.cache import check_fit
from ...runtime.step import Step
from ...runtime.vision_encoder import VisionEncoder
from ...weights.source import Source
from ...weights.store import Params
from ...wrappers.base import CausalModel, CompileOptions
from ...wrappers.multimodal import VisionLanguageModel
from ...wrappers.pooling import PoolingModel
from ..failures import Failure, bad_request
from ..isolation import isolate_requests
from ..models.selection import logger
from ..request_state import ScheduledRequests
from ..support import takes_images
from .eagle import EagleDraftModel, EagleProposer, aux_hidden_state_layers
from .images import Images
from .lora import Adapters, room_for
from .pooling import Pooling
from .speculation import NgramProposer, Speculation


class Features:
    """One that is off is None."""

    adapters: Adapters | None = None
    draft: EagleDraftModel | None = None
    speculation: Speculation | None = None
    images: Images | None = None
    pooling: Pooling | None = None

    def __init__(self, config: VllmConfig) -> None:
        isolate_requests()
        self._config, self._schedulers = config, compat.schedulers(Scheduler)
        self.failures = dict[str, Failure]()
        self.stale = False
        self._method = config.speculative_config and config.speculative_config.method

    def needs(self, options: CompileOptions) -> CompileOptions:
        """What they ask of the model's programs."""
        aux_layers = aux_hidden_state_layers(self._config) if self._method == "eagle3" else ()
        return options._replace(adapters=room_for(self._config.lora_config), aux_layers=aux_layers)

    def load(self, model: CausalModel, params: Params, limits: BatchLimits, room: int) -> None:
        """`params` is empty if only programs are wanted."""
        config = self._config
        if self._method and (model.restart_length() or 2**31) < config.model_config.max_model_len:
            raise UnsupportedError("Speculation is not supported where LongRoPE computes a sequence again.")
        if isinstance(model, PoolingModel):
            self.pooling = Pooling(model, config)
        if takes_images(config) and params:
            self.images = Images(self._encoder(model, limits) if isinstance(model, VisionLanguageModel) else None)
        if config.lora_config:
            self.adapters = Adapters(model, params, config.lora_config, self.forget)
        if self._method == "eagle3":
            self.draft, self._draft_params = EagleDraftModel(config, model, params), {}
            check_fit(self.draft, room)
            if params:
                dummy = config.load_config.load_format == "dummy"
                self._draft_params = self.draft.random_weights() if dummy else self.draft.load_checkpoint()

    def tasks(self) -> tuple[str, ...]:
        return self.pooling.tasks() if self.pooling else ("generate",)

    def start(self, step: Step, pages: int) -> None:
        step.feeds += [each.feed for each in (self.adapters, self.pooling) if each]
        if self.images:
            self.images.pictures = step.pictures
        if self.draft:
            self.speculation = Speculation(step, EagleProposer(self.draft, self._draft_params, step.limits, pages))
        elif spec := self._config.speculative_config:
            lengths: Any = spec.prompt_lookup_min, spec.prompt_lookup_max
            self.speculation = Speculation(step, NgramProposer(lengths[0], lengths[1], step.limits.drafts))

    def calls(self, step: Step, pages: int, top: int) -> list[Call]:
        if self.pooling:
            buckets, classifier = step.limits.buckets[::-1], self.pooling.model.classifier
            return [*(step.call_for(tokens, pages) for tokens in buckets), *([classifier.call()] if classifier else [])]
        return step.calls(pages, top) + (self.speculation.calls() if self.speculation else [])

    def admit(self, slot: int, data: NewRequestData) -> None:
        for each in self.adapters, self.images, self.pooling:
            if each:
                each.admit(slot, data)

    def tidy(self, schedule: SchedulerOutput) -> None:
        if self.images:
            self.images.clear(schedule.free_encoder_mm_hashes)

    def prepare(self, work: ScheduledRequests, schedule: SchedulerOutput | None) -> np.ndarray:
        """Get ready for a step. Return which rows are sound. The others' requests are in `failures`."""
        failed = self.adapters.place(work.slots.tolist()) if self.adapters else {}
        failed |= self.images.prepare(work, schedule) if self.images else {}
        self.failures = {}
        for slot, error in failed.items():
            logger.error("Request %s has failed. %s", name := work.names[work.slots.tolist().index(slot)], error)
            self.failures[name] = bad_request(str(error))
        return ~np.isin(work.slots, [*failed]) if failed else np.ones(len(work.slots), bool)

    def forget(self) -> None:
        """All that was computed with the weights as they were. A scheduler elsewhere must ask if it is `stale`."""
        if self.images:
            self.images.clear()
        if scheduler := self._schedulers.get(id(self._config)):
            compat.forget_computed(scheduler)
        else:
            self.stale = True

    def need_adapters(self) -> Adapters:
        if not self.adapters:
            raise InputError("Adapters need --enable-lora.")
        return self.adapters

    def _encoder(self, model: VisionLanguageModel, limits: BatchLimits) -> VisionEncoder:
        """Its first run puts its weights on the devices, which must come before the cache takes the rest."""
        settings = self._config.model_config
        encoder = VisionEncoder(
            model, Source(settings.model, settings.revision, settings.trust_remote_code).processor(), limits
        )
        try:
            encoder.check()
        except UnsupportedError as error:
            logger.warning("%s", error)
        else:
            if not settings.enforce_eager:
                encoder.warm_up()
        return encoder
