"""Unmodified Transformers models, sharded, against eager PyTorch and through the TPU compiler."""

import jax
import numpy as np
import pytest
import tiny
import torch

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import BatchLimits, Chunk
from torch_tpu_bridge.runtime.cache import make_cache
from torch_tpu_bridge.runtime.step import PagedStep
from torch_tpu_bridge.wrappers.options import CompileOptions
from torch_tpu_bridge.wrappers.transformers import TransformersForCausalLM, build_module


def wrap(module, devices, loop=False):
    target = CompileOptions(XlaCompiler(make_mesh(devices)), layer_loop=loop)
    return TransformersForCausalLM(build_module(module.config, torch.float32), target)


def check(folder, family, changes, **options):
    module = tiny.save(folder, family, **changes)
    tiny.assert_matches(ttb.load(folder, max_num_batched_tokens=16, **options), module)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_eager_on_four_devices(family, tmp_path):
    check(tmp_path, family, tiny.FAMILIES[family], tensor_parallel=4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "devices"),
    [(9, 3, 4), (14, 2, 4), (28, 4, 8), (10, 5, 4), (1, 1, 3), (4, 2, 1)],
)
def test_matches_eager_with_any_head_count(heads, kv_heads, devices, tmp_path):
    changes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 8 * heads}
    check(tmp_path, "qwen2", changes, tensor_parallel=devices)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("olmo2", {"num_attention_heads": 6}), ("opt", {"word_embed_proj_dim": 20}), ("gpt_bigcode", {})],
    ids=["norm across heads", "projected embeddings", "fused multi-query"],
)
def test_matches_eager_where_the_usual_split_does_not_apply(family, changes, tmp_path):
    check(tmp_path, family, changes, tensor_parallel=4)


def test_layers_that_share_keys_share_their_pages():
    changes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": tiny.ALTERNATING["layer_types"] * 2}
    module = tiny.make_module("gemma4_text", vocab_size_per_layer_input=tiny.VOCAB, **changes)
    assert sum(pool.shape[0] for pool in wrap(module, 1).cache_shapes(1, 16)) == 2


@pytest.mark.e2e
def test_matches_eager_through_the_pallas_kernel(tmp_path):
    module = tiny.save(tmp_path, "gemma2", **tiny.FAMILIES["gemma2"])
    model = ttb.load(tmp_path, tensor_parallel=4, attention="pallas", max_num_batched_tokens=16)
    tiny.assert_matches(model, module, lengths=(2, 19), count=2)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_layer_takes_two_sums_and_no_other_exchange(family):
    model = wrap(tiny.make_module(family, **tiny.FAMILIES[family]), 4)
    tiny.assert_two_sums_a_layer(PagedStep(model, BatchLimits(256, 4, 16, 16)), family)


@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma", "phi3", "gpt2"])
def test_each_device_holds_only_its_share(family, dummy):
    module = tiny.make_module(family, num_attention_heads=8, **({} if family == "gpt2" else {"num_key_value_heads": 4}))
    model = wrap(module, 4)
    params = model.random_weights() if dummy else model.load_weights(module.state_dict().items())
    matrices = {name: tensor for name, tensor in module.named_parameters() if tensor.ndim == 2}
    assert {name for name, array in params.items() if array.ndim == 2} == matrices.keys()  # a tied head is not there
    for name, tensor in matrices.items():
        sizes = {shard.device: shard.data.size for shard in params[name].addressable_shards}
        assert list(sizes.values()) == pytest.approx([tensor.numel() / 4] * 4, rel=0.03)
    (cache,) = make_cache(model, 3, 16)
    assert {shard.data.shape[2] for shard in cache.addressable_shards} == {2 if family == "gpt2" else 1}


def test_the_step_takes_its_weights_as_arguments_and_consumes_its_cache():
    module, (prompt,) = tiny.make_module(), tiny.prompts(9)
    model, limits = wrap(module, 2, loop=True), BatchLimits(256, 4, 16, 16)
    step, batch = (
        PagedStep(model, limits),
        limits.pack([Chunk(prompt[:3], 0, [2]), Chunk(prompt, 0, [1], state_slot=1)]),
    )
    for scale in 1, 2:
        module.model.layers[0].mlp.up_proj.weight.data *= scale
        cache = make_cache(model, 3, 16)
        output, _ = step.run(model.load_weights(module.state_dict().items()), cache, batch)
        assert cache[0].is_deleted()
        assert output.logits.shape == (16, tiny.VOCAB)
        want = tiny.eager_logprobs(module, prompt)[[2, 8]]
        np.testing.assert_allclose(jax.nn.log_softmax(output.logits[:2]), want, atol=1e-4)
    assert len(step.program.executables) == 1


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bloom", {}, "attention mask"),
        ("mistral", {"sliding_window": 0}, "window of 0"),
        ("minimax", {"layer_types": ["linear_attention"] * 2}, "mixes tokens"),
        ("rwkv", {"attention_hidden_size": 48}, "tokens one at a time"),
        ("llama", {"is_causal": False}, "not causal"),
    ],
)
def test_does_not_page_a_model_that_it_would_get_wrong(family, changes, cause):
    with pytest.raises(ttb.UnsupportedError, match=f"ForCausalLM cannot be paged.*{cause}"):
        wrap(tiny.make_module(family, **changes), 1)
