"""The executor for a TPU slice of several hosts, which it finds and reserves through Ray."""

import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import ray_executor_v2, ray_utils

from .. import compat, machine
from ..compile_cache import store
from ..errors import InputError, cause_of
from ..parallel import hosts, joining
from .isolation import isolate_requests
from .parallel_config import ParallelConfig, show_as_single_device

type RayNode = dict[str, Any]  # an entry of `ray.nodes()`

# The calls of every step, after which the workers are not asked whether the KV cache is stale.
_STEP_CALLS = "execute_model", "sample_tokens", "take_draft_token_ids", "take_stale"
_SLICE_LABEL = "ray.io/tpu-slice-name"
_WORKER_LABEL = "ray.io/tpu-worker-id"
_ACCELERATOR_LABEL = "ray.io/accelerator-type"
# How the names of libtpu's variables begin. They describe one host: JAX sets TPU_SKIP_MDS_QUERY where it finds no
# chips, and with that a TPU VM would not find its slice.
_HOST_VARIABLES = "TPU_", "CLOUD_TPU_", "MEGASCALE_", "ALLOW_MULTIPLE_LIBTPU_LOAD"
_HOW_TO_SIMULATE = "To simulate hosts on CPUs, set JAX_PLATFORMS=cpu or JAX_NUM_CPU_DEVICES."

logger = init_logger("vllm.torch_tpu_bridge")


class HostReport(NamedTuple):
    """A host's answer to the server, before its worker starts."""

    versions: dict[str, str | None]
    free_port: int
    uses_tpu: bool
    obstacle: str | None


