"""The start-up of vLLM's platform, executor and worker on the TPU machines that `machines` describes."""

import copy
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import serving
import tiny
from machines import Host, mesh_of, pathways, process_on, tpu
from vllm.usage.usage_lib import UsageContext

import torch_tpu_bridge as ttb
from torch_tpu_bridge.vllm_plugin.worker import BridgeWorker

TPU_DEFAULTS = 128, 2048, 256
CPU_DEFAULTS = 16, 512, 64
on_vms_and_gke = pytest.mark.parametrize("gke", [False, True], ids=["vm", "gke"])


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """What the server's front end makes of its arguments on a host."""
    folder = tmp_path_factory.mktemp("model")
    tiny.save(folder, max_position_embeddings=4096)

    def configure(host, tp=1, **options):
        with process_on(host) as libtpu:
            arguments = serving.vllm.EngineArgs(
                str(folder), skip_tokenizer_init=True, tensor_parallel_size=tp, **options
            )
            config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        assert libtpu.found is None
        return config

    return configure


def defaults(config):
    scheduler = config.scheduler_config
    return config.cache_config.block_size, scheduler.max_num_batched_tokens, scheduler.max_num_seqs


def start_worker(config, host, rank=0, replica=0, **process):
    config = copy.copy(config)
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.data_parallel_rank_local = replica
    with process_on(host, **process) as libtpu:
        mesh = mesh_of(BridgeWorker(config, 0, rank, "").init_device)
        return SimpleNamespace(mesh=mesh, chips=libtpu.chips, joined=libtpu.joined, environment=dict(os.environ))


@pytest.mark.parametrize(("name", "tp"), [("v5e-1", 1), ("v6e-8", 8), ("tpu7x-8", 8), ("v6e-16", 4)])
def test_a_host_serves_alone_with_a_tpus_defaults(name, tp, configure):
    host = tpu(name)[-1]
    config = configure(host, tp)
    worker = start_worker(config, host)
    assert (defaults(config), worker.mesh.size, worker.joined) == (TPU_DEFAULTS, tp, None)


def test_a_machine_with_no_chips_has_the_cpus_defaults(configure):
    assert defaults(configure(Host())) == CPU_DEFAULTS


