"""A host reads from a checkpoint only the layers of the pipeline stages in which it has devices."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import packers
import pytest
import tiny
from jax.sharding import Mesh

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compiler.matmuls import layer_number
from torch_tpu_bridge.weights.files import WeightFiles

EXPERTS = {"num_local_experts": 3, "num_hidden_layers": 3}  # the second stage has only the last layer


def second_stage(model):
    """Its devices' shards of every weight."""
    devices = model._engine.step.model.mesh.devices[1].tolist()
    arrays = jax.tree.leaves(model._engine.params)
    return [np.asarray(shard.data) for x in arrays for shard in x.addressable_shards if shard.device in devices]


@pytest.mark.parametrize(
    "kind", ["quantized as it loads", "gptq act-order", "adapter", *map(tiny.long, ["fp8 block", "awq", "nvfp4"])]
)
def test_a_host_fills_its_stage_and_reads_nothing_of_the_other(kind, tmp_path, monkeypatch):
    options = {"tensor_parallel": 1, "pipeline_parallel": 2, "max_model_len": 32}
    if kind in packers.PACKERS:
        packers.save(tmp_path, packers.PACKERS[kind], "mixtral", **EXPERTS)
    elif kind == "adapter":
        tiny.save(tmp_path, num_hidden_layers=3)
        tiny.save_adapter(tmp_path, tmp_path / "lora", ["q_proj"])
        options["adapter"] = tmp_path / "lora"
    else:
        tiny.save(tmp_path, "mixtral", **EXPERTS)
        options |= {"quantization": "int8", "dtype": "bfloat16"}
    want = second_stage(ttb.load(tmp_path, **options))

    keys = []
    read = WeightFiles.read
    monkeypatch.setattr(WeightFiles, "read", lambda files, key: keys.append(key) or read(files, key))
    monkeypatch.setattr(Mesh, "local_devices", property(lambda mesh: mesh.devices[-1:].ravel().tolist()))
    got = second_stage(ttb.load(tmp_path, **options))
    # The order of a GPTQ weight's inputs shapes the program, which every host compiles.
    assert {layer_number(key) for key in keys if not key.endswith("g_idx")} == {None, 2}
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs)


SCRIPT = """
import json, sys, jax, torch_tpu_bridge as ttb
from torch_tpu_bridge.weights.files import WeightFiles
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
keys, read = [], WeightFiles.read
WeightFiles.read = lambda files, key: keys.append(key) or read(files, key)
model = ttb.load(sys.argv[3], tensor_parallel=2, pipeline_parallel=2, max_model_len=64)
json.dump([keys, model.score([list(range(40))])[0]], open(f"{sys.argv[3]}/{sys.argv[2]}.json", "w"))
"""


@pytest.mark.e2e
@pytest.mark.long
def test_two_hosts_read_their_own_layers_and_match_eager(tmp_path):
    module = tiny.save(tmp_path, "mixtral", **EXPERTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    hosts = [subprocess.Popen([sys.executable, "-c", SCRIPT, address, n, tmp_path], env=variables) for n in "01"]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    want = tiny.eager_logprobs(module, list(range(40)))[range(39), range(1, 40)].tolist()
    for host, layers in enumerate([{None, 0, 1}, {None, 2}]):
        keys, scores = json.loads((tmp_path / f"{host}.json").read_text())
        assert set(map(layer_number, keys)) == layers
        assert scores == pytest.approx(want, abs=5e-4)
