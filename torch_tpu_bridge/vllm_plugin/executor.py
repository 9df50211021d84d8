"""The executor for a TPU slice of several hosts, which it finds and reserves through Ray."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import ray_executor_v2, ray_utils

from .. import compat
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
        with compat.ray_device_key(type(current_platform), resource), compat.own_placement_group(ray_executor_v2):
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

    def collective_rpc(self, method: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call every worker, and clear the scheduler's caches if the call has left them stale."""
        result = super().collective_rpc(method, *args, **kwargs)
        scheduler = self._schedulers.get(id(self.vllm_config))
        if scheduler and method not in _STEP_CALLS and any(self.collective_rpc("take_stale")):
            compat.forget_computed(scheduler)
        return result

    def _reserve(self, devices: int, replica: int) -> PlacementGroup:
        """A placement group with one bundle for each host, which holds all of that host's chips.

        A cluster with no TPU simulates hosts, on as many nodes as it has.
        """
        if ray.cluster_resources().get("TPU"):
            nodes = _wait_for_slice(devices, replica)
            self._chips_per_host = nodes[0]["Resources"]["TPU"]
            bundles: list[dict[str, float]] = [{"TPU": self._chips_per_host}] * len(nodes)
            selectors = [{"ray.io/node-id": node["NodeID"]} for node in nodes]
            group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
        else:
            devices_per_host = max(jax.config.values["jax_num_cpu_devices"], 1)
            bundles = [{"CPU": 0.01}] * math.ceil(devices / devices_per_host)
            group = ray.util.placement_group(bundles, "SPREAD")
        if not group.wait(joining.JOIN_SECONDS):
            raise InputError(f"Ray cannot reserve {group.bundle_specs}. Another job may hold them: see `ray status`.")
        return group


def _wait_for_slice(devices: int, replica: int) -> list[RayNode]:
    """The hosts of one replica. Each replica takes the next slice, or the next host if one has enough devices."""
    deadline = time.monotonic() + joining.JOIN_SECONDS
    while True:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("TPU")]
        nodes.sort(key=lambda node: node["NodeID"])
        needed = math.ceil(devices / _devices_of(nodes[0]))
        slices = defaultdict(list)
        for node in nodes:
            name = node["NodeID"] if needed == 1 else node["Labels"].get(_SLICE_LABEL, "")
            slices[name].append(node)
        complete = [members for _, members in sorted(slices.items()) if len(members) >= needed]
        if replica < len(complete):
            members = complete[replica]
            is_named_slice = members[0]["Labels"].get(_SLICE_LABEL)
            return members if is_named_slice else members[:needed]
        if time.monotonic() > deadline:
            incomplete = [members for members in slices.values() if len(members) < needed]
            raise _too_few_hosts(devices, needed, max(incomplete, key=len, default=[]))
        time.sleep(1)


def _devices_of(node: RayNode) -> float:
    """How many JAX devices a host has. On 7x, each of its four chips is two."""
    is_7x = "7X" in node["Labels"].get(_ACCELERATOR_LABEL, "").upper()
    return 8 if is_7x else node["Resources"]["TPU"]


def _too_few_hosts(devices: int, needed: int, present: list[RayNode]) -> InputError:
    """The error for a slice of which only the hosts in `present` have joined."""
    joined = ", ".join(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in present)
    message = f"{devices} devices need {needed} host(s), and these joined Ray: {joined or 'none'}."
    worker_ids = {int(node["Labels"].get(_WORKER_LABEL, -1)) for node in present}
    absent = [worker_id for worker_id in range(needed) if worker_id not in worker_ids]
    if len(absent) + len(present) == needed:
        message += f" Missing: TPU worker {', '.join(map(str, absent))}."
    return InputError(message)


def _check_hosts(group: PlacementGroup) -> str:
    """Raise unless every host answers with our versions. Return the address at which the first can coordinate them."""
    describe_host = ray.remote(num_cpus=0, max_calls=1)(_describe_host)
    addresses = []
    answers = []
    for bundle_index, _, address in ray_utils.get_bundles_sorted_by_node(group):
        strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
        addresses.append(address)
        answers.append(describe_host.options(scheduling_strategy=strategy).remote())

    our_versions, _ = _describe_host()
    our_versions.pop("libtpu", None)  # the server may have no TPU
    versions = {"the server's": our_versions}
    ports = []
    deadline = time.monotonic() + joining.JOIN_SECONDS
    for rank, (address, answer) in enumerate(zip(addresses, answers, strict=True)):
        host = f"{address} (rank {rank})"
        try:
            host_versions, port = ray.get(answer, timeout=max(deadline - time.monotonic(), 1))
        except Exception as error:  # it may be down, or lack this package
            raise InputError(f"The host {host} has not joined. {cause_of(error)}.") from error
        versions[host] = host_versions
        ports.append(port)
    hosts.check_versions(versions)
    return f"{addresses[0]}:{ports[0]}"


def _describe_host() -> tuple[dict[str, str | None], int]:
    """The versions of this host's packages, and a port that is free on it."""
    import socket
    from importlib import metadata

    from ..compile_cache.store import versions

    with socket.create_server((ray.util.get_node_ip_address(), 0)) as listener:
        port = listener.getsockname()[1]
    return versions() | {"vllm": metadata.version("vllm")}, port
