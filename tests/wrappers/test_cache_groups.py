"""Sliding-window layers give back their pages, and any group's pages can move between shardings."""

import hybrids
import jax.numpy as jnp
import numpy as np
import pytest
import serving
import tiny
from transformers import Gemma3TextConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compiler.passes.kv_cache import AttentionLayerSpec, CacheArraySpec
from torch_tpu_bridge.runtime.batch import Chunk
from torch_tpu_bridge.runtime.cache import make_cache
from torch_tpu_bridge.runtime.memory import bytes_on_each_device
from torch_tpu_bridge.wrappers.cache_groups import FullAttentionGroup, SlidingWindowGroup, WindowLimits, plan_cache

PATTERN = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 16}
BFLOAT16 = jnp.dtype("bfloat16")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, tiny.save(folder, "gemma3_text", **PATTERN)


def kinds(model):
    return sorted(type(group).__name__ for group in model.cache_groups)


def layout_of(windows, limits, stages=1):
    layers = [AttentionLayerSpec(0, at, at, (0,), 64, BFLOAT16, window, False) for at, window in enumerate(windows)]
    return plan_cache([CacheArraySpec(len(windows), 1, 128, BFLOAT16)], layers, stages, limits)


@pytest.mark.parametrize("seed", range(20))
def test_no_two_layers_of_a_group_share_an_entry_and_none_loses_its_window(seed):
    rng = np.random.default_rng(seed)
    stages = int(rng.integers(1, 4))
    windows = [[None, 64, 64, 512][kind] for kind in rng.integers(4, size=rng.integers(1, 30))] * stages
    layout = layout_of(windows, WindowLimits(8192, 128), stages)
    assert sorted(member.spec.number for group in layout.groups for member in group.members) == [*range(len(windows))]
    for group in layout.groups:
        entries = [entry for member in group.members for entry in member.entries]
        assert len(set(entries)) == len(entries)
        assert all(entry < layout.arrays[0].layers for entry in entries)
        if isinstance(group, SlidingWindowGroup):
            assert all(member.spec.window <= group.window for member in group.members)


def test_a_context_that_is_hardly_longer_than_the_window_keeps_one_group():
    assert [type(x) for x in layout_of([4096, None] * 4, WindowLimits(6144, 2048)).groups] == [FullAttentionGroup]


def test_groups_that_would_waste_much_on_short_sequences_need_a_long_context():
    """Full and sliding layers with rows of different shapes, as in Gemma 4."""
    arrays = [CacheArraySpec(50, 16, 512, BFLOAT16), CacheArraySpec(10, 4, 1024, BFLOAT16)]
    layers = [AttentionLayerSpec(0, at, at, (0,), 256, BFLOAT16, 1024, False) for at in range(50)]
    layers += [AttentionLayerSpec(1, at, 50 + at, (0,), 512, BFLOAT16, None, False) for at in range(10)]
    counts = [len(plan_cache(arrays, layers, 1, WindowLimits(length, 4096)).groups) for length in (16384, 131072)]
    assert counts[0] == 1 < counts[1]


@pytest.mark.parametrize(("layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_gemma_3_needs_at_most_a_third_of_the_cache_at_32768_tokens(layers, window):
    """In each of its sizes, on a TPU's pages, with two steps in flight and room to compute an image again."""
    types = Gemma3TextConfig(num_hidden_layers=layers).layer_types
    layout = layout_of([window + 256 if "sliding" in each else None for each in types], WindowLimits(32768, 4096))
    pages = sum(group.pages_held(32768, 128) for group in layout.groups)
    assert pages * layout.arrays[0].layers <= 32768 / 128 * layers / 3


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel": 2},
        {"tensor_parallel": 1, "pipeline_parallel": 2},
        {"tensor_parallel": 1, "layer_loop": False},
    ],
    ids=["tensor", "pipeline", "unrolled"],
)
def test_the_library_is_right_in_a_cache_too_small_for_every_layer_to_keep_all(gemma, options):
    folder, module = gemma
    model = ttb.load(folder, cache_tokens=160, **SMALL, **options)
    assert kinds(model._engine.step.model) == ["FullAttentionGroup", "SlidingWindowGroup", "SlidingWindowGroup"]
    assert model.max_model_len == 256
    assert bytes_on_each_device(model._engine.step.model.cache_shapes(model._engine.pages, 32)) <= 160 * 6 * 2 * 128 * 4
    tiny.assert_matches(model, module, lengths=(230, 3, 70, 90), count=20)


