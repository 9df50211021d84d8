"""vLLM's sampling options, each against the same rule applied to eager PyTorch's logits."""

import json
import traceback
from collections import Counter

import jax
import numpy as np
import pytest
import serving
import tiny
import torch
from serving import generate, greedy
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from torch_tpu_bridge.compile_cache.jit import Jitted
from torch_tpu_bridge.vllm_plugin.results import AsyncStepResult

pytestmark = pytest.mark.e2e
PROMPT, LONG, OTHER = tiny.prompts(6, 75, 20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def module(folder):
    return tiny.save_with_tokenizer(folder)


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def warm(request, folder, module):
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 20, "num_gpu_blocks_override": 18, "max_model_len": 128}
    options["structured_outputs_config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    with serving.serve(folder, async_scheduling=request.param, tensor_parallel_size=2, **options) as llm:
        yield llm


@pytest.fixture
def llm(warm, caplog):
    """No request may compile anything, or leave anything behind."""
    with jax.log_compiles():
        yield warm
    assert not [record.message for record in caplog.get_records("call") if "Compiling" in record.message]
    serving.assert_nothing_leaked(warm)


def tokens(llm, params, prompt=PROMPT):
    return list(generate(llm, [prompt], params)[0].outputs[0].token_ids)


def eager_greedy(module, count, edit=lambda logits, new: None):
    new = []
    for _ in range(count):
        with torch.no_grad():
            logits = module(torch.tensor([PROMPT + new])).logits[0, -1]
        edit(logits, new)
        new.append(logits.argmax().item())
    return new


def test_penalties_bias_and_allowed_tokens(llm, module):
    allowed, bias = [*PROMPT[:2], *range(300, 312)], {300: 1.5, 301: -0.5}
    sets = [
        {},
        {"repetition_penalty": 3.0},
        {"frequency_penalty": 0.7},
        {"presence_penalty": 2.0},
        {"logit_bias": bias},
    ]
    sets.append({name: value for each in sets for name, value in each.items()})

    def edit(options, logits, new):
        for token, amount in options.get("logit_bias", {}).items():
            logits[token] += amount
        for token in {*PROMPT, *new}:
            logits[token] *= options.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(new).items():
            logits[token] -= count * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0)
        logits[allowed] += 1000

    want = [eager_greedy(module, 16, lambda *args, options=options: edit(options, *args)) for options in sets]
    results = generate(
        llm, [PROMPT] * len(sets), [greedy(16, allowed_token_ids=allowed, **options) for options in sets]
    )
    assert [list(result.outputs[0].token_ids) for result in results] == want
    assert len(set(map(tuple, want))) == len(sets)


def launches(llm, params, monkeypatch):
    """For some decode steps, the programs that each launched and the bytes that it sent them."""
    runner, steps = serving.runner(llm), []
    execute, call = runner.execute, Jitted.__call__

    def counted(function, *args):
        steps[-1][0] += 1
        steps[-1][1] += sum(x.nbytes for x in jax.tree.leaves(args) if isinstance(x, np.ndarray))
        return call(function, *args)

    monkeypatch.setattr(runner, "execute", lambda schedule: steps.append([0, 0]) or execute(schedule))
    monkeypatch.setattr(Jitted, "__call__", counted)
    generate(llm, [[token] for token in range(8)], params)
    return steps[2:6]


def test_an_ordinary_step_is_one_launch_and_is_not_sent_the_page_table(llm, monkeypatch):
    params = SamplingParams(temperature=0.8, top_p=0.9, max_tokens=8, ignore_eos=True)
    batch = serving.runner(llm).step.limits.pack([], at_least=8)
    assert launches(llm, params, monkeypatch) == [[1, batch.joined().nbytes]] * 4


def test_penalties_are_sent_no_tokens_and_wait_for_none(llm, monkeypatch):
    def collect_outside_sample(result):
        assert "sample" not in [frame.name for frame in traceback.extract_stack()]
        return collect(result)

    collect = AsyncStepResult.collect
    monkeypatch.setattr(AsyncStepResult, "collect", collect_outside_sample)
    params = greedy(8, logprobs=None, repetition_penalty=1.3, frequency_penalty=0.5, allowed_token_ids=[*range(400)])
    step = serving.runner(llm).step
    batch = step.limits.pack([], at_least=8)
    assert max(sent for _, sent in launches(llm, params, monkeypatch)) <= batch.joined().nbytes + 64 * step.rows


def test_min_tokens_holds_off_a_stop_token(llm):
    stopping = {"stop_token_ids": [500], "logit_bias": {500: 100}}
    assert tokens(llm, greedy(9, **stopping)) == [500]
    assert tokens(llm, greedy(9, min_tokens=4, **stopping)).index(500) == 4


