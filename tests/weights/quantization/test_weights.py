"""Weights that are rounded as they load."""

import jax
import numpy as np
import pytest
import tiny
import torch
from jax.sharding import PartitionSpec

import torch_tpu_bridge as ttb
from torch_tpu_bridge.kernels.quantized import Quantized
from torch_tpu_bridge.parallel.layout import Layout, even, partition_spec
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.parallel.placement import Placement
from torch_tpu_bridge.weights.quantization.host import Encoding, encode
from torch_tpu_bridge.weights.quantization.placement import QuantizedPlacement
from torch_tpu_bridge.weights.quantization.scheme import WEIGHTS

SMALL = {"max_model_len": 32, "max_num_batched_tokens": 16}


def rounded(weight, name):
    """By PyTorch's own operators, with a scale for each row."""
    top = weight.abs().amax(-1, keepdim=True)
    if name == "fp8":
        return (weight / (top / 448)).to(torch.float8_e4m3fn).float() * (top / 448)
    if name == "int4":
        return encode(weight, WEIGHTS[name]).to(torch.float32)
    rows, scales = weight.flatten(0, -2), top.flatten() / 127
    return torch.fake_quantize_per_channel_affine(rows, scales, 0 * scales.int(), 0, -127, 127).view_as(weight)


@pytest.mark.parametrize("name", ["int8", "fp8", "int4"])
def test_no_entry_is_off_by_more_than_half_a_step(name):
    weight = torch.randn(2, 9, 150, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 9)[:, None]
    weight[0, 0], weight[0, 1], weight[1, 0, 64:] = 0, weight[0, 1].abs() + 1, 0
    coded = encode(weight, WEIGHTS[name])
    steps = coded.scales.repeat_interleave(coded.encoding.group or 150, -1)[..., :150]
    allowed = torch.maximum(weight.abs() / 16, steps / 1024) if name == "fp8" else steps * 0.57
    assert ((coded.to(torch.float32) - weight).abs() <= allowed * 1.001).all()
    assert (steps <= weight.abs().amax(-1, keepdim=True) / {"int8": 126, "fp8": 447, "int4": 7.4}[name] + 1e-29).all()


@pytest.mark.parametrize("seed", range(16))
def test_each_device_has_the_scales_for_its_part_of_any_layout(seed):
    rng, mesh = np.random.default_rng(seed), make_mesh(4)
    shape, axis = (*[3] * (seed % 2), *rng.choice([70, 128, 192, 256], 2).tolist()), int(rng.choice([-1, -2]))
    cut = len(shape) + axis if seed % 4 < 3 else int(rng.integers(len(shape)))
    size = shape[cut]
    halves = np.concatenate([even(cut, size // 2, 4).index + start for start in (0, size // 2)], 1)
    layout = [even(cut, size, 4), Layout(cut, size, halves)][rng.integers(2) * (size > 3)]
    encoding = Encoding("int4", rng.choice([None, 8, 32, 64]), bool(rng.integers(2)))
    weight = torch.from_numpy(rng.normal(size=shape).astype(np.float32))
    plain = Placement(shape, np.dtype("float32"), layout, mesh)
    placed = QuantizedPlacement(plain, encoding, axis, False, tiled=seed >= 8).put("w", weight)
    specs = jax.tree.map(lambda x: x.sharding.spec or PartitionSpec(), placed)
    widen = jax.shard_map(Quantized.widened, mesh=mesh, in_specs=(specs,), out_specs=partition_spec(layout))
    want = encode(weight.swapaxes(axis, -1), encoding).to(torch.float32).swapaxes(axis, -1).numpy()
    np.testing.assert_array_equal(jax.jit(widen)(placed), want.take(layout.index.ravel(), cut))


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("qwen3_moe", "int8", {"tensor_parallel": 4}),
        ("qwen2", "fp8", {"tensor_parallel": 3, "impl": "flax_nnx"}),
        ("phi3", "int4", {"tensor_parallel": 2}),
        ("gpt2", "int8", {"tensor_parallel": 2}),
        ("falcon", "int8", {"tensor_parallel": 2}),
        ("gpt_oss", "int4", {"tensor_parallel": 2}),
    ],
)
def test_matches_eager_with_rounded_weights(family, name, options, tmp_path):
    module = tiny.save(tmp_path, family, **tiny.FAMILIES.get(family, {}))
    for key, weight in module.named_parameters():
        if (
            weight.ndim > 1
            and (".layers." in key or ".h." in key)
            and not key.endswith(("bias", "gate.weight", "router.weight"))
        ):
            turned = family == "gpt2" or (family == "gpt_oss" and weight.ndim == 3)
            weight.data = rounded(weight.data.mT, name).mT if turned else rounded(weight.data, name)
    tiny.assert_matches(ttb.load(tmp_path, quantization=name, **SMALL, **options), module, [14, 5], 2)


def test_w8a8_rounds_each_token_and_multiplies_integers(tmp_path):
    module = tiny.save(tmp_path)
    for layer in module.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, "int8")
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0], "int8"))
    model = ttb.load(tmp_path, quantization="w8a8", tensor_parallel=1, **SMALL)
    tiny.assert_matches(model, module, [9], 1)
    assert model._engine.step.lower(16, 8).as_text().count("xi8>) -> tensor<1x16x") >= 7


def test_dummy_weights_are_made_quantized_and_a_warm_start_compiles_nothing(tmp_path):
    tiny.make_module().config.save_pretrained(tmp_path)
    options = {"load_format": "dummy", "tensor_parallel": 2, "compile_cache": tmp_path / "kept", **SMALL}

    def start(**more):
        with tiny.counted() as events:
            return ttb.load(tmp_path, **options, **more).score(tiny.prompts(9)), events

    (cold, compiled), (warm, events) = (start(quantization="int4", kv_cache_dtype="int8") for _ in range(2))
    assert (warm, dict(events)) == (cold, {}) != (cold, dict(compiled))
    assert np.isfinite(cold).all()
    assert len({*cold[0]}) == 8
