"""A batch that a pipeline cuts into microbatches gives what it would whole."""

import hybrids
import indexed
import jax
import numpy as np
import pytest
import tiny
import torch
from small_engine import load
from transformers import AutoModel

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compiler.ir import Value
from torch_tpu_bridge.compiler.microbatches import FlatBatch, join, split
from torch_tpu_bridge.kernels.attention.paged import RaggedMetadata
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.parallel.pipeline import Microbatches
from torch_tpu_bridge.runtime.batch import BatchLimits, Chunk
from torch_tpu_bridge.runtime.cache import make_cache
from torch_tpu_bridge.wrappers.options import CompileOptions
from torch_tpu_bridge.wrappers.pooling import PoolingModel
from torch_tpu_bridge.wrappers.transformers import build_module

DRAFTS = 3


def advance(states, batch):
    """A recurrence whose state is all the tokens so far. It writes `states` as a state table says."""
    starts = batch.sequences.query_starts.tolist()
    tokens = batch.token_inputs["ids"].tolist()
    for slot, (source, *destinations) in enumerate(batch.state_table.tolist()):
        own = tokens[starts[slot] : starts[slot + 1]]
        before = states[source] if own and source >= 0 else []
        destinations = [each for each in destinations if each >= 0 and own]
        assert len(destinations) <= len(own)
        for drafts_left, destination in enumerate(reversed(destinations)):
            states[destination] = before + own[: len(own) - drafts_left]
            assert len(states[destination]) == batch.sequences.kv_lens[slot] - drafts_left


@pytest.mark.parametrize("cut", [Microbatches(24, 1), Microbatches(12, 2), Microbatches(5, 5)], ids=str)
def test_each_state_slot_ends_as_it_would_with_the_batch_whole(cut):
    rng = np.random.default_rng(0)
    microbatch = jax.jit(FlatBatch.microbatch, static_argnums=1)
    for _ in range(20):
        lengths = rng.integers(7, size=4)
        computed = rng.integers(3, size=4)
        table = np.full((4, 2 + DRAFTS), -1)
        states = {}
        for slot in lengths.nonzero()[0]:
            written = 1 + rng.integers(min(DRAFTS + 1, lengths[slot]))
            table[slot, 1 : 1 + written] = 10 * slot + rng.permutation(5)[:written]
            if computed[slot]:
                table[slot, 0] = 10 * slot + rng.integers(5)  # it may be one that the step writes
                states[table[slot, 0]] = [-1] * computed[slot]
        sequences = RaggedMetadata(np.zeros((4, 1), int), computed + lengths, np.append(0, lengths.cumsum()))
        batch = FlatBatch({"ids": np.arange(24)}, sequences, table)
        want = dict(states)
        advance(want, batch)
        for index in range(cut.number):
            advance(states, jax.device_get(microbatch(batch, cut, index)))
        assert states == want


def test_a_value_with_several_entries_for_each_token_is_cut_between_tokens():
    value = Value((2, 61 * 3), np.int32, token_axis=1, token_run=3)
    array = np.arange(2 * 7 * 3).reshape(2, -1)
    parts = split(array, value, 7, Microbatches(2, 4))
    np.testing.assert_array_equal(parts[1, :, :9], array[:, 12:])
    np.testing.assert_array_equal(join(parts, value, array.shape), array)


def test_attention_in_both_directions_takes_the_batch_whole():
    config = tiny.make_module("bert", is_decoder=True, num_hidden_layers=4).config
    config.is_decoder = False
    eager = tiny.sharpened(AutoModel.from_config(config))
    module = build_module(config, torch.float32, auto=AutoModel)
    model = PoolingModel(module, CompileOptions(XlaCompiler(make_mesh(1, stages=2))))
    (prompt,) = tiny.prompts(30)
    batch = BatchLimits(32, 1, 32, 32).pack([Chunk(prompt, 0, [0])])
    state = model.load_weights(eager.state_dict().items()), make_cache(model, 1, 32)
    hidden, _ = jax.jit(model.forward)(*state, batch.token_ids, batch.positions, batch.sequences)
    np.testing.assert_allclose(hidden.last[:30], eager(torch.tensor([prompt]))[0][0].detach(), atol=5e-4)


