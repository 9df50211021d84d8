"""vLLM's Ray executor, with one worker for each host and not for each device. This process starts no JAX."""

import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any
from unittest import mock

import jax
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import ray_executor_v2, ray_utils

from .. import compat
from ..errors import InputError, cause_of
from ..parallel import hosts, joining
from .isolation import isolate_requests
from .parallel_config import ParallelConfig, show_as_single_device

_STEP_CALLS = "execute_model", "sample_tokens", "take_draft_token_ids", "take_stale"
_SLICE, _WORKER = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"


class SliceExecutor(ray_executor_v2.RayExecutorV2):
    def _init_executor(self) -> None:
        isolate_requests()
        config, self._schedulers, self._chips = self.vllm_config, compat.schedulers(Scheduler), 0
        parallel, parallel_config = config.parallel_config, ParallelConfig.of(config)
        if not ray.is_initialized():
            ray_utils.init_ray(address=None, runtime_env=parallel.ray_runtime_env)
        parallel.placement_group = group = self._reserve(parallel_config.devices, parallel.data_parallel_index)
        parallel.tensor_parallel_size = parallel.world_size = group.bundle_count
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(type(current_platform), "ray_device_key", "TPU" if self._chips else "CPU")
            )
            stack.enter_context(compat.own_placement_group(ray_executor_v2))
            parallel_config._replace(hosts=group.bundle_count, coordinator=_roll_call(group)).keep_in(config)
            super()._init_executor()
        show_as_single_device(parallel)
        # What the workers learnt of the model, in their own copies of the config.
        caching, chunking = self.collective_rpc("scheduling")[0]
        config.cache_config.enable_prefix_caching, config.scheduler_config.enable_chunked_prefill = caching, chunking

    def _get_actor_resource_kwargs(self) -> dict[str, Any]:  # type: ignore[override]
        return {"resources": {"TPU": self._chips}} if self._chips else {}

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().collective_rpc(method, *args, **kwargs)
        scheduler = self._schedulers.get(id(self.vllm_config))
        if scheduler and method not in _STEP_CALLS and any(self.collective_rpc("take_stale")):
            compat.forget_computed(scheduler)
        return result

    def _reserve(self, devices: int, replica: int) -> Any:
        """All the chips of a slice's hosts. A cluster with no TPU simulates hosts, on as many nodes as it has."""
        if not ray.cluster_resources().get("TPU"):
            each = max(jax.config.values["jax_num_cpu_devices"], 1)
            group = ray.util.placement_group([{"CPU": 0.01}] * -(-devices // each), "SPREAD")
        else:
            nodes = _wait_for_slice(devices, replica)
            self._chips = nodes[0]["Resources"]["TPU"]
            selectors = [{"ray.io/node-id": node["NodeID"]} for node in nodes]
            group = ray.util.placement_group([{"TPU": self._chips}] * len(nodes), bundle_label_selector=selectors)
        if not group.wait(joining.JOIN_SECONDS):
            raise InputError(f"Ray cannot reserve {group.bundle_specs}. Another job may hold them: see `ray status`.")
        return group


def _wait_for_slice(devices: int, replica: int) -> list[Any]:
    """Each replica takes the next slice, or the next host if one has enough devices."""
    deadline = time.monotonic() + joining.JOIN_SECONDS
    while True:
        nodes = sorted((n for n in ray.nodes() if n["Alive"] and n["Resources"].get("TPU")), key=lambda n: n["NodeID"])
        chips, kind = nodes[0]["Resources"]["TPU"], nodes[0]["Labels"].get("ray.io/accelerator-type", "")
        needed, slices = int(-(-devices // (8 if "7X" in kind.upper() else chips))), defaultdict(list)
        for node in nodes:
            slices[node["NodeID"] if needed == 1 else node["Labels"].get(_SLICE, "")].append(node)
        whole = [found for _, found in sorted(slices.items()) if len(found) >= needed]
        if len(whole) > replica:
            return whole[replica][: needed if not whole[replica][0]["Labels"].get(_SLICE) else None]
        if time.monotonic() > deadline:
            present = max((found for found in slices.values() if found not in whole), key=len, default=[])
            absent = sorted({*range(needed)} - {int(node["Labels"].get(_WORKER, -1)) for node in present})
            joined = ", ".join(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in present)
            which = (
                f" Missing: TPU worker {', '.join(map(str, absent))}." if len(absent) + len(present) == needed else ""
            )
            raise InputError(
                f"{devices} devices need {needed} host(s), and these joined Ray: {joined or 'none'}.{which}"
            )
        time.sleep(1)


def _roll_call(group: Any) -> str:
    """Raise unless every host answers with our versions. Return where the first can listen for the others."""
    bundles, ask = ray_utils.get_bundles_sorted_by_node(group), ray.remote(num_cpus=0, max_calls=1)(_report)
    asked = [
        ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, at)).remote() for at, *_ in bundles
    ]
    ours = {name: version for name, version in _report()[0].items() if name != "libtpu"}  # the server may have no TPU
    reports, ports, deadline = {"the server's": ours}, [], time.monotonic() + joining.JOIN_SECONDS
    for rank, (answer, (_, _, address)) in enumerate(zip(asked, bundles, strict=True)):
        try:
            reports[f"{address} (rank {rank})"], port = ray.get(answer, timeout=max(deadline - time.monotonic(), 1))
        except Exception as error:  # it may be down, or lack this package
            raise InputError(f"The host {address} (rank {rank}) has not joined. {cause_of(error)}.") from error
        ports.append(port)
    hosts.check_versions(reports)
    return f"{bundles[0][2]}:{ports[0]}"


def _report() -> tuple[dict[str, Any], int]:
    import socket
    from importlib import metadata

    from ..compile_cache.store import versions

    with socket.create_server((ray.util.get_node_ip_address(), 0)) as free:
        return versions() | {"vllm": metadata.version("vllm")}, free.getsockname()[1]
