"""Checkpoints that come quantized, against the eager model that their own dequantizers give."""

import jax
import packers
import pytest
import tiny
import torch
from packers import PACKERS
from safetensors.torch import load_file
from transformers import LlamaConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.kernels.quantized import Quantized
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.tools.check import check
from torch_tpu_bridge.weights.checkpoint import Checkpoint
from torch_tpu_bridge.weights.quantization.formats import format_of
from torch_tpu_bridge.weights.quantization.host import HostQuantized
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
OSS = EXPERTS | tiny.ALTERNATING | {"intermediate_size": 64}  # square, so that a missed transpose is no error
DOWN = "model.layers.0.mlp.down_proj"


def held(model):
    params = model._engine.params
    return {str(x.values.dtype) for x in params.values() if isinstance(x, Quantized)}


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        *((name, "mixtral", EXPERTS) for name in PACKERS if name != "mxfp4"),
        ("mxfp4", "gpt_oss", OSS),
        ("gptq", "gpt2", {}),
    ],
)
def test_reads_each_weight_as_the_format_does(name, family, changes, tmp_path):
    module = packers.save(tmp_path, PACKERS[name], family, **changes)
    checkpoint, want = Checkpoint(Source(str(tmp_path))), module.state_dict()
    got = dict(checkpoint.stream(module))
    encodings = {key: x.encoding for key, x in got.items() if isinstance(x, HostQuantized)}
    assert len(encodings) == {"mixtral": 12, "gpt_oss": 4, "gpt2": 8}[family]
    assert checkpoint._encodings(module) == encodings
    assert want.keys() - got.keys() <= {"lm_head.weight"}
    for key, weight in got.items():
        torch.testing.assert_close(weight.to(torch.float32), want[key], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "family", "changes", "options", "dtype"),
    [
        ("fp8 block", "mixtral", EXPERTS, {"tensor_parallel": 2}, "float8_e4m3fn"),
        ("gptq act-order", "phi3", {}, {"tensor_parallel": 3, "impl": "flax_nnx"}, "int4"),
        ("mxfp4", "gpt_oss", OSS, {"tensor_parallel": 4}, "float4_e2m1fn"),
        ("awq", "bloom", {}, {"tensor_parallel": 2, "quantization": "awq"}, "int4"),
        ("gptq act-order", "mixtral", EXPERTS, {"tensor_parallel": 2}, "int4"),
        ("gptq", "gpt2", {}, {"tensor_parallel": 2}, "int4"),
        *((name, "llama", {}, {"tensor_parallel": 4}, None) for name in PACKERS if name != "mxfp4"),
    ],
)
def test_stays_quantized_and_matches_eager(name, family, changes, options, dtype, tmp_path):
    module = packers.save(tmp_path, PACKERS[name], family, **changes)
    model = ttb.load(tmp_path, max_model_len=32, max_num_batched_tokens=16, **options)
    tiny.assert_matches(model, module, lengths=[14, 5], count=2)
    assert held(model) == {dtype} if dtype else held(model)


def test_reads_modelopts_fp8_blocks(tmp_path):
    module = packers.save(tmp_path, packers.modelopt("FP8_PB_WO"), hidden_size=256, intermediate_size=300)
    weight = dict(Checkpoint(Source(str(tmp_path))).stream(module))[f"{DOWN}.weight"]
    assert weight.encoding.group == 128
    torch.testing.assert_close(weight.to(torch.float32), module.state_dict()[f"{DOWN}.weight"], rtol=0, atol=0)


def test_quantization_that_is_named_only_in_modelopts_file_is_applied(tmp_path):
    module = packers.save(tmp_path, PACKERS["nvfp4"])
    packers.move_to_modelopts_file(tmp_path)
    model = ttb.load(tmp_path, tensor_parallel=2, max_num_batched_tokens=16)
    tiny.assert_matches(model, module, lengths=[14], count=1)
    assert held(model) == {"float4_e2m1fn"}


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        *(
            (name, "float8_e4m3fn")
            for name in (None, "e4m3", "E4M3", "float8_e4m3fn", "fp8_e4m3", "torch.float8_e4m3fn")
        ),
        *((name, "float8_e5m2") for name in ("e5m2", "float8_e5m2")),
    ],
)
def test_an_fp8_format_may_be_spelled_out(spelling, dtype):
    config = LlamaConfig(quantization_config={"quant_method": "fp8", "fmt": spelling})
    assert format_of(config).usual.dtype == dtype


def test_layers_that_were_left_out_stay_as_they_are_and_the_rest_loop(tmp_path):
    module = packers.save(tmp_path, PACKERS["w4a16"], skip=r"layers\.0\.", num_hidden_layers=4)
    model = ttb.load(tmp_path, tensor_parallel=1, max_num_batched_tokens=16)
    tiny.assert_matches(model, module, lengths=[14], count=1)
    assert model._engine.step.model.model_spec.rounds == [3]
    assert isinstance(model._engine.params[f"{DOWN}.weight"], jax.Array)