LATENT = {"kv_lora_rank": 24, "q_lora_rank": 20, "qk_rope_head_dim": 8, "head_dim": 8, "num_key_value_heads": 4}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 18}


def test_each_kind_of_layer_is_a_loop_that_sends_only_the_hidden_states(tmp_path):
    module = tiny.save(tmp_path, "deepseek_v3", **LATENT, num_hidden_layers=7, first_k_dense_replace=2)
    model = load(tmp_path, 1, pipeline_parallel=3)
    assert model._engine.step.model.graph().microbatches(16).number > 1
    tiny.assert_matches(model, module, lengths=(3, 30), count=3)
    loops = load(tmp_path, 1, pipeline_parallel=3, dtype="bfloat16")._engine.step.model.ir().loops
    sent = [(len(loop.rounds), [str(value.dtype) for value in loop.carried]) for loop in loops]
    assert sent == [(5, ["bfloat16"]), (2, ["bfloat16"])]


@pytest.mark.e2e
@pytest.mark.long
@pytest.mark.parametrize(
    ("save", "family", "changes", "options"),
    [
        *((hybrids.save, family, {"rounds": 4}, {}) for family in hybrids.KINDS),
        (indexed.save, "deepseek_v32", {"num_hidden_layers": 5}, {}),
        (indexed.save, "dots3_note_text", {}, {}),
        (tiny.save, "gemma2", {"num_hidden_layers": 6}, {}),
        (tiny.save, "mistral", {"num_hidden_layers": 3}, {}),
        (tiny.save, "gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 8}, {"expert_parallel": True}),
        (tiny.save, "opt", {"num_hidden_layers": 4}, {}),
    ],
)
def test_chunks_and_decodes_that_are_cut_match_eager(save, family, changes, options, tmp_path):
    module = save(tmp_path, family, **changes)
    model = load(tmp_path, 2, pipeline_parallel=2, max_num_batched_tokens=32, **options)
    assert model._engine.step.model.graph().microbatches(32).number > 3
    tiny.assert_matches(model, module, lengths=(1, 14, 100, 37), count=3)


@pytest.mark.e2e
@pytest.mark.long
def test_the_pallas_kernels_take_microbatches_with_more_slots_than_tokens(tmp_path):
    """On one device, since Pallas's interpreter needs all devices to run a kernel together."""
    module = hybrids.save(tmp_path, "qwen3_next", rounds=1)
    loaded = load(tmp_path, 1, attention="pallas", max_num_seqs=8)
    model = loaded._engine.step.model
    prompts = tiny.prompts(1, 8, 1, 5)
    packed = loaded._engine.step.limits.pack([Chunk(x, 0, [at], state_slot=at) for at, x in enumerate(prompts)])
    whole = FlatBatch({"ids": packed.token_ids, "positions": packed.positions}, packed.sequences, packed.state_table)

    @jax.jit
    def step(params, cache, index):
        inputs, sequences, table = whole.microbatch(Microbatches(4, 4), index)
        hidden, cache = model.forward(params, cache, inputs["ids"], inputs["positions"], sequences, state_table=table)
        return jax.nn.log_softmax(model.compute_logits(params, hidden)), cache

    cache = make_cache(model, 4, 32)
    got = []
    for index in range(4):
        logprobs, cache = jax.block_until_ready(step(loaded._engine.params, cache, index))
        got.extend(np.asarray(logprobs))
    np.testing.assert_allclose(got[:15], np.concatenate([tiny.eager_logprobs(module, x) for x in prompts]), atol=5e-4)
