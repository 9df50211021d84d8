"""Load every checkpoint that make_zoo.py wrote, and hold it against eager PyTorch.

    python sweeps/zoo.py ZOO_DIR [MODEL_TYPE ...] [--tensor-parallel N] [--write docs/models.md]

A model matches if three prompts in one batch give the reference's greedy tokens, with log-probabilities within 2e-3.
A refusal is reported. A wrong answer fails the run.
"""

import argparse
import json
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

TOLERANCE = 2e-3
PAGE = """\
# Models

`sweeps/zoo.py` writes this page. Of the {listed} causal model types that Transformers {version} lists,
**{matching} match eager PyTorch**: {paged} on the paged route and {dense} on the dense one. {refused} are refused when
loading, and {wrong} give a wrong answer. The other {others} are [not run](#not-run).
[Published checkpoints](published.md) has the results for real configs.

Each is a tiny checkpoint with random weights, run in float32 on {devices} simulated CPU devices. It matches if three
prompts in one batch give eager PyTorch's greedy tokens, with log-probabilities within {tolerance}. For a real
checkpoint, run `torch-tpu-bridge check MODEL`.

```sh
python sweeps/make_zoo.py zoo
python sweeps/zoo.py zoo --tensor-parallel {devices} --write docs/models.md
```

| Architecture | Route | Result | Why it is not paged, or not run |
|---|---|---|---|
"""
ORACLES = """
## Where Transformers disagrees with itself

The reference is `generate`, checked against one uncached pass over the whole sequence. For these the two differ. The
reference is then `forward`, with an uncached pass for each token, or `generate` alone.

| Architecture | Reference | Why they differ |
|---|---|---|
"""
NOT_RUN = """
## Not run

| Architecture | Why |
|---|---|
"""


class Verdict(NamedTuple):
    route: str
    result: str
    reason: str


def agrees(cases: list[dict[str, Any]], answers: list[tuple[list[int], list[float]]]) -> bool:
    return all(
        tokens == case["tokens"] and all(abs(a - b) <= TOLERANCE for a, b in zip(scores, case["logprobs"], strict=True))
        for case, (tokens, scores) in zip(cases, answers, strict=True)
    )


def verdict(folder: Path, devices: int) -> Verdict:
    import torch_tpu_bridge as ttb

    cases = json.loads((folder / "reference.json").read_text())
    try:
        model = ttb.load(folder, dtype="float32", tensor_parallel=devices, max_num_batched_tokens=64)
    except ttb.UnsupportedError as error:
        return Verdict("", "refused", str(error).partition(" is not supported. ")[2] or str(error))
    results = model.generate([case["prompt"] for case in cases], max_new_tokens=len(cases[0]["tokens"]), temperature=0)
    matches = agrees(cases, [(result.token_ids, result.logprobs) for result in results])
    return Verdict(
        model.route, "matches" if matches else "WRONG", " ".join(model.route_reasons) * (model.route != "paged")
    )


def without_locations(reason: str) -> str:
    """A refusal without the modules and files that it names in parentheses."""
    return re.sub(r" \((in|\w+ in) [^()]*(\([^()]*\)[^()]*)*\)", "", reason)


def last_sections(not_run: list[str]) -> str:
    """The end of the page, from the tables in make_zoo.py."""
    import make_zoo

    oracles = (f"| {name} | `{source}` | {reason} |\n" for name, (source, reason) in sorted(make_zoo.ORACLES.items()))
    untested = "Untested: the sweep had no checkpoint of it."
    reasons = (f"| {name} | {make_zoo.NOT_TEXT_GENERATORS.get(name, untested)} |\n" for name in not_run)
    return "".join([ORACLES, *oracles, NOT_RUN, *reasons])


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    return parser


def chosen(args: argparse.Namespace) -> list[str]:
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(args.tensor_parallel))
    return args.model_types or sorted(path.parent.name for path in args.zoo.glob("*/reference.json"))


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("--write", type=Path, help="write the results here, as Markdown")
    args, rows, counts = parser.parse_args(), [], Counter()
    names = chosen(args)
    import jax
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    warnings.simplefilter("ignore")
    for name in names:
        route, result, reason = verdict(args.zoo / name, args.tensor_parallel)
        jax.clear_caches()
        counts[route if result == "matches" else result.lower()] += 1
        reason = without_locations(reason).removeprefix("It cannot be paged. ")
        rows.append(f"| {name} | {route} | {result} | {reason} |\n")
        print(rows[-1], end="", flush=True)
    print(f"Of {len(names)}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if args.write:
        others = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - names)
        rows.append(last_sections(others))
        facts = {"matching": counts["paged"] + counts["dense"], "devices": args.tensor_parallel}
        facts |= {"listed": len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), "others": len(others)}
        facts |= {outcome: counts[outcome] for outcome in ("paged", "dense", "refused", "wrong")}
        args.write.write_text(
            PAGE.format(version=transformers.__version__, tolerance=TOLERANCE, **facts) + "".join(rows)
        )
    return 1 if counts["wrong"] or not names else 0


if __name__ == "__main__":
    sys.exit(main())
