import pytest
import tiny
from transformers import GenerationConfig

import torch_tpu_bridge as ttb


@pytest.fixture
def folder(tmp_path):
    tiny.save(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"tensor_parallel": 9}, "from 1 to the 8 cpu"),
        ({"tensor_parallel": 0}, "tensor_parallel is 0"),
        ({"max_model_len": 257}, "only 256 positions"),
        ({"max_model_len": 0}, "max_model_len is 0"),
        ({"max_model_len": 200, "cache_tokens": 64}, "holds 64 tokens"),
        ({"attention": "flash"}, "auto, pallas or xla"),
        ({"impl": "jax"}, "vllm, auto, transformers, flax_nnx"),
        ({"load_format": "gguf"}, "auto or dummy"),
        ({"quantization": "int8"}, "quantization='int8' is not supported"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"adapter": "lora"}, "adapter"),
    ],
)
def test_refuses_an_option_that_it_would_not_honour(folder, options, message):
    with pytest.raises(ttb.BridgeError, match=message):
        ttb.load(folder, **options)


def test_names_a_model_that_is_not_there(tmp_path):
    with pytest.raises(ttb.CheckpointError, match=r"no model folder at .*nothing"):
        ttb.load(tmp_path / "nothing")
    with pytest.raises(ttb.CheckpointError, match=r"holds no config\.json"):
        ttb.load(tmp_path)
    with pytest.raises(ttb.CheckpointError, match="not/a/name"):
        ttb.load("not/a/name")


def test_says_when_it_does_other_than_asked(folder, monkeypatch):
    GenerationConfig(no_repeat_ngram_size=3).save_pretrained(folder)
    monkeypatch.setenv("MODEL_IMPL_TYPE", "flax_nnx")
    with pytest.warns(UserWarning, match="Flax|not applied|cache holds") as caught:
        model = ttb.load(folder, cache_tokens=64)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(part in said for part in ["No Flax override", "not applied: no_repeat_ngram_size", "64 and not 256"])
    assert (model.impl, model.route, model.max_model_len) == ("vllm", "paged", 64)
