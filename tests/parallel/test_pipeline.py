"""Pipeline stages overlap: what each stage executes in each tick, and what a TPU's program sends between them."""

import re
from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
import tiny
from jax import lax
from small_engine import load

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compiler.primitives.paged_attention import KERNELS
from torch_tpu_bridge.parallel.mesh import AXIS, STAGE, make_mesh
from torch_tpu_bridge.parallel.pipeline import choose_microbatches
from torch_tpu_bridge.runtime.batch import Chunk
from torch_tpu_bridge.runtime.cache import make_cache
from torch_tpu_bridge.tools.slices import Slice

STAGES = 4
LAYERS = 8
FULL = 64


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.save(folder, num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def watched(saved):
    """Runs chunks in the largest bucket. It gives their log-probabilities, and the layers run by stage and tick."""
    loaded = load(saved[0], 2, pipeline_parallel=STAGES, max_num_batched_tokens=FULL, max_num_seqs=4)
    engine = loaded._engine
    model = engine.step.model
    limits = engine.step.limits
    events = [[] for _ in range(STAGES)]

    def note(event, stage, device, _):
        if device == 0:
            events[stage].append(event)

    def noting(event, function):
        def noted(operand, *args, **kwargs):
            jax.debug.callback(partial(note, event), lax.axis_index(STAGE), lax.axis_index(AXIS), operand)
            return function(operand, *args, **kwargs)

        return noted

    @jax.jit
    def step(params, cache, batch):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(KERNELS, "xla", noting("a", KERNELS["xla"]))
            patch.setattr(lax, "ppermute", noting("|", lax.ppermute))
            hidden, _ = model.forward(params, cache, batch.token_ids, batch.positions, batch.sequences)
        return jax.nn.log_softmax(model.compute_logits(params, hidden))

    def run(chunks):
        for each in events:
            each.clear()
        logprobs = np.asarray(step(engine.params, make_cache(model, 8, limits.page_size), limits.pack(chunks, FULL)))
        jax.effects_barrier()
        return logprobs, np.array([[len(tick) for tick in "".join(each).split("|")[:-1]] for each in events])

    yield run
    del loaded  # its weights go with it


def test_a_full_batch_keeps_each_stage_busy_for_three_quarters_of_the_step(saved, watched):
    prompts = tiny.prompts(1, 41, 2, 20)
    got, layers = watched([Chunk(prompt, 0, [2 * at, 2 * at + 1]) for at, prompt in enumerate(prompts)])
    duration = layers.max(0).sum()  # the stages wait for each other at the end of each tick
    assert (layers.sum(1) / duration >= 3 / 4).all(), layers
    want = np.concatenate([tiny.eager_logprobs(saved[1], prompt) for prompt in prompts])
    np.testing.assert_allclose(got, want, atol=5e-4)


def test_microbatches_of_padding_take_no_tick(watched):
    _, layers = watched([Chunk([5], 0, [0])])
    np.testing.assert_array_equal(layers, LAYERS // STAGES * np.eye(STAGES))


def test_a_sequence_reads_the_pages_that_an_earlier_one_writes_in_the_same_step(saved, watched):
    first, tail = tiny.prompts(35, 9)
    got, _ = watched([Chunk(first, 0, [0, 1]), Chunk(tail, 32, [0, 2])])
    np.testing.assert_allclose(got[35:44], tiny.eager_logprobs(saved[1], first[:32] + tail)[32:], atol=5e-4)


def test_a_tpus_program_sends_each_microbatch_to_the_next_stage_alone(saved):
    options = {"tpu": "v6e-4", "impl": "transformers", "max_model_len": 128, "max_num_seqs": 2}
    (step,) = ttb.plan(saved[0], tokens=2048, pipeline_parallel=STAGES, **options).steps
    text = step.lowered.as_text()
    assert "@tpu_custom_call" in text
    ((pairs, size),) = re.findall(r"collective_permute.*pairs = dense<(.*?)>.*-> tensor<1x(\d+)x48xf32>", text)
    assert pairs == "[[0, 1], [1, 2], [2, 3]]"
    # Only the last stage's results go to all the stages, once. They have a row for each microbatch.
    across_stages = r'all_reduce"[^\n]*name = "stage".*?\}\) : \(tensor<(\d+)x1x(\d+)x48xf32>'
    ((number, same_size),) = re.findall(across_stages, text, re.S)
    assert size == same_size
    assert 0 <= int(number) * int(size) - 2048 < int(size)
    ticks = int(number) + STAGES - 1
    assert int(number) / ticks >= 3 / 4
    assert step.other_collectives == Counter({"collective-permute": ticks, "all-reduce": 1})


@pytest.mark.parametrize("tpu", ["v4-16", "v5e-8", "v5p-16", "v6e-8", "tpu7x-8"])
@pytest.mark.parametrize("stages", [2, 4, 8])
def test_a_bucket_is_cut_only_where_reading_the_weights_again_pays(tpu, stages):
    mesh = make_mesh(1, Slice.named(tpu).lowering_devices, stages)
    assert choose_microbatches(2048, mesh, 1).number > 3 * (stages - 1)
    assert choose_microbatches(64, mesh, 1).number == 1
    assert choose_microbatches(2048, mesh, 8 / 256).number == 1  # each microbatch would read nearly every expert
    assert choose_microbatches(2**17, mesh, 8 / 256).number > 3 * (stages - 1)