def test_bad_words_are_never_completed(llm):
    a, b, c = llm.get_tokenizer().encode(" red green blue")
    bias = {"logit_bias": {a: 100, b: 70, c: 40}}
    assert tokens(llm, greedy(3, bad_words=["red"], **bias)) == [b, b, b]
    assert tokens(llm, greedy(5, bad_words=["red red", "red green"], **bias)) == [a, c, a, c, a]


def test_a_seed_gives_the_same_tokens_alone_and_among_others_that_preempt_it(llm, module):
    seeded = SamplingParams(seed=5, max_tokens=24, ignore_eos=True, top_k=-1, frequency_penalty=0.5)
    unseeded = SamplingParams(max_tokens=24, ignore_eos=True, top_k=0, n=2)
    results = generate(
        llm, [LONG, PROMPT, *tiny.prompts(*range(9, 19)), PROMPT], [greedy(24), unseeded, *[seeded] * 11]
    )
    assert (
        list(results[-1].outputs[0].token_ids)
        == tokens(llm, seeded)
        != tokens(llm, SamplingParams(seed=6, max_tokens=24))
    )
    assert len({tuple(output.token_ids) for output in results[1].outputs}) == 2
    tiny.assert_greedy(module, [LONG], serving.completions(results[:1]), 24)


@pytest.mark.parametrize("option", [{"top_k": 3}, {"min_p": 0.6}, {"top_p": 0.01}], ids=str)
def test_filters_keep_exactly_the_likeliest(llm, module, option):
    likely = tiny.eager_logprobs(module, PROMPT)[-1].div(0.9).softmax(0).sort(descending=True)
    p = likely.values
    kept = {"top_k": 3, "min_p": (p >= 0.6 * p[0]).sum(), "top_p": (p.cumsum(0) < 0.01).sum() + 1}[next(iter(option))]
    (result,) = generate(llm, [PROMPT], SamplingParams(n=150, max_tokens=1, temperature=0.9, seed=0, **option))
    assert {output.token_ids[0] for output in result.outputs} == set(likely.indices[:kept].tolist())


def test_logprobs_of_tokens_and_of_a_prompt_in_chunks(llm, module):
    params = [
        greedy(3, logprobs=4, prompt_logprobs=2, logit_bias={9: 100}),
        greedy(3, prompt_logprobs=0),
        greedy(3, logprobs=None),
    ]
    *results, plain = generate(llm, [LONG, OTHER, PROMPT], params)
    assert (plain.prompt_logprobs, plain.outputs[0].logprobs) == (None, None)
    for result, each in zip(results, params, strict=False):
        text = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        tops = [each.prompt_logprobs] * (len(text) - 4) + [each.logprobs] * 3
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        for row, token, top, want in zip(rows, text[1:], tops, tiny.eager_logprobs(module, text)[:-1], strict=True):
            ids = {token, *want.topk(top).indices.tolist()}
            assert {i: entry.logprob for i, entry in row.items()} == pytest.approx(
                {i: want[i].item() for i in ids}, abs=1e-4
            )
            assert row[token].rank == pytest.approx((want >= want[token]).sum().item(), abs=2)


def test_structured_output_shares_a_batch_with_free_text(llm, module):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    forms = {"json": schema}, {"regex": r"\d{3}-[ab]{2}"}, {"choice": ["yes", "no"]}
    params = [
        SamplingParams(max_tokens=60, seed=1, structured_outputs=StructuredOutputsParams(**form)) for form in forms
    ]
    free, *formed = generate(llm, [PROMPT] * 4, [greedy(10), *params])
    document, code, answer = (llm.get_tokenizer().decode(r.outputs[0].token_ids[:-1]) for r in formed)
    assert json.loads(document) in ({"ok": True}, {"ok": False})
    assert (code[:3].isdigit(), code[3:] in ("-aa", "-ab", "-ba", "-bb"), answer in ("yes", "no")) == (True,) * 3
    assert list(free.outputs[0].token_ids) == eager_greedy(module, 10)


def test_an_aborted_request_disturbs_no_other(llm, module):
    engine, outputs = llm.llm_engine, []
    for name in "dropped", "kept":
        engine.add_request(name, {"prompt_token_ids": PROMPT}, greedy(12))
    for _ in range(4):
        engine.step()
    engine.abort_request(["dropped"])
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert (outputs[-1].request_id, list(outputs[-1].outputs[0].token_ids)) == ("kept", eager_greedy(module, 12))


@pytest.mark.parametrize(
    "option", [{"logprob_token_ids": [1]}, {"prompt_logprob_start": 1, "prompt_logprobs": 1}], ids=str
)
def test_refuses_an_option_that_it_would_ignore(llm, option):
    with pytest.raises(VLLMValidationError, match=f"{next(iter(option))} is not supported"):
        tokens(llm, SamplingParams(**option))
    assert len(tokens(llm, greedy(2))) == 2
