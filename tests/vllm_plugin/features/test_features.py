"""Features together, as the table in the docs has them."""

import pytest
import seeing
import serving
import tiny
import torch
from vllm.lora.request import LoRARequest

pytestmark = pytest.mark.e2e
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def test_images_with_an_adapter_speculation_and_new_weights(tmp_path):
    import peft

    seeing.save(base := tmp_path / "base", "qwen2_5_vl")
    module = seeing.hf.AutoModelForImageTextToText.from_pretrained(base)
    weights = {name: x.clone() for name, x in tiny.sharpened(module).state_dict().items()}
    adapted = peft.get_peft_model(module, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    seeing.hf.AutoProcessor.from_pretrained(base).save_pretrained(merged)
    question, options = ("abab", seeing.picture(0), "abab"), {"enforce_eager": True, "max_model_len": 128}
    with serving.serve(base, enable_lora=True, speculative_config=NGRAM, **options) as llm:
        request = seeing.for_vllm(*question), serving.greedy(20)
        llm.chat(*request, lora_request=(adapter := LoRARequest("a", 1, str(tmp_path / "adapter"))))
        llm.collective_rpc("sync_weights", args=(weights,))
        seeing.assert_as_generate(merged, [question], serving.completions(llm.chat(*request, lora_request=adapter)))
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("sync_weights", args=(weights,))
        seeing.assert_as_generate(merged, [question], serving.completions(llm.chat(*request, lora_request=adapter)))


@pytest.mark.parametrize("impl", ["vllm", "flax_nnx"])
def test_quantization_with_an_adapter_speculation_and_new_weights(impl, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    module, (prompt,) = tiny.save(base := tmp_path / "base"), tiny.prompts(20)
    tiny.sharpened(module).save_pretrained(tmp_path / "trained")
    adapted = tiny.save_adapter(tmp_path / "trained", tmp_path / "adapter", ["q_proj", "down_proj"])
    options = serving.QUICK | {
        "quantization": "int8",
        "kv_cache_dtype": "int8",
        "tensor_parallel_size": 2,
        "max_num_seqs": 2,
    }
    with serving.serve(base, enable_lora=True, speculative_config=NGRAM, **options) as llm:
        llm.collective_rpc("sync_weights", args=(module,))
        adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
        (got,) = serving.completions(
            llm.generate({"prompt_token_ids": prompt}, serving.greedy(30), lora_request=adapter)
        )
    want = tiny.eager_logprobs(adapted, prompt + got.token_ids)[range(19, 49), got.token_ids]
    assert (want - torch.tensor(got.logprobs)).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("option", "name"), [({"enable_lora": True}, "--enable-lora"), ({"speculative_config": NGRAM}, "Speculation")]
)
def test_the_dense_route_refuses_what_it_cannot_do(option, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", "transformers")
    tiny.save(tmp_path, "bloom")
    with (
        pytest.raises(NotImplementedError, match=f"{name} needs the paged route"),
        serving.serve(tmp_path, **serving.QUICK, **option),
    ):
        pass