@pytest.mark.parametrize(
    ("host", "tp", "chips"),
    [
        (tpu("v6e-8")[0], 4, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (tpu("v6e-8", variables={"TPU_VISIBLE_CHIPS": "4,5,6,7"})[0], 2, [[4, 5], [6, 7]]),
        (tpu("v6e-16", gke=True)[1], 1, [[0], [1], [2], [3]]),
        (tpu("tpu7x-8")[0], 4, [[0, 1], [2, 3]]),
    ],
)
def test_each_replica_on_a_host_has_chips_and_a_port_of_its_own(host, tp, chips, configure):
    config = configure(host, tp, data_parallel_size=len(chips) + 1)
    workers = [start_worker(config, host, replica=replica) for replica in range(len(chips))]
    assert [worker.chips for worker in workers] == chips
    assert {worker.mesh.size for worker in workers} == {tp}
    assert len({worker.environment["TPU_PROCESS_PORT"] for worker in workers}) == len(chips)
    with pytest.raises(ttb.InputError, match=f"Replica {len(chips)} cannot have"):
        start_worker(config, host, replica=len(chips))


@pytest.mark.parametrize(
    ("name", "ids", "replicas", "chips", "cores"),
    [("v6e-8", [6, 7], 1, [[6, 7]], [0, 0]), ("v6e-8", [5, 2], 2, [[5], [2]], [0]), ("tpu7x-8", [5], 1, [[2]], [1])],
)
def test_device_ids_choose_the_chips_and_leave_the_rest_free(name, ids, replicas, chips, cores, configure):
    host = tpu(name)[0]
    config = configure(host, len(ids) // replicas, data_parallel_size=replicas, device_ids=ids)
    workers = [start_worker(config, host, replica=replica) for replica in range(replicas)]
    assert [worker.chips for worker in workers] == chips
    assert [device.core_on_chip for device in workers[0].mesh.devices.flat] == cores
    assert host.locks == {chip for each in chips for chip in each}


@pytest.mark.parametrize(("tp", "ids"), [(16, None), (4, [4, 5, 6, 7])])
def test_on_pathways_one_worker_drives_the_slice_with_a_tpus_defaults(tp, ids, configure):
    host = pathways("v6e-16")
    config = configure(host, tp, device_ids=ids)
    worker = start_worker(config, host)
    assert (defaults(config), worker.joined) == (TPU_DEFAULTS, None)
    assert sorted(device.id for device in worker.mesh.devices.flat) == (ids or [*range(16)])


@pytest.mark.parametrize("options", [{"data_parallel_size": 2}, {"distributed_executor_backend": "ray"}])
def test_on_pathways_a_second_process_is_refused(options, configure):
    with pytest.raises(ttb.UnsupportedError, match="not supported on Pathways"):
        configure(pathways("v6e-16"), 4, **options)


@on_vms_and_gke
def test_a_whole_slice_without_ray_is_refused(gke, configure):
    host = tpu("v6e-16", gke=gke)[0]
    with pytest.raises(ttb.InputError, match="pass --distributed-executor-backend ray"):
        start_worker(configure(host, 16), host)


class Ray:
    """Stands for the `ray` module, and for the part of vLLM's executor that starts its actors.

    `hosts` join after `late` seconds, on a clock that only the executor's sleeps advance.
    """

    def __init__(self, hosts, late=0):
        self.hosts = {f"node-{index}": host for index, host in enumerate(hosts)}
        self.late = late
        self.placed = []
        self.workers = []
        self.util = SimpleNamespace(placement_group=self.placement_group, get_node_ip_address=lambda: "127.0.0.1")

    def is_initialized(self):
        return True

    def sleep(self, _):
        self.late -= 1

    def nodes(self):
        head = {"NodeID": "head", "Alive": True, "Resources": {"CPU": 1}, "Labels": {}}
        return [head] if self.late > 0 else [head, *map(self.node, self.hosts)]

    def node(self, name):
        host = self.hosts[name]
        labels = {
            "ray.io/tpu-slice-name": "slice",
            "ray.io/tpu-worker-id": str(host.worker),
            "ray.io/accelerator-type": f"TPU-{host.generation.replace('tpu', 'v').upper()}",
        }
        addresses = {"NodeID": name, "NodeManagerHostname": name, "NodeManagerAddress": name}
        return addresses | {"Alive": True, "Resources": {"TPU": host.chips}, "Labels": labels}

    def cluster_resources(self):
        return {"TPU": sum(node["Resources"].get("TPU", 0) for node in self.nodes())}

    def placement_group(self, bundles, strategy=None, bundle_label_selector=None):
        self.bundles = bundles
        self.placed = [each["ray.io/node-id"] for each in bundle_label_selector or []] or ["head"] * len(bundles)
        return SimpleNamespace(bundle_count=len(bundles), wait=lambda _: True)

    def remote(self, **_):
        def run(task, bundle):
            with process_on(self.hosts.get(self.placed[bundle], Host())):
                return task()

        def at(task, bundle):
            return SimpleNamespace(remote=lambda: run(task, bundle))

        return lambda task: SimpleNamespace(options=lambda scheduling_strategy: at(task, scheduling_strategy))

    def get(self, answer, timeout):
        return answer

    def start(self, config, head):
        """Run our executor's start-up on `head`, and that of a worker on each TPU host that it reserves."""
        from torch_tpu_bridge.vllm_plugin import executor

        vllms = executor.ray_executor_v2

        def start_actors(ours):
            self.runtime_variables = ours._build_runtime_env()["env_vars"]
            inherited = vllms.get_driver_env_vars(vllms.WORKER_SPECIFIC_ENV_VARS) | self.runtime_variables
            for rank, name in enumerate(self.placed):
                if name != "head":
                    process = {"running": len(self.placed), "inherited": inherited}
                    self.workers.append(start_worker(config, self.hosts[name], rank, **process))

        def bundles(_):
            return [(index, name, name) for index, name in enumerate(self.placed)]

        clock = SimpleNamespace(monotonic=lambda: -self.late, sleep=self.sleep)
        with (
            process_on(head) as libtpu,
            mock.patch.multiple(
                executor, ray=self, time=clock, PlacementGroupSchedulingStrategy=lambda _, index: index
            ),
            mock.patch.object(executor.ray_utils, "get_bundles_sorted_by_node", bundles),
            mock.patch.object(vllms.RayExecutorV2, "_init_executor", start_actors),
            mock.patch.object(executor.SliceExecutor, "collective_rpc", return_value=[(True, True)]),
        ):
            config.parallel_config.distributed_executor_backend(config)
        assert libtpu.found is None
        return self


@pytest.fixture
def on_ray(configure):
    pytest.importorskip("ray")
    return lambda head, tp, **options: configure(head, tp, distributed_executor_backend="ray", **options)


@on_vms_and_gke
@pytest.mark.parametrize("head_has_chips", [True, False])
@pytest.mark.parametrize("name", ["v6e-16", "tpu7x-16"])
def test_ray_waits_for_a_whole_slice_and_its_workers_make_one_mesh(name, head_has_chips, gke, on_ray):
    hosts = tpu(name, gke=gke)
    head = hosts[0] if head_has_chips else Host(variables={"TPU_WORKER_ID": "9", "OURS": "copied"})
    config = on_ray(head, 16)
    ray = Ray(hosts, late=5).start(config, head)
    assert defaults(config) == TPU_DEFAULTS
    assert ray.bundles == [{"TPU": 4}] * len(hosts)
    assert not ray.runtime_variables
    for rank, (host, worker) in enumerate(zip(hosts, ray.workers, strict=True)):
        assert (worker.mesh.size, worker.joined) == (16, (ray.workers[0].joined[0], len(hosts), rank))
        assert {key: value for key, value in worker.environment.items() if key[:4] == "TPU_"} == host.environment()
        assert worker.environment.get("OURS") == head.variables.get("OURS")


@on_vms_and_gke
def test_on_ray_each_replica_takes_one_host_of_a_slice(gke, on_ray):
    hosts = tpu("v6e-16", gke=gke)
    for replica in 0, 3:
        config = on_ray(Host(), 4, data_parallel_size=4)
        config.parallel_config.data_parallel_index = replica
        ray = Ray(hosts).start(config, Host())
        assert (ray.placed, ray.workers[0].mesh.size, ray.workers[0].joined) == ([f"node-{replica}"], 4, None)


@pytest.mark.parametrize(
    ("variables", "hosts", "devices"), [({"JAX_PLATFORMS": "cpu"}, 4, "1"), ({"JAX_NUM_CPU_DEVICES": "2"}, 2, "2")]
)
def test_hosts_are_simulated_when_that_is_asked_for(variables, hosts, devices, on_ray):
    head = Host(variables=variables)
    config = on_ray(head, 4)
    ray = Ray([]).start(config, head)
    assert (defaults(config), ray.placed) == (CPU_DEFAULTS, ["head"] * hosts)
    assert ray.runtime_variables == {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices}


@pytest.mark.parametrize(
    ("head", "hosts", "tp", "message"),
    [
        (Host(), [], 16, "No TPU host has joined Ray in 300 seconds. To simulate"),
        (Host(), tpu("v6e-16")[:3], 16, "Missing: TPU worker 3"),
        (Host(), tpu("v6e-16")[:2], 8, "all 4 hosts of its slice must take part, and not 2"),
        (Host(), tpu("v6e-16"), 8, "must use all their 16 devices"),
        (Host(), tpu("v6e-8", has_libtpu=False), 8, r"node-0 \(rank 0\) would not run on a TPU.*runtime is missing"),
        (Host(variables={"JAX_PLATFORMS": "cpu"}), tpu("v6e-8"), 8, "has a TPU, but the server is set to simulate"),
    ],
)
def test_a_cluster_that_cannot_serve_is_refused_with_the_cause(head, hosts, tp, message, on_ray):
    with pytest.raises(ttb.InputError, match=message):
        Ray(hosts).start(on_ray(head, tp), head)
