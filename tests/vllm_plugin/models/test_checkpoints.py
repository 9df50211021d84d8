"""A folder means the same to vLLM as it does to `load` and to Transformers."""

import copy
import json
from types import SimpleNamespace

import packers
import pytest
import serving
import tiny
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from torch_tpu_bridge.vllm_plugin.hf_overrides import overridden

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def assert_served(folder, module, origin, **options):
    batch = tiny.prompts(13)
    with serving.serve(folder, **serving.QUICK | options) as llm:
        assert type(serving.runner(llm).step.model.module).__module__.startswith(origin)
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(1))), 1)


def other_weights(module):
    return {name: torch.randn_like(weight) for name, weight in module.state_dict().items()}


@pytest.mark.parametrize(
    ("origin", "options"),
    [("vllm", {}), ("transformers", {"model_impl": "transformers"}), ("vllm", {"load_format": "runai_streamer"})],
)
def test_old_shards_and_spare_files_are_passed_over(origin, options, tmp_path):
    module = tiny.make_module("qwen3")
    module.save_pretrained(tmp_path, state_dict=other_weights(module), max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    save_file(module.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    for name in "a_backup", "z_backup", "consolidated":
        save_file(other_weights(module), tmp_path / f"{name}.safetensors", {"format": "pt"})
    assert_served(tmp_path, module, origin, **options)


def test_weights_under_a_name_that_only_vllm_looks_for_are_still_served(tmp_path):
    module = tiny.save(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").rename(tmp_path / "weights.safetensors")
    assert_served(tmp_path, module, "vllm")


def test_mistrals_own_layout_is_passed_over_beside_transformers(tmp_path):
    module = tiny.save(tmp_path, "mistral")
    save_file({"tok_embeddings.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    sizes = {"dim": 48, "n_layers": 2, "head_dim": 16, "hidden_dim": 70, "n_heads": 4, "n_kv_heads": 2}
    (tmp_path / "params.json").write_text(json.dumps(sizes | {"vocab_size": tiny.VOCAB, "rope_theta": 5.0}))
    assert_served(tmp_path, module, "vllm")
    assert_served(tmp_path, module, "transformers", enable_lora=True)


@pytest.mark.parametrize("saved_as", ["safetensors", "bin"])
def test_a_head_that_is_tied_only_in_the_config_is_loaded(saved_as, tmp_path):
    module = tiny.save(tmp_path, "qwen3")
    packers.edit(tmp_path, tie_word_embeddings=True)
    if saved_as == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="both are loaded"):
        assert_served(tmp_path, module, "transformers", model_impl="auto" if saved_as == "bin" else "transformers")


def test_a_saved_weight_that_vllms_class_skips_is_named(tmp_path):
    module = tiny.save(tmp_path, "qwen3", tie_word_embeddings=True)
    packers.edit(tmp_path, {"model.layers.0.mlp.down_proj.bias": torch.ones(48)})
    with pytest.warns(UserWarning, match=r"no use for 1 saved weights: model\.layers\.0\.mlp\.down_proj\.bias"):
        assert_served(tmp_path, module, "")


@pytest.mark.parametrize("in_its_own_file", [True, False])
def test_modelopts_checkpoint_keeps_an_unquantized_cache_unless_asked(in_its_own_file, tmp_path):
    module = packers.save(tmp_path, packers.PACKERS["modelopt fp8"])
    if in_its_own_file:
        packers.move_to_modelopts_file(tmp_path)
    else:
        config = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
        packers.edit(tmp_path, quantization_config=config)
    assert_served(tmp_path, module, "transformers")


def test_outdated_code_for_its_config_gives_way_to_transformers_class(tmp_path):
    module = tiny.save(tmp_path, "qwen3")
    (tmp_path / "old.py").write_text("from transformers.utils.import_utils import is_gone_in_version_5")
    packers.edit(tmp_path, auto_map={"AutoConfig": "old.Qwen3Config", "AutoModelForCausalLM": "old.Qwen3ForCausalLM"})
    with pytest.warns(UserWarning, match="is_gone_in_version_5.*class is used instead"):
        assert_served(tmp_path, module, "vllm", trust_remote_code=True)


@pytest.mark.parametrize("origin", ["vllm", "transformers"])
def test_overriding_rope_scaling_keeps_the_models_theta(origin, tmp_path):
    tiny.save(tmp_path, "qwen3", rope_parameters={"rope_theta": 50.0})
    module = tiny.make_module("qwen3", rope_parameters=YARN | {"rope_theta": 50.0})
    impl = "auto" if origin == "vllm" else origin
    assert_served(tmp_path, module, origin, model_impl=impl, hf_overrides={"rope_scaling": dict(YARN)})


def test_an_override_can_take_out_a_stale_quantization(tmp_path):
    module = tiny.save(tmp_path, "qwen3")
    packers.edit(tmp_path, quantization_config={"quant_method": "bitsandbytes"})
    assert_served(tmp_path, module, "vllm", hf_overrides={"quantization_config": None})


def set_yarn(config):
    config.rope_scaling = dict(YARN)
    return config


PLAIN = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
BY_LAYER = {"full_attention": PLAIN, "sliding_attention": PLAIN | {"rope_theta": 7.0}}


@pytest.mark.parametrize(
    ("family", "saved", "overrides", "want"),
    [
        ("qwen3", PLAIN, {"rope_parameters": YARN}, PLAIN | YARN),
        ("qwen3", PLAIN, set_yarn, PLAIN | YARN),
        ("qwen3", PLAIN, {"rope_theta": 9.0}, PLAIN | {"rope_theta": 9.0}),
        ("qwen3", PLAIN, {"rope_scaling": YARN, "rope_theta": 9.0}, PLAIN | YARN | {"rope_theta": 9.0}),
        ("phi", PLAIN, {"partial_rotary_factor": 0.25}, PLAIN | {"partial_rotary_factor": 0.25}),
        ("gpt_neox", PLAIN, {"rotary_emb_base": 9.0}, PLAIN | {"rope_theta": 9.0}),
        ("gemma3_text", BY_LAYER, {"rope_local_base_freq": 50.0}, dict.fromkeys(BY_LAYER, PLAIN)),
        ("qwen3", PLAIN | YARN, {"rope_scaling": None}, PLAIN),
        ("qwen3", PLAIN | YARN, {"vocab_size": 9}, PLAIN | YARN),
        ("gemma3_text", BY_LAYER, {"rope_scaling": YARN}, BY_LAYER | {"full_attention": PLAIN | YARN}),
        ("mistral3", PLAIN, {"rope_parameters": YARN}, PLAIN | YARN),
        ("mistral3", PLAIN, {"text_config": {"rope_parameters": YARN}}, PLAIN | YARN),
    ],
)
def test_an_override_changes_only_the_rope_settings_that_it_names(family, saved, overrides, want):
    config = AutoConfig.for_model(family)
    config.get_text_config().rope_parameters = copy.deepcopy(saved)
    settings = SimpleNamespace(
        hf_overrides=overrides, _apply_dict_overrides=serving.vllm.config.ModelConfig._apply_dict_overrides
    )
    assert overridden(settings, config).get_text_config().rope_parameters == want
