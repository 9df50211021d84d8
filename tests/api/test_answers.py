"""Several samples, top log-probabilities, greedy flags, JSON and the options of chat templates."""

import json

import jsonschema
import pydantic
import pytest
import tiny
import torch
from transformers import AutoTokenizer

import torch_tpu_bridge as ttb

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if mood %}Be {{ mood }}. {% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
ASKED = [{"role": "user", "content": "Hello"}]


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)


def weather(city: str):
    """Get the weather.

    Args:
        city: Where.
    """


@pytest.fixture(scope="module")
def loaded():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM, chat_template=TEMPLATE)
    module = tiny.make_module(vocab_size=len(tokenizer) + 3, num_hidden_layers=1)
    return module, ttb.load(module, tokenizer=tokenizer, tensor_parallel=1, max_num_seqs=8, max_num_batched_tokens=16)


def test_n_gives_each_prompts_completions_in_a_row_and_different_under_one_seed(loaded):
    _, model = loaded
    batch, options = tiny.prompts(3, 7), {"temperature": 1.0, "seed": 5, "max_new_tokens": 3}
    made = [each.token_ids for each in model.generate(batch, n=[3, 2], **options)]
    assert len({*map(tuple, made)}) == 5
    assert made[:3] == [each.token_ids for each in model.generate(batch[0], n=3, **options)]
    assert made[3] == model.generate(batch[1], **options)[0].token_ids


def test_top_logprobs_are_the_models_own(loaded):
    module, model = loaded
    batch = tiny.prompts(3, 20, 4)
    made = model.generate(batch, top_logprobs=[2, 5, 0], max_new_tokens=3, temperature=2.0, repetition_penalty=3.0)
    assert made[2].top_logprobs is None
    for prompt, each, count in zip(batch, made, [2, 5], strict=False):
        expected = tiny.eager_logprobs(module, prompt + each.token_ids)[len(prompt) - 1 : -1].topk(count)
        assert [[*step] for step in each.top_logprobs] == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor([[*step.values()] for step in each.top_logprobs]), expected.values)


def test_score_says_which_tokens_are_greedy(loaded):
    module, model = loaded
    (prompt,) = tiny.prompts(18)
    tokens = prompt + model.generate(prompt, max_new_tokens=3)[0].token_ids
    logprobs, flags = zip(*model.score(tokens, return_greedy=True)[0], strict=True)
    assert [*logprobs] == model.score(tokens)[0]
    assert [*flags] == (tiny.eager_logprobs(module, tokens).argmax(1)[:-1] == torch.tensor(tokens[1:])).tolist()
    assert {*flags} == {True, False}


def test_a_model_with_random_weights_follows_each_prompts_schema(loaded):
    _, model = loaded
    colours = {"type": "array", "items": {"enum": ["red", "grün"]}, "minItems": 1, "maxItems": 3}
    schemas = [Pet, colours, json.dumps({"type": "boolean"}), None]
    made = model.generate(["A"] * 4, json_schema=schemas, temperature=1.0, seed=0, n=2, max_new_tokens=40)
    assert [each.finish_reason for each in made] == ["stop"] * 6 + ["length"] * 2
    for index, schema in enumerate([Pet.model_json_schema(), colours, {"type": "boolean"}]):
        for each in made[2 * index : 2 * index + 2]:
            jsonschema.validate(json.loads(each.text), schema)
    assert "".join(model.stream("A", json_schema=Pet, temperature=1.0, seed=0)) == made[0].text


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"tools": [weather]}, {"tools": [weather], "add_generation_prompt": True}),
        ({"chat_template_kwargs": {"mood": "kind"}}, {"mood": "kind", "add_generation_prompt": True}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ],
)
def test_chat_gives_the_template_its_options(loaded, options, theirs):
    _, model = loaded
    prompt = model.tokenizer.apply_chat_template(ASKED, **theirs)["input_ids"]
    expected = model.generate(prompt, max_new_tokens=2)
    assert model.chat(ASKED, max_new_tokens=2, **options) == expected
    assert model.chat(ASKED, max_new_tokens=2) != expected
    assert "".join(model.stream(ASKED, max_new_tokens=2, **options)) == expected[0].text


def test_what_a_template_would_ignore_gets_a_warning(loaded):
    variables = {"chat_template": "{{ messages[0].content }}", "enable_thinking": False}
    with pytest.warns(UserWarning, match="makes no use of enable_thinking, tools"):
        loaded[1].chat(ASKED, tools=[weather], chat_template_kwargs=variables, max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is 0"),
        ({"top_logprobs": 10**6}, "there are only"),
        ({"json_schema": 3}, "json_schema is 3"),
        ({"json_schema": {"name": "pet", "schema": {"type": "boolean"}}}, "it wraps one"),
        ({"json_schema": "{"}, "not a JSON schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"tools": weather}, "tools must be a list"),
        ({"tools": [lambda: 0]}, "refused the conversation"),
        ({"chat_template_kwargs": {"tokenize": True}}, "may not have 'tokenize'"),
    ],
)
def test_bad_options_are_named(loaded, options, message):
    with pytest.raises(ttb.InputError, match=message):
        loaded[1].chat(ASKED, **options)
