"""A request that has no answer fails alone and says why, while the others still match eager PyTorch."""

import json
import math

import loopback
import pytest
import serving
import tiny
import torch
from safetensors.torch import save_file
from serving import generate, greedy
from transformers import GenerationConfig
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

pytestmark = pytest.mark.e2e
NAN = 7  # its embedding is NaN, as is that of token 0, which pads a batch
SECOND_EOS = 11
HEALTHY = [[20 + n + 3 * i for i in range(n)] for n in (1, 5, 21)]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
OPTIONS = serving.QUICK | {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 16}
ENGINES = {
    "async": ("llama", {"enable_lora": True, "max_loras": 2, "max_logprobs": -1}),
    "sync-moe": ("mixtral", {"async_scheduling": False, "tensor_parallel_size": 2}),
    "ngram": ("qwen3", {"speculative_config": NGRAM}),
    "dense": ("bloom", {"model_impl": "transformers"}),
    "recurrent": ("mamba", {"model_impl": "transformers"}),
}
every_engine = pytest.mark.parametrize("engine", ENGINES, indirect=True)
one_engine = pytest.mark.parametrize("engine", ["async"], indirect=True)


def save_broken(folder, family="llama", save=tiny.save, tokens=(0, NAN)):
    """The model itself never chooses a token whose embedding is NaN."""
    module = save(folder, family, tie_word_embeddings=False)
    module.get_input_embeddings().weight.data[[*tokens]] = torch.nan
    module.get_output_embeddings().weight.data[[*tokens]] = 0
    module.generation_config = GenerationConfig(eos_token_id=[2, SECOND_EOS])
    module.save_pretrained(folder)
    return module


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    family, options = ENGINES[request.param]
    module = save_broken(folder := tmp_path_factory.mktemp(family), family)
    with serving.serve(folder, **OPTIONS | options) as llm:
        yield llm, module


@pytest.fixture
def llm(engine):
    yield engine[0]
    serving.assert_nothing_leaked(engine[0])


@pytest.fixture
def module(engine):
    return engine[1]


def assert_failed(result, cause, tokens=()):
    for output in result.outputs:
        assert (output.finish_reason, list(output.token_ids)) == ("error", list(tokens))
        assert cause in output.stop_reason


def assert_right(module, results, count=6):
    tiny.assert_greedy(module, [each.prompt_token_ids for each in results], serving.completions(results), count)


@every_engine
def test_nan_fails_its_own_request_and_stays_out_of_the_pages_and_slots_that_it_leaves(llm, module):
    cases = [
        ([5, NAN, 6], greedy(6), "logits", []),
        ([NAN], SamplingParams(n=2, top_p=0.9, logprobs=2), "logits", []),
        ([NAN] * 40, greedy(6, allowed_token_ids=[9]), "logits", []),
        ([5, 6, NAN], greedy(6, prompt_logprobs=1), "NaN", []),
        ([5, NAN, *range(20, 75)], greedy(6, prompt_logprobs=1), "prompt_logprobs", []),
        ([5, 6], greedy(6, logit_bias={NAN: 100}), "logits", [NAN]),
    ]
    prompts, params, *_ = zip(*cases, strict=True)
    first, *failed, last = generate(llm, [HEALTHY[1], *prompts, HEALTHY[2]], [greedy(6), *params, greedy(6)])
    for result, (_, _, cause, tokens) in zip(failed, cases, strict=True):
        assert_failed(result, cause, tokens)
    assert_right(module, [first, last])
    generate(llm, [[NAN] * 30] * 8, greedy(1, skip_reading_prefix_cache=True))
    assert_right(module, generate(llm, HEALTHY * 3, greedy(6)))


@every_engine
def test_a_request_that_ends_on_a_token_is_not_failed_by_what_would_follow_it(llm):
    params = [greedy(6, logit_bias={NAN: 100}, stop_token_ids=[NAN]), greedy(1, logit_bias={NAN: 100})]
    outputs = [each.outputs[0] for each in generate(llm, [[5, 6]] * 2, params)]
    assert [(each.finish_reason, list(each.token_ids)) for each in outputs] == [("stop", [NAN]), ("length", [NAN])]


