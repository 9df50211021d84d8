"""Sparse attention on the paged route, through `load`, far past `index_topk`."""

import re

import indexed
import mosaic
import numpy as np
import pytest
import tiny
from small_engine import load
from transformers import AutoConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compiler.primitives.record import token_mixers
from torch_tpu_bridge.tools.costs import Roofline


def paged(model):
    return model._engine.step.model


def scores(module, prompt):
    return tiny.eager_logprobs(module, prompt)[range(len(prompt) - 1), prompt[1:]].numpy()


def without_choice(folder):
    """The same model with dense attention."""
    module = tiny.eager(folder)
    for part in module.modules():
        if hasattr(part, "index_topk"):
            part.index_topk = 10**6
    return module


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("glm_moe_dsa", 3),
        pytest.param("hy_v4", 2, marks=pytest.mark.e2e),
        *(tiny.long(family, devices) for family in indexed.KINDS for devices in (1, 8)),
    ],
)
def test_chunks_and_decodes_attend_to_what_eager_pytorch_chooses(family, devices, tmp_path):
    module = indexed.save(tmp_path, family)
    model = load(tmp_path, devices)
    assert paged(model).model_spec.rounds
    batch = tiny.prompts(100, 1, 10, 33)
    completions = model.generate(batch, max_new_tokens=5, temperature=0)
    tiny.assert_greedy(module, batch, completions, 5)
    with pytest.raises(AssertionError):
        tiny.assert_greedy(without_choice(tmp_path), batch[:1], completions[:1], 5)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "devices", "options"),
    [
        ("glm_moe_dsa", 2, {"pipeline_parallel": 2, "expert_parallel": True}),
        tiny.long("hy_v4", 1, {"pipeline_parallel": 2}),
        tiny.long("hy_v4", 1, {"attention": "pallas"}),
    ],
)
def test_with_the_other_kinds_of_parallelism_and_the_pallas_kernels(family, devices, options, tmp_path):
    module = indexed.save(tmp_path, family)
    tiny.assert_matches(load(tmp_path, devices, **options), module, lengths=(40, 3), count=3)


@pytest.mark.e2e
def test_sliding_layers_give_back_their_pages_and_indexed_ones_keep_theirs(tmp_path):
    layers = {"num_hidden_layers": 8, "layer_types": ["indexed_attention", *["sliding_attention"] * 3] * 2}
    module = indexed.save(tmp_path, "dots3_note_text", **layers, per_layer_config={}, max_position_embeddings=4096)
    model = load(tmp_path, 1, max_model_len=4096)
    assert len(paged(model).cache_groups) > 1
    tiny.assert_matches(model, module, lengths=(150, 9), count=5)


@pytest.mark.parametrize("dtype", [pytest.param("int8", marks=pytest.mark.e2e), tiny.long("fp8")])
def test_an_8_bit_cache_leaves_the_indexers_keys_as_they_are(dtype, tmp_path):
    """With one layer, the indexer's operands owe nothing to the rounded rows, so its choice is eager PyTorch's."""
    module, (prompt,) = indexed.save(tmp_path, "deepseek_v32", num_hidden_layers=1), tiny.prompts(100)
    model = load(tmp_path, 2, kv_cache_dtype=dtype)
    assert [array.dtype.itemsize for array in paged(model).model_spec.cache_arrays] == [4, 1]
    error = np.abs(model.score([prompt])[0] - scores(module, prompt)).mean()
    assert 1e-4 < error < np.abs(scores(without_choice(tmp_path), prompt) - scores(module, prompt)).mean() / 10


@pytest.mark.parametrize("layer_loop", [True, tiny.long(False)])
def test_a_step_does_not_copy_the_cache(layer_loop, tmp_path):
    indexed.save(tmp_path, "deepseek_v32", num_hidden_layers=2, first_k_dense_replace=2)
    model = load(tmp_path, 1, load_format="dummy", layer_loop=layer_loop)
    memory = model._engine.step.lower(16, 4096).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 20


def test_within_index_topk_there_is_no_indexer(tmp_path):
    """The second load must not take the first one's trace from the compile cache."""
    indexed.save(tmp_path, "deepseek_v32", num_hidden_layers=1, index_topk=64)
    for length, names in (64, ["attention"]), (65, ["indexer", "sparse_attention"]):
        model = paged(load(tmp_path, 1, max_model_len=length, load_format="dummy"))
        assert len(model.model_spec.cache_layers) == len(names)
        assert [node.name for node, _ in token_mixers(model.ir())] == names


def test_past_index_topk_only_the_indexers_reads_grow_and_the_devices_share_them(tmp_path):
    indexed.save(tmp_path, "glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"], kv_lora_rank=192)
    roofline = Roofline.of(paged(load(tmp_path, 2, load_format="dummy")))

    def read(sequences, context):
        return roofline.bytes_moved(4, sequences, context) - roofline.bytes_moved(4, 0, context)

    rows = 2 * 256 * 4
    keys = 128 * 4
    assert read(1, 10) == pytest.approx(10 * rows)
    assert read(1, 100) == pytest.approx(indexed.TOP_K * rows + 100 * keys)
    assert read(4, 100) == pytest.approx(4 * indexed.TOP_K * rows + 2 * 100 * keys)


@pytest.mark.e2e
def test_full_size_layers_lower_for_a_tpu_in_a_loop_that_writes_the_cache_in_place(tmp_path):
    sizes = {"num_hidden_layers": 4, "first_k_dense_replace": 4}
    AutoConfig.for_model("deepseek_v32", architectures=["DeepseekV32ForCausalLM"], **sizes).save_pretrained(tmp_path)
    with mosaic.recorded_kernels() as kernels:
        plan = ttb.plan(tmp_path, tpu="v6e-4", max_model_len=2**17)
    assert plan.route == "paged"
    for kernel in kernels:
        mosaic.check_memory(kernel)
    for step in plan.steps:
        text = step.lowered.as_text()
        names = re.findall(r'kernel_name = "(\w+)"', text)
        assert names.count("paged_decode") == 1
        assert names.count("paged_cache_write") == 3
        assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == 3  # the logits too
