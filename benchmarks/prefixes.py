"""What a shared prompt costs in `generate`, as a multiple of one prefill, with the prefix cache and without.

    python benchmarks/prefixes.py [MODEL] [--tokens N]

Each round has a new prompt, and each figure is the median of the rounds. Every sample is of one token.
"""

import argparse
import statistics
import time

import numpy as np

import torch_tpu_bridge as ttb

SAMPLES, ROUNDS = 8, 3


def seconds(model: ttb.Model, prompts: list[list[int]]) -> float:
    start = time.perf_counter()
    model.generate(prompts, max_new_tokens=1, temperature=1.0)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1000)
    arguments = parser.parse_args()
    plain, caching = (ttb.load(arguments.model, enable_prefix_caching=enabled) for enabled in (False, True))
    prompts = np.random.default_rng(0).integers(100, 1000, (1 + ROUNDS, 2, arguments.tokens)).tolist()
    rounds = [
        {
            "One prefill, with no prefix cache": seconds(plain, [first]),
            f"{SAMPLES} samples, with no prefix cache": seconds(plain, [first] * SAMPLES) if index else 0,
            "One prefill": seconds(caching, [first]),
            "The same prompt in a later call": seconds(caching, [first]),
            f"{SAMPLES} samples": seconds(caching, [second] * SAMPLES),
        }
        for index, (first, second) in enumerate(prompts)
    ]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, or {median / next(iter(medians.values())):.2f} prefills")


if __name__ == "__main__":
    main()
