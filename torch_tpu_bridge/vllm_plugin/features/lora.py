"""LoRA: the adapters that a server knows, and those of them that are in its slots on the devices."""

import hashlib
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from ...compiler.passes.lora import ADAPTERS, lora_names
from ...compiler.passes.options import LoRASlots
from ...errors import InputError, UnsupportedError
from ...ops.tensor import to_numpy
from ...runtime.batch import Batch
from ...weights.adapter import Adapter, LoRAWeights
from ...wrappers.options import CompileOptions
from ..request_state import ScheduledRequests
from .protocol import LoadedModel, ServingFeature


class _HostAdapter(NamedTuple):
    """An adapter on the host. Its `matrices` are by the names of their A and B, and `version` is a hash of them."""

    request: LoRARequest
    matrices: dict[tuple[str, str], LoRAWeights]
    version: str


class Adapters(ServingFeature):
    """The LoRA feature. The host keeps the adapters used last, and one goes to a slot when a step first needs it."""

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return config.lora_config is not None

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        lora = config.lora_config
        assert lora
        self._lora = LoRASlots(lora.max_loras, lora.max_lora_rank, tuple(lora.target_modules or ()) or None)
        self._most_on_host = lora.max_cpu_loras or lora.max_loras
        self.loaded: dict[int, _HostAdapter] = {}  # by id, the least recently used first
        self._pinned: set[int] = set()
        self._versions: dict[Any, str] = {}
        self._in_slots: list[_HostAdapter | None] = [None] * lora.max_loras
        # These two are by the state slots of the sequences that have an adapter.
        self._requests: dict[int, LoRARequest] = {}
        self._adapter_slots: dict[int, int] = {}

    def compile_options(self, options: CompileOptions) -> CompileOptions:
        return options._replace(adapters=self._lora)

    def load(self, loaded: LoadedModel) -> None:
        self._model = loaded.model
        self._params = loaded.params
        self._invalidate = loaded.invalidate

    def admit(self, slot: int, request: NewRequestData) -> None:
        self._requests.pop(slot, None)
        if request.lora_request:
            self._requests[slot] = request.lora_request

    def prepare(self, scheduled: ScheduledRequests, schedule: SchedulerOutput | None) -> dict[int, Exception]:
        """Put these sequences' adapters on the devices. One whose files cannot be read now fails its requests."""
        wanted = {slot: self._requests[slot] for slot in scheduled.slots.tolist() if slot in self._requests}
        needed = {request.lora_int_id: request for request in wanted.values()}
        errors = {}
        for number, request in needed.items():
            try:
                self._keep(self._current(request), needed)
            except Exception as error:  # one adapter's files must not end the server
                errors[number] = error
        slots = self._fill_slots([self.loaded[number] for number in needed.keys() - errors])
        ids = {slot: request.lora_int_id for slot, request in wanted.items()}
        self._adapter_slots = {slot: slots[number] for slot, number in ids.items() if number not in errors}
        return {slot: errors[number] for slot, number in ids.items() if number in errors}

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        slots = np.zeros(len(batch.token_ids), np.int32)
        for state_slot, _, rows in batch.chunks() if self._adapter_slots else ():
            slots[rows] = self._adapter_slots.get(state_slot, 0)
        return {ADAPTERS: slots}

    def add(self, request: LoRARequest) -> bool:
        known = self.loaded.get(request.lora_int_id)
        if known and not request.load_inplace and known.request.lora_path == request.lora_path:
            return False
        adapter = self._read(request)
        if self._has_changed(adapter):
            self._invalidate()
            self._versions[request.lora_name, request.lora_path] = adapter.version
        self._keep(adapter, ())
        return True

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        return self.loaded.pop(number, None) is not None

    def pin(self, number: int) -> bool:
        if number not in self.loaded:
            raise InputError(f"No adapter with the id {number} is loaded.")
        self._pinned.add(number)
        return True

    def version(self, request: LoRARequest) -> str:
        """A hash of the adapter's matrices. If they have never been read, it is like no other."""
        return self._versions.get((request.lora_name, request.lora_path)) or f"unread {uuid.uuid4()}"

    def _current(self, request: LoRARequest) -> _HostAdapter:
        """The request's adapter, from the host's cache or else from its files."""
        known = self.loaded.get(request.lora_int_id)
        adapter = known if known and known.request == request else self._read(request)
        if self._has_changed(adapter):
            raise InputError(f"The files of the adapter {request.lora_name} have changed. Add it again.")
        return adapter

    def _has_changed(self, adapter: _HostAdapter) -> bool:
        """Whether its matrices differ from those first read.

        vLLM knows a prefix by its adapter's name and path, whatever the files there now hold.
        """
        key = adapter.request.lora_name, adapter.request.lora_path
        return self._versions.setdefault(key, adapter.version) != adapter.version

    def _keep(self, adapter: _HostAdapter, needed: Collection[int]) -> None:
        """Make an adapter the most recently used on the host, and evict others to stay within the limit."""
        number = adapter.request.lora_int_id
        self.loaded.pop(number, None)
        spare = [each for each in self.loaded if each not in self._pinned and each not in needed]
        for each in spare[: max(len(self.loaded) + 1 - self._most_on_host, 0)]:
            del self.loaded[each]
        self.loaded[number] = adapter

    def _fill_slots(self, adapters: list[_HostAdapter]) -> dict[int, int]:
        """Give each adapter a slot on the devices. Return the slots, counted from 1, by the adapters' ids."""
        wanted = set(map(id, adapters))
        for adapter in adapters:
            if not any(adapter is each for each in self._in_slots):
                free = [slot for slot, old in enumerate(self._in_slots) if id(old) not in wanted]
                self._write(min(free, key=lambda slot: self._in_slots[slot] is not None), adapter)
        held = enumerate(self._in_slots, 1)
        return {each.request.lora_int_id: slot for slot, each in held if each and id(each) in wanted}

    def _read(self, request: LoRARequest) -> _HostAdapter:
        """Read an adapter's files, and raise unless it can share a batch with others."""
        model = self._model
        adapter = Adapter(request.lora_path).read(model.module)
        matrices = {}
        for name, change in adapter.changes.items():
            names = lora_names(model.weights.names[name], change.lookup)
            rank = len(change.lora_a)
            if rank > self._lora.rank:
                raise InputError(
                    f"The adapter {adapter.name} has rank {rank}, but --max-lora-rank is {self._lora.rank}."
                )
            if change.magnitude is not None:
                raise UnsupportedError(f"The adapter {adapter.name} uses DoRA, which cannot share a batch. Merge it.")
            if names[0] not in model.param_store.placements or not self._lora.covers(name):
                where = "--lora-target-modules or the language model's matrices"
                raise UnsupportedError(f"The adapter {adapter.name} changes {name}, which is not among {where}.")
            matrices[names] = change
        for name, tensor in adapter.replacements.items():  # PEFT saves the embeddings beside an adapter for them
            own = model.param_store.get(self._params, model.weights.names[name])
            if not np.array_equal(own, to_numpy(tensor).astype(own.dtype)):
                raise UnsupportedError(
                    f"The adapter {adapter.name} replaces {name}, so it cannot share a batch. Merge it."
                )
        version = hashlib.sha256()
        for names, each in sorted(matrices.items()):
            version.update(names[0].encode() + each.lora_a.numpy().tobytes() + each.lora_b.numpy().tobytes())
        return _HostAdapter(request, matrices, version.hexdigest()[:12])

    def _write(self, slot: int, adapter: _HostAdapter) -> None:
        """Put an adapter in a slot. Only the matrices that it or the slot's old adapter has are sent again."""
        old = self._in_slots[slot]
        self._in_slots[slot] = adapter
        store = self._model.param_store
        for names in adapter.matrices.keys() | (old.matrices if old else ()):
            a, b = (np.zeros(store.shape_of(name), np.float32) for name in names)
            for at, each in enumerate(self._in_slots):
                if change := each and each.matrices.get(names):
                    ranks = slice(at * self._lora.rank, at * self._lora.rank + len(change.lora_a))
                    (a.T if change.transposed else a)[ranks] = change.lora_a.numpy()
                    b[ranks] = change.lora_b.numpy().T
            store.put(self._params, names[0], a)
            store.put(self._params, names[1], b)
