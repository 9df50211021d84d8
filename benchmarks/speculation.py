"""n-gram speculation beside the same engine without it: one sequence, greedy, in bfloat16, warm.

    python benchmarks/speculation.py

The two take turns, and each figure is the median of its rounds.
"""

from functools import partial

from generate import median_seconds
from vllm import LLM, SamplingParams

MODEL, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
PROMPTS = {
    "repetitive": "The quick brown fox jumps over the lazy dog, and then it runs back home. " * 3,
    "ordinary": "The history of the printing press begins",
}


def main() -> None:
    guessing = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    engines = [
        LLM(MODEL, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=64, speculative_config=each)
        for each in (None, guessing)
    ]
    params = SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
    for name, prompt in PROMPTS.items():
        plain, guessed = median_seconds([partial(llm.generate, prompt, params, use_tqdm=False) for llm in engines])
        print(f"{name}: {NEW / guessed:.1f} tokens/s, and {NEW / plain:.1f} without: {plain / guessed:.2f}x.")


if __name__ == "__main__":
    main()
