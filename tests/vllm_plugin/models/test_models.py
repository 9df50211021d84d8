"""`vllm.LLM` against eager Transformers."""

import itertools

import hybrids
import jax
import pytest
import serving
import tiny
import torch

pytestmark = pytest.mark.e2e
FAMILIES = "llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma2", "gemma3_text", "phi3", "opt", "gpt_neox"
# Each of vLLM's classes runs sharded. The wrappers' tests have each of Transformers', so two will do here.
KINDS = [
    *((family, "vllm", 2) for family in FAMILIES),
    ("llama", "vllm", 1),
    ("gemma2", "transformers", 1),
    ("qwen3_moe", "transformers", 2),
]
GRID = itertools.product(FAMILIES, ["vllm", "transformers"], [1, 2])


def assert_matches(llm, module, batch, count):
    results = serving.generate(llm, batch, serving.greedy(count))
    tiny.assert_greedy(module, batch, serving.completions(results), count)
    return results


def runs_its_hooks(decoder):
    decoder.register_forward_hook(lambda *_: "hooked")
    return decoder(torch.tensor([[1]])) == "hooked"


@pytest.mark.parametrize(("family", "impl", "devices"), [case if case in KINDS else tiny.long(*case) for case in GRID])
def test_tiny_checkpoints_match(family, impl, devices, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family])
    with serving.serve(tmp_path, tensor_parallel_size=devices, **serving.QUICK) as llm:
        step = serving.runner(llm).step
        assert (type(step.model.module).__module__.partition(".")[0], step.model.mesh.size) == (impl, devices)
        assert_matches(llm, module, tiny.prompts(1, 14, 37), 4)
        if devices > 1:
            tiny.assert_two_sums_a_layer(step, family)
    assert runs_its_hooks(tiny.eager(tmp_path).get_decoder())  # vLLM has left Transformers' class as it was


@pytest.mark.parametrize(("name", "devices"), [(tiny.SMOLLM, 4), (tiny.GPT2, 1)])
def test_real_models_match_through_chunks_preemption_and_prefix_hits(name, devices):
    small = {"max_model_len": 96, "max_num_batched_tokens": 32, "block_size": 16, "num_gpu_blocks_override": 8}
    story = "The old lighthouse keeper climbed the stairs every night, counting each one, although he knew the number. "
    module = tiny.eager(name)
    with serving.serve(name, tensor_parallel_size=devices, enforce_eager=True, disable_log_stats=False, **small) as llm:
        batch = llm.get_tokenizer()(["The capital of France is", story * 2, "def fibonacci(n):", "1, 2, 3,"]).input_ids
        assert len(batch[1]) > 32
        assert_matches(llm, module, batch, 16)
        assert sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions") > 0
        assert_matches(llm, module, batch[1:2], 1)
        (again,) = assert_matches(llm, module, batch[1:2], 4)
        assert again.num_cached_tokens == 32
        serving.assert_nothing_leaked(llm)


@pytest.mark.parametrize(
    ("family", "changes", "shares_prefixes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        tiny.long("rwkv", {"attention_hidden_size": 48}, False),
        ("gpt_neox_japanese", {}, True),
    ],
)
def test_dense_models_match_with_prefix_caching_only_where_it_is_safe(
    family, changes, shares_prefixes, tmp_path, caplog, monkeypatch
):
    hybrids.replace_convolution(monkeypatch)
    module, batch = tiny.save(tmp_path, family, **changes), tiny.prompts(37, 1, 14, 30, 9)
    small = {"enforce_eager": False, "max_num_batched_tokens": 32, "max_num_seqs": 3, "num_gpu_blocks_override": 6}
    with serving.serve(tmp_path, tensor_parallel_size=2, **serving.QUICK | small) as llm, jax.log_compiles():
        assert serving.runner(llm).step.model.route == "dense"
        caplog.clear()
        assert_matches(llm, module, batch, 20)
        assert_matches(llm, module, batch[:1], 1)
        (again,) = assert_matches(llm, module, batch[:1], 4)
        assert again.num_cached_tokens == 32 * shares_prefixes
        assert "Compiling" not in caplog.text
        serving.assert_nothing_leaked(llm)


def test_vllms_class_matches_through_the_pallas_kernel(tmp_path):
    module = tiny.save(tmp_path, "qwen3")
    with serving.serve(tmp_path, additional_config={"attention": "pallas"}, **serving.QUICK) as llm:
        assert serving.runner(llm).step.model.attention == "pallas"
        assert_matches(llm, module, tiny.prompts(5), 2)


def test_alibi_is_paged_in_vllms_class(tmp_path):
    module = tiny.save(tmp_path, "bloom", n_head=6)
    with serving.serve(tmp_path, tensor_parallel_size=4, **serving.QUICK) as llm:
        assert serving.runner(llm).step.model.route == "paged"
        assert_matches(llm, module, tiny.prompts(3, 37), 4)


def test_longrope_starts_again_when_a_sequence_outgrows_the_short_context(tmp_path):
    tiny.save(tmp_path, "phi3", **tiny.LENGTH_DEPENDENT["longrope"])
    with serving.serve(tmp_path, **serving.QUICK) as llm:
        batch = tiny.prompts(21, 40)
        results = serving.generate(llm, [*batch, batch[1][:20]], serving.greedy(8))
        tiny.assert_as_generate(tmp_path, [*batch, batch[1][:20]], serving.completions(results))


def test_a_checkpoints_own_code_is_served_if_it_is_trusted(tmp_path):
    module = tiny.save_remote(tmp_path, "inline")
    with pytest.raises(Exception, match="trust_remote_code"), serving.serve(tmp_path, **serving.QUICK):
        pass
    with serving.serve(tmp_path, trust_remote_code=True, **serving.QUICK) as llm:
        assert_matches(llm, module, tiny.prompts(3, 9), 4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gptj", {"rotary_dim": 4}), ("cohere2", {})],
    ids=["gains a bias while loading", "differs from Transformers"],
)
def test_a_class_that_would_be_wrong_is_not_used(family, changes, tmp_path):
    module = tiny.save(tmp_path, family, **changes)
    with serving.serve(tmp_path, **serving.QUICK) as llm:
        assert_matches(llm, module, tiny.prompts(20), 3)


def test_the_generic_wrapper_reads_the_config_with_transformers_class_where_vllm_has_replaced_it(tmp_path):
    module = tiny.save(tmp_path, "beam", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    with serving.serve(tmp_path, model_impl="transformers", **serving.QUICK) as llm:
        assert_matches(llm, module, tiny.prompts(20), 3)