@every_engine
@pytest.mark.parametrize("when", ["earlier", "same step", "aborted"])
def test_nan_does_not_reach_a_request_that_shares_its_prefix(llm, module, when):
    llm.reset_prefix_cache()
    prefix = list(range(30, 46))
    broken, healthy = [*prefix, NAN], [[*prefix, 8], [*prefix, 9, 10]]
    if when == "earlier":
        assert_failed(*generate(llm, [broken], greedy(6)), "NaN")
    elif when == "aborted":  # in its first chunk, so that nothing ever reads its logits
        llm.llm_engine.add_request("filler", {"prompt_token_ids": list(range(100, 130))}, greedy(6))
        llm.llm_engine.add_request("broken", {"prompt_token_ids": broken + [5] * 30}, greedy(6))
        llm.llm_engine.step()
        llm.llm_engine.abort_request(["filler", "broken"])
    results = generate(llm, [broken] * (when == "same step") + healthy, greedy(6))
    assert_right(module, results[-2:])
    if when == "earlier":
        assert results[0].num_cached_tokens == 0


@every_engine
def test_constraints_that_leave_no_token_are_named(llm, module):
    cases = {
        "allowed_token_ids and logit_bias": greedy(6, allowed_token_ids=[9], logit_bias={9: -math.inf}),
        "allowed_token_ids and min_tokens": SamplingParams(allowed_token_ids=[SECOND_EOS], min_tokens=2),
        "by logit_bias": SamplingParams(logit_bias=dict.fromkeys(range(tiny.VOCAB), -math.inf), prompt_logprobs=0),
    }
    *failed, healthy = generate(llm, [HEALTHY[2]] * 4, [*cases.values(), greedy(6)])
    for result, cause in zip(failed, cases, strict=True):
        assert_failed(result, cause)
    assert_right(module, [healthy])


@every_engine
def test_a_request_that_is_preempted_as_it_fails_gets_no_token(llm, module):
    """The cache is too small for these."""
    broken = [[*range(20 + n, 50), NAN] for n in range(6)]
    batch = [
        prompt for pair in zip([list(range(60 + n, 91)) for n in range(6)], broken, strict=True) for prompt in pair
    ]
    results = generate(llm, batch, greedy(6))
    assert_right(module, results[::2])
    for result in results[1::2]:
        assert_failed(result, "NaN")


@pytest.mark.parametrize("engine", ["ngram"], indirect=True)
def test_nan_from_a_rejected_draft_token_fails_nothing(llm, module, monkeypatch):
    proposer = serving.runner(llm).features.enabled[0]
    monkeypatch.setattr(proposer, "_look_up", lambda *_: [NAN, 5])
    assert_right(module, generate(llm, HEALTHY, greedy(6)))


@one_engine
def test_every_eos_ends_a_request(llm):
    ending = {"temperature": 0, "max_tokens": 5, "logit_bias": {SECOND_EOS: 100}}
    options = {}, {"stop_token_ids": list(range(50, 178))}, {"min_tokens": 2}, {"ignore_eos": True}
    outputs = [each.outputs[0] for each in generate(llm, [[5]] * 4, [SamplingParams(**ending, **o) for o in options])]
    assert [len(each.token_ids) for each in outputs] == [1, 1, 3, 5]


@one_engine
@pytest.mark.parametrize("option", [{"seed": "one"}, {"logprobs": 1.5}, {"logit_bias": {5: math.nan}}], ids=str)
def test_a_parameter_that_would_break_a_step_is_refused(llm, option):
    with pytest.raises(VLLMValidationError, match=f"{next(iter(option))} must be"):
        generate(llm, [[5]], SamplingParams(**option))