class SliceExecutor(ray_executor_v2.RayExecutorV2):
    """vLLM's Ray executor, with one worker for each host and not for each device. Its process starts no JAX."""

    def _init_executor(self) -> None:
        isolate_requests()
        self._schedulers = compat.schedulers(Scheduler)
        self._chips_per_host = 0  # simulated hosts have none
        config = self.vllm_config
        parallel = config.parallel_config
        sizes = ParallelConfig.of(config)
        if not ray.is_initialized():
            ray_utils.init_ray(address=None, runtime_env=parallel.ray_runtime_env)
        group = self._reserve(sizes.devices, parallel.data_parallel_index)

        # vLLM starts one worker for each tensor-parallel rank, so until they have started a rank is a host.
        parallel.placement_group = group
        parallel.tensor_parallel_size = group.bundle_count
        parallel.world_size = group.bundle_count
        resource = "TPU" if self._chips_per_host else "CPU"
        with (
            compat.ray_device_key(type(current_platform), resource),
            compat.own_placement_group(ray_executor_v2),
            compat.withhold_variables(ray_executor_v2, (n for n in os.environ if n.startswith(_HOST_VARIABLES))),
        ):
            coordinator = _check_hosts(group)
            sizes._replace(hosts=group.bundle_count, coordinator=coordinator).keep_in(config)
            super()._init_executor()
        show_as_single_device(parallel)

        # What the workers learnt of the model, in their own copies of the config.
        prefix_caching, chunked_prefill = self.collective_rpc("scheduling")[0]
        config.cache_config.enable_prefix_caching = prefix_caching
        config.scheduler_config.enable_chunked_prefill = chunked_prefill

    def _get_actor_resource_kwargs(self) -> dict[str, Any]:  # type: ignore[override]
        return {"resources": {"TPU": self._chips_per_host}} if self._chips_per_host else {}

    def _build_runtime_env(self) -> dict[str, Any]:
        """Ray's runtime environment for the workers.

        A worker imports JAX before vLLM copies the server's variables, so those of a simulation go with Ray's.
        """
        runtime_env = super()._build_runtime_env()
        here = machine.Machine.here()
        if not self._chips_per_host:  # their number was chosen for so many devices each
            runtime_env["env_vars"] |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(here.cpu_devices or 1)}
        return runtime_env

    def collective_rpc(self, method: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call every worker, and clear the scheduler's caches if the call has left them stale."""
        result = super().collective_rpc(method, *args, **kwargs)
        scheduler = self._schedulers.get(id(self.vllm_config))
        if scheduler and method not in _STEP_CALLS and any(self.collective_rpc("take_stale")):
            compat.forget_computed(scheduler)
        return result

    def _reserve(self, devices: int, replica: int) -> PlacementGroup:
        """A placement group with one bundle for each host, which holds all of that host's chips.

        If the user has asked for CPU devices, a cluster with no TPU simulates hosts, on as many nodes as it has.
        """
        here = machine.Machine.here()
        if not here.simulates or ray.cluster_resources().get("TPU"):
            nodes = _wait_for_slice(devices, replica)
            self._chips_per_host = nodes[0]["Resources"]["TPU"]
            bundles: list[dict[str, float]] = [{"TPU": self._chips_per_host}] * len(nodes)
            selectors = [{"ray.io/node-id": node["NodeID"]} for node in nodes]
            group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
        else:
            devices_per_host = here.cpu_devices or 1
            bundles = [{"CPU": 0.01}] * math.ceil(devices / devices_per_host)
            group = ray.util.placement_group(bundles, "SPREAD")
        if not group.wait(joining.JOIN_SECONDS):
            raise InputError(f"Ray cannot reserve {group.bundle_specs}. Another job may hold them: see `ray status`.")
        return group


def _wait_for_slice(devices: int, replica: int) -> list[RayNode]:
    """The hosts of one replica. Each replica takes the next slice, or the next host if one has enough devices."""
    deadline = time.monotonic() + joining.JOIN_SECONDS
    while True:
        complete = []
        incomplete = []
        for members in _slices(devices):
            needed = _hosts_needed(devices, members[0])
            if len(members) < needed:
                incomplete.append(members)
            else:
                is_named_slice = members[0]["Labels"].get(_SLICE_LABEL)
                complete.append(members if is_named_slice else members[:needed])
        if replica < len(complete):
            return complete[replica]
        if time.monotonic() > deadline:
            if incomplete:
                raise _too_few_hosts(devices, max(incomplete, key=len))
            if complete:
                raise InputError(f"Each replica takes whole hosts, and Ray has enough for only {len(complete)}.")
            raise InputError(f"No TPU host has joined Ray in {joining.JOIN_SECONDS} seconds. {_HOW_TO_SIMULATE}")
        logger.info_once("Waiting up to %d seconds for TPU hosts to join Ray.", joining.JOIN_SECONDS)
        time.sleep(1)


def _slices(devices: int) -> list[list[RayNode]]:
    """Ray's TPU hosts by slice, in an order that all replicas agree on. A host with enough `devices` stands alone."""
    slices = defaultdict(list)
    for node in sorted(ray.nodes(), key=lambda node: node["NodeID"]):
        if node["Alive"] and node["Resources"].get("TPU"):
            name = node["NodeID"] if _hosts_needed(devices, node) == 1 else node["Labels"].get(_SLICE_LABEL, "")
            slices[name].append(node)
    return [members for _, members in sorted(slices.items())]


def _hosts_needed(devices: int, node: RayNode) -> int:
    """How many hosts like this one have so many JAX devices."""
    per_host = node["Resources"]["TPU"]
    if "7X" in node["Labels"].get(_ACCELERATOR_LABEL, "").upper():
        per_host = min(2 * per_host, 8)  # up to four chips of two devices each, and Ray may count either
    return math.ceil(devices / per_host)


def _too_few_hosts(devices: int, present: list[RayNode]) -> InputError:
    """The error for a slice of which only the hosts in `present` have joined."""
    needed = _hosts_needed(devices, present[0])
    joined = ", ".join(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in present)
    message = f"{devices} devices need {needed} host(s), and these joined Ray: {joined}."
    worker_ids = {int(node["Labels"].get(_WORKER_LABEL, -1)) for node in present}
    absent = [worker_id for worker_id in range(needed) if worker_id not in worker_ids]
    if len(absent) + len(present) == needed:
        message += f" Missing: TPU worker {', '.join(map(str, absent))}."
    return InputError(message)


def _check_hosts(group: PlacementGroup) -> str:
    """Raise unless every host has our versions and kind of device. Return the address of the coordinator."""
    describe_host = ray.remote(num_cpus=0, max_calls=1)(_describe_host)
    addresses = []
    answers = []
    for bundle_index, _, address in ray_utils.get_bundles_sorted_by_node(group):
        strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
        addresses.append(address)
        answers.append(describe_host.options(scheduling_strategy=strategy).remote())

    our_versions = _versions()
    our_versions.pop("libtpu", None)  # the server may have no TPU
    versions = {"the server's": our_versions}
    ports = []
    deadline = time.monotonic() + joining.JOIN_SECONDS
    for rank, (address, answer) in enumerate(zip(addresses, answers, strict=True)):
        host = f"{address} (rank {rank})"
        try:
            report = ray.get(answer, timeout=max(deadline - time.monotonic(), 1))
        except Exception as error:  # it may be down, or lack this package
            raise InputError(f"The host {host} has not joined. {cause_of(error)}.") from error
        _check_devices(host, report)
        versions[host] = report.versions
        ports.append(report.free_port)
    hosts.check_versions(versions)
    return f"{addresses[0]}:{ports[0]}"


def _check_devices(host: str, report: HostReport) -> None:
    """Raise unless the host would run on the kind of device whose defaults the server has taken."""
    simulates = machine.Machine.here().simulates
    if simulates and report.uses_tpu:
        cure = "Unset JAX_PLATFORMS and JAX_NUM_CPU_DEVICES for the server, which takes no chips."
        raise InputError(f"The host {host} has a TPU, but the server is set to simulate hosts on CPUs. {cure}")
    if not simulates and not report.uses_tpu:
        cause = report.obstacle or f"It has no chips. {_HOW_TO_SIMULATE}"
        raise InputError(f"The host {host} would not run on a TPU. {cause}")


def _describe_host() -> HostReport:
    """The task that Ray runs on each host."""
    with socket.create_server((ray.util.get_node_ip_address(), 0)) as listener:
        port = listener.getsockname()[1]
    here = machine.Machine.here()
    return HostReport(_versions(), port, here.expects_tpu and here.has_libtpu, machine.obstacle())


def _versions() -> dict[str, str | None]:
    return store.versions() | {"vllm": metadata.version("vllm")}
