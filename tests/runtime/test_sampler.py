"""The sampler against Transformers' logits processors."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.sampler import (
    LogitsAdjustments,
    Sampler,
    pack_sampling_params,
    token_bits,
    top_bucket,
    top_buckets,
)
from torch_tpu_bridge.runtime.sampling import NO_TOKEN, NOT_FINITE

DRAWS, VOCAB = 4000, 37
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
WARPERS = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP", "early_min_p": "MinP"}


@cache
def sampler(rows):
    return Sampler(XlaCompiler(make_mesh(1)), rows, VOCAB)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": VOCAB + 3},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
        {"top_p": 0.6, "min_p": 0.3},
        {"early_min_p": 0.3, "top_p": 0.6},
    ],
    ids=str,
)
def test_draws_from_the_distribution_that_transformers_would(options):
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = getattr(transformers, f"{WARPERS[name]}LogitsWarper")(value)(None, scores)
    want = scores.softmax(-1)[0].numpy()
    draws, slots = (
        [pack_sampling_params(**{"temperature": 1} | options, seed=i % 100) for i in range(DRAWS)],
        np.arange(DRAWS),
    )
    tokens = sampler(DRAWS).sample(np.tile(LOGITS, (DRAWS, 1)), slots, draws, slots // 100, {}).tokens
    counts = np.bincount(tokens, minlength=VOCAB)
    assert (np.abs(counts - DRAWS * want) <= 4.5 * np.sqrt(DRAWS * want)).all()


def test_a_tiny_temperature_is_greedy():
    assert sampler(1).sample(LOGITS[None] * 1e4, [0], [pack_sampling_params(1e-37)], [0], {}).tokens.tolist() == [
        LOGITS.argmax()
    ]


def test_applies_bias_bans_and_penalties_in_order():
    """There are more entries than go to the device at once."""
    rng, rows = np.random.default_rng(1), 200
    logits, bias, penalties = rng.normal(size=(3, rows, VOCAB)).astype(np.float32)
    logits -= rng.choice([0, 6], (rows, 1))
    seen, banned = rng.integers(VOCAB, size=(2, rows, 20))
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor(seen), torch.tensor(logits + bias))
    want = (scores + torch.tensor(penalties)).scatter(1, torch.tensor(banned), -torch.inf).argmax(1)
    adjustments = {
        i: LogitsAdjustments(
            repetition_penalty=1.7,
            seen=token_bits(seen[i], VOCAB),
            banned=token_bits(banned[i], VOCAB),
            bias=dict(enumerate(bias[i])),
            penalties=dict(enumerate(penalties[i])),
        )
        for i in range(rows)
    }
    assert (
        sampler(rows)
        .sample(logits, range(rows), [pack_sampling_params()] * rows, [0] * rows, adjustments)
        .tokens.tolist()
        == want.tolist()
    )


def test_reports_a_token_beside_the_likeliest():
    order = np.argsort(-LOGITS)
    ids, logprobs, ranks = sampler(1).logprobs(LOGITS[None], order[6:7], 1, 3)
    assert (ids.tolist(), ranks.tolist()) == ([order[[6, 0, 1, 2]].tolist()], [7])
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(0).numpy()[ids], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("banned", [None, token_bits([3], VOCAB)], ids=["free", "banned"])
def test_a_row_with_no_answer_has_a_fault_and_nan_logprobs(temperature, banned):
    logits = np.tile(LOGITS, (5, 1))
    logits[0, 3], logits[1, 3], logits[2], logits[3], logits[4, 3] = np.nan, np.inf, np.nan, -np.inf, -np.inf
    adjustments = dict.fromkeys(range(5), LogitsAdjustments(banned=banned))
    tokens, checked = sampler(5).sample(
        logits, range(5), [pack_sampling_params(temperature, top_k=1)] * 5, [0] * 5, adjustments
    )
    assert checked.tolist() == [NOT_FINITE, NOT_FINITE, NOT_FINITE, NO_TOKEN, logits[4].argmax()]
    assert set(tokens.tolist()) <= set(range(VOCAB))
    assert np.isnan(sampler(5).logprobs(logits, tokens, 5).logprobs[:, 0]).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_extreme_bias_or_penalty_has_the_answer_that_it_tends_to(temperature):
    positive, everything = (LOGITS > 0).nonzero()[0], token_bits(range(VOCAB), VOCAB)
    adjustments = {
        0: LogitsAdjustments(bias={4: np.inf}),
        1: LogitsAdjustments(bias=dict.fromkeys(range(VOCAB), -np.inf) | {4: -1e300}),
        2: LogitsAdjustments(seen=token_bits(positive[:1], VOCAB), repetition_penalty=1e-300),
        3: LogitsAdjustments(seen=everything, repetition_penalty=1e300, banned=token_bits(positive, VOCAB)),
        4: LogitsAdjustments(banned=everything),
    }
    picked = sampler(5).sample(
        np.tile(LOGITS, (5, 1)), range(5), [pack_sampling_params(temperature)] * 5, [0] * 5, adjustments
    )
    least_negative = np.where(LOGITS < 0, LOGITS, -np.inf).argmax()
    assert picked.checked.tolist() == [4, 4, positive[0], least_negative, NO_TOKEN]


@pytest.mark.parametrize("most", [0, 5, 20, 300, 5000])
def test_every_number_of_logprobs_has_a_program_from_the_warm_up(most):
    warmed = [call.args[0] for call in sampler(1).calls(most) if isinstance(call.args[0], int)]
    assert warmed == top_buckets(most)
    assert top_bucket([0, -1], most) == most
    for wanted in range(most + 1):
        assert top_bucket([0, wanted], most) == min(top for top in warmed if top >= wanted)