def test_a_model_whose_layers_all_slide_has_a_cache_of_fixed_size(tmp_path):
    module = tiny.save(tmp_path, "mistral")
    model = ttb.load(tmp_path, tensor_parallel=1, max_num_seqs=1, **SMALL)
    assert model._engine.pages == 2
    tiny.assert_matches(model, module, lengths=(200,), count=40)


@pytest.mark.parametrize("speculate", [False, True])
def test_vllm_is_right_with_preemption_and_prefix_hits_in_such_a_cache(gemma, speculate):
    folder, module = gemma
    prompts = tiny.prompts(230, 3, 70, 90)
    prompts.append(prompts[0][:200] + prompts[1])
    options = serving.QUICK | SMALL | {"num_gpu_blocks_override": 26}  # with every layer full, 230 tokens take 45
    if speculate:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with serving.serve(folder, **options) as llm:
        assert len(serving.runner(llm).step.model.cache_groups) == 3
        tiny.assert_greedy(module, prompts, serving.completions(serving.generate(llm, prompts, serving.greedy(20))), 20)
        again = [serving.generate(llm, prompts[2:3], serving.greedy(20))[0] for _ in range(2)]
        assert again[1].num_cached_tokens == 64
        tiny.assert_greedy(module, prompts[2:3] * 2, serving.completions(again), 20)
        serving.assert_nothing_leaked(llm)


def test_vllms_flag_turns_it_off(gemma):
    with serving.serve(gemma[0], disable_hybrid_kv_cache_manager=True, **serving.QUICK | SMALL) as llm:
        assert kinds(serving.runner(llm).step.model) == ["FullAttentionGroup"]


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_sequence_goes_on_under_another_sharding_from_its_gathered_pages(family, gemma, tmp_path, monkeypatch):
    folder, module = gemma
    hybrids.replace_convolution(monkeypatch)
    if family == "lfm2":  # the dense route, with a recurrent state
        folder, module = tmp_path, tiny.save(tmp_path, family, full_attn_idxs=[1])
    (prompt,) = tiny.prompts(15)
    models = [ttb.load(folder, tensor_parallel=devices, **SMALL) for devices in (1, 4)]
    source, target = (model._engine for model in models)

    def run(engine, cache, start, stop, pages, slot):
        widths = engine.step.limits.table_widths
        table = np.repeat(pages[: len(widths)], widths)
        batch = engine.step.limits.pack([Chunk(prompt[start:stop], start, table, state_slot=slot)])
        return engine.step.run(engine.params, cache, batch)

    _, old = run(source, make_cache(source.step.model, 4, 32), 0, 14, [0, 1, 2], slot=1)
    new = make_cache(target.step.model, 4, 32)
    groups = zip(source.step.model.cache_groups, target.step.model.cache_groups, strict=True)
    for page, (ours, theirs) in enumerate(groups):
        contents = [np.asarray(each) for each in ours.gather(old, np.array([page]))]
        new = theirs.scatter(new, np.array([3 - page]), contents)
    output, _ = run(target, new, 14, 15, [3, 2, 1], slot=2)
    want = tiny.eager_logprobs(module, prompt)[-1]
    np.testing.assert_allclose(output.logits[0] - output.logits[0].max(), want - want.max(), atol=2e-4)
