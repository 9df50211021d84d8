"""Hold `load` and vLLM against eager PyTorch on the configs of real checkpoints.

    python sweeps/published.py FOLDER [NAME ...] [--tensor-parallel N] [--write docs/published.md]

FOLDER has a folder for each checkpoint, with its config.json and any hf_quant_config.json. Each is traced at its true
size. A copy with smaller sizes and random weights, quantized as the original is, then runs through both front doors,
with prompts that end before, at and past its windows and RoPE threshold. A refusal is reported. A wrong answer, a
crash, or a trace that takes over 2 GB fails the run. Each checkpoint has a process of its own.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

TOLERANCE = 2e-3
MOST_MEMORY = 2e9
NEW_TOKENS = 4
LIMITS = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 16, "max_num_seqs": 4}
PAGE = """\
# Published checkpoints

`sweeps/published.py` writes this page, from the configs of {total} real checkpoints.
**{load} match eager PyTorch through `load`, and {vllm} through vLLM.** The rest are refused, and {wrong} are wrong.

Each config is first traced at its true size with no weights, which gives its route and the process's peak memory. Then
only its sizes are cut: layers, heads, experts, MLPs, vocabulary, windows and the RoPE threshold. That copy keeps every
flag and spelling, and gets random weights in the checkpoint's quantization format. It runs in float32 on {devices}
simulated CPU device(s). It matches if prompts that end before, at and past each window and the RoPE threshold give
eager PyTorch's greedy tokens, with log-probabilities within {tolerance}. No real weights are read.

```sh
python sweeps/published.py CONFIGS --tensor-parallel {devices} --write docs/published.md
```

`CONFIGS` has a folder for each checkpoint, with its `config.json` and any `hf_quant_config.json`.

| Checkpoint | Route | Tracing, GB | `load` | vLLM | Why it is refused, or why vLLM runs the generic wrapper |
|---|---|---|---|---|---|
"""

type Answers = list[tuple[list[int], list[float]]]


def largest_error(eager: Any, prompts: list[list[int]], answers: Answers) -> float:
    """Of the log-probabilities, and of how far a chosen token is from eager's best."""
    import torch

    errors = []
    for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = eager(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits
        table = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        want = table[range(NEW_TOKENS), tokens]
        errors += [(want - torch.tensor(logprobs)).abs(), table.amax(1) - want]
    return torch.cat(errors).nan_to_num(torch.inf).max().item()


def through_load(folder: Path, prompts: list[list[int]], devices: int) -> tuple[Answers, str]:
    import torch_tpu_bridge as ttb

    model = ttb.load(folder, tensor_parallel=devices, compile_cache=False, **LIMITS)
    completions = model.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
    return [(each.token_ids, each.logprobs) for each in completions], ""


def through_vllm(folder: Path, prompts: list[list[int]], devices: int) -> tuple[Answers, str]:
    """Also return why it runs as the generic wrapper, if it does."""
    from unittest import mock

    from vllm import LLM, SamplingParams

    from torch_tpu_bridge.vllm_plugin.models import selection

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "additional_config": {"compile_cache": False}}
    with mock.patch.object(selection.logger, "info") as log:
        llm = LLM(str(folder), tensor_parallel_size=devices, **LIMITS, **options)
    choice = next(call.args[2] for call in log.call_args_list if "runs as" in call.args[0])
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    answers = []
    for output in (result.outputs[0] for result in results):
        logprobs = [row[token].logprob for row, token in zip(output.logprobs, output.token_ids, strict=True)]
        answers.append((list(output.token_ids), logprobs))
    return answers, "" if choice.model.implementation.startswith("vLLM's") else choice.reason


def examine(published: Path, devices: int) -> dict[str, Any]:
    import torch
    from cut_checkpoint import ROPE_THRESHOLD, make_checkpoint

    import torch_tpu_bridge as ttb

    try:
        route = ttb.is_backend_compatible(published).route
    except ttb.CheckpointError:
        route = None
    found = {"route": route or "none", "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
    generator = torch.Generator().manual_seed(1)
    lengths = 5, ROPE_THRESHOLD - 2, ROPE_THRESHOLD + 37
    prompts = [torch.randint(20, 1000, (length,), generator=generator).tolist() for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        eager = make_checkpoint(published, Path(folder))
        refusals = ttb.UnsupportedError if eager else (OSError, ValueError)  # with no model, the config is at fault
        for door, run in ("load", through_load), ("vllm", through_vllm):
            try:
                answers, note = run(Path(folder), prompts, devices)
            except refusals as error:
                found[door] = "refused"
                note = str(error).replace(folder, "the copy")
            else:
                error = largest_error(eager, prompts, answers)
                found[door] = "matches" if error <= TOLERANCE else f"WRONG by {error:.2g}"
            found["note"] = found.get("note") or note
    return found


def examine_apart(args: argparse.Namespace, name: str) -> dict[str, Any]:
    command = [sys.executable, __file__, args.folder, name, "--here", f"--tensor-parallel={args.tensor_parallel}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    print(done.stderr[-3000:], file=sys.stderr)
    return {"route": "", "memory": 0, "load": "CRASHED", "vllm": "CRASHED", "note": ""}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--write", type=Path, help="write the results here, as Markdown")
    parser.add_argument("--here", action="store_true", help="examine one in this process, and print JSON")
    args = parser.parse_args()
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(args.tensor_parallel))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # they compile for longer than they run
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if args.here:
        warnings.simplefilter("ignore")
        print(json.dumps(examine(args.folder / args.names[0], args.tensor_parallel)))
        return 0

    names = args.names or sorted((path.parent.name for path in args.folder.glob("*/config.json")), key=str.lower)
    rows = []
    counts = Counter()
    for name in names:
        found = examine_apart(args, name)
        for door in "load", "vllm":
            counts[door] += found[door] == "matches"
            counts["wrong"] += found[door] not in ("matches", "refused")
        counts["large"] += found["memory"] > MOST_MEMORY
        native = " as its own class" * (found["vllm"] == "matches" and not found["note"])
        note = re.sub(r" \((in|\w+ in) [^()]*\)", "", found["note"]).removeprefix("vLLM's class cannot be used: ")
        cells = name, found["route"], f"{found['memory'] / 1e9:.1f}", found["load"], found["vllm"] + native, note
        rows.append(f"| {' | '.join(cells)} |\n")
        print(rows[-1], end="", flush=True)
    print(f"Of {len(names)}: {counts['load']} match through load and {counts['vllm']} through vLLM.", end=" ")
    print(f"{counts['wrong']} runs are wrong or crash, and {counts['large']} traces take over 2 GB.")
    if args.write:
        facts = {name: counts[name] for name in ("load", "vllm", "wrong")}
        page = PAGE.format(total=len(names), devices=args.tensor_parallel, tolerance=TOLERANCE, **facts)
        args.write.write_text(page + "".join(rows))
    return 1 if counts["wrong"] or counts["large"] or not names else 0


if __name__ == "__main__":
    sys.exit(main())
