"""Full-size shapes, lowered for a TPU. With libtpu they are also compiled, and the `tpu_compiler` tests read that."""

import json
import math
import re
from functools import cache, partial
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig
from typer.testing import CliRunner

import torch_tpu_bridge as ttb
from torch_tpu_bridge import cli
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.cache import logits_bytes
from torch_tpu_bridge.tools import slices

CONFIGS = Path(__file__).parents[1] / "configs"
PARAMETERS = {"llama-8b": 8.03e9, "llama-70b": 70.6e9, "qwen2-7b": 7.62e9, "gemma2-9b": 9.24e9, "qwen3-moe-30b": 30.5e9}
# The KV cache's numbers that a decode reads on a device at the greatest length: layers, tokens, KV heads and a row.
CACHE_READ = {
    ("llama-8b", 4): 32 * 8192 * 2 * 256,
    ("llama-8b", 8): 32 * 8192 * 256,
    ("llama-70b", 8): 80 * 8192 * 256,
    ("qwen2-7b", 8): 28 * 32768 * 256,
    ("gemma2-9b", 4): 21 * (8192 + 4096) * 2 * 512,
    ("qwen3-moe-30b", 4): 48 * 32768 * 256,
}
e2e = partial(pytest.param, marks=pytest.mark.e2e)
each_model = pytest.mark.parametrize(
    ("config", "tpu", "devices"),
    [
        ("llama-8b", "v6e-4", 4),
        e2e("llama-8b", "v4-8", 4),
        e2e("llama-8b", "tpu7x-8", 8),
        e2e("llama-70b", "v6e-8", 8),
        e2e("qwen2-7b", "v5e-8", 8),
        e2e("gemma2-9b", "v5e-4", 4),
        e2e("qwen3-moe-30b", "v5p-8", 4),
    ],
)
each_int8_model = pytest.mark.parametrize(
    ("config", "tpu", "gibibytes"), [e2e("llama-8b", "v5e-1", 8.5), e2e("llama-70b", "v6e-4", 16.9)]
)
each_large_model = pytest.mark.parametrize(
    ("config", "tpu", "parameters", "by_expert"),
    [e2e("llama-405b", "v6e-64", 406e9, False), e2e("deepseek-v3", "tpu7x-32", 671e9, True)],
)


@cache
def planned(config, tpu, **options):
    return ttb.plan(CONFIGS / config, tpu=tpu, tokens=[64], **options)


@each_model
def test_has_the_kernel_two_all_reduces_a_layer_and_a_bound_that_counts_the_cache(config, tpu, devices):
    plan = planned(config, tpu)
    (step,) = plan.steps
    text = step.lowered.as_text()
    assert (plan.fits, plan.devices, plan.max_num_seqs) == (True, devices, 256)
    assert re.search(r"@tpu_custom_call.*ragged_paged_attention", text)
    assert (step.collectives_per_layer, step.other_collectives) == (
        {"all-reduce": 2},
        {"all-reduce": 1, "all-gather": 1},
    )
    assert plan.weight_bytes == pytest.approx(PARAMETERS[config] * 2 / devices, rel=0.04)
    assert 0 < step.temporary_bytes < 2**26
    free = 0.92 * plan.memory_bytes - plan.weight_bytes
    logits = logits_bytes(AutoConfig.from_pretrained(CONFIGS / config), BatchLimits(64, 256, 64, 128))
    held_back = max(plan.temporary_bytes, logits + free / 32)  # as the server does
    assert plan.cache_bytes == pytest.approx(free - held_back, abs=2**24)  # within a page

    active = 3.04e9 if "moe" in config else PARAMETERS[config]
    bandwidth = {"v4": 1200, "v5e": 819, "v5p": 2765, "v6e": 1638, "tpu7x": 3690}[tpu.split("-")[0]] * 1e9
    read = 2 * (active / devices + CACHE_READ[config, devices])
    assert plan.decode_bound == pytest.approx(bandwidth / read, rel=0.1)


