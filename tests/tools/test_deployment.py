"""`plan` on tiny models: its evidence, its advice, and its compiler's branch, with CPU devices as the slice."""

import json
import re
from functools import partial

import jax
import pytest
import tiny
from jax.pallas import tpu as pltpu

import torch_tpu_bridge as ttb
from torch_tpu_bridge.tools import slices
from torch_tpu_bridge.tools.slices import Slice

e2e = partial(pytest.param, marks=pytest.mark.e2e)


@pytest.fixture(autouse=True)
def no_libtpu(monkeypatch):
    monkeypatch.setattr(slices, "find_spec", lambda _: None)


def use_the_cpus_compiler(monkeypatch):
    monkeypatch.setattr(slices, "find_spec", lambda _: True)
    monkeypatch.setattr(Slice, "devices", property(lambda self: jax.devices()[: self.device_count]))
    monkeypatch.setattr(Slice, "memory", 2**30)


def plan(folder, tpu="v5e-4", **options):
    return ttb.plan(folder, tpu=tpu, **{"impl": "transformers", "tokens": 16, "max_num_seqs": 2} | options)


def test_an_estimate_is_labelled_for_any_slice_and_leaves_the_process_as_it_was(tmp_path):
    module = tiny.save(tmp_path)
    found = plan(tmp_path, "tpu7x-512", tokens=2048)
    (step,) = found.steps
    assert (found.evidence, found.devices, step.compiled) == ("estimate", 512, None)
    assert isinstance(step.lowered, jax.stages.Lowered)
    assert "@tpu_custom_call" in step.lowered.as_text()
    assert json.loads(json.dumps(found.as_dict()))["evidence"] == "estimate"
    for view in str(found), found._repr_html_():
        assert re.search(r"Temporaries and logits.*iB \(estimate\)", view)
        assert "compiler reports" not in view

    assert not pltpu.is_tpu_device()
    model = ttb.load(tmp_path, tensor_parallel=1, max_model_len=16)
    tiny.assert_matches(model, module, lengths=(3,), count=2)
    model.close()


def test_the_dense_routes_collectives_are_unknown(tmp_path):
    tiny.save(tmp_path, "bloom")
    found = plan(tmp_path, tokens=1, max_model_len=16)
    assert (found.steps[0].collectives_per_layer, found.steps[0].other_collectives) == (None, None)
    assert "collectives unknown" in str(found)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"pipeline_parallel": 2}), e2e("mixtral", {"expert_parallel": True})]
)
def test_a_compiler_finds_the_collectives_that_the_estimate_counts(family, options, tmp_path, monkeypatch):
    tiny.save(tmp_path, family, num_hidden_layers=4)
    (estimated,) = plan(tmp_path, tokens=2048, **options).steps
    use_the_cpus_compiler(monkeypatch)
    found = plan(tmp_path, tokens=2048, **options)
    (step,) = found.steps
    memory = step.compiled.memory_analysis()
    assert (found.evidence, found.fits) == ("compiler", True)
    assert "estimate" not in str(found).removeprefix(str(tmp_path))
    # The paged route's step also writes its logits in place.
    logits = 16 * tiny.VOCAB * 4 * (found.route == "paged")
    assert step.temporary_bytes == memory.temp_size_in_bytes
    assert found.cache_bytes + logits == memory.alias_size_in_bytes
    assert estimated.collectives_per_layer == step.collectives_per_layer != {}
    assert estimated.other_collectives == step.other_collectives != {}


def test_a_step_that_the_compiler_refuses_does_not_fit_and_other_errors_pass(tmp_path, monkeypatch):
    def compile_(lowered, options):
        raise jax.errors.JaxRuntimeError(message)

    tiny.save(tmp_path)
    use_the_cpus_compiler(monkeypatch)
    monkeypatch.setattr(Slice, "all_of", lambda generation: [Slice(generation, "2x2")])
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)
    message = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.\nLargest allocations:"
    found = plan(tmp_path)
    assert (found.fits, found.steps[0].compiled) == (False, None)
    assert found.advice == (f"The compiler refuses a step: {message.splitlines()[0]}", "No v5e slice fits.")
    message = "INTERNAL: Mosaic failed"
    with pytest.raises(jax.errors.JaxRuntimeError, match="Mosaic failed"):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "mebibytes", "longest"),
    [
        e2e("gemma3_text", tiny.ALTERNATING, 32, range(12288, 16384)),  # its sliding layer gives back pages
        ("gemma3_text", tiny.ALTERNATING, 25, range(4224, 6144)),  # too short for that to be worthwhile
        e2e("bloom", {}, 512, range(128, 65536)),  # its temporaries grow with the context
    ],
)
def test_the_advised_length_fits(family, changes, mebibytes, longest, tmp_path, monkeypatch):
    tiny.save(tmp_path, family, max_position_embeddings=2**17, **changes)
    monkeypatch.setattr(Slice, "memory", mebibytes * 2**20)
    monkeypatch.setattr(Slice, "all_of", lambda generation: [Slice(generation, "1x1")])
    monkeypatch.setattr("torch_tpu_bridge.tools.plan._narrower", lambda *_: [])
    found = plan(tmp_path, "v5e-1", max_model_len=2**17)
    length = int(re.search(r"max_model_len of at most ([\d,]+)", str(found))[1].replace(",", ""))
    assert not found.fits
    assert length in longest
    advised = plan(tmp_path, "v5e-1", max_model_len=length)
    assert advised.fits
    if advised.route == "paged":
        assert advised.cache_tokens < 1.2 * length
    else:  # its temporaries set the limit, and its cache is small beside them
        assert not plan(tmp_path, "v5e-1", max_model_len=int(1.5 * length)).fits
