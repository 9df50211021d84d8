"""MTP speculation, against eager PyTorch for the output and Transformers' `MtpModel` for the drafts."""

import drafts
import packers
import pytest
import seeing
import serving
import tiny
from transformers import AutoConfig

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e
MTP = {"method": "mtp", "num_speculative_tokens": 3}


def serve(folder, speculative_config=MTP, **options):
    return serving.serve(folder, **drafts.OPTIONS | options, speculative_config=speculative_config)


def test_deepseeks_layer_in_block_fp8_drafts_as_transformers_does(tmp_path):
    drafts.save_with_mtp(tmp_path, "deepseek_v3")
    module, oracle = drafts.in_block_fp8(tmp_path)
    with serve(tmp_path, tensor_parallel_size=2) as llm:
        assert "model.layers.0.mlp.experts.down_proj" in drafts.speculation(llm).draft.formats.saved
        drafts.assert_right_under_pressure(llm, module, oracle)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {"data_parallel_size": 2, "enable_expert_parallel": True}),
        ("glm4_moe", {"tensor_parallel_size": 3}),
        ("qwen3_5_text", {"tensor_parallel_size": 2}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {}),
    ],
)
def test_each_family_drafts_as_transformers_does(family, options, tmp_path):
    drafts.save_with_mtp(tmp_path, family)
    with serve(tmp_path, **options) as llm:
        drafts.assert_right_under_pressure(llm, *drafts.eager_mtp(tmp_path))


@pytest.mark.long
def test_preemption_changes_no_draft_and_nothing_compiles_after_the_warm_up(tmp_path):
    drafts.save_with_mtp(tmp_path, "glm4_moe")
    module, oracle = drafts.eager_mtp(tmp_path)
    with serve(tmp_path, enforce_eager=False, num_gpu_blocks_override=6) as llm:
        with drafts.checking(llm, oracle), tiny.counted() as events:
            drafts.assert_greedy(llm, module, tiny.prompts(20, 9, 12), 24)
        assert drafts.preemptions(llm)
        assert not events["backend_compile"]


@pytest.mark.long
def test_qwens_multimodal_checkpoint_drafts_for_text_and_answers_about_images(tmp_path):
    seeing.save(tmp_path, "qwen3_5")
    drafts.add_mtp(tmp_path, AutoConfig.from_pretrained(tmp_path).text_config)
    module, oracle = drafts.eager_mtp(tmp_path)
    question = "abababababab", seeing.picture(0), "ababcdefghijkl"
    options = {"max_model_len": 128, "skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with serve(tmp_path, **options) as llm:
        with drafts.checking(llm, oracle):
            drafts.assert_greedy(llm, module, tiny.prompts(20, 3), 5)
        results = llm.chat(seeing.for_vllm(*question), serving.greedy(5), use_tqdm=False)
        seeing.assert_as_generate(tmp_path, [question], serving.completions(results))


@pytest.mark.long
def test_dummy_weights_and_quantization_reach_the_layer(tmp_path):
    drafts.save_with_mtp(tmp_path, "deepseek_v3")
    (tmp_path / "model.safetensors").unlink()
    with serve(tmp_path, load_format="dummy", quantization="int8", kv_cache_dtype="fp8") as llm:
        serving.generate(llm, tiny.prompts(5), serving.greedy(5))
        assert drafts.speculation(llm).draft.model_spec.weights["model.layers.0.mlp.experts.down_proj"].quantization
        assert drafts.counts(llm)[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("removed", "config", "options", "message"),
    [
        ("eh_proj", {}, {}, "saved without its MTP layer"),
        ("shared_head.norm", {}, {}, "Weights are missing: model.norm.weight"),
        ("", {"num_nextn_predict_layers": 3}, {}, "Several MTP layers"),
        ("", {"model_type": "deepseek_v32"}, {}, "MTP is not supported for deepseek_v32"),
        ("", {}, {"pipeline_parallel_size": 2}, "mtp is not supported with --pipeline-parallel-size"),
        ("", {}, {"kv_offloading_size": 1}, "--kv-offloading-size is not supported with the speculative method mtp"),
        ("", {}, {"speculative_config": MTP | {"revision": "other"}}, "option revision"),
    ],
)
def test_refuses_what_it_cannot_draft_with(removed, config, options, message, tmp_path):
    drafts.save_with_mtp(tmp_path, "deepseek_v3")
    packers.edit(tmp_path, {f"model.layers.2.{removed}.weight": None}, **config)
    with pytest.raises((ttb.BridgeError, ValueError), match=message), serve(tmp_path, **options):
        pass
