"""What prompts begin with alike is computed once, and `generate` runs a step ahead of the host."""

import hybrids
import jax
import numpy as np
import pytest
import tiny

import torch_tpu_bridge as ttb
from torch_tpu_bridge.api.page_pool import PagePool
from torch_tpu_bridge.runtime.fork import CacheCopier

LIMITS = {"max_model_len": 256, "max_num_batched_tokens": 16, "max_num_seqs": 8, "tensor_parallel": 2}
LONG, OTHER, SHORT = tiny.prompts(203, 180, 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def module(folder):
    return tiny.save(folder, max_position_embeddings=256)


@pytest.fixture(scope="module")
def loaded(folder, module):
    return ttb.load(folder, cache_tokens=24 * 32, **LIMITS)


@pytest.fixture
def model(loaded):
    loaded._engine.update(list)  # which empties the prefix cache
    return loaded


def computed(model, action):
    """The tokens that went through the model, and the action's result."""
    step, counts = model._engine.step, []
    run = step.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "run", lambda *args: counts.append(args[2].sequences.query_starts[-1]) or run(*args))
        result = action()
    return sum(counts), result


def assert_one_prefill(model, module):
    """Each sample is held to eager PyTorch's log-probabilities of its own tokens."""
    options = {"max_new_tokens": 4, "temperature": 3.0, "seed": list(range(8)), "ignore_eos": True}
    tokens, samples = computed(model, lambda: model.generate([LONG] * 8, **options))
    assert tokens == len(LONG) - 1 + 8 * 4
    assert len({tuple(sample.token_ids) for sample in samples}) == 8
    for sample in samples:
        want = tiny.eager_logprobs(module, LONG + sample.token_ids)[range(-5, -1), sample.token_ids]
        assert sample.logprobs == pytest.approx(want.tolist(), abs=5e-4)
    prompts = [LONG[:150] + SHORT, LONG, LONG[:70] + SHORT, LONG[:150] + SHORT, LONG[:64], SHORT]
    tiny.assert_greedy(module, prompts, model.generate(prompts, max_new_tokens=3, ignore_eos=True), 3)


def test_eight_samples_of_a_prompt_cost_one_prefill(model, module):
    assert_one_prefill(model, module)


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next", "bloom"])
def test_so_do_they_with_windows_with_a_recurrent_state_and_on_the_dense_route(tmp_path, family):
    if family == "qwen3_next":
        module = hybrids.save(tmp_path, family, rounds=1, max_position_embeddings=256)
    else:
        module = tiny.save(tmp_path, family, max_position_embeddings=256)
    model = ttb.load(tmp_path, **LIMITS)
    assert model._engine.step.model.gives_back_pages == (family == "gemma3_text")
    assert_one_prefill(model, module)


def test_a_later_call_finds_the_pages_of_a_prompt_and_of_its_answer(model, module):
    (first,) = model.generate(LONG, max_new_tokens=30, ignore_eos=True)
    conversation = LONG + first.token_ids + SHORT
    tokens, answers = computed(model, lambda: model.generate(conversation, max_new_tokens=2, ignore_eos=True))
    assert tokens == len(conversation) - 224 + 1
    tiny.assert_greedy(module, [conversation], answers, 2)


def test_a_repeated_call_repeats_its_results_to_the_bit(model):
    def call():
        return model.generate([SHORT, LONG, OTHER, LONG], max_new_tokens=5, temperature=1.0, seed=[1, 2, 3, 4])

    (cold, first), (warm, second) = computed(model, call), computed(model, call)
    assert (cold - warm, first) == (192 + 160, second)


def test_new_weights_empty_the_prefix_cache(model, module):
    model.generate(LONG, max_new_tokens=1)
    original = {name: x.clone() for name, x in module.state_dict().items()}
    other = tiny.make_module(max_position_embeddings=256)
    other.load_state_dict({name: x * 0.7 for name, x in original.items()})
    model.sync_weights(other)
    tiny.assert_greedy(other, [LONG], model.generate(LONG, max_new_tokens=2), 2)
    model.sync_weights(original)


def test_nan_in_one_prompt_reaches_no_other_through_their_prefix(model, module, monkeypatch):
    name = "model.embed_tokens.weight"
    unused = next(token for token in range(tiny.VOCAB) if token not in OTHER)
    params = model._engine.params
    spoiled = params[name].at[unused].set(np.nan)  # `sync_weights` would refuse it
    monkeypatch.setitem(params, name, jax.device_put(spoiled, params[name].sharding))
    with pytest.raises(ttb.BridgeError, match="NaN"):
        model.generate([*OTHER[:165], unused], max_new_tokens=1)
    tiny.assert_greedy(module, [OTHER], model.generate(OTHER, max_new_tokens=1), 1)


def test_a_request_goes_on_when_the_one_that_it_waited_for_is_abandoned(model, module):
    parent, child = model._requests([LONG, LONG], {"max_new_tokens": 2})
    first, second = model._engine.run([parent]), model._engine.run([child])
    next(first), next(second)
    assert child.parent is parent
    first.close()
    list(second)
    tiny.assert_greedy(module, [LONG], [child.completion()], 2)


def test_prompts_that_overflow_the_cache_are_right_and_leave_no_page_in_use(model, module):
    rng = np.random.default_rng(0)
    stems = tiny.prompts(230, 230, 230, 230)
    for _ in range(3):
        prompts = [
            stems[rng.integers(4)][: rng.choice([40, 128, 129, 200])] + SHORT[: rng.integers(3)] for _ in range(9)
        ]
        tiny.assert_greedy(module, prompts, model.generate(prompts, max_new_tokens=2, ignore_eos=True), 2)
    scheduler = model._engine._scheduler
    scheduler.admit()
    assert sorted(scheduler._pool.take([], 24)) == list(range(24))


def test_it_can_be_turned_off(folder, module):
    model = ttb.load(folder, cache_tokens=24 * 32, enable_prefix_caching=False, **LIMITS)
    assert computed(model, lambda: model.generate([LONG] * 2, max_new_tokens=1))[0] == 2 * len(LONG)


def test_the_pool_gives_up_the_ends_of_the_oldest_prefixes_first():
    pool = PagePool(5)
    old, new = pool.take([], 2), pool.take([], 2)
    for key, page in zip("abcd", old + new, strict=True):
        pool.cache(key, page)
    pool.release(old), pool.release(new)
    assert pool.take(old, 4) is None
    pool.take([], 2)
    assert (pool.find("ab"), pool.find("cd")) == (old[:1], new)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fork_copies_in_place(folder, module, dtype):
    step = ttb.load(folder, load_format="dummy", dtype=dtype, **LIMITS)._engine.step
    cache = step.model.cache_shapes(1000, 32)
    lowered = CacheCopier(step)._copy.lower(cache, np.zeros((64, 2), np.int32), np.int32(0), np.zeros(2, np.int32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < cache[0].size // 100


def test_a_step_starts_before_the_last_ones_tokens_are_read(model, monkeypatch):
    step, events = model._engine.step, []
    run, get = step.run, jax.device_get
    monkeypatch.setattr(step, "run", lambda *args: events.append("run") or run(*args))
    monkeypatch.setattr(jax, "device_get", lambda x: events.append("read") or get(x))
    model.generate([SHORT[:3], SHORT[3:]], max_new_tokens=5, ignore_eos=True, repetition_penalty=[1, 2])
    assert events == ["run", *["run", "read"] * 4, "read"]
