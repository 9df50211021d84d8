"""Recurrent layers on the paged route, through `load`."""

import re
from collections import Counter
from functools import wraps
from importlib import import_module

import hybrids
import jax
import numpy as np
import pytest
import tiny
from small_engine import SMALL, load
from transformers import AutoConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.cache import make_cache


def collectives(model):
    return Counter(re.findall(r"stablehlo\.(all_\w+)", model._engine.step.lower(16, 8).as_text()))


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen3_next", 2),
        ("kimi_linear", 2),
        ("nemotron_h", 4),
        ("jamba", 5),
        *(tiny.long(family, devices) for family in hybrids.KINDS for devices in (1, 3, 8)),
    ],
)
def test_chunks_and_decodes_share_steps_and_slots_are_reused(family, devices, tmp_path):
    module = hybrids.save(tmp_path, family, rounds=3)
    model = load(tmp_path, devices)
    assert model._engine.step.model.model_spec.rounds
    tiny.assert_matches(model, module, lengths=(70, 1, 2, 19, 33, 5), count=5)


@pytest.mark.parametrize(
    ("family", "sums"), [("qwen3_next", 6), ("kimi_linear", 6), ("nemotron_h", 3), ("jamba", 5), ("lfm2", 4)]
)
def test_a_layer_gathers_nothing_and_each_device_has_a_share_of_the_state(family, sums, tmp_path):
    """The embeddings add a sum, and the logits a gather. Shared experts have a sum of their own, as do B and C."""
    dense_first = {"first_k_dense_replace": 0} if family == "kimi_linear" else {}
    hybrids.save(tmp_path, family, rounds=3, **dense_first)
    model = load(tmp_path, 3, load_format="dummy")
    assert collectives(model) == {"all_reduce": sums + 1, "all_gather": 1}
    paged = model._engine.step.model
    for array in paged.cache_shapes(1, 16)[len(paged.model_spec.cache_arrays) :]:
        assert np.prod(array.sharding.shard_shape(array.shape)) * 3 == np.prod(array.shape)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", {"pipeline_parallel": 2, "expert_parallel": True}),
        ("nemotron_h", {"pipeline_parallel": 2}),
        ("qwen3_next", {"attention": "pallas"}),
        ("nemotron_h", {"attention": "pallas"}),
        ("mamba", {"layer_loop": False}),
    ],
)
def test_with_the_other_kinds_of_parallelism_and_the_pallas_kernels(family, options, tmp_path):
    interpreted = "attention" in options
    module = hybrids.save(tmp_path, family, rounds=1 if interpreted else 3)
    model = load(tmp_path, 1 if interpreted else 2, **options)
    tiny.assert_matches(model, module, lengths=(21, 3), count=3)


@pytest.mark.e2e
def test_with_quantized_weights_and_a_calibrated_cache(tmp_path):
    module, (prompt,) = hybrids.save(tmp_path, "nemotron_h"), tiny.prompts(40)
    model = load(tmp_path, 2, quantization="int8", kv_cache_dtype="int8")
    quantized = [name for name, spec in model._engine.step.model.model_spec.weights.items() if spec.quantization]
    assert any("in_proj" in name for name in quantized)
    want = tiny.eager_logprobs(module, prompt)[range(39), prompt[1:]].numpy()
    assert 1e-4 < np.abs(model.score([prompt])[0] - want).mean() < 0.05


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("lfm2", ["causal_conv1d_fn", "causal_conv1d_update"]),
        pytest.param("qwen3_next", ["l2norm"], marks=pytest.mark.e2e),
    ],
)
def test_a_users_patch_to_a_recurrence_or_its_helper_is_run(family, names, tmp_path, monkeypatch):
    def halved(function):
        return wraps(function)(lambda *args, **kwargs: 0.5 * function(*args, **kwargs))

    file = import_module(f"transformers.models.{family}.modeling_{family}")
    for name in names:
        monkeypatch.setattr(file, name, halved(getattr(file, name)))
    module = hybrids.save(tmp_path, family, rounds=1)
    model = ttb.load(tmp_path, tensor_parallel=1, **SMALL)
    assert model.route == "dense"
    tiny.assert_matches(model, module, lengths=(18,), count=2)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_next", {}), ("nemotron_h", {"layers_block_type": ["mamba", "attention", "moe"] * 16})],
)
def test_full_size_layers_lower_for_a_tpu_with_their_kernels_in_a_loop(family, changes, tmp_path):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    plan = ttb.plan(tmp_path, tpu="v6e-8", max_model_len=4096, tokens=[64], impl="transformers")
    names = Counter(re.findall(r'kernel_name = "(\w+)"', plan.steps[0].lowered.as_text()))
    recurrent = [count for name, count in names.items() if name.startswith(("delta_rule", "mamba2"))]
    assert (plan.route, names["paged_decode"], len(recurrent)) == ("paged", 1, 2)
    assert max(recurrent) <= 3


def test_a_state_moves_between_shardings(tmp_path):
    hybrids.save(tmp_path, "qwen3_next", rounds=3)
    source, target = (
        load(tmp_path, devices, load_format="dummy", pipeline_parallel=stages)._engine.step.model
        for devices, stages in ((1, 1), (4, 2))
    )
    rng = np.random.default_rng(0)
    cache = [jax.numpy.asarray(rng.normal(size=like.shape), like.dtype) for like in source.cache_shapes(1, 16)]
    contents = jax.device_get(source.cache_groups[-1].gather(cache, np.array([2])))
    moved = jax.jit(target.cache_groups[-1].scatter)(make_cache(target, 1, 16), np.array([1]), contents)
    assert len(contents) == 6
    for got, want in zip(jax.jit(target.cache_groups[-1].gather)(moved, np.array([1])), contents, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_quantized_cache_is_not_passed_over_in_silence_where_there_is_none(tmp_path):
    hybrids.save(tmp_path, "mamba", rounds=1)
    with pytest.warns(UserWarning, match="kv_cache_dtype has no effect"):
        load(tmp_path, 1, kv_cache_dtype="fp8", load_format="dummy")