@one_engine
def test_a_request_that_the_core_turns_away_is_not_waited_for(llm, monkeypatch):
    monkeypatch.setattr(llm.llm_engine.engine_core, "add_request", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(llm, [[5]], greedy(1))
    assert not llm.llm_engine.has_unfinished_requests()


@one_engine
@pytest.mark.parametrize(("wanted", "computed"), [(0, 0), (1, 20), (21, tiny.VOCAB), (-1, tiny.VOCAB)])
def test_logprobs_are_computed_for_the_request_and_not_for_the_limit(llm, module, monkeypatch, wanted, computed):
    sampler, tops = serving.runner(llm).step.sampler, set()
    report = sampler.logprobs
    monkeypatch.setattr(sampler, "logprobs", lambda *args: tops.add(args[-1]) or report(*args))
    (result,) = generate(llm, HEALTHY[1:2], greedy(2, logprobs=wanted, prompt_logprobs=wanted))
    assert tops == {computed}
    text = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    for row, token, want in zip(rows, text[1:], tiny.eager_logprobs(module, text)[:-1], strict=True):
        ids = {token, *want.topk(tiny.VOCAB if wanted < 0 else wanted).indices.tolist()}
        assert {i: each.logprob for i, each in row.items()} == pytest.approx({i: want[i].item() for i in ids}, abs=1e-4)


def save_adapter(folder, down=0.1, up=0.1, alpha=4):
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_"
    factors = {f"{name}A.weight": torch.full((4, 48), down), f"{name}B.weight": torch.full((32, 4), up)}
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": alpha}))
    return str(folder)


def ask(llm, batch, adapters, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt in batch]
    return llm.generate(prompts, greedy(6, **options), lora_request=adapters, use_tqdm=False)


@one_engine
def test_an_adapter_that_overflows_harms_only_its_own_requests(llm, module, tmp_path):
    scaled = LoRARequest("scaled", 1, save_adapter(tmp_path / "scaled", alpha=1e40))
    with pytest.raises(ValueError, match="overflows once scaled"):
        ask(llm, HEALTHY[:1], scaled)
    huge = LoRARequest("huge", 2, save_adapter(tmp_path / "huge", 1e38, 1e38))
    idle = LoRARequest("idle", 3, save_adapter(tmp_path / "idle", up=0.0))
    failed, *others = ask(llm, [HEALTHY[2]] * 3, [huge, idle, None])
    assert_failed(failed, "the adapter huge")
    assert_right(module, others)
    assert llm.llm_engine.remove_lora(2)
    assert_right(module, ask(llm, HEALTHY, [idle, None, None]))


@one_engine
def test_a_request_whose_adapter_is_gone_leaves_no_prefix_under_its_name(llm, tmp_path):
    adapter = LoRARequest("moved", 4, save_adapter(folder := tmp_path / "adapter"))
    (want,) = serving.completions(ask(llm, HEALTHY[2:], adapter))
    llm.reset_prefix_cache()
    llm.llm_engine.remove_lora(4)
    folder.rename(tmp_path / "away")
    assert_failed(*ask(llm, HEALTHY[2:], adapter, prompt_logprobs=0), "no adapter folder")
    (tmp_path / "away").rename(folder)
    (got,) = serving.completions(ask(llm, HEALTHY[2:], adapter))
    assert (got.token_ids, got.logprobs) == (want.token_ids, pytest.approx(want.logprobs, abs=1e-4))


@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["plain", "ngram"])
def test_an_int8_cache_does_not_turn_nan_into_an_answer(speculation, tmp_path):
    nan = 105  # not among the tokens on which the cache's scales are measured
    save_broken(tmp_path, tokens=[nan])
    with serving.serve(tmp_path, **serving.QUICK, kv_cache_dtype="int8", speculative_config=speculation) as llm:
        want = serving.completions(generate(llm, HEALTHY, greedy(4)))
        short, long, *others = generate(llm, [[5, nan, 6], [5, nan, *range(20, 60)], *HEALTHY], greedy(4))
    assert_failed(short, "NaN")
    assert_failed(long, "NaN")
    assert {each.finish_reason for each in want} == {"length"}
    assert [each.token_ids for each in serving.completions(others)] == [each.token_ids for each in want]


