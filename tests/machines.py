"""Described TPU machines, for start-up to run against. They are plain fakes, and open no connection.

What JAX itself makes of a machine is its real code: finding a slice's hosts, and ordering a mesh. `Libtpu` stands for
what is known of the TPU's runtime: it locks a whole host, and waits for every host of its slice.
"""

import itertools
import math
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import jax
import numpy as np
from jax._src import clusters, hardware_utils, xla_bridge
from jax._src.clusters import cloud_tpu_cluster
from jax.experimental import multihost_utils

from torch_tpu_bridge import machine
from torch_tpu_bridge.compile_cache.jit import XlaCompiler

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
_OF_THE_TEST_MACHINE = "TPU_", "JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "ALLOW_MULTIPLE_LIBTPU_LOAD"


class WaitsForEverError(Exception):
    pass


class AbortedError(Exception):
    """JAX ends the process when its hosts do not join in time."""


class StartedError(Exception):
    """Ends a start-up once it has its mesh, since nothing can be compiled for these devices."""


@dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    coords: tuple
    core_on_chip: int
    process_index: int
    platform: str = "tpu"


@dataclass
class Host:
    """One host. `topology` is its whole slice's, in chips, and `locks` is what its processes have taken."""

    generation: str | None = None
    topology: tuple = (0, 0, 0)
    hosts: int = 1
    worker: int = 0
    gke: bool = False
    has_libtpu: bool = True
    variables: dict = field(default_factory=dict)
    locks: set = field(default_factory=set)
    behind_proxy: "Host | None" = None  # a host of the slice that Pathways shows to this one

    @property
    def chips(self):
        return math.prod(self.topology) // self.hosts

    @property
    def names(self):
        return [f"host-{worker}.invalid" for worker in range(self.hosts)]

    def environment(self):
        """That of a process which has imported JAX."""
        if not self.chips:
            return {"TPU_SKIP_MDS_QUERY": "1"} | self.variables
        if not self.gke:
            return dict(self.variables)
        x, y, z = self.topology
        return {
            "TPU_SKIP_MDS_QUERY": "true",
            "TPU_WORKER_HOSTNAMES": ",".join(self.names),
            "TPU_WORKER_ID": str(self.worker),
            "TPU_HOST_BOUNDS": f"{x // 2},{y // 2},{z}",
            "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
        } | self.variables

    def metadata(self, key):
        assert self.chips, "A machine with no chips has asked for its metadata."
        if self.gke:
            return "Not Found", 404
        endpoints = ",".join(f"unknown:unknown:{name}" for name in self.names)
        return {"agent-worker-number": str(self.worker), "worker-network-endpoints": endpoints, "tpu-env": ""}[key], 200


def tpu(name, **options):
    """The hosts of a slice."""
    generation, topology, hosts = {
        "v5e-1": ("v5e", (1, 1, 1), 1),
        "v6e-8": ("v6e", (2, 4, 1), 1),
        "v6e-16": ("v6e", (4, 4, 1), 4),
        "tpu7x-8": ("tpu7x", (2, 2, 1), 1),
        "tpu7x-16": ("tpu7x", (2, 2, 2), 2),
    }[name]
    return [Host(generation, topology, hosts, worker, **options) for worker in range(hosts)]


def pathways(name):
    """A machine with no chips, whose JAX is a client of Pathways for a slice."""
    return Host(has_libtpu=False, variables={"JAX_PLATFORMS": "proxy"}, behind_proxy=tpu(name)[0])


