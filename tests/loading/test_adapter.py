"""`load(adapter=...)` against PEFT."""

import pytest
import tiny
from tiny import slow

import torch_tpu_bridge as ttb


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        ("llama", ["k_proj", "down_proj", "embed_tokens"], {"use_rslora": True, "alpha_pattern": {"k_proj": 3}}),
        ("gpt2", ["c_attn", "c_proj", "lm_head"], {"fan_in_fan_out": True, "rank_pattern": {"c_attn": 2}}),
        slow("qwen3", ["q_proj"], {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        slow("gemma", ["embed_tokens", "lm_head"], {}),
        slow("bloom", ["query_key_value"], {"bias": "all"}),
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
