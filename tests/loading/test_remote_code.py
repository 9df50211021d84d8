import pytest
import tiny

import torch_tpu_bridge as ttb


def load(folder):
    return ttb.load(folder, trust_remote_code=True, tensor_parallel=2, max_num_batched_tokens=32)


def test_nothing_runs_unasked_and_the_error_says_how_to_allow_it(tmp_path, monkeypatch):
    tiny.save_remote(tmp_path, "interface")
    monkeypatch.setenv("RAN_MARKER", str(tmp_path / "ran"))
    for attempt in ttb.load, ttb.is_backend_compatible:
        with pytest.raises(ttb.InputError, match="trust_remote_code=True, or --trust-remote-code"):
            attempt(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert ttb.is_backend_compatible(tmp_path, trust_remote_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("error:.*reruns")
@pytest.mark.parametrize(
    ("style", "route"),
    [("interface", "paged"), ("inline", "dense"), tiny.slow("best keys", "dense"), ("no chunks", "dense")],
)
def test_matches_eager(style, route, tmp_path):
    module, model = tiny.save_remote(tmp_path, style), load(tmp_path)
    assert model.route == route
    tiny.assert_matches(model, module)


def test_a_model_with_no_cache_is_rerun_with_a_warning(tmp_path):
    module = tiny.save_remote(tmp_path, "no cache")
    with pytest.warns(UserWarning, match="reruns the whole sequence.*does not read the cache"):
        tiny.assert_matches(load(tmp_path), module)


@pytest.mark.parametrize(
    ("style", "cause"),
    [
        ("both ways", "not causal"),
        ("ahead, later on", "not causal"),
        ("forgetful", "other logits with its cache than without"),
        ("hashing", "may not fit in the 32 bits"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(style, cause, tmp_path):
    tiny.save_remote(tmp_path, style)
    with pytest.raises(ttb.UnsupportedError, match=cause):
        load(tmp_path)


def test_compatibility_names_the_operator_the_module_and_the_line(tmp_path):
    tiny.save_remote(tmp_path, "unknown operator")
    answer = ttb.is_backend_compatible(tmp_path, trust_remote_code=True)
    assert (bool(answer), answer.route, answer.missing_operators) == (False, None, ("home_made.mystery.default",))
    line = (tmp_path / "own.py").read_text().splitlines().index("            x = x + mystery(x)") + 1
    assert "in HomeMadeForCausalLM, " in answer.reasons[0]
    assert f"own.py:{line})" in answer.reasons[0]
