"""Generation and scoring on a tiny checkpoint that has no tokenizer."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tiny
import torch
from transformers import GenerationConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.notebook import engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def module(folder):
    return tiny.save(folder, max_position_embeddings=512)


@pytest.fixture(scope="module")
def model(folder, module):
    limits = {"max_model_len": 100, "cache_tokens": 192, "max_num_seqs": 5, "max_num_batched_tokens": 32}
    return ttb.load(folder, tensor_parallel=2, **limits)


def tokens(completions):
    return [completion.token_ids for completion in completions]


def test_more_and_longer_prompts_than_a_step_or_the_cache_holds(model, module):
    tiny.assert_matches(model, module, lengths=[90, 1, 32, 33, 2, 64, *range(3, 60, 4)], count=7)


def test_scores_every_token_after_the_first(folder, module):
    batch = tiny.prompts(1, 2, 290, 45)
    scores = ttb.load(folder, tensor_parallel=1, max_num_batched_tokens=300).score(batch)
    for prompt, got in zip(batch, scores, strict=True):
        want = tiny.eager_logprobs(module, prompt)[range(len(prompt) - 1), prompt[1:]]
        assert got == pytest.approx(want.tolist(), abs=5e-4)


def test_takes_one_list_of_ids_or_an_array(model):
    want = model.generate([[5, 6, 7]], max_new_tokens=3)
    for prompts in [5, 6, 7], np.array([[5, 6, 7]]), torch.tensor([5, 6, 7]), [torch.tensor([5, 6, 7])]:
        assert model.generate(prompts, max_new_tokens=3) == want
    assert model.generate([]) == []


def test_a_seed_gives_the_same_tokens_alone_and_in_any_batch(model):
    a, b, c = tiny.prompts(4, 40, 9)
    alone = [tokens(model.generate(a, max_new_tokens=12, temperature=1.5, seed=seed))[0] for seed in (7, 2**40 + 7)]
    mixed = model.generate([b, a, c, a], max_new_tokens=12, temperature=[0, 1.5, 1, 1.5], seed=[1, 7, None, 2**40 + 7])
    assert tokens(mixed)[1::2] == alone
    assert alone[0] != alone[1]
    assert mixed[0].token_ids == model.generate(b, max_new_tokens=12)[0].token_ids


def test_without_a_seed_equal_prompts_differ(model):
    first, second = tokens(model.generate([[5], [5]], max_new_tokens=20, top_p=0.99))
    assert first != second


def test_what_is_not_given_comes_from_the_generation_config(model, module, monkeypatch):
    (prompt,) = tiny.prompts(30)
    config = GenerationConfig(max_new_tokens=25, repetition_penalty=5.0)
    monkeypatch.setattr(model, "generation_config", config)
    want = module.generate(torch.tensor([prompt]), generation_config=config)[0, 30:].tolist()
    assert tokens(model.generate(prompt)) == [want] != tokens(model.generate(prompt, repetition_penalty=1))
    config.update(do_sample=True, temperature=2.0, top_k=9)
    assert model.generate(prompt, seed=1) == model.generate(prompt, seed=1, temperature=2, top_k=9)
    assert tokens(model.generate(prompt, temperature=0)) == [want] != tokens(model.generate(prompt, seed=1))


def test_ends_at_an_end_of_sequence_token_or_the_limit(model, monkeypatch):
    (prompt,) = tiny.prompts(92)
    (free,) = model.generate(prompt, max_new_tokens=50)
    assert (len(free.token_ids), free.finish_reason, free.text) == (8, "length", "")
    monkeypatch.setattr(model, "generation_config", GenerationConfig(eos_token_id=[1000, free.token_ids[3]]))
    ended, ignoring = model.generate([prompt, prompt], ignore_eos=[False, True])
    assert (ended.token_ids, ended.finish_reason) == (free.token_ids[:4], "stop")
    assert ignoring.token_ids == free.token_ids


def test_a_call_of_similar_size_compiles_nothing(model, caplog):
    def compiles(action):
        caplog.clear()
        with jax.log_compiles():
            action()
        return "Compiling" in caplog.text

    model.generate(tiny.prompts(20, 5, 7), max_new_tokens=[3, 3, 5])  # steps of 32, 3 and 1 tokens
    assert not compiles(lambda: model.generate(tiny.prompts(3, 9, 60), max_new_tokens=9, temperature=0.7, top_k=3))
    assert compiles(lambda: jax.jit(lambda x: x + 1)(1))


def test_threads_share_a_model(model, module):
    def work(length):
        (prompt,) = tiny.prompts(length)
        return prompt, model.generate(prompt, max_new_tokens=6)[0], model.score(prompt)[0]

    with ThreadPoolExecutor(6) as pool:
        batch, completions, scores = zip(*pool.map(work, range(5, 90, 8)), strict=True)
    tiny.assert_greedy(module, batch, completions, 6)
    np.testing.assert_allclose(np.concatenate(scores), np.concatenate(model.score(batch)), atol=1e-4)


def test_is_usable_after_an_interrupt(model, module, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine.Engine, "_sample", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate(tiny.prompts(50, 60, 70))
    tiny.assert_matches(model, module, lengths=(90, 90))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "The prompt is empty"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[1, tiny.VOCAB]], {}, "id 203, but ids run from 0 to 202"),
        ([[-1]], {}, "id -1"),
        ([[1.5]], {}, "id 1.5"),
        ([[1] * 100], {}, "100 tokens, but max_model_len is 100"),
        (None, {}, "not NoneType"),
        ("Hello", {}, "no tokenizer"),
        ([1], {"stop": "."}, "no tokenizer"),
        ([1], {"stop": [""]}, "stop is"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"top_k": 2.5}, "top_k is 2.5"),
        ([1], {"min_p": 2}, "min_p is 2"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([1], {"seed": "1"}, "seed is '1'"),
        ([1], {"seed": [1, 2]}, "2 values for 1 prompts"),
        ([1], {"num_beams": 2}, "no option 'num_beams'"),
    ],
)
def test_bad_input_gets_a_clear_error_and_does_no_harm(model, module, prompts, options, message):
    with pytest.raises(ttb.InputError, match=message):
        model.generate(prompts, **options)
    tiny.assert_matches(model, module, lengths=[3], count=1)


def test_nan_is_an_error_and_not_a_token(tmp_path):
    module = tiny.make_module()
    module.model.embed_tokens.weight.data[9] = float("nan")
    module.save_pretrained(tmp_path)
    model = ttb.load(tmp_path, tensor_parallel=1, max_num_batched_tokens=16)
    with pytest.raises(ttb.BridgeError, match="computed NaN"):
        model.generate([3, 9], max_new_tokens=2)
    tiny.assert_matches(model, module, lengths=[1], count=1)
