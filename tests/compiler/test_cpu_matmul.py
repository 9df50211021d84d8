"""A CPU's matmuls by large plain weights, which the other tests' models are too small to have."""

import re

import pytest
import tiny

import torch_tpu_bridge as ttb

WIDTH, INNER, LAYERS = 128, 1024, 3
OPTIONS = {"max_num_batched_tokens": 16, "max_model_len": 64, "compile_cache": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, tiny.save(folder, hidden_size=WIDTH, intermediate_size=INNER, num_hidden_layers=LAYERS)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.e2e)])
def test_a_loop_multiplies_large_weights_where_they_lie_and_as_the_first_operand(devices, saved):
    folder, module = saved
    model = ttb.load(folder, tensor_parallel=devices, **OPTIONS)
    tiny.assert_matches(model, module, lengths=[5, 9], count=1)

    step = model._engine.step
    assert step.model.model_spec.rounds == [LAYERS]
    ((_, program),) = step.program.executables.items()
    shard = INNER // devices
    assert program.memory_analysis().temp_size_in_bytes < WIDTH * shard * 4
    assert len(re.findall(rf"f32\[{shard},16\]\S* dot\(", program.as_text())) == 2 * LAYERS


def test_one_or_two_bfloat16_tokens_go_through_large_weights_row_by_row(tmp_path):
    module = tiny.save(tmp_path, hidden_size=WIDTH, intermediate_size=INNER, vocab_size=INNER).bfloat16().float()
    model = ttb.load(tmp_path, dtype="bfloat16", tensor_parallel=1, **OPTIONS | {"max_num_batched_tokens": 2})
    for batch in tiny.prompts(1), tiny.prompts(3, 2):
        for prompt, made in zip(batch, model.generate(batch, max_new_tokens=3, temperature=0), strict=True):
            expected = tiny.eager_logprobs(module, prompt + made.token_ids)[len(prompt) - 1 : -1]
            assert made.logprobs == pytest.approx(expected.max(1).values.tolist(), abs=0.15)

    (program,) = model._engine.step.program.executables.values()
    assert not re.search(rf"\[2,{INNER}\]\S* dot\(", program.as_text())


@pytest.mark.e2e
def test_pipeline_stages_keep_their_stacks(saved):
    folder, module = saved
    model = ttb.load(folder, tensor_parallel=1, pipeline_parallel=2, **OPTIONS)
    tiny.assert_matches(model, module, lengths=[5, 9], count=1)
