"""Expert and pipeline parallelism, and the compressed cache of latent attention, against eager PyTorch."""

import pytest
import tiny

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.cache import page_bytes

LATENT = {"kv_lora_rank": 24, "q_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 96, "v_head_dim": 80}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 18}
LATENT |= {"first_k_dense_replace": 1, "num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 8}


def shard_shapes(model, part):
    return [x.sharding.shard_shape(x.shape) for name, x in model._engine.params.items() if part in name]


@pytest.mark.parametrize(("family", "devices"), [("gpt_oss", 4), ("mixtral", 2), ("qwen3_moe", 8)])
def test_each_device_holds_whole_experts(family, devices, tmp_path):
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family])
    model = ttb.load(tmp_path, tensor_parallel=devices, expert_parallel=True)
    tiny.assert_matches(model, module, (20, 3))
    count, *matrix = module.model.layers[1].mlp.experts.down_proj.shape
    assert (-(-count // devices), *matrix) in [shape[-3:] for shape in shard_shapes(model, "experts.down_proj")]
    tiny.assert_two_sums_a_layer(model._engine.step, family)


@pytest.mark.parametrize(
    ("family", "layers", "stages", "each"), [("llama", 5, 3, 2), ("gemma2", 8, 2, 4), ("qwen3_moe", 5, 2, 3)]
)
def test_a_stage_holds_its_own_layers_and_their_cache(family, layers, stages, each, tmp_path):
    module = tiny.save(tmp_path, family, num_hidden_layers=layers, **tiny.FAMILIES[family])
    model = ttb.load(tmp_path, tensor_parallel=2, pipeline_parallel=stages, max_num_batched_tokens=16)
    tiny.assert_matches(model, module, (20, 3))
    assert sum(shape[0] if len(shape) == 3 else 1 for shape in shard_shapes(model, "o_proj.weight")) == each
    groups = len(model._engine.step.model.cache_groups)  # Gemma's sliding and full layers take turns in a page
    assert [x.sharding.shard_shape(x.shape)[0] * groups for x in model._engine._cache] == [each]


def test_stages_and_experts_change_nothing_of_a_quantized_model(tmp_path):
    tiny.save(tmp_path, "mixtral", num_hidden_layers=3)
    options, prompt = {"quantization": "int4", "kv_cache_dtype": "int8", "tensor_parallel": 2}, tiny.prompts(20)
    spread = ttb.load(tmp_path, pipeline_parallel=2, expert_parallel=True, **options)
    assert spread.score(prompt)[0] == pytest.approx(ttb.load(tmp_path, **options).score(prompt)[0], abs=0.02)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"expert_parallel": True}, "has none"),
        ("llama", {"pipeline_parallel": 2, "layer_loop": False}, "needs the layer loop"),
        ("llama", {"pipeline_parallel": 3, "tensor_parallel": 3}, "3 stages"),
        ("bloom", {"pipeline_parallel": 2}, "needs the paged route"),
    ],
)
def test_says_what_cannot_be_spread(family, options, message, tmp_path):
    tiny.save(tmp_path, family)
    with pytest.raises(ttb.BridgeError, match=message):
        ttb.load(tmp_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"attention": "pallas"}, marks=pytest.mark.e2e),
        {"tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": True},
    ],
    ids=str,
)
def test_latent_attention_keeps_one_short_row_for_all_heads(options, tmp_path):
    module = tiny.save(tmp_path, "deepseek_v3", **LATENT)
    model = ttb.load(tmp_path, **{"tensor_parallel": 2} | options)
    tiny.assert_matches(model, module, (20, 3))
    assert page_bytes(model._engine.step.model, 1) == (3 if "pipeline_parallel" in options else 4) * 128 * 4
    assert shard_shapes(model, "kv_b_proj")[0][-2:] == (2 * (96 + 80), 24)
    assert model._engine.step.lower(16, 8).as_text().count("stablehlo.all_gather") == 1


def test_a_latent_cache_may_be_of_eight_bits(tmp_path):
    module, (prompt,) = tiny.save(tmp_path, "deepseek_v3", **LATENT | {"first_k_dense_replace": 4}), tiny.prompts(40)
    got = tiny.torch.tensor(ttb.load(tmp_path, tensor_parallel=2, kv_cache_dtype="int8").score(prompt)[0])
    assert (got - tiny.eager_logprobs(module, prompt)[range(39), prompt[1:]]).abs().mean() < 0.1


def test_stages_are_refused_in_the_interpreter_where_they_would_hang(tmp_path):
    tiny.save(tmp_path)
    with pytest.raises(ttb.UnsupportedError, match="Off a TPU, pipeline stages"):
        ttb.load(tmp_path, tensor_parallel=1, pipeline_parallel=2, attention="pallas")
