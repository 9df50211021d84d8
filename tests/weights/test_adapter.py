"""`load(adapter=...)` against PEFT."""

import json
import math

import pytest
import tiny
import torch
from safetensors.torch import save_file

import torch_tpu_bridge as ttb


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        ("llama", ["k_proj", "down_proj", "embed_tokens"], {"use_rslora": True, "alpha_pattern": {"k_proj": 3}}),
        ("gpt2", ["c_attn", "c_proj", "lm_head"], {"fan_in_fan_out": True, "rank_pattern": {"c_attn": 2}}),
        ("qwen3", ["q_proj"], {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("gemma", ["embed_tokens", "lm_head"], {}),
        ("bloom", ["query_key_value"], {"bias": "all"}),
    ],
)
def test_gives_pefts_tokens(family, targets, settings, tmp_path):
    tiny.save(base := tmp_path / "base", family, **tiny.FAMILIES.get(family, {}))
    module = tiny.save_adapter(base, tmp_path / "adapter", targets, **settings)
    tiny.assert_matches(ttb.load(base, adapter=tmp_path / "adapter", tensor_parallel=2), module, (9,))


def test_says_why_an_adapter_cannot_be_used(tmp_path):
    tiny.save(base := tmp_path / "base")
    tiny.save(other := tmp_path / "other", hidden_size=32)
    tiny.save_adapter(other, adapter := tmp_path / "adapter", ["q_proj"])
    with pytest.raises(ttb.InputError, match=r"for another model .*q_proj is \(64, 32\), not \(64, 48\)"):
        ttb.load(base, adapter=adapter)
    with pytest.raises(ttb.CheckpointError, match="no PEFT adapter"):
        ttb.load(base, adapter=other)
    (adapter / "adapter_config.json").write_text('{"init_lora_weights": "pissa"}')
    with pytest.raises(ttb.UnsupportedError, match="pissa"):
        ttb.load(other, adapter=adapter)


@pytest.mark.parametrize(
    ("settings", "down", "up", "cause"),
    [
        *(({"lora_alpha": alpha}, 1, 1, "not a finite number") for alpha in (math.nan, math.inf, "8", None, [8])),
        ({"alpha_pattern": {"v_proj": -math.inf}}, 1, 1, "not a finite number"),
        ({"lora_alpha": 1e40}, 1, 0.1, "overflows once scaled"),
        ({"lora_alpha": 4.08}, 1e-9, 3.33e38, "overflows once scaled"),  # only in bfloat16
        ({}, 3.4e38, 1e-9, "too large for bfloat16"),
        ({}, 1, math.nan, "holds NaN"),
        ({}, 1e30, 1e30, "Adding the adapter .* gives NaN or infinity"),
    ],
    ids=str,
)
def test_refuses_an_adapter_whose_numbers_are_not_finite(settings, down, up, cause, tmp_path):
    tiny.save(base := tmp_path / "base")
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_"
    factors = {f"{name}A.weight": torch.ones(4, 48) * down, f"{name}B.weight": torch.ones(32, 4) * up}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4} | settings))
    with pytest.raises(ttb.CheckpointError, match=cause):
        ttb.load(base, adapter=tmp_path)