@torch.no_grad()
def test_a_nan_embedding_is_an_error_beside_the_others(tmp_path):
    module = save_broken(tmp_path, save=tiny.save_with_tokenizer)
    prefix = list(range(30, 46))
    with serving.serve(tmp_path, **OPTIONS | {"skip_tokenizer_init": False}, runner="pooling") as llm:
        failed, healthy = llm.embed([{"prompt_token_ids": [*prefix, last]} for last in (NAN, 8)])
    assert (failed.outputs.embedding, "NaN" in failed.error.message, healthy.error) == ([], True, None)
    want = torch.nn.functional.normalize(module.model(torch.tensor([[*prefix, 8]]))[0][0, -1], dim=0)
    assert healthy.outputs.embedding == pytest.approx(want, abs=1e-4)


def test_an_engine_core_in_its_own_process_outlives_requests_that_it_cannot_take(tmp_path, monkeypatch):
    settings = vars(serving.vllm.envs)  # vLLM stops reading the environment once an engine has started
    monkeypatch.setitem(settings, "VLLM_ENABLE_V1_MULTIPROCESSING", True)
    monkeypatch.setitem(settings, "VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    module = save_broken(tmp_path)
    has_adjustments = greedy(6, skip_clone=True)
    has_adjustments.top_p = 5.0
    ending = SamplingParams(logit_bias={SECOND_EOS: 100}, stop_token_ids=list(range(50, 178)))
    with serving.serve(tmp_path, **OPTIONS) as llm:
        unreadable, fractional, ended = generate(llm, [[5]] * 3, [has_adjustments, greedy(2.5), ending])
        assert_failed(unreadable, "top_p")
        assert_failed(fractional, "max_tokens")
        assert (ended.outputs[0].finish_reason, ended.outputs[0].token_ids) == ("stop", [SECOND_EOS])
        with pytest.raises(OverflowError):
            generate(llm, [[5]], greedy(1, seed=2**70))

        engine, pooling = llm.llm_engine, PoolingParams(task="embed")
        request = engine.input_processor.process_inputs("pools", {"prompt_token_ids": [5]}, greedy(1), ("generate",))
        request.sampling_params, request.pooling_params = None, pooling
        engine.add_request("pools", request, pooling)
        while not (results := engine.step()):
            pass
        assert "Unsupported task" in results[0].error.message
        assert_right(module, generate(llm, HEALTHY, greedy(6)))


def test_a_client_is_told_the_cause_whether_or_not_it_streams(tmp_path):
    module = save_broken(tmp_path, save=tiny.save_with_tokenizer)

    def post(prompt, **options):
        request = {"model": "it", "prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        return http.post("/v1/completions", json=request | options)

    grammar = {"structured_outputs": {"choice": ["yes", "no"]}, "allowed_token_ids": [500]}
    cases = [
        ([5, NAN], {"logprobs": 1}, 500, "NaN"),
        ([5], {"logit_bias": {NAN: 100}, "temperature": 1, "n": 2}, 500, "NaN"),
        ([5], {"bad_words": ["red"], "allowed_token_ids": tiny._tokenizer().encode("red")}, 400, "bad_words"),
        ([5], grammar, 400, "allowed_token_ids and structured_outputs"),
    ]
    with loopback.server(tmp_path, "--enforce-eager", "--max-num-batched-tokens", 16) as (_, http):
        for prompt, options, status, cause in cases:
            response = post(prompt, **options)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)
            *_, last, done = post(prompt, **options, stream=True).text.strip().split("\n\n")
            error = json.loads(last.removeprefix("data: "))["error"]
            assert (error["code"], cause in error["message"], done) == (status, True, "data: [DONE]")
        (ended,) = post([5], logit_bias={SECOND_EOS: 100}, stop_token_ids=list(range(50, 178))).json()["choices"]
        assert (ended["finish_reason"], ended["token_ids"]) == ("stop", [SECOND_EOS])
        got = post([5, 6]).json()["choices"][0]["token_ids"]
    assert got == tiny.eager_logprobs(module, [5, 6, *got])[1:-1].argmax(-1).tolist()
