"""The sampler against Transformers' logits processors."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

from torch_tpu_bridge.caching.programs import Compiler
from torch_tpu_bridge.runtime.choice import Edits, Sampler, pack_draw, token_bits
from torch_tpu_bridge.sharding.mesh import make_mesh

DRAWS, VOCAB = 4000, 37
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
WARPERS = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP", "early_min_p": "MinP"}


@cache
def sampler(rows):
    return Sampler(Compiler(make_mesh(1)), rows, VOCAB)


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
    draws, slots = [pack_draw(**{"temperature": 1} | options, seed=i % 100) for i in range(DRAWS)], np.arange(DRAWS)
    tokens = sampler(DRAWS).choose(np.tile(LOGITS, (DRAWS, 1)), slots, draws, slots // 100, {})
    counts = np.bincount(tokens, minlength=VOCAB)
    assert (np.abs(counts - DRAWS * want) <= 4.5 * np.sqrt(DRAWS * want)).all()


def test_a_tiny_temperature_is_greedy():
    assert sampler(1).choose(LOGITS[None] * 1e4, [0], [pack_draw(1e-37)], [0], {}).tolist() == [LOGITS.argmax()]


def test_applies_bias_bans_and_penalties_in_order():
    """There are more entries than go to the device at once."""
    rng, rows = np.random.default_rng(1), 200
    logits, bias, penalties = rng.normal(size=(3, rows, VOCAB)).astype(np.float32)
    logits -= rng.choice([0, 6], (rows, 1))
    seen, banned = rng.integers(VOCAB, size=(2, rows, 20))
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor(seen), torch.tensor(logits + bias))
    want = (scores + torch.tensor(penalties)).scatter(1, torch.tensor(banned), -torch.inf).argmax(1)
    edits = {
        i: Edits(
            repetition_penalty=1.7,
            seen=token_bits(seen[i], VOCAB),
            banned=token_bits(banned[i], VOCAB),
            bias=dict(enumerate(bias[i])),
            penalties=dict(enumerate(penalties[i])),
        )
        for i in range(rows)
    }
    assert sampler(rows).choose(logits, range(rows), [pack_draw()] * rows, [0] * rows, edits).tolist() == want.tolist()


def test_reports_a_token_beside_the_likeliest():
    order = np.argsort(-LOGITS)
    ids, logprobs, ranks = sampler(1).report(LOGITS[None], order[6:7], 1, 3)
    assert (ids.tolist(), ranks.tolist()) == ([order[[6, 0, 1, 2]].tolist()], [7])
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(0).numpy()[ids], atol=1e-5)
