"""`plan` with attention groups: the cache's capacity, and the steps as they are lowered for a TPU."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

import torch_tpu_bridge as ttb
from torch_tpu_bridge import cli

CONFIGS = Path(__file__).parents[1] / "configs"
OPTIONS = {"tokens": [2048], "max_model_len": 4096, "expert_parallel": True, "impl": "transformers"}


@pytest.fixture(scope="module")
def shallow_deepseek(tmp_path_factory):
    config = AutoConfig.from_pretrained(CONFIGS / "deepseek-v3", num_hidden_layers=2, first_k_dense_replace=0)
    config.save_pretrained(folder := tmp_path_factory.mktemp("deepseek"))
    return folder


@pytest.mark.e2e
def test_a_latent_caches_capacity_grows_with_the_groups(shallow_deepseek):
    one, eight = (ttb.plan(shallow_deepseek, tpu="tpu7x-32", data_parallel=groups, **OPTIONS) for groups in (1, 8))
    assert (eight.fits, eight.devices, eight.attention_groups) == (True, 32, 8)
    assert eight.weight_bytes == one.weight_bytes
    assert eight.cache_tokens == pytest.approx(8 * one.cache_tokens, rel=0.01)
    assert eight.cache_tokens == pytest.approx(8 * eight.cache_bytes / (2 * 640 * 2), rel=0.001)
    assert (eight.decode_bound, eight.prefill_bound) == (one.decode_bound, one.prefill_bound)
    assert eight.batch_decode_bound > 2 * one.batch_decode_bound
    assert f"{eight.cache_tokens:,} tokens in 8 attention groups" in str(eight)
    (step,) = eight.steps
    assert step.collectives_per_layer == one.steps[0].collectives_per_layer | {"all-to-all": 2}
    assert "paged_cache_write" in step.lowered.as_text()


@pytest.mark.e2e
@pytest.mark.long
def test_groups_gain_until_each_has_no_more_devices_than_kv_heads():
    def capacity(groups):
        flags = ["--tpu=v6e-16", "--tokens=64", "--expert-parallel", f"--data-parallel={groups}", "--json"]
        result = CliRunner().invoke(cli._app, ["plan", str(CONFIGS / "qwen3-moe-30b"), *flags])
        return json.loads(result.stdout)["cache_tokens"]

    one = capacity(1)
    assert [capacity(groups) / one for groups in (4, 8)] == pytest.approx([4, 4], rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_parallel": 0}, "data_parallel is 0"),
        ({"data_parallel": 2, "expert_parallel": False}, "needs expert_parallel"),
        ({"data_parallel": 16}, "16 attention groups of 1 device.* need 16 devices, and v6e-8 has 8"),
        ({"data_parallel": 2, "tensor_parallel": 4, "pipeline_parallel": 2}, "need 16 devices"),
    ],
)
def test_groups_that_cannot_be_are_refused(options, message, shallow_deepseek):
    with pytest.raises(ttb.InputError, match=message):
        ttb.plan(shallow_deepseek, tpu="v6e-8", **OPTIONS | options)
