"""The sampler against Transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from torch_tpu_bridge.runtime.sampling import Repetition, Sampling, sample

DRAWS, VOCAB = 4000, 37
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)


def sampling(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    values = (np.full(rows, x, t) for x, t in [(temperature, "f"), (top_k, "i"), (top_p, "f"), (min_p, "f")])
    seeds = np.stack([np.zeros(rows), np.arange(rows) % 100], 1).astype(np.uint32)
    return Sampling(*values, seeds, np.arange(rows, dtype=np.int32) // 100)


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
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_from_the_distribution_that_transformers_would(options):
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    want = scores.softmax(-1)[0].numpy()
    tokens, logprobs = sample(np.tile(LOGITS, (DRAWS, 1)), sampling(DRAWS, **options))
    counts = np.bincount(tokens, minlength=VOCAB)
    assert (np.abs(counts - DRAWS * want) <= 4.5 * np.sqrt(DRAWS * want)).all()
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(-1).numpy()[tokens], atol=1e-5)


def test_a_tiny_temperature_is_greedy():
    tokens, _ = sample(np.tile(LOGITS * 1e4, (8, 1)), sampling(8, temperature=1e-37))
    assert tokens.tolist() == [LOGITS.argmax()] * 8


def test_penalizes_repetition_as_transformers_does():
    rng = np.random.default_rng(1)
    logits = (rng.normal(size=(50, VOCAB)) - rng.choice([0, 4], (50, 1))).astype(np.float32)
    history = rng.integers(VOCAB, size=(50, 20))
    seen = np.packbits([np.isin(range(VOCAB), row) for row in history], 1)
    want = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor(history), torch.tensor(logits)).argmax(1)
    tokens, _ = sample(logits, sampling(50, temperature=0), Repetition(np.full(50, 1.7, "f"), seen))
    assert tokens.tolist() == want.tolist() != logits.argmax(1).tolist()