@pytest.mark.parametrize("name", ["awq", "fp8 block", "gptq act-order", "w4a16 zeros", "w8a8", "mxfp4", "nvfp4"])
def test_the_config_alone_gives_the_same_shapes(name, tmp_path):
    packers.save(tmp_path, PACKERS[name], *["gpt_oss"] * (name == "mxfp4"), **OSS if name == "mxfp4" else {})
    source = Source(str(tmp_path))
    engine_config, target = EngineConfig(source), CompileOptions(XlaCompiler(make_mesh(2)))
    guessed, read = (engine_config.build(source.config(), target, given)[0] for given in (None, Checkpoint(source)))
    assert guessed.model_spec.weights == read.model_spec.weights
    assert any(spec.quantization for spec in read.model_spec.weights.values())


def test_check_compares_with_the_dequantized_model(tmp_path):
    packers.save(tmp_path, PACKERS["mxfp4"], "gpt_oss", **OSS)
    assert check(Source(str(tmp_path)), None, 64, 2)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "one with bits, group_size"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with the layout 'gemv'"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fnuz"}, "float8_e4m3fnuz"),
        ({"quant_method": "fp8", "expert_dtype": "nvfp4"}, "fp8 with expert_dtype 'nvfp4'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt with the algorithm 'W4A8_AWQ'"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "gptq"}, "cannot be read.*bits"),
        ({"format": "mxfp4-pack-quantized", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, "mxfp4"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transforms.*R1"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(config, named, tmp_path):
    tiny.save(tmp_path)
    method = {} if "bits" in config or "quant_method" in config else {"quant_method": "compressed-tensors"}
    packers.edit(tmp_path, quantization_config=method | config)
    with pytest.raises(ttb.BridgeError, match=named):
        ttb.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("awq", "qzeros", lambda x: None, "has no zeros"),
        ("awq", "scales", lambda x: None, "has no scales"),
        ("gptq", "scales", lambda x: x[:2], "down_proj.weight is not as gptq saves one"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx"),
        ("fp8 block", "weight_scale_inv", lambda x: None, "float8_e4m3fn, which means nothing unscaled"),
        ("fp8 block", "weight_scale_inv", lambda x: x * torch.inf, "NaN or infinity"),
        ("nvfp4", "weight_scale_2", lambda x: None, "no weight_scale_2"),
        ("nvfp4", "weight_scale", lambda x: x.float(), "NVFP4's are float8_e4m3fn"),
        ("nvfp4, compressed-tensors", "weight_global_scale", lambda x: 0 * x, "NaN or infinity"),
        ("fp8 block", "weight", lambda x: x.float(), "float32 is not a type"),
    ],
)
def test_a_damaged_weight_is_named(name, part, change, cause, tmp_path):
    packers.save(tmp_path, PACKERS[name], num_hidden_layers=1)
    key = f"{DOWN}.{part}"
    packers.edit(tmp_path, {key: change(load_file(tmp_path / "model.safetensors")[key])})
    with pytest.raises(ttb.CheckpointError, match=cause):
        ttb.load(tmp_path, tensor_parallel=1)


def test_says_what_it_does_not_apply_and_rounds_nothing_twice(tmp_path):
    packers.save(tmp_path, PACKERS["fp8 tensor"], num_hidden_layers=1)
    packers.edit(tmp_path, {f"{DOWN}.input_scale": torch.ones(())})
    with pytest.warns(UserWarning, match=r"Activations are not rounded.*down_proj\.input_scale"):
        ttb.load(tmp_path, tensor_parallel=1, quantization="fp8")
    with pytest.raises(ttb.InputError, match="quantized already, by fp8"):
        ttb.load(tmp_path, quantization="int4")


@pytest.mark.parametrize("algorithm", ["FP8", pytest.param("NVFP4", marks=pytest.mark.e2e)])
def test_modelopts_fused_experts_are_read_as_llama_4_saves_them(algorithm, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "intermediate_size_mlp": 96, "num_hidden_layers": 1}
    tiny.save(tmp_path, "llama4_text", num_local_experts=4, **sizes)
    config, pack = packers.modelopt(algorithm)()
    packed = {}
    plain = {}
    for key, weight in load_file(tmp_path / "model.safetensors").items():
        if weight.ndim == 3:
            parts, meant = pack("", weight.mT.flatten(0, 1))
            plain[key] = meant.unflatten(0, (4, -1)).mT
            for ending, part in parts.items():
                packed[key + (ending and f"_weight{ending}")] = part.unflatten(0, (4, -1)).mT if part.ndim else part
    assert len(plain) == 2
    packers.edit(tmp_path, plain)
    module = tiny.eager(tmp_path)
    packers.edit(tmp_path, packed, quantization_config=config)
    tiny.assert_matches(ttb.load(tmp_path, tensor_parallel=2, max_num_batched_tokens=16), module, lengths=[9], count=2)
