"""The start-up of `load`, `compile` and `doctor` on the TPU machines that `machines` describes."""

import os
from unittest import mock

import jax
import pytest
import tiny
import torch
from machines import KINDS, AbortedError, Host, WaitsForEverError, mesh_of, pathways, process_on, tpu

import torch_tpu_bridge as ttb
from torch_tpu_bridge.machine import Machine
from torch_tpu_bridge.tools import doctor
from torch_tpu_bridge.wrappers.options import choose_attention

on_vms_and_gke = pytest.mark.parametrize("gke", [False, True], ids=["vm", "gke"])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save(folder)
    return lambda **options: mesh_of(lambda: ttb.load(folder, **options))


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (tpu("v5e-1")[0], ("v5e", 1, 1, 1)),
        (tpu("v6e-8")[0], ("v6e", 8, 8, 1)),
        (tpu("v6e-16")[2], ("v6e", 4, 4, 4)),
        (tpu("v6e-16", gke=True)[2], ("v6e", 4, 4, 4)),
        (tpu("v6e-16", variables={"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "2,3"})[2], ("v6e", 4, 2, 1)),
        (tpu("v6e-16", variables={"JAX_PLATFORMS": "cpu"})[2], ("v6e", 4, 4, 1)),
        (tpu("tpu7x-16")[1], ("tpu7x", 4, 8, 2)),
        (Host(), (None, 0, 0, 1)),
    ],
)
def test_a_machine_is_known_without_starting_jax(host, expected):
    with process_on(host) as libtpu:
        here = Machine.here()
        assert (here.generation, here.chips, here.tpu_devices, here.hosts) == expected
    assert libtpu.found is None


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("v5e-1", {}, (1,)),
        ("v6e-8", {}, (8,)),
        ("v6e-8", {"tensor_parallel": 3}, (3,)),
        ("v6e-8", {"tensor_parallel": 4}, (4,)),
        ("v6e-8", {"pipeline_parallel": 2}, (2, 4)),
        ("tpu7x-8", {}, (8,)),
        ("tpu7x-8", {"tensor_parallel": 1}, (1,)),
        ("tpu7x-8", {"tensor_parallel": 2, "pipeline_parallel": 2}, (2, 2)),
    ],
)
def test_a_tpu_of_one_host_is_used_as_it_is(name, options, shape, load):
    (host,) = tpu(name)
    with process_on(host) as libtpu:
        before = dict(os.environ)
        mesh = load(**options)
        assert dict(os.environ) == before
    assert (mesh.devices.shape, len({*mesh.devices.flat}), libtpu.joined) == (shape, mesh.size, None)
    assert choose_attention("auto", mesh) == "pallas"


@on_vms_and_gke
@pytest.mark.parametrize(("name", "devices"), [("v6e-16", 1), ("v6e-16", 4), ("tpu7x-16", 8)])
def test_a_model_that_fits_one_host_of_a_slice_waits_for_no_other(name, devices, gke, load):
    with process_on(tpu(name, gke=gke)[1]), pytest.raises(WaitsForEverError):
        jax.devices()
    with process_on(tpu(name, gke=gke)[1]) as libtpu:
        assert (load(tensor_parallel=devices).size, libtpu.joined) == (devices, None)
        with pytest.raises(ttb.InputError, match=r"runs alone.*jax\.distributed\.initialize"):
            load(tensor_parallel=16)


def test_a_script_that_has_lost_the_rest_of_its_slice_is_told(load):
    with process_on(tpu("v6e-16")[1], running=4):
        load(tensor_parallel=1)
        with pytest.warns(UserWarning, match="only that host's devices"):
            assert load().size == 4


def test_a_host_that_is_told_to_stand_alone_gets_the_bounds_of_its_chips_too(load):
    with process_on(tpu("v6e-16", variables={"TPU_PROCESS_BOUNDS": "1,1,1"})[1]):
        assert load().size == 4


def test_a_compiled_module_on_one_host_of_a_slice_waits_for_no_other():
    with process_on(tpu("v6e-16", gke=True)[1]):
        assert mesh_of(lambda: ttb.compile(torch.nn.ReLU())).size == 1


@on_vms_and_gke
@pytest.mark.parametrize("name", ["v6e-16", "tpu7x-16"])
@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 4, "pipeline_parallel": 4}])
def test_a_script_on_every_host_of_a_slice_makes_one_mesh(name, gke, options, load):
    hosts = tpu(name, gke=gke)
    meshes = []
    for host in hosts:
        with process_on(host, running=len(hosts)) as libtpu:
            meshes.append(load(**options).devices.tolist())
            assert libtpu.joined == ("host-0.invalid:8482", len(hosts), host.worker)
            assert load(**options).size == 16
            assert {device.process_index for device in load(tensor_parallel=2).devices} == {host.worker}
    assert meshes == [meshes[0]] * len(hosts)


@on_vms_and_gke
def test_a_host_that_asks_for_its_whole_slice_alone_says_what_it_waits_for(gke, load, caplog):
    with process_on(tpu("v6e-16", gke=gke)[0]):
        with pytest.raises(ttb.InputError, match="this host's 4 devices or all 16, not 8"):
            load(tensor_parallel=8)
        with pytest.raises(AbortedError):
            load()
    assert "all 4 hosts of this slice to run this program. JAX then ends the process" in caplog.text


def test_metadata_that_cannot_be_read_is_an_error_with_a_way_out(load):
    (host,) = tpu("v6e-8")
    host.metadata = mock.Mock(side_effect=ConnectionError("refused"))
    with process_on(host):
        with pytest.raises(ttb.BridgeError, match=r"List them in TPU_WORKER_HOSTNAMES.*refused"):
            load()
        os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
        assert load().size == 8


def test_doctor_examines_one_host_of_a_slice():
    problems = []
    with process_on(tpu("v6e-16")[3]):
        rows = doctor._devices(problems)
    assert (rows["TPU chips"], rows["JAX's devices"], problems) == ("4 x v6e", f"4 x {KINDS['v6e']}", [])
    assert rows["Hosts in the slice"].startswith("4,")


def test_load_takes_the_whole_slice_behind_pathways(load):
    with process_on(pathways("v6e-16")) as libtpu:
        mesh = load()
        assert (mesh.size, choose_attention("auto", mesh), libtpu.joined) == (16, "pallas", None)
        unreachable = mock.patch.object(jax, "devices", side_effect=RuntimeError("No answer"))
        with unreachable, pytest.raises(ttb.BridgeError, match=r"JAX_BACKEND_TARGET.*No answer"):
            load()
