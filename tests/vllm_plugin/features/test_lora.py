"""`--enable-lora` against PEFT."""

import shutil
from unittest import mock

import pytest
import serving
import tiny
from vllm.lora.request import LoRARequest

pytestmark = pytest.mark.e2e
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def ask(llm, batch, adapters, count=3, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt in batch]
    return llm.generate(prompts, serving.greedy(count, **options), lora_request=adapters, use_tqdm=False)


def assert_as_peft(llm, modules, adapters, batch, count=3):
    for module, prompt, got in zip(modules, batch, serving.completions(ask(llm, batch, adapters, count)), strict=True):
        tiny.assert_greedy(module, [prompt], [got], count)


def test_adapters_share_a_batch_and_come_and_go_with_no_compile(tmp_path):
    base = tmp_path / "base"
    modules = [tiny.save(base, num_hidden_layers=3, **tiny.FAMILIES["llama"])]
    for seed, targets in enumerate([ALL, ["k_proj"], ["embed_tokens", "lm_head", "up_proj"]], 1):
        modules.append(tiny.save_adapter(base, tmp_path / str(seed), targets, seed, r=2 * seed))
    adapters = [None, *(LoRARequest(f"adapter {n}", n, str(tmp_path / str(n))) for n in (1, 2, 3))]
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "enforce_eager": False}
    batch = tiny.prompts(37) * 4  # a prefix is never shared between adapters
    with serving.serve(base, **serving.QUICK | options, tensor_parallel_size=3) as llm, tiny.counted() as events:
        assert_as_peft(llm, modules, adapters, batch)
        assert_as_peft(llm, modules[::-1], adapters[::-1], batch)
        (scored,) = ask(llm, batch[:1], adapters[3], prompt_logprobs=0)
        got = [row[token].logprob for row, token in zip(scored.prompt_logprobs[1:], batch[0][1:], strict=True)]
        assert got == pytest.approx(tiny.eager_logprobs(modules[3], batch[0])[range(36), batch[0][1:]], abs=5e-4)

        assert llm.llm_engine.remove_lora(3)
        assert 3 not in llm.llm_engine.list_loras()
        changed = tiny.save_adapter(base, tmp_path / "3", ["v_proj"], 9)
        assert_as_peft(llm, [changed], [LoRARequest("adapter 3", 3, str(tmp_path / "3"))], batch[:1])

        tiny.save_adapter(base, tmp_path / "wide", ["q_proj"], r=9)
        with pytest.raises(ValueError, match="has rank 9, but --max-lora-rank is 8"):
            ask(llm, batch[:1], LoRARequest("wide", 4, str(tmp_path / "wide")))
        tiny.save(tmp_path / "other", "gpt2")
        tiny.save_adapter(tmp_path / "other", tmp_path / "foreign", ["c_attn"], fan_in_fan_out=True)
        with pytest.raises(ValueError, match="is for another model"):
            ask(llm, batch[:1], LoRARequest("foreign", 5, str(tmp_path / "foreign")))

        llm.llm_engine.remove_lora(2)
        shutil.rmtree(tmp_path / "2")
        with mock.patch("torch_tpu_bridge.vllm_plugin.features.enabled.logger") as log:  # `LLM` passes on no cause
            lost, plain = ask(llm, batch[:2], [adapters[2], None])
        assert (lost.outputs[0].finish_reason, lost.outputs[0].token_ids) == ("error", [])
        assert "no adapter folder" in str(log.error.call_args)
        tiny.assert_greedy(modules[0], batch[:1], serving.completions([plain]), 3)
        assert not events["backend_compile"]
        tiny.assert_two_sums_a_layer(serving.runner(llm).step, "llama")


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", ["c_attn", "c_proj", "wpe"]), ("phi3", ["qkv_proj", "gate_up_proj"]), ("mixtral", ["o_proj"])],
)
def test_serves_fused_and_transposed_weights(family, targets, tmp_path):
    tiny.save(base := tmp_path / "base", family, **tiny.FAMILIES[family])
    module = tiny.save_adapter(base, tmp_path / "a", targets)
    with serving.serve(base, **serving.QUICK, enable_lora=True, tensor_parallel_size=4) as llm:
        assert_as_peft(llm, [module], [LoRARequest("a", 1, str(tmp_path / "a"))], tiny.prompts(20))


def test_the_real_model_gives_pefts_tokens(tmp_path):
    modules = [tiny.save_adapter(tiny.SMOLLM, tmp_path / str(n), t, n, 0.02) for n, t in enumerate([ALL, ["v_proj"]])]
    adapters = [LoRARequest(str(n), n + 1, str(tmp_path / str(n))) for n in range(2)]
    with serving.serve(tiny.SMOLLM, **serving.QUICK, enable_lora=True, max_loras=2, tensor_parallel_size=2) as llm:
        assert_as_peft(
            llm, [*modules, tiny.eager(tiny.SMOLLM)], [*adapters, None], [[504, 3575, 282, 4649, 314]] * 3, 12
        )
