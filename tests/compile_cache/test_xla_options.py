"""The compiler's options. The CPU's compiler knows none of a TPU's, and so stands for a release that lacks one."""

from types import SimpleNamespace

import jax
import jax._src.cloud_tpu_init as tpu_init
import numpy as np
import pytest

from torch_tpu_bridge.compile_cache import xla_options
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.parallel.mesh import make_mesh

ALL_REDUCE = "xla_tpu_enable_sparse_core_collective_offload_all_reduce"


def key_on_a_tpu(tmp_path):
    chip = SimpleNamespace(platform="tpu", device_kind="TPU v6 lite", id=0, coords=(0, 0, 0), num_cores=1)
    mesh = SimpleNamespace(devices=np.array([chip]), axis_sizes=(1,))
    return XlaCompiler.of(mesh, DiskCache.at(tmp_path)).store.key


@pytest.mark.parametrize("flags", [None, "--xla_tpu_scoped_vmem_limit_kib=65536"])
def test_a_key_made_elsewhere_is_the_one_made_after_jax_has_set_up_a_tpu(flags, tmp_path, monkeypatch):
    environment = {"LIBTPU_INIT_ARGS": flags} if flags else {}
    monkeypatch.setattr("os.environ", environment | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    elsewhere = key_on_a_tpu(tmp_path)
    options_elsewhere = xla_options.compiler_options("tpu")

    monkeypatch.setattr("os.environ", environment | {"JAX_FORCE_TPU_INIT": "1"})
    monkeypatch.setattr(tpu_init, "running_in_cloud_tpu_vm", False)
    monkeypatch.setattr(tpu_init.config, "update", lambda *_: None)
    tpu_init.cloud_tpu_init()
    assert key_on_a_tpu(tmp_path) == elsewhere
    (set_by_jax,) = options_elsewhere.items() - xla_options.compiler_options("tpu").items()
    assert "--{}={}".format(*set_by_jax) in tpu_init.os.environ["LIBTPU_INIT_ARGS"]


@pytest.mark.parametrize(("flag", "differs"), [("--{}=true", True), (" --{} ", True), ("--no{}", False)])
def test_a_users_flag_overrides_ours_and_is_in_the_key(flag, differs, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    before = key_on_a_tpu(tmp_path)
    assert xla_options.compiler_options("tpu")[ALL_REDUCE] == "false"
    monkeypatch.setenv("LIBTPU_INIT_ARGS", flag.format(ALL_REDUCE))
    assert ALL_REDUCE not in xla_options.compiler_options("tpu")
    assert (key_on_a_tpu(tmp_path) != before) == differs


def test_our_options_are_in_the_key_and_only_for_their_platform(tmp_path, monkeypatch):
    before = key_on_a_tpu(tmp_path)
    monkeypatch.setitem(xla_options.TPU_OPTIONS, ALL_REDUCE, "true")
    assert key_on_a_tpu(tmp_path) != before
    assert xla_options.compiler_options("cpu") == xla_options.CPU_OPTIONS
    assert xla_options.CPU_OPTIONS.items() <= xla_options.flags_in_force("cpu").items()
    assert not xla_options.compiler_options("gpu")


def test_a_cpu_copies_one_weight_at_a_time_out_of_the_stacks():
    def layers(x, stacks):
        def layer(x, weights):
            for weight in weights:
                x = x @ weight.T
            return x, None

        return jax.lax.scan(layer, x, stacks)[0]

    compiler = XlaCompiler(make_mesh(1))
    stack = jax.ShapeDtypeStruct((3, 256, 256), np.float32)
    compiled = compiler.compile(compiler.jit(layers).lower(np.zeros((2, 256), np.float32), [stack] * 4))
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 256 * 256 * 4


def test_an_option_that_the_compiler_lacks_is_left_out_and_the_rest_apply(tmp_path, monkeypatch):
    monkeypatch.setattr(XlaCompiler, "platform", "tpu")
    monkeypatch.setitem(xla_options.TPU_OPTIONS, "xla_dump_to", str(tmp_path))
    with pytest.warns(UserWarning, match="refuses the option") as warned:
        assert XlaCompiler(make_mesh(1)).jit(lambda x: x + 1)(np.int32(2)) == 3
    assert len(warned) == len(xla_options.TPU_OPTIONS) - 1
    assert [*tmp_path.iterdir()]


def test_another_error_is_not_taken_for_a_refusal():
    def out_of_memory(options):
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Try --{ALL_REDUCE}.")

    with pytest.raises(jax.errors.JaxRuntimeError):
        xla_options.with_known_options(out_of_memory, {ALL_REDUCE: "false"})


@pytest.mark.tpu_compiler
def test_the_tpus_compiler_knows_every_option():
    from tiny import tpu_devices

    compiler = XlaCompiler(make_mesh(4, tpu_devices("v6e:2x2")), absent=True)
    lowered = compiler.jit(lambda x: x + 1).lower(np.int32(2))
    assert lowered.compile(xla_options.compiler_options("tpu")).as_text()