def donated_bytes(plan):
    """The cache, and the float32 logits, whose rows a TPU pads to whole lanes."""
    rows, vocab_size = plan.steps[0].lowered.out_info[0].logits.shape
    return plan.cache_bytes + rows * -(-vocab_size // 128) * 128 * 4


@pytest.mark.tpu_compiler
@each_model
def test_compiles_with_no_copy_of_weights_or_cache(config, tpu, devices):
    plan = planned(config, tpu)
    (step,) = plan.steps
    text, memory = step.compiled.as_text(), step.compiled.memory_analysis()
    assert plan.evidence == "compiler"
    assert re.search(r"ragged_paged_attention[.\d]* = .*tpu_custom_call", text)
    assert memory.alias_size_in_bytes == donated_bytes(plan)
    assert memory.argument_size_in_bytes == pytest.approx(plan.weight_bytes + donated_bytes(plan), rel=0.002)
    assert step.temporary_bytes == memory.temp_size_in_bytes
    copied = [[*map(int, shape.split(","))] for shape in re.findall(r"\[([\d,]+)\]\S* (?:copy|transpose)\(", text)]
    assert copied
    # Only activations have an axis of 64 tokens, or of the 8 experts that each of them chooses.
    assert all(
        math.prod(shape) < 2**20 or 64 in shape or ("moe" in config and shape == [64 * 8, 2048]) for shape in copied
    )


@each_large_model
def test_the_largest_models_fit_slices_of_several_hosts(config, tpu, parameters, by_expert):
    plan = planned(config, tpu, max_model_len=4096, expert_parallel=by_expert)
    assert plan.fits
    assert plan.weight_bytes == pytest.approx(2 * parameters / plan.devices, rel=0.15)
    if plan.evidence == "estimate":  # DeepSeek's shared and routed experts have one each until XLA merges them
        assert plan.steps[0].collectives_per_layer["all-reduce"] == ((3 * 2 + 58 * 3) / 61 if by_expert else 2)
    assert f"mhlo.num_partitions = {tpu.split('-')[1]} " in plan.steps[0].lowered.as_text()


@pytest.mark.tpu_compiler
@each_large_model
def test_the_largest_models_compile_to_three_all_reduces_a_layer_at_most(config, tpu, parameters, by_expert):
    plan = planned(config, tpu, max_model_len=4096, expert_parallel=by_expert)
    assert plan.steps[0].collectives_per_layer["all-reduce"] <= 3


@pytest.mark.e2e
def test_a_model_that_does_not_fit_is_told_what_would():
    plan = ttb.plan(CONFIGS / "llama-8b", tpu="v5e-1", tokens=[64, 100])
    assert (plan.fits, plan.smallest_slice) == (False, "v5e-4")
    assert [(step.tokens, step.bucket, step.compiled) for step in plan.steps] == [(64, 64, None), (100, 256, None)]
    assert all("@tpu_custom_call" in step.lowered.as_text() for step in plan.steps)
    assert re.search(r"does not fit on v5e-1.*need 16\.\d+ GiB.*v5e-4.*quantization='int8'", str(plan), re.S)


@each_int8_model
def test_int8_fits(config, tpu, gibibytes):
    plan = planned(config, tpu, quantization="int8")
    assert (plan.fits, plan.weight_bytes) == (True, pytest.approx(gibibytes * 2**30, rel=0.01))
    assert plan.steps[0].temporary_bytes < 2**28


@pytest.mark.tpu_compiler
@each_int8_model
def test_no_widened_copy_of_int8_weights_is_made(config, tpu, gibibytes):
    plan = planned(config, tpu, quantization="int8")
    memory = plan.steps[0].compiled.memory_analysis()
    assert memory.argument_size_in_bytes == pytest.approx(plan.weight_bytes + donated_bytes(plan), rel=0.01)
    assert memory.temp_size_in_bytes < 2**28


def three_forms():
    return (planned("llama-8b", "v6e-4", **each) for each in ({}, {"kv_cache_dtype": "fp8"}, {"impl": "flax_nnx"}))


@pytest.mark.e2e
def test_an_fp8_cache_holds_twice_the_tokens_and_the_override_has_the_same_collectives():
    plain, narrow, override = three_forms()
    assert narrow.cache_tokens == pytest.approx(2 * plain.cache_tokens, rel=0.001)
    assert plain.steps[0].collectives_per_layer == override.steps[0].collectives_per_layer


@pytest.mark.tpu_compiler
def test_an_fp8_cache_is_not_copied_and_the_override_is_no_leaner():
    plain, narrow, override = three_forms()
    assert narrow.steps[0].compiled.memory_analysis().alias_size_in_bytes == donated_bytes(narrow)
    ours, theirs = (each.steps[0].compiled.cost_analysis()["bytes accessed"] for each in (plain, override))
    assert ours <= 1.01 * theirs


def test_the_command_prints_json_for_a_model_on_the_dense_route_whose_cache_is_not_copied(tmp_path):
    tiny.make_module("bloom").config.save_pretrained(tmp_path)
    result = CliRunner().invoke(cli._app, ["plan", str(tmp_path), "--tpu", "v5e-4", "--tokens", "1", "--json"])
    found = json.loads(result.stdout)
    assert (found["fits"], found["route"]) == (True, "dense")
    assert found["evidence"] == ("compiler" if slices.has_libtpu() else "estimate")
    assert 0 < found["steps"][0]["temporary_bytes"] < found["cache_bytes"] / 20


def test_precompile_for_a_tpu_still_needs_its_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "find_spec", lambda _: None)
    tiny.make_module().config.save_pretrained(tmp_path)
    result = CliRunner().invoke(cli._app, ["precompile", str(tmp_path), "--tpu=v5e-4"])
    assert isinstance(result.exception, ttb.UnsupportedError)
    assert "torch-tpu-bridge[tpu]" in str(result.exception)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tpu": "v7-3"}, "v7-3.*v6e-8"), ({"tokens": [0]}, "tokens is 0"), ({"max_model_len": 9000}, "only 8192")],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(ttb.InputError, match=cause):
        ttb.plan(CONFIGS / "llama-8b", **{"tpu": "v6e-4"} | options)


@pytest.mark.tpu_compiler
def test_precompile_keeps_the_programs_for_an_absent_tpu(tmp_path):
    tiny.make_module().config.save_pretrained(tmp_path)
    args = [
        "precompile",
        str(tmp_path),
        "--tpu=v5e-4",
        "--max-num-batched-tokens=16",
        f"--compile-cache={tmp_path}/kept",
    ]
    first, second = (CliRunner().invoke(cli._app, args, catch_exceptions=False).stdout for _ in range(2))
    assert re.match(r"Compiled [1-9]", first)
    assert second.startswith("Compiled 0 ")
    assert any(b"ragged_paged_attention" in path.read_bytes() for path in (tmp_path / "kept").iterdir())
