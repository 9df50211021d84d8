import re

import jax
import pytest
import tiny
from jax.sharding import NamedSharding, PartitionSpec
from typer.testing import CliRunner

import torch_tpu_bridge as ttb
from torch_tpu_bridge import cli
from torch_tpu_bridge.kernels.attention import pallas_kernel, xla_reference
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.tools import bench
from torch_tpu_bridge.tools.slices import CHIPS, Slice

SMALL = "--tensor-parallel=1", "--context=20", "--prompt-tokens=4", "--new-tokens=3"


@pytest.mark.e2e
def test_the_command_checks_and_measures(tmp_path):
    tiny.save(tmp_path)
    lines = CliRunner().invoke(cli._app, ["bench", str(tmp_path), *SMALL], catch_exceptions=False).stdout
    number = r"[\d.,e-]*[1-9][\d.,e-]*"
    assert re.search(
        rf"on cpu.*float32: differs.*bfloat16: differs by {number} .*2 x 20 tokens[^%]*: {number} GB/s\n"
        rf"Model, batch 1 .*: {number} new tokens/s\nModel, batch 2 .*: {number} new tokens/s\n$",
        lines,
        re.S,
    )


@pytest.mark.parametrize(
    "fault", [lambda out, cache: (out * 1.01, cache), lambda out, cache: (out, cache * jax.numpy.nan)]
)
def test_a_wrong_kernel_is_caught(fault, monkeypatch):
    twin = xla_reference.ragged_paged_attention
    monkeypatch.setattr(
        pallas_kernel, "ragged_paged_attention", lambda *args, **options: fault(*twin(*args, **options))
    )
    with pytest.raises(ttb.BridgeError, match="The kernel is wrong"):
        list(bench.measure(None, 1, 2, 20, 4, 3))


@pytest.mark.tpu_compiler
def test_its_programs_compile_for_a_tpu_whose_peak_it_knows():
    for generation, chip in CHIPS.items():
        assert Slice.all_of(generation)[0].devices[0].device_kind == chip.kind
    mesh = make_mesh(1, Slice.named("v6e-1").devices)
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = jax.eval_shape(lambda: bench.make_problem([1] * 64, [4096] * 64, "bfloat16"))
    problem = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), shapes)
    decode = bench.decode_program(mesh, 32).lower(problem).compile()
    assert decode.memory_analysis().temp_size_in_bytes < 2**26  # a copy of the cache would be timed as the kernel
    assert "tpu_custom_call" in bench.difference_program(mesh, AttentionConfig(1.0)).lower(problem).compile().as_text()