class Libtpu:
    """One process's TPU runtime, and its `jax.distributed`. `running` hosts of the slice run the same program."""

    def __init__(self, host, running):
        self.host = host
        self.running = running
        self.joined = None  # the coordinator's address, the number of processes, and this one's index
        self.chips = None
        self.found = None

    def initialize(self, address, count, index, cluster_detection_method, initialization_timeout, **_):
        assert self.found is None
        if cluster_detection_method != "deactivate":
            detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
            address, count, index, _ = detect(address, count, index, None, None, initialization_timeout)
        if count > self.running:
            raise AbortedError
        self.joined = address, count, index

    def devices(self):
        if self.found is None:
            self.found = self._start()
        return self.found

    def local_devices(self):
        index = self.host.worker if self.process_count() > 1 else 0
        return [device for device in self.devices() if device.process_index == index]

    def process_count(self):
        return len({device.process_index for device in self.devices()})

    def _start(self):
        host = self.host
        if host.behind_proxy:
            return Libtpu(host.behind_proxy, 1)._devices_of(host.behind_proxy.topology, 1)
        assert host.chips, "JAX has started on a machine with no chips."
        if "TPU_SKIP_MDS_QUERY" in os.environ and "TPU_WORKER_HOSTNAMES" not in os.environ:
            raise RuntimeError("The TPU's topology is neither in the environment nor read from the metadata.")
        visible = os.environ.get("TPU_VISIBLE_CHIPS")
        self.chips = [int(chip) for chip in visible.split(",")] if visible else list(range(host.chips))
        bounds = os.environ.get("TPU_CHIPS_PER_PROCESS_BOUNDS") or os.environ.get("TPU_CHIPS_PER_HOST_BOUNDS")
        wanted = {*self.chips, "lockfile"} if bounds in (None, "2,2,1") else {*self.chips}
        if wanted & host.locks:
            raise RuntimeError("The TPU is already in use.")
        host.locks |= wanted

        if bounds and os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":
            topology = tuple(map(int, bounds.split(",")))
            assert math.prod(topology) == len(self.chips)
            return self._devices_of(topology, 1)
        if host.hosts > self.running:
            raise WaitsForEverError
        return self._devices_of(host.topology, host.hosts)

    def _devices_of(self, topology, hosts):
        """A host of a larger slice has a square of four chips."""
        columns, rows, layers = topology
        cores = 2 if self.host.generation == "tpu7x" else 1
        found = []
        for z, y, x, core in itertools.product(range(layers), range(rows), range(columns), range(cores)):
            process = (z * (rows // 2) + y // 2) * (columns // 2) + x // 2 if hosts > 1 else 0
            found.append(Device(len(found), KINDS[self.host.generation], (x, y, z), core, process))
        return found


@contextmanager
def process_on(host, running=1, inherited=None):
    """Within this, the test is a new process on `host`. `inherited` variables fill in those that the host lacks."""
    libtpu = Libtpu(host, running)
    ordinary = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_TEST_MACHINE)}
    environment = ordinary | (inherited or {}) | host.environment()
    version = hardware_utils.TpuVersion[host.generation] if host.chips else None
    settings = {
        "jax_platforms": environment.get("JAX_PLATFORMS", "tpu,cpu" if host.chips and host.has_libtpu else None),
        "jax_num_cpu_devices": int(environment.get("JAX_NUM_CPU_DEVICES", -1)),
    }
    fakes = [
        (hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (host.chips, version)),
        (cloud_tpu_cluster, "get_metadata", host.metadata),
        (cloud_tpu_cluster, "running_in_cloud_tpu_vm", bool(host.chips and host.has_libtpu)),
        (cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", lambda *_: None),  # it looks the name up
        (machine, "find_spec", lambda _: host.has_libtpu),
        (machine, "holders", list),
        (machine, "_left_slice", False),
        (type(jax.config), "values", jax.config.values | settings),
        (xla_bridge, "backends_are_initialized", lambda: libtpu.found is not None),
        (jax.distributed, "initialize", libtpu.initialize),
        (jax.distributed, "is_initialized", lambda: libtpu.joined is not None),
        (jax, "devices", libtpu.devices),
        (jax, "local_devices", libtpu.local_devices),
        (jax, "local_device_count", lambda: len(libtpu.local_devices())),
        (jax, "process_count", libtpu.process_count),
        (jax, "process_index", lambda: host.worker),
        (multihost_utils, "process_allgather", lambda row: np.tile(row, (libtpu.process_count(), 1))),
    ]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        for owner, name, fake in fakes:
            stack.enter_context(mock.patch.object(owner, name, fake))
        yield libtpu


def mesh_of(start):
    """Call `start` until it has chosen its devices, and return their mesh."""

    def stop(mesh, *_, **__):
        raise StartedError(mesh)

    with mock.patch.object(XlaCompiler, "of", stop):
        try:
            start()
        except StartedError as started:
            return started.args[0]
    raise AssertionError("It made no compiler.")
