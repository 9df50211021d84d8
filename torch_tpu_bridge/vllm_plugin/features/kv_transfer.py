"""Disaggregated prefill and decode: sends and fetches the pages that `BridgeConnector` names."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import Array
from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput

from ...compile_cache.eviction import NAME
from ...compile_cache.jit import Call, ProgramMemory, compile_all
from ...compile_cache.store import versions
from ...errors import UnsupportedError, cause_of
from ...runtime.page_transfer import STAGING_BYTES, GroupPages, Page, PageServer
from ...runtime.step import Step
from ..disaggregation.messages import Identity, Shipment, TransferOrders, TransferReport, WorkerLayout
from ..disaggregation.settings import CONNECTOR, TransferSettings, is_disaggregated
from .protocol import LoadedModel, ServingFeature


class _Pull(NamedTuple):
    """A shipment that is being fetched, with this host's pages by their indices in it."""

    shipment: Shipment
    contents: dict[int, Page]
    deadline: float


class KVTransfer(ServingFeature):
    """The feature of `--kv-transfer-config`. Every host runs the same programs, and moves its own devices' pages."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self._settings = TransferSettings.of(config)
        self._pages = 0  # of the cache that `_groups` are for
        self._groups: list[GroupPages] = []
        self._pulls: dict[str, _Pull] = {}
        self._unreported: set[str] = set()
        self._identities: dict[str, Identity] = {}
        self._identity: Identity | None = None

    @staticmethod
    def is_enabled(config: VllmConfig) -> bool:
        return is_disaggregated(config)

    def load(self, loaded: LoadedModel) -> None:
        model = loaded.model
        self._model = model
        self._adapter_version = loaded.adapter_version
        reason = None
        if model.why_not_paged:
            reason = "it takes the dense route"
        elif model.has_state_table:
            reason = model.why_prefixes_differ(self.config.model_config.max_model_len)
        if reason:
            raise UnsupportedError(f"{CONNECTOR} is not supported for this model, since {reason}.")

    def warm_up(self, calls: list[Call], step: Step, pages: int) -> list[Call]:
        """Compile its programs apart from `calls`, since the warm-up has no arrays to run them on."""
        self.allocate(pages)
        return calls

    def program_memory(self) -> list[ProgramMemory]:
        transfer = self.config.kv_transfer_config
        assert transfer
        staged = ProgramMemory(STAGING_BYTES * (transfer.is_kv_producer + transfer.is_kv_consumer), 0)
        return [staged, *(call.memory for group in self._groups for call in group.calls())]

    def allocate(self, pages: int) -> None:
        """Compile its programs, even under `--enforce-eager`, since the other server waits for only so long."""
        if pages != self._pages:
            shapes = self._model.cache_shapes(pages, self.config.cache_config.block_size)
            self._groups = [GroupPages(self._model, index, shapes) for index in range(len(self._model.cache_groups))]
            self._pages = pages
            compile_all(call for group in self._groups for call in group.calls())

    def listen(self) -> WorkerLayout:
        """Start this host's transfer server. The hosts of a slice each use their own address."""
        mesh = self._model.mesh
        host = self._settings.kv_ip if jax.process_count() == 1 else get_ip()
        self._server = PageServer(mesh.local_devices[0], host)
        indices = [index for index, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]
        return WorkerLayout(self._server.address, indices, [group.bytes for group in self._groups])

    def move_pages(self, schedule: SchedulerOutput, cache: list[Array]) -> list[Array]:
        """Carry out the connector's orders. Sends come first, since a page may have been given to another request."""
        orders = schedule.kv_connector_metadata
        assert isinstance(orders, TransferOrders)
        for shipment in orders.send:
            self._send(cache, shipment)
        for key, is_wanted in orders.settle.items():
            pull = self._pulls.pop(key)
            for group, indices, pages in self._by_group(pull.shipment) if is_wanted else ():
                cache = group.write(cache, pages, [pull.contents.get(index) for index in indices])
        for key, shipment in orders.pull.items():
            self._pulls[key] = self._pull(shipment)
            self._unreported.add(key)
        for key, adapter in orders.identify.items():
            self._identity = self._identity or self._identify()
            self._identities[key] = self._identity | {"adapter": self._adapter_version(adapter) if adapter else "none"}
        return cache

    def transfers(self) -> KVConnectorOutput | None:
        report = TransferReport(self._identities)
        self._identities = {}
        for key in list(self._unreported):
            pull = self._pulls[key]
            has_arrived = all(array.is_ready() for array in jax.tree.leaves(pull.contents))
            if has_arrived or time.monotonic() > pull.deadline:
                self._unreported.remove(key)
                report.pulled.append((key, self._error_of(pull, has_arrived)))
        return KVConnectorOutput(kv_connector_worker_meta=report) if report.identities or report.pulled else None

    def forget(self) -> None:
        self._identity = None

    def _by_group(self, shipment: Shipment) -> Iterator[tuple[GroupPages, list[int], list[int]]]:
        """Each cache group of a shipment, with its pages' indices in the shipment, and those pages."""
        indices = defaultdict(list)
        for index, (group, _) in enumerate(shipment.pages):
            indices[group].append(index)
        for group, own in indices.items():
            yield self._groups[group], own, [shipment.pages[index][1] for index in own]

    def _send(self, cache: list[Array], shipment: Shipment) -> None:
        for group, indices, pages in self._by_group(shipment):
            for index, page in zip(indices, group.read(cache, pages), strict=True):
                if page:
                    self._server.offer(shipment.grant.first_uuid + index, page, self._settings.ticket_timeout)

    def _pull(self, shipment: Shipment) -> _Pull:
        seconds = self._settings.transfer_timeout
        grant = shipment.grant
        contents = {}
        for group, indices, _ in self._by_group(shipment):
            for turn, index in enumerate(indices):
                if device := group.device_for(turn):
                    uuid = grant.first_uuid + index
                    contents[index] = self._server.pull(grant.addresses[index], uuid, group.like, device, seconds)
        return _Pull(shipment, contents, time.monotonic() + seconds)

    def _error_of(self, pull: _Pull, has_arrived: bool) -> str | None:
        """Why a pull that has ended has failed, if it has. A lost connection makes its arrays ready, with an error."""
        error = f"the pages have not arrived in {self._settings.transfer_timeout:g} seconds"
        if has_arrived:
            try:
                jax.block_until_ready(pull.contents)
                return None
            except jax.errors.JaxRuntimeError as problem:
                error = f"the transfer broke off ({cause_of(problem)})"
        for address in pull.shipment.grant.addresses:
            self._server.disconnect(address)
        return error

    def _identify(self) -> Identity:
        """What two servers must have in common for their KV caches to agree. None of it depends on the sharding."""
        model = self._model
        quantization = model.options.quantization
        trained = model.weights.trained
        scales = {at: {kind: x.tolist() for kind, x in own.items()} for at, own in quantization.cache_scales.items()}
        layers = [[member.spec.number for member in getattr(group, "members", ())] for group in model.cache_groups]
        windows = [getattr(group, "window", None) for group in model.cache_groups]
        pages = [[(stack.shape, stack.dtype) for stack in group.like] for group in self._groups]
        return {
            f"{NAME} version": str(versions()[NAME]),
            "model": model.implementation,
            "model config": _digest(self.config.model_config.hf_config.to_json_string()),
            "dtype": str(self.config.model_config.dtype),
            "weights": _digest(model.param_store.checksums(trained)),
            "quantization": _digest((quantization.weights, quantization.int8_inputs, quantization.experts)),
            "KV cache dtype": quantization.cache or "auto",
            "KV cache scales": _digest(scales),
            "block size": str(self.config.cache_config.block_size),
            "cache groups": _digest((layers, windows, pages)),
        }


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
