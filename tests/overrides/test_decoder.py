"""The Flax decoder against eager Transformers."""

import pytest
import tiny

import torch_tpu_bridge as ttb

pytest.importorskip("flax")
FLAX = {"impl": "flax_nnx", "max_num_batched_tokens": 16}
HEADS = {"llama": (6, 3), "mistral": (7, 1), "phi3": (6, 2), "qwen2": (3, 3), "qwen3": (10, 5)}
DEVICES = {"llama": 4, "mistral": 1, "phi3": 4, "qwen2": 2, "qwen3": 2}  # the rest of the grid is `long`
ROTARY = {
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize(
    ("family", "devices"), [(f, n) if DEVICES[f] == n else tiny.long(f, n) for f in HEADS for n in (1, 2, 4)]
)
def test_matches_eager_with_awkward_head_counts(family, devices, tmp_path):
    changes = dict(zip(("num_attention_heads", "num_key_value_heads"), HEADS[family], strict=True))
    changes |= {"llama": {"rope_parameters": {"rope_type": "llama3", **ROTARY["llama3"]}}}.get(family, {})
    changes |= {"phi3": {"partial_rotary_factor": 0.5}, "qwen3": {"attention_bias": True}}.get(family, {})
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family] | changes)
    model = ttb.load(tmp_path, tensor_parallel=devices, **FLAX)
    assert (model.impl, model.route) == ("flax_nnx", "paged")
    tiny.assert_matches(model, module, [30, 5], 2)
    if devices > 1:
        tiny.assert_two_sums_a_layer(model._engine.step, family)


@pytest.mark.parametrize("kind", ["linear", "proportional", "yarn"])
def test_scaled_rotary_embeddings(kind, tmp_path):
    module = tiny.save(tmp_path, rope_parameters={"rope_type": kind, **ROTARY[kind]})
    model = ttb.load(tmp_path, tensor_parallel=1, **FLAX)
    assert model.impl == "flax_nnx"
    tiny.assert_matches(model, module, [30], 1)


@pytest.mark.parametrize(("family", "kind"), [("llama", "dynamic"), ("phi3", "longrope")])
def test_frequencies_follow_each_sequence(family, kind, tmp_path):
    tiny.save(tmp_path, family, **tiny.LENGTH_DEPENDENT[kind])
    model, batch = ttb.load(tmp_path, tensor_parallel=1, max_model_len=64, **FLAX), tiny.prompts(5, 22, 30)
    assert model.impl == "flax_nnx"
    assert model._engine.step.model.why_prefixes_differ(64)
    tiny.assert_as_generate(tmp_path, batch, model.generate(batch, max_new_tokens=6, temperature=0))


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [("gemma", {}, "No Flax override is registered for GemmaForCausalLM"), ("llama", {"hidden_act": "mish"}, "mish")],
)
def test_falls_back_with_one_warning(family, changes, why, tmp_path):
    tiny.save(tmp_path, family, **changes)
    with pytest.warns(UserWarning, match=why) as caught:
        model = ttb.load(tmp_path, tensor_parallel=1, **FLAX)
    assert (model.impl, len(caught)) == ("vllm", 1)


def test_is_used_only_when_asked_for_and_starts_warm_with_dummy_weights(tmp_path, monkeypatch):
    tiny.make_module().config.save_pretrained(tmp_path)
    options = {"load_format": "dummy", "dtype": "bfloat16", "tensor_parallel": 2, "compile_cache": tmp_path / "kept"}
    assert ttb.load(tmp_path, **options).impl == "vllm"
    monkeypatch.setenv("MODEL_IMPL_TYPE", "flax_nnx")
    cold = ttb.load(tmp_path, **options).score(tiny.prompts(2))
    model = ttb.load(tmp_path, **options)
    with tiny.counted() as events:
        assert (model.impl, model.score(tiny.prompts(2))) == ("flax_nnx", cold)
    assert not events
    assert [str(array.dtype) for array in model._engine.step.model.model_spec.cache_arrays] == ["bfloat16"]
    assert model._engine.step.model._graph is None
