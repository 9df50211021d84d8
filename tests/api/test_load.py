import json

import numpy as np
import pytest
import tiny
from transformers import AutoConfig, GenerationConfig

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
        ({"cache_tokens": 10**13}, "10,000,000,000,000 tokens needs"),
        ({"trust_remote_code": "false"}, "True or False"),
        ({"attention": "flash"}, "auto, pallas or xla"),
        ({"impl": "jax"}, "vllm, auto, transformers, flax_nnx"),
        ({"load_format": "gguf"}, "auto or dummy"),
        ({"quantization": "nf4"}, "'nf4', but it must be int8, w8a8, fp8, int4"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype is 'int4'"),
        ({"adapter": "./lora"}, "no adapter folder"),
    ],
)
def test_refuses_an_option_that_it_would_not_honour(folder, options, message):
    with pytest.raises(ttb.BridgeError, match=message):
        ttb.load(folder, **options)


def test_says_when_it_does_other_than_asked(folder):
    GenerationConfig(no_repeat_ngram_size=3).save_pretrained(folder)
    with pytest.warns(UserWarning, match="not applied|cache holds") as caught:
        model = ttb.load(folder, cache_tokens=64)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(part in said for part in ["not applied: no_repeat_ngram_size", "64 and not 256"])
    assert (model.impl, model.route, model.max_model_len) == ("vllm", "paged", 64)


def test_says_by_how_much_a_model_is_too_large_before_reading_it(tmp_path):
    AutoConfig.for_model("llama", hidden_size=2**15, intermediate_size=2**16, num_hidden_layers=100).save_pretrained(
        tmp_path
    )
    with pytest.raises(ttb.InputError, match=r"on each of 8 device.*GiB too much"):
        ttb.load(tmp_path, load_format="dummy")


def test_scaled_rope_reaches_past_the_stated_length(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    module = tiny.save(tmp_path, "qwen2", max_position_embeddings=32, rope_parameters=rope)
    sizes = {"max_model_len": 128, "tensor_parallel": 1, "max_num_batched_tokens": 16}
    tiny.assert_matches(ttb.load(tmp_path, **{name: np.int64(size) for name, size in sizes.items()}), module, [120])
    with pytest.raises(ttb.InputError, match="only 128 positions"):
        ttb.load(tmp_path, max_model_len=129)


def test_reads_an_older_checkpoint(folder):
    older = {"do_sample": True, "temperature": 0.7, "transformers_weights": "w.safetensors"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | older))
    (folder / "generation_config.json").unlink()
    (folder / "model.safetensors").rename(folder / "w.safetensors")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.warns(UserWarning, match="no vocabulary"):
        model = ttb.load(folder)
    config = model.generation_config
    assert (config.do_sample, config.temperature, config.eos_token_id, model.tokenizer) == (True, 0.7, 2, None)
