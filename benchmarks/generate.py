"""Generate on this machine's CPU, beside Transformers: 32 tokens in and 64 out, greedy, in bfloat16, warm.

    python benchmarks/generate.py [MODEL]

The contenders take turns, and each figure is the median of its rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import torch_tpu_bridge as ttb

PROMPT, NEW, ROUNDS = 32, 64, 7


def median_seconds(contenders: list[Callable[[], Any]]) -> list[float]:
    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    _warm_up, *rounds = [list(map(seconds, contenders)) for _ in range(1 + ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    longest = eager.config.max_position_embeddings
    long, short = (ttb.load(name, dtype="bfloat16", max_model_len=length) for length in (longest, longest // 10))
    for batch in 1, 16:
        ids = torch.randint(100, 1000, (batch, PROMPT), generator=torch.Generator().manual_seed(0))
        options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
        contenders = [partial(eager.generate, ids, attention_mask=torch.ones_like(ids), **options)]
        options = {"max_new_tokens": NEW, "temperature": 0, "ignore_eos": True}
        contenders += [partial(model.generate, ids.tolist(), **options) for model in (long, short)]
        theirs, ours, shorter = (batch * NEW / seconds for seconds in median_seconds(contenders))
        print(f"Batch {batch}: {ours:.1f} tokens/s, and Transformers {theirs:.1f}: {ours / theirs:.2f}x.", end=" ")
        print(f"A tenfold max_model_len changes the time by {shorter / ours - 1:+.1%}.")


if __name__ == "__main__":
    main()
