"""Quantization and the Flax decoder through `vllm.LLM`."""

import jax
import packers
import pytest
import serving
import tiny

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e


def answers(llm, batch):
    return serving.completions(serving.generate(llm, batch, serving.greedy(3)))


@pytest.mark.parametrize(
    ("impl", "family", "weights", "cache"),
    [
        ("vllm", "mixtral", "int4", "int8"),
        ("flax_nnx", "qwen3", "int8", "fp8"),
        ("vllm", "qwen3", "fp8", "fp8_e5m2"),
        ("transformers", "llama", "w8a8", "auto"),
    ],
)
def test_gives_what_the_notebook_does(impl, family, weights, cache, tmp_path, monkeypatch):
    tiny.save(tmp_path, family, **tiny.FAMILIES[family])
    options, batch = {"quantization": weights, "kv_cache_dtype": cache}, tiny.prompts(9)
    model = ttb.load(tmp_path, tensor_parallel=2, max_num_batched_tokens=16, **options)
    (want,) = model.generate(batch, max_new_tokens=3, temperature=0)
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    with serving.serve(tmp_path, tensor_parallel_size=2, **serving.QUICK, **options) as llm:
        (got,), runner = answers(llm, batch), serving.runner(llm)
        assert type(runner.step.model).__name__[:4].lower() == impl[:4]
        assert {x.dtype for x in jax.tree.leaves((runner.params, runner._cache))} == {
            x.dtype for x in jax.tree.leaves((model._engine.params, model._engine._cache))
        }
    assert (got.token_ids, got.logprobs) == (want.token_ids, pytest.approx(want.logprobs, abs=5e-4))


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "fp8 block", "w4a16", "w8a8", "mxfp4"])
def test_serves_a_quantized_checkpoint(name, tmp_path):
    family = "gpt_oss" if name == "mxfp4" else "qwen3"
    module, batch = packers.save(tmp_path, packers.PACKERS[name], family, **tiny.FAMILIES[family]), tiny.prompts(9)
    with serving.serve(tmp_path, **serving.QUICK) as llm:
        tiny.assert_greedy(module, batch, answers(llm, batch), 3)
