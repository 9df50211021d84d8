"""Speculation with a draft model beside plain decoding: greedy, one sequence at a time, warm.

    python benchmarks/draft_model.py [MODEL] [--draft D] [--quantization Q] [--tokens N] [--dtype D] [--rounds N]
                                     [--new N]

By default SmolLM2 is drafted by its own int4 copy. The two engines take turns, and each speed is the median of its
rounds. In bfloat16, rounding may tip a near tie, after which the two answers differ.
"""

import argparse
from functools import partial

from generate import median_seconds
from vllm import LLM, SamplingParams

QUESTIONS = (
    "Tell me about the history of the printing press.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
)
LIMITS = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 16, "enable_prefix_caching": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="by default the model itself")
    parser.add_argument("--quantization", default="int4", help="the draft's, or auto for as it is saved")
    parser.add_argument("--tokens", type=int, default=3, help="draft tokens in a step")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new", type=int, default=48, help="tokens in an answer")
    args = parser.parse_args()

    speculation = {
        "method": "draft_model",
        "model": args.draft or args.model,
        "quantization": args.quantization,
        "num_speculative_tokens": args.tokens,
    }
    engine = partial(LLM, args.model, dtype=args.dtype, disable_log_stats=False, **LIMITS)
    plain = engine()
    drafted = engine(speculative_config=speculation)
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    params = SamplingParams(temperature=0, max_tokens=args.new, ignore_eos=True)
    answers = {}

    def answer(llm: LLM) -> None:
        answers[llm] = [each.outputs[0].token_ids for each in llm.chat(conversations, params, use_tqdm=False)]

    without, with_draft = median_seconds([partial(answer, plain), partial(answer, drafted)], args.rounds)
    metrics = {metric.name: getattr(metric, "value", 0) for metric in drafted.get_metrics()}
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"]
    rate = accepted / metrics["vllm:spec_decode_num_draft_tokens"]
    per_step = 1 + accepted / metrics["vllm:spec_decode_num_drafts"]
    same = sum(a == b for a, b in zip(answers[plain], answers[drafted], strict=True))
    tokens = args.new * len(QUESTIONS)
    print(f"Acceptance: {rate:.1%} of the draft tokens, and {per_step:.2f} tokens a step.")
    ratio = without / with_draft
    print(f"Speed: {tokens / with_draft:.1f} tokens/s, and {tokens / without:.1f} without: {ratio:.2f}x.")
    print(f"Output: {same} of {len(QUESTIONS)} answers are the same, token for token.")


if __name__ == "__main__":
    main()
