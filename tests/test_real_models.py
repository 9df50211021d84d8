"""Published checkpoints, from the hub, against eager Transformers."""

from pathlib import Path

import pytest
import tiny
import torch

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.e2e
PROMPTS = ["The capital of France is", "def fibonacci(n):"]


@pytest.mark.parametrize("attention", ["xla", tiny.long("pallas")])
@pytest.mark.parametrize(
    ("name", "devices"), [(tiny.SMOLLM, 4), (tiny.GPT2, 1), tiny.long(tiny.SMOLLM, 1), tiny.long(tiny.GPT2, 4)]
)
def test_gives_eager_greedy_tokens(name, devices, attention):
    model = ttb.load(name, dtype="float32", tensor_parallel=devices, attention=attention, max_model_len=64)
    completions = model.generate(PROMPTS, max_new_tokens=8, temperature=0)
    tiny.assert_greedy(tiny.eager(name), model.tokenizer(PROMPTS).input_ids, completions, 8)
    assert [c.text for c in completions] == [model.tokenizer.decode(c.token_ids) for c in completions]


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_eight_bits_hardly_move_the_log_probabilities(options):
    model = ttb.load(tiny.SMOLLM, dtype="float32", tensor_parallel=1, max_model_len=256, **options)
    tokens = model.tokenizer.encode(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))[:256]
    want = tiny.eager_logprobs(tiny.eager(tiny.SMOLLM), tokens)[range(255), tokens[1:]]
    assert 0.005 < (torch.tensor(model.score(tokens)[0]) - want).abs().mean() < 0.1


@pytest.fixture(scope="module")
def model():
    return ttb.load(tiny.SMOLLM, dtype="float32", tensor_parallel=1, max_model_len=128, max_num_batched_tokens=16)


def test_chat_answers_as_transformers_does_and_ends_by_itself(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    want = tiny.eager(tiny.SMOLLM).generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist()
    (answer,) = model.chat(messages)
    assert (answer.token_ids, answer.finish_reason) == (want, "stop")
    assert answer.text == model.tokenizer.decode(want[:-1]) == "".join(model.stream(messages))
    assert [each.text for each in model.chat([messages, messages])] == [answer.text] * 2
    with pytest.raises(ttb.InputError, match="list of messages"):
        model.chat("Hello")


def test_streams_interleave_and_end_before_a_stop_string(model):
    prompt = "1, 2, 3, 4,"
    first, dropped = model.stream(prompt, stop=["7, 8"]), model.stream(prompt)
    pieces = [next(first)]
    next(dropped)
    dropped.close()
    (whole,) = model.generate(prompt, stop="7, 8")
    assert (whole.text, whole.finish_reason) == (" 5, 6, ", "stop")
    assert "".join([*pieces, *first]) == whole.text != pieces[0]
