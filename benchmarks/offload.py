"""The time to the first token for conversations that overflow the KV cache, with offloading and without.

    python benchmarks/offload.py [MODEL]

Four conversations of 1,000 tokens take turns in a cache of 1,536, so each has been evicted when its turn comes again.
A turn adds 20 tokens. Each figure is the median of the turns after the first.
"""

import argparse
import random
import statistics
import time

from vllm import LLM, SamplingParams

CONVERSATIONS, FIRST_TOKENS, TURN_TOKENS, CACHE_TOKENS, LATER_TURNS = 4, 1000, 20, 1536, 2
PAGE_SIZE = 32


def first_tokens(llm: LLM) -> tuple[float, list[int]]:
    """The median seconds of a later turn, and every turn's token."""
    rng = random.Random(0)
    conversations = [rng.choices(range(100, 1000), k=FIRST_TOKENS) for _ in range(CONVERSATIONS)]
    seconds = []
    tokens = []
    for conversation in conversations * (1 + LATER_TURNS):
        start = time.perf_counter()
        (result,) = llm.generate([conversation], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        seconds.append(time.perf_counter() - start)
        tokens += result.outputs[0].token_ids
        conversation += rng.choices(range(100, 1000), k=TURN_TOKENS)
    return statistics.median(seconds[CONVERSATIONS:]), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    sizes = {"max_model_len": 1280, "block_size": PAGE_SIZE, "num_gpu_blocks_override": CACHE_TOKENS // PAGE_SIZE}
    engines = (LLM(model, dtype="float32", max_num_seqs=4, kv_offloading_size=size, **sizes) for size in (None, 1))
    (without, expected), (offloaded, tokens) = map(first_tokens, engines)
    print(f"{offloaded:.2f} s with offloading, and {without:.2f} s without: {without / offloaded:.1f}x as fast.")
    assert tokens == expected


if __name__ == "__main__":
    main()
