"""Generation and scoring on a tiny checkpoint that has no tokenizer."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tiny
import torch
from transformers import BatchEncoding, GenerationConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.api import engine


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


def test_the_global_seed_repeats_unseeded_sampling_and_other_calls_leave_it_alone(model):
    def sample():
        return tokens(model.generate([[5], [6]], max_new_tokens=8, temperature=2.0))

    torch.manual_seed(3)
    first, second = sample(), sample()
    torch.manual_seed(3)
    model.generate([5], max_new_tokens=1)
    model.generate([5], max_new_tokens=1, temperature=1, seed=4)
    assert [sample(), sample()] == [first, second]
    assert first != second


def padded(batch, side, token):
    def pad(row, filler):
        padding = [filler] * (max(map(len, batch)) - len(row))
        return padding + row if side == "left" else row + padding

    mask = [pad([1] * len(row), 0) for row in batch]
    return BatchEncoding({"input_ids": [pad(row, token) for row in batch], "attention_mask": mask}, tensor_type="pt")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mask_takes_the_padding_off_in_every_form(model, module, side):
    batch = [[2, 7, 8, 9, 2], [2, 11], [12, 2, 13]]  # the pad token is also the end-of-sequence token
    inputs, options = padded(batch, side, 2), {"max_new_tokens": 3}
    ids, mask = inputs.input_ids, inputs.attention_mask
    tiny.assert_greedy(module, batch, want := model.generate(inputs, **options), 3)
    assert model.generate(**inputs, token_type_ids=ids * 0, **options) == want
    assert model.generate(ids.tolist(), attention_mask=mask.bool().numpy(), **options) == want
    assert tokens(model.generate(ids[1], attention_mask=mask[1], **options)) == tokens(want[1:2])
    assert model.score(inputs) == model.score(**inputs) == model.score(batch)


@pytest.mark.parametrize("token", [0, 2])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_without_a_mask_is_warned_of(model, side, token):
    ids = padded([[7, 8, 9], [11, 12]], side, token).input_ids
    for call in lambda: model.generate(ids, max_new_tokens=1), lambda: model.score(ids.tolist()):
        with pytest.warns(UserWarning, match=f"padded with token {token}.*attention_mask") as caught:
            call()
        assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_prompts_may_hold_the_pad_token(model, module):
    for batch in [[5, 0, 0, 6], [7, 8, 2, 9]], [[2, 5, 6], [2, 7, 8]], [[0, 5], [6, 7, 2]], [[5, 2]]:
        tiny.assert_greedy(module, batch, model.generate(batch, max_new_tokens=1), 1)


CONSTRAINTS = {
    "suppress_tokens": lambda free: {"suppress_tokens": free[:3], "repetition_penalty": 1.5},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": list(range(1, tiny.VOCAB))},
    "bad_words_ids": lambda free: {"bad_words_ids": [free[1:4], [free[5]], [free[0], free[0], free[0]]]},
    "sequence_bias": lambda free: {"sequence_bias": [[[free[1], 17], 30.0], [[free[4]], -3.0]]},
    "min_new_tokens": lambda free: {"min_new_tokens": 3, "eos_token_id": free[2]},
    "min_length": lambda free: {"min_length": 9, "eos_token_id": free[2]},
}


@pytest.mark.parametrize("case", CONSTRAINTS)
def test_applies_constraints_that_are_set_after_loading(model, module, case, monkeypatch):
    (prompt,) = tiny.prompts(6)
    monkeypatch.setattr(model, "generation_config", config := GenerationConfig(max_new_tokens=8))
    (free,) = tokens(model.generate(prompt))
    config.update(**CONSTRAINTS[case](free))
    want = module.generate(torch.tensor([prompt]), generation_config=config)[0, 6:].tolist()
    assert tokens(model.generate(prompt)) == [want]
    assert want != free[: len(want)]


def test_a_constraint_that_leaves_no_token_is_an_error(model, monkeypatch):
    config = GenerationConfig(suppress_tokens=[x for x in range(tiny.VOCAB) if x != 9])
    monkeypatch.setattr(model, "generation_config", config)
    assert tokens(model.generate([5], max_new_tokens=2, temperature=1)) == [[9, 9]]
    config.bad_words_ids = [[9, 9]]
    with pytest.raises(ttb.InputError, match="no token to choose after 1"):
        model.generate([5], max_new_tokens=2)
    config.suppress_tokens.append(-1)
    with pytest.raises(ttb.InputError, match=r"suppress_tokens.*-1"):
        model.generate([5])


def test_warns_at_the_call_of_a_later_setting_that_is_not_applied(model, monkeypatch):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.generate([5], max_new_tokens=1)
    monkeypatch.setattr(model.generation_config, "num_beams", 2)
    with pytest.warns(UserWarning, match="not applied: num_beams") as caught:
        model.generate([5], max_new_tokens=1)
    assert caught[0].filename == __file__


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
        ([1, 3], {"attention_mask": [1]}, "shape of the token ids"),
        ([1, 3], {"attention_mask": [0, 0]}, "is empty"),
        ([1, 3], {"attention_mask": [0, -1e9]}, "only 0 and 1"),
        ("Hello", {"attention_mask": [1]}, "goes with token ids"),
        ([1], {"input_ids": [3]}, "given twice"),
        ([1], {"token_type_ids": [1]}, "must all be 0"),
        ({"input_ids": [1], "pixel_values": [1]}, {}, "pixel_values"),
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
