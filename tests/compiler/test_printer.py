"""The IR as a user sees it, after each pass."""

import pytest
import tiny

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compiler.passes import PASSES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.save(folder, num_hidden_layers=3)
    return ttb.load(folder, tensor_parallel=2, quantization="int8", max_model_len=32)


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("mark_head", "= head("),
        ("mark_token_axes", "input %ids: int32[tokens]"),
        ("shard", "all_reduce(dot_general("),
        ("assign_kv_cache", "cache_array=0"),
        ("quantize_weights", "stored as"),
        ("roll_loops", "repeat 3 times"),
    ],
)
def test_a_pass_shows_in_the_text_after_it_and_not_before(model, name, sign):
    names = ["trace", *(each.__name__ for each in PASSES)]
    assert sign not in model.ir(names[names.index(name) - 1])
    assert sign in model.ir(name)


def test_the_last_text_is_of_the_program_that_runs_and_has_each_layer_once(model):
    assert model.ir() == model.ir(PASSES[-1].__name__)
    assert (model.ir("trace").count("= attention("), model.ir().count("= attention(")) == (3, 1)


def test_an_unknown_pass_is_refused_with_the_list(model):
    with pytest.raises(ttb.InputError, match=r"no pass named 'fuse'.*shard"):
        model.ir("fuse")


def test_the_dense_route_shows_what_grows_with_the_context(tmp_path):
    tiny.save(tmp_path, "bloom")
    model = ttb.load(tmp_path, tensor_parallel=1, max_model_len=16)
    assert "context" not in model.ir("mark_head")
    assert "1*context+1" in model.ir()


def test_every_pass_says_what_it_does():
    assert all(each.__doc__ for each in PASSES)
