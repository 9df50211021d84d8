"""Serve every checkpoint that make_zoo.py wrote through vLLM, and hold it against eager PyTorch.

    uv run sweeps/vllm_zoo.py ZOO_DIR [MODEL_TYPE ...] [--tensor-parallel N]

A model matches if three prompts in one batch give the reference's greedy tokens, with log-probabilities within 2e-3.
A refusal is reported. A wrong answer fails the run. MODEL_IMPL_TYPE is honoured.
"""

import argparse
import json
import os
import sys
from collections import Counter
from pathlib import Path

TOLERANCE = 2e-3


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
    for case, result in zip(cases, results, strict=True):
        got = result.outputs[0]
        logprobs = (row[token].logprob for row, token in zip(got.logprobs, got.token_ids, strict=True))
        close = all(abs(a - b) <= TOLERANCE for a, b in zip(logprobs, case["logprobs"], strict=True))
        if list(got.token_ids) != case["tokens"] or not close:
            return "WRONG", f"with the class from {origin}"
    return f"matches with the class from {origin}", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    args = parser.parse_args()
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(args.tensor_parallel))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    counts = Counter()
    for name in args.model_types or sorted(path.parent.name for path in args.zoo.glob("*/reference.json")):
        outcome, detail = verdict(args.zoo / name, args.tensor_parallel)
        counts[outcome] += 1
        print(f"{name}: {outcome} {detail}", flush=True)
    print(f"Of {counts.total()}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts["WRONG"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
