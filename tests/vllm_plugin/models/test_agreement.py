"""vLLM's class is used only if it is shown to be right. The configs are of a true size, and no weight is made."""

import pytest
import serving  # noqa: F401  (it skips these where there is no vLLM)
import torch
from transformers import AutoConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models import gemma2, qwen3

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.tools.serving import vllm_class_if_installed
from torch_tpu_bridge.vllm_plugin.models import agreement, attention
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions


def save(folder, family, architecture, layers=2, **changes):
    AutoConfig.for_model(family, architectures=[architecture], num_hidden_layers=layers, **changes).save_pretrained(
        folder
    )
    return folder


def choice_for(folder, max_model_len=None):
    source = Source(str(folder))
    target = CompileOptions(XlaCompiler.of(make_mesh(1), DiskCache.at(folder / "cache")))
    with vllm_class_if_installed(max_model_len) as vllm_class:
        engine_config = EngineConfig(source, "bfloat16", max_model_len)
        return str(engine_config.choose(source.config(), target, vllm_class=vllm_class)[0])


def test_a_class_that_agrees_is_used_and_the_verdict_is_kept_until_its_code_changes(tmp_path, monkeypatch):
    save(tmp_path, "qwen3", "Qwen3ForCausalLM")
    assert choice_for(tmp_path).startswith("vLLM's")
    with monkeypatch.context() as patch:
        patch.setattr(agreement, "_disagreement", lambda *_: pytest.fail("it was compared again"))
        assert choice_for(tmp_path).startswith("vLLM's")
    forward = qwen3.Qwen3Attention.forward
    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", lambda *args, **named: forward(*args, **named) * 1.01)
    assert "logits differ from Transformers'" in choice_for(tmp_path)


def test_query_scaling_that_starts_at_a_far_position_is_seen_if_the_context_reaches_it(tmp_path):
    save(tmp_path, "ministral3", "Ministral3ForCausalLM")
    threshold = AutoConfig.from_pretrained(tmp_path).rope_parameters["original_max_position_embeddings"]
    assert threshold > 8000
    assert choice_for(tmp_path, threshold).startswith("vLLM's")
    assert f"from position {threshold} on" in choice_for(tmp_path, threshold + 1)


def test_the_reference_is_the_class_that_load_runs_whatever_the_config_names(tmp_path):
    assert "logits differ from Transformers'" in choice_for(save(tmp_path, "ministral3", "MistralForCausalLM"))


def test_a_config_that_vllm_refuses_is_a_reason_and_no_crash(tmp_path):
    assert "vLLM does not start" in choice_for(save(tmp_path, "qwen3", "Qwen3ForCausalLM", seq_length=64), 128)


def test_a_window_of_thousands_that_is_one_token_too_wide_is_seen(tmp_path):
    save(tmp_path, "cohere2", "Cohere2ForCausalLM", sliding_window=4096)
    assert "logits differ from Transformers'" in choice_for(tmp_path)


def test_a_soft_cap_that_random_weights_would_not_reach_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(gemma2, "Attention", lambda *args, logits_soft_cap, **named: Attention(*args, **named))
    save(tmp_path, "gemma2", "Gemma2ForCausalLM", attn_logit_softcapping=500.0)
    assert "logits differ from Transformers'" in choice_for(tmp_path)


def test_a_kind_of_layer_that_first_comes_late_is_compared(tmp_path):
    """vLLM's Qwen3 gives no layer a window of its own."""
    save(tmp_path, "qwen3", "Qwen3ForCausalLM", layers=6, use_sliding_window=True, max_window_layers=5)
    assert choice_for(tmp_path).startswith("Transformers'")


def test_an_attention_back_end_that_is_not_ours_is_not_used(tmp_path, monkeypatch):
    class Skipping(attention.BridgeAttentionImpl):
        def forward(self, layer, query, key, value, *_, output, **__):
            return output.copy_(query + (key + value).sum())

    class OwnBackend(attention.BridgeAttentionBackend):
        get_impl_cls = staticmethod(lambda: Skipping)

    monkeypatch.setattr(qwen3, "Attention", lambda *args, **named: Attention(*args, **named, attn_backend=OwnBackend))
    assert "its own attention back end, OwnBackend" in choice_for(save(tmp_path, "qwen3", "Qwen3ForCausalLM"))


def test_a_weight_that_cannot_affect_the_logits_rules_a_class_out(tmp_path, monkeypatch):
    build = qwen3.Qwen3Attention.__init__

    def with_a_gate(self, *args, **named):
        build(self, *args, **named)
        self.gate = torch.nn.Parameter(torch.ones(3))

    monkeypatch.setattr(qwen3.Qwen3Attention, "__init__", with_a_gate)
    assert "self_attn.gate has no effect" in choice_for(save(tmp_path, "qwen3", "Qwen3ForCausalLM"))


def test_our_bug_is_no_reason_to_pass_over_a_class(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "attention", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        choice_for(save(tmp_path, "qwen3", "Qwen3ForCausalLM"))
