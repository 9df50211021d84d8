"""Serving features in a pipeline, whose microbatches cut through their sequences."""

import hybrids
import pytest
import serving
import tiny
from vllm.lora.request import LoRARequest

pytestmark = [pytest.mark.e2e, pytest.mark.long]
OPTIONS = serving.QUICK | {"max_model_len": 160, "pipeline_parallel_size": 2, "disable_log_stats": False}


def test_each_draft_token_leaves_its_own_state(tmp_path):
    module = hybrids.save(tmp_path, "qwen3_next")
    batch = [([5, 6, 7] * 9)[:length] for length in (10, 13, 15, 16, 23)]
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with serving.serve(tmp_path, **OPTIONS | {"max_num_batched_tokens": 40}, speculative_config=ngram) as llm:
        assert serving.runner(llm).step.model.graph().microbatches(16).number > 1
        draws = [serving.greedy(40, temperature=2, allowed_token_ids=[5, 6], seed=seed) for seed in range(len(batch))]
        for prompt, got in zip(batch, serving.completions(serving.generate(llm, batch, draws)), strict=True):
            want = tiny.eager_logprobs(module, prompt + got.token_ids)[len(prompt) - 1 : -1]
            assert got.logprobs == pytest.approx(want[range(40), got.token_ids].tolist(), abs=5e-4)
        assert sum(x.value for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_accepted_tokens") > 20


@pytest.mark.parametrize("impl", ["vllm", "transformers"])
def test_adapters_and_prefixes_that_are_shared_within_a_step(impl, tmp_path):
    base = tiny.save(tmp_path / "base", num_hidden_layers=4)
    tuned = tiny.save_adapter(tmp_path / "base", tmp_path / "lora", ["q_proj", "down_proj"])
    shared, *tails = tiny.prompts(34, 3, 5, 2, 7)
    prompts = [{"prompt_token_ids": shared + tail} for tail in tails]
    adapters = [None, LoRARequest("tuned", 1, str(tmp_path / "lora"))] * 2
    options = OPTIONS | {"max_num_batched_tokens": 128, "enable_lora": True, "model_impl": impl}
    with serving.serve(tmp_path / "base", **options, tensor_parallel_size=2) as llm:
        results = llm.generate(prompts, serving.greedy(3), lora_request=adapters, use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [0, 0, 32, 32]
    for module, result in zip([base, tuned] * 2, results, strict=True):
        tiny.assert_greedy(module, [result.prompt_token_ids], serving.completions([result]), 3)
