"""The LoRA adapters that a server knows, and those of them that are on the devices."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import NewRequestData

from ...compiler.passes.lora import ADAPTERS, LoRASlots, factor_names
from ...errors import InputError, UnsupportedError
from ...ops.tensor import to_numpy
from ...runtime.batch import Batch
from ...weights.adapter import Adapter, LoRAWeights
from ...weights.store import Params


def room_for(config: LoRAConfig | None) -> LoRASlots | None:
    modules = config and config.target_modules and tuple(config.target_modules)
    return LoRASlots(config.max_loras, config.max_lora_rank, modules or None) if config else None


class _Loaded(NamedTuple):
    """`changes` are by the names of their factors."""

    request: LoRARequest
    changes: dict[tuple[str, str], LoRAWeights]
    version: int


class Adapters:
    """The host keeps those used last. One goes to its place on the devices when a step first needs it."""

    def __init__(self, model: Any, params: Params, config: LoRAConfig, forget_prefixes: Callable[[], None]) -> None:
        self._model, self._params, self._forget_prefixes = model, params, forget_prefixes
        self._rank, self._most = config.max_lora_rank, config.max_cpu_loras or config.max_loras
        self.loaded, self._pinned, self._versions = dict[int, _Loaded](), set[int](), dict[Any, int]()
        self._placed: list[_Loaded | None] = [None] * config.max_loras
        self._requests = dict[int, LoRARequest]()  # by the slots of the sequences that have one
        self._numbers = dict[int, int]()

    def add(self, request: LoRARequest) -> bool:
        known = self.loaded.get(request.lora_int_id)
        if known and not request.load_inplace and known.request.lora_path == request.lora_path:
            return False
        loaded = self._load(request)
        if self._has_changed(loaded):
            self._forget_prefixes()
            self._versions[request.lora_name, request.lora_path] = loaded.version
        self._keep(loaded, ())
        return True

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        return self.loaded.pop(number, None) is not None

    def pin(self, number: int) -> bool:
        if number not in self.loaded:
            raise InputError(f"No adapter with the id {number} is loaded.")
        self._pinned.add(number)
        return True

    def admit(self, slot: int, data: NewRequestData) -> None:
        self._requests.pop(slot, None)
        if data.lora_request:
            self._requests[slot] = data.lora_request

    def place(self, slots: Collection[int]) -> dict[int, Exception]:
        """Put these sequences' adapters on the devices. Return the error for each whose files cannot be read now."""
        wanted = {slot: self._requests[slot] for slot in slots if slot in self._requests}
        needed, failed = {request.lora_int_id: request for request in wanted.values()}, {}
        for number, request in needed.items():
            try:
                known = self.loaded.get(number)
                if self._has_changed(current := known if known and known.request == request else self._load(request)):
                    raise InputError(f"The files of the adapter {request.lora_name} have changed. Add it again.")
                self._keep(current, needed)
            except Exception as error:
                failed[number] = error
        present = [self.loaded[number] for number in needed.keys() - failed]
        for loaded in present:
            if not any(loaded is each for each in self._placed):
                free = [at for at, old in enumerate(self._placed) if not any(old is each for each in present)]
                self._write(min(free, key=lambda at: self._placed[at] is not None), loaded)
        places = {id(each): at + 1 for at, each in enumerate(self._placed)}
        self._numbers = {
            s: places[id(self.loaded[r.lora_int_id])] for s, r in wanted.items() if r.lora_int_id not in failed
        }
        return {slot: failed[wanted[slot].lora_int_id] for slot in wanted.keys() - self._numbers}

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        numbers = np.zeros(len(batch.token_ids), np.int32)
        for slot, _, rows in batch.runs() if self._numbers else ():
            numbers[rows] = self._numbers.get(slot, 0)
        return {ADAPTERS: numbers}

    def _has_changed(self, loaded: _Loaded) -> bool:
        """vLLM knows a prefix by its adapter's name and path, whatever the files there now hold."""
        key = loaded.request.lora_name, loaded.request.lora_path
        return self._versions.setdefault(key, loaded.version) != loaded.version

    def _keep(self, loaded: _Loaded, needed: Collection[int]) -> None:
        self.loaded.pop(number := loaded.request.lora_int_id, None)
        spare = [each for each in self.loaded if each not in self._pinned and each not in needed]
        for each in spare[: max(len(self.loaded) + 1 - self._most, 0)]:
            del self.loaded[each]
        self.loaded[number] = loaded

    def _load(self, request: LoRARequest) -> _Loaded:
        model, changes = self._model, {}
        adapter = Adapter(request.lora_path).read(model.module)
        for name, change in adapter.changes.items():
            pair = factor_names(model.weights.names[name], change.lookup)
            if len(change.down) > self._rank:
                raise InputError(
                    f"The adapter {adapter.name} has rank {len(change.down)}, but --max-lora-rank is {self._rank}."
                )
            if change.magnitude is not None:
                raise UnsupportedError(f"The adapter {adapter.name} uses DoRA, which cannot share a batch. Merge it.")
            if pair[0] not in model.model_spec.factors or not model.options.adapters.covers(name):
                where = "--lora-target-modules or the language model's matrices"
                raise UnsupportedError(f"The adapter {adapter.name} changes {name}, which is not among {where}.")
            changes[pair] = change
        for name, tensor in adapter.replacements.items():  # PEFT saves the embeddings beside an adapter for them
            own = model.param_store.get(self._params, model.weights.names[name])
            if not np.array_equal(own, to_numpy(tensor).astype(own.dtype)):
                raise UnsupportedError(
                    f"The adapter {adapter.name} replaces {name}, so it cannot share a batch. Merge it."
                )
        return _Loaded(
            request, changes, hash(tuple(hash(x.numpy().tobytes()) for c in changes.values() for x in c[:2]))
        )

    def _write(self, place: int, loaded: _Loaded) -> None:
        """Only the factors that the old adapter or the new one has are sent again."""
        old, self._placed[place], param_store = self._placed[place], loaded, self._model.param_store
        for pair in loaded.changes.keys() | (old.changes if old else ()):
            down, up = (np.zeros(param_store.shape_of(name), np.float32) for name in pair)
            for at, each in enumerate(self._placed):
                if change := each and each.changes.get(pair):
                    ranks = slice(at * self._rank, at * self._rank + len(change.down))
                    (down.T if change.transposed else down)[ranks], up[ranks] = change.down.numpy(), change.up.numpy().T
            param_store.put(self._params, pair[0], down)
            param_store.put(self._params, pair[1], up)
