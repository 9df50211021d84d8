"""An 8-bit cache, against eager attention on queries, keys and values that were rounded first."""

import jax.numpy as jnp
import numpy as np
import packers
import pytest
import tiny
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

import torch_tpu_bridge as ttb
from torch_tpu_bridge.kernels.attention import pallas_kernel, xla_reference
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig, RaggedMetadata

SMALL = {"max_model_len": 32, "max_num_batched_tokens": 16}


def rounded(x, scale, dtype):
    top = 127 if dtype == "int8" else torch.finfo(getattr(torch, dtype)).max
    steps = (x / scale).clamp(-top, top)
    return (steps.round() if dtype == "int8" else steps.to(getattr(torch, dtype)).float()) * scale


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "float8_e5m2"])
@pytest.mark.parametrize("kernel", [xla_reference, pallas_kernel], ids=["xla", "pallas"])
def test_the_kernel_and_its_twin_saturate_and_apply_each_heads_scales(kernel, dtype):
    torch.manual_seed(0)
    q, k, v = torch.randn(41, 4, 64), torch.randn(41, 2, 64), torch.randn(41, 2, 64)
    k[3, 0, 5], v[7, 1, 0], v[39, 0, 9], q[20, 1, 1] = 1e6, -torch.inf, 3e38, -1e4
    scales = torch.tensor([[0.02, 0.03, 0.05], [0, 0.04, 0.025]])
    cache, outs = jnp.full((2, 4, 2, 32, 128), 99 if dtype == "int8" else np.nan, dtype), []
    for start, end in (0, 40), (40, 41):
        sequences = RaggedMetadata(np.array([[3, 1]]), np.array([end]), np.array([0, end - start]))
        new = (x[start:end].numpy() for x in (q, k, v))
        out, cache = kernel.ragged_paged_attention(
            *new, cache, 1, sequences, scales=scales.numpy(), attention_config=AttentionConfig(0.125)
        )
        outs.append(out)
    q[:, :2] = rounded(q[:, :2], scales[0, 0], dtype)
    given = (x.transpose(0, 1) for x in (q, rounded(k, scales[:, 1:2], dtype), rounded(v, scales[:, 2:], dtype)))
    want = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(np.concatenate(outs), want.transpose(0, 1), atol=1e-4, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "dtype", "factor", "options"),
    [
        ("fp8", "float8_e4m3fn", 1, {"tensor_parallel": 4}),
        ("int8", "int8", 448 / 127, {"tensor_parallel": 1, "impl": "flax_nnx"}),
    ],
)
def test_takes_each_layers_scales_from_the_checkpoint(name, dtype, factor, options, tmp_path):
    module = tiny.save(tmp_path)
    scales = [{"k": [0.004, 0.02], "v": [0.01], "q": [0.003]}, {"k": [0.015], "v": [0.002]}]
    scales = [{kind: torch.tensor(each).view(-1, 1, 1) for kind, each in layer.items()} for layer in scales]
    saved = {f"model.layers.0.self_attn.{kind}_scale": each for kind, each in scales[0].items()}
    saved |= {f"model.layers.1.self_attn.{kind}_proj.output_scale": each for kind, each in scales[1].items()}
    config = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    packers.edit(tmp_path, saved, quantization_config=config)

    def attend(layer, *arrays, **options):
        own, pairs = scales[layer.layer_idx], zip("qkv ", arrays, strict=True)
        arrays = (rounded(x, own[kind] * factor, dtype) if kind in own else x for kind, x in pairs)
        return eager_attention_forward(layer, *arrays, **options)

    AttentionInterface.register("rounding", attend)
    AttentionMaskInterface.register("rounding", eager_mask)
    module.config._attn_implementation = "rounding"
    tiny.assert_matches(ttb.load(tmp_path, kv_cache_dtype=name, **SMALL, **options), module, [14], 2)
    with pytest.warns(UserWarning, match="Without kv_cache_dtype.*5 scales"):
        ttb.load(tmp_path, tensor_parallel=1)
    packers.edit(tmp_path, {"model.layers.0.self_attn.v_scale": torch.zeros(())})
    with pytest.raises(ttb.CheckpointError, match="v_scale must be a positive"):
        ttb.load(tmp_path, kv_cache_dtype=name)


def test_int8_finds_its_own_scales_for_layers_of_any_size(tmp_path):
    module, (prompt,) = tiny.make_module(), tiny.prompts(30)
    want = tiny.eager_logprobs(module, prompt)[range(29), prompt[1:]].numpy()
    for layer, factor in zip(module.model.layers, (1e3, 1e-3), strict=True):
        for name, power in {"k": 1, "q": -1, "v": -1, "o": 1}.items():
            getattr(layer.self_attn, f"{name}_proj").weight.data *= factor**power
    module.save_pretrained(tmp_path)
    (got,) = ttb.load(tmp_path, kv_cache_dtype="int8", tensor_parallel=2, **SMALL).score([prompt])
    assert 1e-4 < np.abs(got - want).mean() < 0.03


def test_the_dense_route_refuses_it(tmp_path):
    tiny.save(tmp_path, "bloom")
    with pytest.raises(ttb.UnsupportedError, match="kv_cache_dtype needs the paged route"):
        ttb.load(tmp_path, kv_cache_dtype="fp8")
