"""Speculation with a draft model, against eager PyTorch for both the output and the drafts."""

import json
import re
import subprocess
import sys
from pathlib import Path

import drafts
import hybrids
import packers
import pytest
import serving
import tiny
import torch
from vllm.lora.request import LoRARequest

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e


def serve(target, draft, own=None, **options):
    config = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 3} | (own or {})
    return serving.serve(target, **drafts.OPTIONS | options, speculative_config=config)


def save_pair(folder, family="llama", **changes):
    """A target, and a draft that is near enough to it to be right at times."""
    target = tiny.save(folder / "target", family, **changes)
    draft = tiny.make_module(family, **changes)
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter += torch.randn_like(parameter) * 0.02
    draft.save_pretrained(folder / "draft")
    return target, draft


def test_the_drafts_are_the_eager_drafts_and_nothing_compiles_after_the_warm_up(tmp_path):
    target, draft = save_pair(tmp_path)
    options = {"tensor_parallel_size": 2, "enforce_eager": False, "num_gpu_blocks_override": 7}
    with serve(tmp_path / "target", tmp_path / "draft", **options) as llm, tiny.counted() as events:
        with drafts.checking(llm, drafts.eager_draft(draft)):
            drafts.assert_greedy(llm, target, tiny.prompts(20, 9, 12), 24)
        assert drafts.preemptions(llm)
        llm.reset_prefix_cache()
        serving.generate(llm, tiny.prompts(*[1] * 6), serving.greedy(6))
        llm.sleep(1)
        llm.wake_up()
        with drafts.checking(llm, drafts.eager_draft(draft)):
            drafts.assert_greedy(llm, target, tiny.prompts(9), 8)
        assert not events["backend_compile"]


@pytest.mark.parametrize(
    ("family", "quantization"), [("qwen3", None), tiny.long("gemma3_text", None), tiny.long("llama", "int4")]
)
def test_a_draft_equal_to_its_target_is_always_accepted(family, quantization, tmp_path):
    tiny.save(tmp_path, family, **tiny.FAMILIES[family] | {"hidden_size": 64, "intermediate_size": 128})
    options = {"quantization": quantization, "model_impl": "transformers"}
    with serve(tmp_path, tmp_path, {"quantization": quantization}, **options) as llm:
        for _ in range(2):  # the second time from cached prefixes
            serving.generate(llm, tiny.prompts(37, 1, 16, 5), serving.greedy(21))
        accepted, drafted = drafts.counts(llm)
        assert accepted == drafted >= 100


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 3}, {"data_parallel_size": 2, "enable_expert_parallel": True}]
)
def test_cached_prefixes_and_chunks_change_no_draft(options, tmp_path):
    target, draft = save_pair(tmp_path, "mixtral", num_local_experts=4)
    with serve(tmp_path / "target", tmp_path / "draft", **options) as llm:
        drafts.assert_right_under_pressure(llm, target, drafts.eager_draft(draft))


@pytest.mark.long
def test_after_precompile_the_engine_compiles_nothing(tmp_path):
    """The draft has enough layers for a loop, whose weights are loaded by programs of their own."""
    target = tiny.save(tmp_path / "target", num_hidden_layers=1)
    tiny.save(tmp_path / "draft", num_hidden_layers=4)
    cache = str(tmp_path / "cache")
    config = json.dumps({"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3})
    flags = "--dtype=float32", "--max-num-seqs=8", "--max-model-len=64", "--max-num-batched-tokens=16"
    args = ["precompile", tmp_path / "target", "--vllm", f"--compile-cache={cache}", *flags]
    command = [Path(sys.executable).with_name("torch-tpu-bridge"), *args, "--", f"--speculative-config={config}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search("Compiled [1-9]", done.stdout), done.stderr
    options = {"enforce_eager": False, "additional_config": {"compile_cache": cache}}
    with tiny.counted() as events, serve(tmp_path / "target", tmp_path / "draft", **options) as llm:
        drafts.assert_greedy(llm, target, tiny.prompts(20), 4)
    assert not events["backend_compile"]


@pytest.mark.long
def test_quantization_is_the_drafts_alone(tmp_path):
    target = tiny.save(tmp_path, hidden_size=64, intermediate_size=128)
    with serve(tmp_path, tmp_path, {"quantization": "int4"}) as llm:
        drafts.assert_greedy(llm, target, tiny.prompts(20, 3), 20)
        accepted, drafted = drafts.counts(llm)
        assert 0 < accepted < drafted


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_next", "mamba"])
def test_a_quantized_checkpoint_drafts_for_a_recurrent_target_of_another_family(family, tmp_path):
    target = hybrids.save(tmp_path / "target", family, rounds=1)
    draft = packers.save(tmp_path / "draft", packers.fp8((16, 16)))
    folders = tmp_path / "target", tmp_path / "draft"
    with pytest.raises(ValueError, match="must be more than 16"), serve(*folders, max_num_batched_tokens=16):
        pass
    with serve(*folders, max_num_batched_tokens=17) as llm, drafts.checking(llm, drafts.eager_draft(draft)):
        for _ in range(2):
            drafts.assert_greedy(llm, target, tiny.prompts(37, 3), 6)


@pytest.mark.long
def test_a_draft_with_fewer_positions_bounds_the_context(tmp_path):
    target = tiny.save(tmp_path / "target")
    draft = tiny.save(tmp_path / "draft", "gpt2", max_position_embeddings=24)
    with serve(tmp_path / "target", tmp_path / "draft") as llm:
        with drafts.checking(llm, drafts.eager_draft(draft)) as lengths:
            drafts.assert_greedy(llm, target, tiny.prompts(20, 15), 4)
        assert max(lengths) == 21
        assert serving.runner(llm).step.limits.max_model_len == 24


@pytest.mark.long
def test_an_adapter_and_new_weights_change_only_the_target(tmp_path):
    _, draft = save_pair(tmp_path)
    adapted = tiny.save_adapter(tmp_path / "target", tmp_path / "adapter", ["q_proj", "down_proj"])
    batch = tiny.prompts(20, 3)
    adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
    with serve(tmp_path / "target", tmp_path / "draft", enable_lora=True, max_num_seqs=4) as llm:
        with drafts.checking(llm, drafts.eager_draft(draft)):
            results = llm.generate([{"prompt_token_ids": x} for x in batch], serving.greedy(8), lora_request=adapter)
            tiny.assert_greedy(adapted, batch, serving.completions(results), 8)
            llm.collective_rpc("sync_weights", args=(draft,))
            drafts.assert_greedy(llm, draft, batch, 8)
        serving.assert_nothing_leaked(llm)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes", "own", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "as a draft model. It has a recurrent state"),
        ("bloom", {}, {}, "as a draft model. Speculation needs the paged route"),
        ("llama", tiny.LENGTH_DEPENDENT["dynamic"], {}, "as a draft model.*rotary frequencies"),
        ("llama", {"vocab_size": 100}, {}, "same vocabulary size"),
        ("llama", {}, {"num_speculative_tokens": 15}, "--max-num-batched-tokens must be more than 16"),
        ("llama", {}, {"quantization": "awq"}, "quantization is 'awq'"),
        ("llama", {}, {"method": "ngram", "quantization": "int4"}, "quantization is not supported with ngram"),
    ],
)
def test_refuses_what_it_cannot_draft_with(family, changes, own, message, tmp_path):
    tiny.save(tmp_path / "target")
    tiny.save(tmp_path / "draft", family, **changes)
    with (
        pytest.raises((ttb.BridgeError, ValueError), match=message),
        serve(tmp_path / "target", tmp_path / "draft", own),
    ):
        pass
