"""Whole quantized models through the Pallas matmuls: interpreted against eager PyTorch, and lowered for a TPU."""

import re
from collections import Counter

import jax
import mosaic
import packers
import pytest
import tiny
from jax._src import tpu_info
from packers import PACKERS
from tiny import long

import torch_tpu_bridge as ttb
from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compiler.primitives import paged_attention
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.weights.checkpoint import Checkpoint
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 3}
OSS = {"intermediate_size": 64, "layer_types": ["full_attention"] * 3}
OPTIONS = {"attention": "pallas", "max_model_len": 32, "max_num_batched_tokens": 16, "compile_cache": False}


@pytest.fixture(autouse=True)
def attention_in_xla(monkeypatch):
    """For speed."""
    monkeypatch.setitem(paged_attention.KERNELS, "pallas", paged_attention.KERNELS["xla"])


def save(folder, name):
    """A mixture of experts whose layers make a loop."""
    family, changes = ("gpt_oss", OSS) if name == "mxfp4" else ("mixtral", {})
    return packers.save(folder, PACKERS[name], family, **EXPERTS | changes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mxfp4", {"tensor_parallel": 1}),
        pytest.param("nvfp4", {"tensor_parallel": 2, "expert_parallel": True}, marks=pytest.mark.e2e),
        pytest.param("gptq act-order", {"tensor_parallel": 2}, marks=pytest.mark.e2e),
        long("mxfp4", {"tensor_parallel": 2, "expert_parallel": True}),
        long("fp8 block", {"tensor_parallel": 5}),  # some entries are held twice, so the experts are not fused
        *(long(name, {"tensor_parallel": 2}) for name in PACKERS if name != "gptq act-order"),
    ],
    ids=str,
)
def test_matches_eager_in_the_interpreter(name, options, tmp_path):
    module = save(tmp_path, name)
    model = ttb.load(tmp_path, **OPTIONS, **options)
    tiny.assert_matches(model, module, lengths=[9, 5], count=1)
    assert ("expert_mlp" in str(model.ir())) == (options["tensor_parallel"] != 5)


@pytest.mark.long
def test_w8a8_gives_what_xla_does(tmp_path):
    save(tmp_path, "w8a8")
    options = OPTIONS | {"quantization": "w8a8", "tensor_parallel": 1}
    ours, xla = (ttb.load(tmp_path, **options | {"attention": x}).score(tiny.prompts(9))[0] for x in ("pallas", "xla"))
    assert ours == pytest.approx(xla, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        *((name, 1) if name == "fp8 block" else long(name, 1) for name in PACKERS),
        long("awq", 2),  # the interpreter cannot run stages
    ],
)
def test_on_a_tpu_only_kernels_read_the_quantized_weights(name, stages, tmp_path, monkeypatch, request):
    save(tmp_path, name)
    monkeypatch.setattr(tpu_info, "get_device_kind", lambda: CHIPS["v6e"].kind)
    monkeypatch.setattr(tpu_info, "get_num_device_cores", lambda: 1)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    source = Source(str(tmp_path))
    options = CompileOptions(XlaCompiler(make_mesh(2, stages=stages)), "pallas")
    model, *_ = EngineConfig(source, dtype="bfloat16").build(source.config(), options, Checkpoint(source))
    function, args = make_step(model, BatchLimits(32, 4, 16, 32)).call_for(16, 8)
    with mosaic.recorded_kernels() as kernels:
        text = function._jitted.trace(*function._abstract(args)).lower(lowering_platforms=("tpu",)).as_text()

    names = Counter(kernel.name for kernel in kernels)
    assert names["expert_mlp"] == 1
    assert bool(names["quantized_matmul"]) == (name != "mxfp4")
    narrow = [line for line in text.splitlines() if re.search(r"x(u?i[48]|f8E\w+|f4E\w+)>", line)]
    readers = {op for line in narrow for op in re.findall(r"stablehlo\.(\w+)", line)}
    assert {"custom_call"} <= readers <= {"custom_call", "broadcast_in_dim", "reshape", "while", "return"}
    if request.config.getoption("--old-jaxlib"):
        for kernel in kernels:
            mosaic.check_layouts(kernel, request.getfixturevalue("old_jaxlib"))
