"""Hosts simulated by processes of two CPU devices each, on loopback. Eager PyTorch gives one device's tokens."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from unittest import mock

import fleet
import httpx
import hybrids
import jax
import loopback
import psutil
import pytest
import serving
import tiny

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.multihost
HOST = {"JAX_NUM_CPU_DEVICES": "2"}
ON_RAY = "--distributed-executor-backend", "ray"
SMALL = "--max-model-len", 256, "--max-num-batched-tokens", 16, "--max-num-seqs", 4
SECONDS_TO_FAIL = 30  # as the docs state


@contextmanager
def cluster(workers=()):
    """With `workers`, a node for each that claims two chips of one slice. Without, one node that claims none."""
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in (HOST | {"RAY_TMPDIR": folder, "TPU_TOPOLOGY": "2x2"}).items():
            patch.setenv(name, value)
        nodes, usual = Cluster(), {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 2**27}
        try:
            for worker in workers or [None]:
                labels = {"ray.io/tpu-slice-name": "slice", "ray.io/tpu-worker-id": str(worker)}
                nodes.add_node(**usual, **({"resources": {"TPU": 2}, "labels": labels} if workers else {}))
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def complete(http, prompt, count, **headers):
    request = {"model": "it", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    return http.post("/v1/completions", json=request | {"return_token_ids": True}, headers=headers).json()["choices"]


def assert_greedy(module, http, **headers):
    batch = tiny.prompts(5, 21)
    for prompt, choice in zip(batch, complete(http, batch, 6, **headers), strict=True):
        assert (
            choice["token_ids"] == tiny.eager_logprobs(module, prompt + choice["token_ids"])[-7:-1].argmax(1).tolist()
        )


def test_two_hosts_serve_the_real_model_and_each_holds_its_share():
    def holdings(worker):
        held = sum(shard.data.nbytes for x in jax.tree.leaves(worker._params) for shard in x.addressable_shards)
        return os.getpid(), jax.process_count(), jax.local_device_count(), held

    module, batch = tiny.eager(tiny.SMOLLM), [[504, 3575, 282, 4649, 314], *tiny.prompts(21)]
    options = serving.QUICK | {"tensor_parallel_size": 4, "distributed_executor_backend": "ray"}
    head_only = mock.patch.dict(os.environ, TPU_OF_THE_HEAD="1")  # set once Ray's nodes have started
    with cluster([0, 1]), head_only, serving.serve(tiny.SMOLLM, **options) as llm:
        assert llm.collective_rpc(lambda _: os.environ.get("TPU_OF_THE_HEAD")) == [None, None]
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(8))), 8)
        assert ray.available_resources().get("TPU", 0) == 0
        first, second = llm.collective_rpc(holdings)
    assert first[0] != second[0]
    assert first[1:3] == second[1:3] == (2, 2)
    assert first[3] == second[3] < 0.56 * 4 * module.num_parameters()  # 9 heads on 4 devices leave some copies


@pytest.mark.long
def test_pages_travel_from_two_hosts_to_one_and_back(tmp_path):
    module = hybrids.save(tmp_path, "qwen3_next")
    both = {"kv_transfer_config": fleet.transfer_config("kv_both"), "model_impl": "transformers"}
    hosts = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}
    with cluster([0, 1]), fleet.engines(tmp_path, both | hosts, both) as (two_hosts, one_host):
        first, second = tiny.prompts(100, 90)
        for prompt, pair in (first, fleet.Pair(two_hosts, one_host)), (second, fleet.Pair(one_host, two_hosts)):
            results = pair.decode([prompt], pair.tickets([prompt]))
            tiny.assert_greedy(module, [prompt], serving.completions(results), 4)


def test_two_stages_of_whole_experts_take_new_weights(tmp_path):
    module, batch = tiny.save(tmp_path, "mixtral", num_hidden_layers=4, num_local_experts=4), tiny.prompts(37, 2)
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    with (
        cluster([0, 1]),
        serving.serve(tmp_path, **serving.QUICK, **options, distributed_executor_backend="ray") as llm,
    ):
        for _ in range(2):
            tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(6))), 6)
            llm.collective_rpc("sync_weights", args=(tiny.sharpened(module).state_dict(),))


def test_a_killed_worker_fails_its_requests_and_leaves_nothing_running(tmp_path):
    module = tiny.save_with_tokenizer(tmp_path, "mixtral", max_position_embeddings=4096)
    flags = "-tp", 4, *ON_RAY, *SMALL, "--max-model-len", 4096
    with cluster(), loopback.server(tmp_path, *flags) as (server, http):
        assert_greedy(module, http)
        ours = psutil.Process().children(recursive=True)
        workers = [each for each in ours if "Worker" in " ".join(each.cmdline()[:1])]
        started = [*workers, *psutil.Process(server.pid).children(recursive=True)]
        assert len(workers) == 2
        request = {"model": "it", "prompt": [5], "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=request) as response:
            lines = response.iter_lines()
            next(lines)
            workers[1].kill()
            killed = time.monotonic()
            assert any('"error"' in line for line in lines)
        assert time.monotonic() - killed < SECONDS_TO_FAIL
        with suppress(httpx.TransportError):
            assert not http.get("/health").is_success
        server.wait(60)
        assert not [each for each in psutil.wait_procs(started, 30)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_replicas_of_a_mixture_of_experts_run_on_their_own_devices(tmp_path, capfd):
    module = tiny.save_with_tokenizer(tmp_path, "mixtral")
    flags = "-tp", 2, "--data-parallel-size", 2, "--api-server-count", 1, "--enforce-eager", *SMALL
    with loopback.server(tmp_path, *flags) as (_, http):
        for replica in "01":
            assert_greedy(module, http, **{"X-data-parallel-rank": replica})
    logged = "".join(capfd.readouterr())
    assert "device(s): [0, 1]" in logged
    assert "device(s): [2, 3]" in logged


def test_a_host_that_is_missing_or_differs_is_named(tmp_path, monkeypatch):
    from torch_tpu_bridge.compile_cache import store
    from torch_tpu_bridge.parallel import joining

    tiny.save(tmp_path)
    options = serving.QUICK | {"distributed_executor_backend": "ray"}
    with cluster([0, 2]):
        monkeypatch.setattr(joining, "JOIN_SECONDS", 1)
        with (
            pytest.raises(ValueError, match="Missing: TPU worker 1"),
            serving.serve(tmp_path, tensor_parallel_size=6, **options),
        ):
            pass
        monkeypatch.undo()
        monkeypatch.setitem(store.versions(), "jax", "0.1")
        with (
            pytest.raises(ValueError, match=r"\(rank 0\) differs.*jax [\d.]+, not 0\.1"),
            serving.serve(tmp_path, tensor_parallel_size=4, **options),
        ):
            pass


SCRIPT = """
import json, sys, jax, torch, torch_tpu_bridge as ttb
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
answers = []
for _ in range(2):  # the second start is from the compile cache
    model = ttb.load(sys.argv[3])
    answers += [model.generate([[5, 6, 7]], max_new_tokens=6, temperature=heat)[0].token_ids for heat in (0, 2)]
doubled = ttb.compile(torch.nn.PReLU(init=2), tensor_parallel=None)(torch.tensor([-1.0])).item()
json.dump([repr(model), doubled, model.score([5, 6, 7]), *answers], open(f"{sys.argv[3]}/{sys.argv[2]}.json", "w"))
"""


def test_a_script_started_on_every_host_works_as_on_one(tmp_path):
    module = tiny.save(tmp_path, "mixtral")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, address, n, tmp_path], env=os.environ | HOST) for n in "01"
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    assert first == second  # with no seed, too
    assert ("tensor_parallel=4" in first[0], first[1]) == (True, -2)
    assert first[3] == first[5] == tiny.eager_logprobs(module, [5, 6, 7, *first[3]])[2:-1].argmax(1).tolist()
