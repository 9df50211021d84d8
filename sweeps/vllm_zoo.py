"""Serve every checkpoint that make_zoo.py wrote through vLLM, and hold it against eager PyTorch.

    python sweeps/vllm_zoo.py ZOO_DIR [MODEL_TYPE ...] [--tensor-parallel N]

A model matches if three prompts in one batch give the reference's greedy tokens, with log-probabilities within 2e-3.
A refusal is reported. A wrong answer fails the run. MODEL_IMPL_TYPE is honoured.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from zoo import agrees, arguments, chosen


def in_this_process() -> None:
    """Make vLLM's engines run in this process, quietly and on loopback."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


def answers_of(results: list[Any]) -> list[tuple[list[int], list[float]]]:
    """The tokens of each of vLLM's results, and their log-probabilities."""
    outputs = [result.outputs[0] for result in results]
    return [
        (list(each.token_ids), [row[token].logprob for row, token in zip(each.logprobs, each.token_ids, strict=True)])
        for each in outputs
    ]


def verdict(folder: Path, devices: int) -> tuple[str, str]:
    import jax
    from vllm import LLM, SamplingParams

    cases = json.loads((folder / "reference.json").read_text())
    greedy = SamplingParams(temperature=0, max_tokens=len(cases[0]["tokens"]), logprobs=0, ignore_eos=True)
    options = {"dtype": "float32", "max_model_len": 64, "enforce_eager": True}
    try:
        llm = LLM(str(folder), tensor_parallel_size=devices, skip_tokenizer_init=True, **options)
    except Exception as error:
        return "refused", " ".join(str(error).split())[:200]
    try:
        (origin,) = llm.apply_model(lambda module: type(module).__module__.partition(".")[0])
        results = llm.generate([{"prompt_token_ids": case["prompt"]} for case in cases], greedy, use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
        jax.clear_caches()
    if not agrees(cases, answers_of(results)):
        return "WRONG", f"with the class from {origin}"
    return f"matches with the class from {origin}", ""


def main() -> int:
    args = arguments(__doc__).parse_args()
    in_this_process()
    counts = Counter()
    for name in chosen(args):
        outcome, detail = verdict(args.zoo / name, args.tensor_parallel)
        counts[outcome] += 1
        print(f"{name}: {outcome} {detail}", flush=True)
    print(f"Of {counts.total()}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts["WRONG"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
