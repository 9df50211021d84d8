"""Compiles and seconds for inputs of mixed length, under `ttb.compile` and in eager PyTorch, on this machine's devices.

    python benchmarks/shared_programs.py [--language-model NAME] [--encoder NAME] [--batch-size N]

lm-eval's `HFLM` scores 100 requests, and sentence-transformers encodes 20 batches of 1 to 32 texts. The compile cache
is off. The first pass pays for the traces and compiles, and the second has the same inputs.
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_tpu_bridge as ttb

type Work = Callable[[], np.ndarray]

WORDS = "the cat sat on a warm mat while rain fell over an old town near its river".split()  # noqa: SIM905


def text(rng: random.Random, most_words: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(2, most_words)))


def scoring(model: torch.nn.Module, tokenizer: Any, batch_size: int) -> Work:
    """The log-likelihoods of 100 continuations."""
    rng = random.Random(0)
    requests = [Instance("loglikelihood", {}, (text(rng, 100), f" {text(rng, 5)}"), index) for index in range(100)]
    harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    return lambda: np.array([score for score, _ in harness.loglikelihood(requests, disable_tqdm=True)])


def encoding(encoder: SentenceTransformer) -> Work:
    """The embeddings of 20 batches."""
    rng = random.Random(0)
    batches = [[text(rng, most) for _ in range(rng.randint(1, 32))] for most in rng.choices(range(4, 100), k=20)]
    return lambda: np.concatenate([encoder.encode(batch) for batch in batches])


def measured(work: Work) -> tuple[np.ndarray, int, float]:
    """Its result, how many programs JAX compiled for it, and its seconds."""
    events = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    start = time.perf_counter()
    try:
        result = work()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return result, sum("backend_compile" in event for event in events), time.perf_counter() - start


def compare(title: str, eager: Work, compiled: Work) -> None:
    want, _, eager_seconds = measured(eager)
    got, first_compiles, first_seconds = measured(compiled)
    _, later_compiles, later_seconds = measured(compiled)
    print(
        f"{title}: eager {eager_seconds:.1f} s. First pass {first_seconds:.1f} s with {first_compiles} compiles, "
        f"second {later_seconds:.1f} s with {later_compiles}. Largest difference {np.abs(got - want).max():.1e}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=8, help="lm-eval's")
    arguments = parser.parse_args()
    print("On", jax.devices()[0].device_kind)
    model = AutoModelForCausalLM.from_pretrained(arguments.language_model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(arguments.language_model)
    models = model, ttb.compile(model, compile_cache=False)
    compare("lm-eval", *(scoring(each, tokenizer, arguments.batch_size) for each in models))
    encoder = SentenceTransformer(arguments.encoder, device="cpu")
    compare("sentence-transformers", encoding(encoder), encoding(ttb.compile(encoder, compile_cache=False)))


if __name__ == "__main__":
    main()
