import packers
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
    [("interface", "paged"), ("inline", "dense"), ("best keys", "dense"), ("no chunks", "dense")],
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


# Ways in which code that was written for Transformers 4 fails: at its import, in its constructor, and with a cache.
OUTDATED = {
    "import": "from transformers.utils.import_utils import is_gone_in_version_5",
    "constructor": "def built(self): self.config.gone_in_version_5",
    "forward": "def called(cache): raise AttributeError('gone_in_version_5')",
    "cache": "def called(cache): return cache is None or cache.gone_in_version_5()",
}
OWN_MODEL = """
import transformers
def built(self): pass
def called(cache): pass
{fault}
class {name}(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        built(self)
    def forward(self, input_ids, attention_mask=None, past_key_values=None, **others):
        called(past_key_values)
        out = super().forward(input_ids, attention_mask, past_key_values=past_key_values, **others)
        out.logits = out.logits + 0 * out.logits.cumsum(1)
        return out
"""


def save_outdated(folder, fault, name="LlamaForCausalLM"):
    module = tiny.save(folder, num_hidden_layers=1)
    (folder / "old.py").write_text(OWN_MODEL.format(fault=OUTDATED[fault], name=name))
    packers.edit(folder, auto_map={"AutoModelForCausalLM": f"old.{name}"}, transformers_version="4.46.3")
    return module


@pytest.mark.parametrize("fault", OUTDATED)
def test_outdated_code_gives_way_to_transformers_class(fault, tmp_path):
    module = save_outdated(tmp_path, fault)
    with pytest.warns(UserWarning, match=r"gone_in_version_5.*written for Transformers 4\.46.*class is used instead"):
        model = load(tmp_path)
    assert model.route == "paged"
    tiny.assert_matches(model, module, lengths=[9], count=1)


@pytest.mark.parametrize("fault", ["import", "forward"])
def test_outdated_code_with_no_stand_in_is_named_as_the_cause(fault, tmp_path):
    save_outdated(tmp_path, fault, name="UnheardOfForCausalLM")
    with pytest.raises(ttb.UnsupportedError, match=r"own code.*gone_in_version_5.*written for Transformers 4\.46"):
        load(tmp_path)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_type_of_its_own_runs_as_the_classes_that_it_names(trusted, tmp_path):
    """Kimi K2 is DeepSeek-V3 under another type. Its config's code may be outdated too."""
    module = tiny.save(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=3)
    (tmp_path / "old.py").write_text(OUTDATED["import"])
    classes = {"AutoConfig": "old.MixtralConfig", "AutoModelForCausalLM": "old.MixtralForCausalLM"}
    packers.edit(tmp_path, model_type="renamed", auto_map=classes)
    with pytest.warns(UserWarning, match="class is used instead" if trusted else "in whose place"):
        model = ttb.load(tmp_path, trust_remote_code=trusted, tensor_parallel=1)
    tiny.assert_matches(model, module, lengths=[9], count=1)
