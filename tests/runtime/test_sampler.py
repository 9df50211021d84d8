"""The sampler against Transformers' logits processors."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.penalties import Penalties
from torch_tpu_bridge.runtime.sampler import (
    LogitsAdjustments,
    RowsToSample,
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
def sampler(rows=16):
    return Sampler(XlaCompiler(make_mesh(1)), rows, rows, VOCAB, drafts=2)


def sample(logits, params, adjustments=(), penalties=(), positions=1):
    """Row `i` is slot `i`, and `penalties` has its `Penalties` and its prompt."""
    rows, own = np.arange(len(logits)), sampler(max(len(logits), 16))
    for slot in rows:
        penalty, prompt = dict(penalties).get(slot, (Penalties(), ()))
        own.admit(slot, params[slot], penalty, prompt, len(prompt))
    wanted = RowsToSample(rows, rows, positions)
    logits = jnp.asarray(np.resize(logits, (own.no_slot, VOCAB)))
    return own.sample(own.adjust(logits, wanted, dict(adjustments), keep=False), wanted)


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
    tokens = sample(np.tile(LOGITS, (DRAWS, 1)), draws, positions=1 + slots // 100).tokens
    counts = np.bincount(tokens, minlength=VOCAB)
    assert (np.abs(counts - DRAWS * want) <= 4.5 * np.sqrt(DRAWS * want)).all()


def test_a_tiny_temperature_is_greedy():
    assert sample(LOGITS[None] * 1e4, [pack_sampling_params(1e-37)]).tokens[0] == LOGITS.argmax()


def test_applies_bias_bans_and_penalties_in_order_while_sequences_come_go_and_change_rows():
    """There are more entries and masks than go to the device at once."""
    rng, own, sequences = np.random.default_rng(1), sampler(208), {}
    for _ in range(6):
        for slot in rng.permutation(208)[: 60 if sequences else 208]:
            allowed = rng.integers(VOCAB, size=40).tolist() if slot % 3 else None
            penalties = Penalties(*rng.uniform(0.5, 2, 3), allowed) if rng.random() < 0.8 else Penalties()
            sequences[slot] = penalties, rng.integers(VOCAB, size=9 + rng.integers(3)).tolist()
            own.admit(slot, pack_sampling_params(), *sequences[slot], 9)
        slots = rng.permutation(208)[:190]
        logits, bias = rng.normal(size=(2, 208, VOCAB)).astype(np.float32)
        adjustments, want = {}, []
        for row, slot in enumerate(slots):
            (repetition, frequency, presence, allowed), tokens = sequences[slot]
            banned = rng.integers(VOCAB, size=8) if row < 19 else []
            adjustments[row] = LogitsAdjustments(
                dict(enumerate(bias[row])), token_bits(banned, VOCAB) if row < 19 else None
            )
            processor = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))
            scores = processor(torch.tensor([tokens]), torch.tensor(logits + bias)[row, None])[0].numpy()
            counts = np.bincount(tokens[9:], minlength=VOCAB)
            scores = scores - frequency * counts - presence * (counts > 0)
            scores[[*banned, *{*range(VOCAB)} - {*(allowed or range(VOCAB))}]] = -np.inf
            want.append(scores)
            tokens.append(scores.argmax())
        rows, given = RowsToSample(np.arange(190), slots, 1), jnp.asarray(logits)
        scores = own.adjust(given, rows, adjustments, keep=False)
        assert given.is_deleted()
        np.testing.assert_allclose(np.array(scores)[:190], want, atol=1e-5)
        assert own.sample(scores, rows).newest[slots].tolist() == [sequences[slot][1][-1] for slot in slots]


def test_draft_tokens_count_for_the_rows_after_them_and_for_good_only_once_accepted():
    own, zeros = sampler(), jnp.zeros((16, VOCAB))
    own.admit(3, pack_sampling_params(), Penalties(frequency=1))
    rows = RowsToSample(np.arange(3), np.full(3, 3), 1, np.array([[-1, -1], [7, -1], [7, 7]]))
    scores = own.adjust(zeros, rows, {}, keep=True)
    assert (scores[:3, 7].tolist(), scores.sum()) == ([0, -1, -2], -3)
    own.sample(scores, rows)
    own.count(rows, np.array([7, 9, *[-1] * 14], np.int32))
    assert own.adjust(zeros, rows, {}, keep=True)[0].nonzero()[0].tolist() == [7, 9]


def test_reports_a_token_beside_the_likeliest():
    order, want = np.argsort(-LOGITS), torch.tensor(LOGITS).log_softmax(0).numpy()
    ids, logprobs, ranks = sampler().logprobs(LOGITS[None], order[6:7].astype(np.int32), 1, 3)
    assert (ids.tolist(), ranks.tolist()) == ([order[[6, 0, 1, 2]].tolist()], [7])
    np.testing.assert_allclose(logprobs, want[ids], atol=1e-5)
    tokens, logprobs, _ = sample(np.tile(LOGITS, (16, 1)), [pack_sampling_params(3, seed=i) for i in range(16)])
    np.testing.assert_allclose(logprobs, want[tokens], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("ban", ["none", "bitmask", "bias", "allowed"])
def test_a_row_with_no_answer_has_a_fault_and_nan_logprobs(temperature, ban):
    logits = np.tile(LOGITS, (5, 1))
    logits[0, 3], logits[1, 3], logits[2], logits[3], logits[4, 3] = np.nan, np.inf, np.nan, -np.inf, -np.inf
    adjustment = LogitsAdjustments(
        {3: -np.inf} if ban == "bias" else {}, token_bits([3], VOCAB) if ban == "bitmask" else None
    )
    penalties = Penalties(allowed={*range(VOCAB)} - {3} if ban == "allowed" else None), ()
    params = [pack_sampling_params(temperature, top_k=1)] * 5
    tokens, logprobs, newest = sample(logits, params, *(dict.fromkeys(range(5), x) for x in (adjustment, penalties)))
    assert tokens[:5].tolist() == [NOT_FINITE, NOT_FINITE, NOT_FINITE, NO_TOKEN, logits[4].argmax()]
    assert set(newest.tolist()) <= set(range(VOCAB))
    for each in logprobs[:5], sampler().logprobs(logits, tokens[:5], 5).logprobs[:, 0]:
        assert np.isnan(each).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_extreme_bias_or_penalty_has_the_answer_that_it_tends_to(temperature):
    positive = (LOGITS > 0).nonzero()[0]
    adjustments = {
        0: LogitsAdjustments(bias={4: np.inf}),
        1: LogitsAdjustments(bias=dict.fromkeys(range(VOCAB), -np.inf) | {4: -1e300}),
        3: LogitsAdjustments(banned=token_bits(positive, VOCAB)),
        4: LogitsAdjustments(banned=token_bits(range(VOCAB), VOCAB)),
    }
    penalties = {2: (Penalties(1e-300), positive[:1]), 3: (Penalties(1e300), range(VOCAB))}
    picked = sample(np.tile(LOGITS, (5, 1)), [pack_sampling_params(temperature)] * 5, adjustments, penalties)
    least_negative = np.where(LOGITS < 0, LOGITS, -np.inf).argmax()
    assert picked.tokens[:5].tolist() == [4, 4, positive[0], least_negative, NO_TOKEN]


@pytest.mark.parametrize("most", [0, 5, 20, 300, 5000])
def test_every_number_of_logprobs_has_a_program_from_the_warm_up(most):
    warmed = [call.args[0] for call in sampler().calls(most) if isinstance(call.args[0], int)]
    assert warmed == top_buckets(most)
    assert top_bucket([0, -1], most) == most
    for wanted in range(most + 1):
        assert top_bucket([0, wanted], most) == min(top for top in warmed if top >= wanted)
