"""The time that a token of beam search takes through `ttb.compile`, beside eager PyTorch, on this machine.

    python benchmarks/beam_search.py [--tokens 64]

t5-small searches four beams for each of four texts. Each figure is the median of its rounds. A CPU device shares the
host's memory, so keeping the cache there saves less than it would on a TPU.
"""

import argparse
import statistics
import time
from typing import Any

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import torch_tpu_bridge as ttb

MODEL = "google-t5/t5-small"
TEXT = "summarize: " + "The house is wonderful, and so is the garden behind it. " * 10
ROUNDS = 5


def milliseconds_a_token(model: Any, inputs: Any, tokens: int) -> float:
    start = time.perf_counter()
    model.generate(**inputs, num_beams=4, min_new_tokens=tokens, max_new_tokens=tokens)
    return (time.perf_counter() - start) * 1000 / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=64)
    tokens = parser.parse_args().tokens
    module = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    inputs = AutoTokenizer.from_pretrained(MODEL)([TEXT] * 4, return_tensors="pt")
    for name, model in ("Eager PyTorch", module), ("ttb.compile", ttb.compile(module)):
        _warm_up, *rounds = [milliseconds_a_token(model, inputs, tokens) for _ in range(1 + ROUNDS)]
        print(f"{name}: {statistics.median(rounds):.1f} ms a token.")


if __name__ == "__main__":
    main()
