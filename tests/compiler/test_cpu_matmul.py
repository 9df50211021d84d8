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


@pytest.mark.e2e
def test_pipeline_stages_keep_their_stacks(saved):
    folder, module = saved
    model = ttb.load(folder, tensor_parallel=1, pipeline_parallel=2, **OPTIONS)
    tiny.assert_matches(model, module, lengths=[5, 9], count=1)
