"""What the dense route promises beyond matching eager PyTorch, which the zoo's test covers."""

import re

import hybrids
import jax
import pytest
import tiny
import torch

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime import dense_step
from torch_tpu_bridge.runtime.batch import BatchLimits, Chunk
from torch_tpu_bridge.runtime.memory import bytes_on_each_device
from torch_tpu_bridge.runtime.routes import make_step, wrap
from torch_tpu_bridge.wrappers.options import CompileOptions
from torch_tpu_bridge.wrappers.transformers import build_module

HYBRID = {"layer_types": ["conv", "full_attention"], "max_position_embeddings": 512}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    module = tiny.save(folder := tmp_path_factory.mktemp("hybrid"), "lfm2", **HYBRID)
    with pytest.MonkeyPatch.context() as patch:
        hybrids.replace_convolution(patch)
        model = ttb.load(folder, tensor_parallel=2, max_num_seqs=3, max_num_batched_tokens=50)
        assert model.route == "dense"
        yield model, module


def test_slots_are_reused_and_a_sequence_outgrows_its_first_capacity(pair):
    tiny.assert_matches(*pair, lengths=(254, 1, 30, 2, 19, 70, 5), count=6)


def test_scores_every_token_and_then_compiles_nothing_for_other_lengths(pair, caplog):
    model, module = pair
    (prompt,) = tiny.prompts(60)
    want = tiny.eager_logprobs(module, prompt)[range(59), prompt[1:]]
    assert model.score([prompt])[0] == pytest.approx(want.tolist(), abs=5e-4)
    tiny.assert_matches(model, module, lengths=(20, 3))
    with jax.log_compiles():
        tiny.assert_matches(model, module, lengths=(38, 7), count=30)
    assert "Compiling" not in caplog.text


def test_each_device_holds_its_share_of_the_matrices_and_the_cache(pair):
    engine = pair[0]._engine
    tiny.assert_matches(*pair, lengths=[2], count=1)
    arrays = [array for array in (*engine.params.values(), *engine._cache) if array.ndim > 1]
    assert all(2 * array.addressable_shards[0].data.size == array.size for array in arrays)


def step_of(dtype, devices, limits, monkeypatch):
    """With no weights. Its cache has arrays that grow, and one of recurrent state."""
    hybrids.replace_convolution(monkeypatch)
    config = tiny.make_module("lfm2", **HYBRID).config
    options = CompileOptions(XlaCompiler(make_mesh(devices)))
    model = wrap(lambda paged: build_module(config, dtype, paged=paged), options, limits)
    assert {spec.axis is None for spec in model.state_specs} == {True, False}
    return make_step(model, limits)


@pytest.mark.parametrize(
    ("dtype", "devices", "tokens"),
    [
        (torch.float32, 1, 1),
        (torch.bfloat16, 2, 1),
        pytest.param(torch.float32, 2, 16, marks=pytest.mark.e2e),
        pytest.param(torch.bfloat16, 1, 16, marks=pytest.mark.e2e),
    ],
    ids=str,
)
def test_a_step_copies_no_array_of_the_cache(dtype, devices, tokens, monkeypatch):
    step = step_of(dtype, devices, BatchLimits(64, 2**20, 16, 32), monkeypatch)
    cache = step.model.cache_shapes(2**14, 32)
    batch = step.limits.pack([Chunk([5] * tokens, 9, [0])])
    ((step_key, capacity, pieces),) = step._schedule(batch)
    function, args = step._call(2**14, step_key, capacity, len(pieces.rows))
    memory = function.lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= bytes_on_each_device(cache)
    assert memory.temp_size_in_bytes < min(map(bytes_on_each_device, cache)) / 8


def test_decodes_are_gathered_within_a_bound_in_bytes(monkeypatch):
    step = step_of(torch.float32, 1, BatchLimits(64, 64, 64, 32), monkeypatch)
    one_sequence = bytes_on_each_device(step.model.cache_shapes(2 * 64, 32)) // 64
    monkeypatch.setattr(dense_step, "_GATHERED_BYTES", 7 * one_sequence - 1)
    batch = step.limits.pack([Chunk([5], 40, [2 * slot, 2 * slot + 1], 40, slot) for slot in range(20)])
    assert [len(pieces.rows) for *_, pieces in step._schedule(batch)] == [6, 6, 6, 4]


def test_an_encoder_that_is_not_a_decoder_is_refused(tmp_path):
    tiny.save(tmp_path, "bert")
    with pytest.raises(ttb.UnsupportedError, match=r"not causal.*is_decoder"):
        ttb.load(tmp_path, tensor_parallel=1)


@pytest.mark.tpu_compiler
def test_compiles_for_a_tpu_with_the_cache_updated_in_place():
    sizes = {"hidden_size": 1024, "n_head": 8, "vocab_size": 2048}
    config, limits = tiny.make_module("bloom", **sizes).config, BatchLimits(1024, 4, 64, 128)
    target = CompileOptions(XlaCompiler(make_mesh(devices=tiny.tpu_devices("v6e:2x2"))))
    model = wrap(lambda paged: build_module(config, torch.bfloat16, paged=paged), target, limits)
    compiled = make_step(model, limits).lower(1, pages=512).compile()
    memory, cache_bytes = compiled.memory_analysis(), 2 * 2 * 512 * 128 * 1024 * 2 // 4
    assert memory.alias_size_in_bytes >= cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 8
    assert len(re.findall(r" all-reduce(?:-start)?\(", compiled.as_text())) >= 2 * 2
