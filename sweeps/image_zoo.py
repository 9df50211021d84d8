"""Show pictures to every checkpoint that make_image_zoo.py wrote, and hold it against Transformers.

    python sweeps/image_zoo.py ZOO_DIR [MODEL_TYPE ...] [--tensor-parallel N] [--vllm | --write docs/image-models.md]

A model matches if two prompts in one batch give the reference's greedy tokens, with log-probabilities within 2e-3.
A refusal is reported. A wrong answer fails the run.
"""

import json
import math
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import transformers
from image_recipes import NOT_IMAGE_TO_TEXT, RECIPES
from make_image_zoo import LONGEST, NEW_TOKENS, pixel_sum, prompt_of
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from vllm_zoo import answers_of, in_this_process
from zoo import TOLERANCE, agrees, arguments, chosen, without_locations

LIMITS = {"dtype": "float32", "max_model_len": LONGEST, "max_num_batched_tokens": LONGEST, "max_num_seqs": 2}
PAGE = """\
# Image models

`sweeps/image_zoo.py` writes this page. Of the {listed} image-text-to-text model types that Transformers {version}
lists, {built} continue a prompt with pictures. **{matches} of those match Transformers through `load`.** {refused} are
refused, and {wrong} give a wrong answer. The other {others} are [not run](#not-run).
[Fewer match through vLLM](features.md#images).

Each is a tiny checkpoint with random weights and the architecture's own processor, run in float32 on {devices}
simulated CPU devices. It matches if two prompts in one batch give the greedy tokens of `generate`, with
log-probabilities within {tolerance}. One prompt has a picture, and the other has two, where the model takes several.

```sh
python sweeps/make_image_zoo.py images
python sweeps/image_zoo.py images --tensor-parallel {devices} --write docs/image-models.md
```

| Architecture | Result | Why it takes no images, or why its encoder runs partly on the host |
|---|---|---|
"""
ORACLES = """
## Where Transformers disagrees with itself

The reference for these is `forward`, with an uncached pass for each token.

| Architecture | Why |
|---|---|
"""
NOT_RUN = """
## Not run

| Architecture | Why |
|---|---|
"""


class Verdict(NamedTuple):
    result: str
    reason: str = ""


def through_load(folder: Path, devices: int) -> Verdict:
    import torch_tpu_bridge as ttb

    cases = json.loads((folder / "reference.json").read_text())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            model = ttb.load(folder, tensor_parallel=devices, cache_tokens=4 * LONGEST, **LIMITS)
            answers = model.generate([prompt_of(case) for case in cases], max_new_tokens=NEW_TOKENS, ignore_eos=True)
        except ttb.UnsupportedError as error:
            reason = next((str(each.message) for each in warned if "only text" in str(each.message)), str(error))
            return Verdict("refused", reason.split("only text here. ")[-1])
    if not agrees(cases, [(each.token_ids, each.logprobs) for each in answers]):
        return Verdict("WRONG")
    reasons = [str(each.message).partition("on the host, which is slower. ")[2] for each in warned]
    reason = next(filter(None, reasons), "")
    return Verdict("matches, partly on the host" if reason else "matches", reason)


def through_vllm(folder: Path, devices: int) -> Verdict:
    """vLLM prepares a prompt with a processor of its own, which may need the tokens of the published tokenizer."""
    from vllm import LLM, SamplingParams

    from torch_tpu_bridge.runtime.vision.encoder import VisionEncoder

    cases = json.loads((folder / "reference.json").read_text())
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0}, "enforce_eager": True}
    llm = None
    try:
        llm = LLM(str(folder), tensor_parallel_size=devices, kv_cache_memory_bytes=2**26, **LIMITS, **options)
        with mock.patch.object(VisionEncoder, "encode", autospec=True, side_effect=VisionEncoder.encode) as encode:
            results = llm.generate([prompt_of(case) for case in cases], greedy, use_tqdm=False)
    except Exception as error:
        return Verdict("refused", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
    for result in results:
        if result.outputs[0].finish_reason == "error":
            return Verdict("refused", str(result.outputs[0].stop_reason))
    if agrees(cases, answers_of(results)):
        return Verdict("matches")
    if any(result.prompt_token_ids != case["ids"] for result, case in zip(results, cases, strict=True)):
        return Verdict("not comparable", "vLLM's processor gives other tokens than Transformers'.")
    pixels = sum(pixel_sum(call.args[1]) for call in encode.call_args_list)
    if not math.isclose(pixels, sum(case["pixel_sum"] for case in cases), rel_tol=1e-6):
        return Verdict("not comparable", "vLLM's processor gives other pixels than Transformers'.")
    return Verdict("WRONG")


def page(verdicts: dict[str, Verdict], devices: int) -> str:
    counts = Counter(verdict.result.partition(",")[0].lower() for verdict in verdicts.values())
    others = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - verdicts.keys())
    facts = {"listed": len(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES), "built": len(verdicts), "others": len(others)}
    facts |= {outcome: counts[outcome] for outcome in ("matches", "refused", "wrong")}
    untested = "Untested: the sweep had no checkpoint of it."
    lines = [PAGE.format(version=transformers.__version__, tolerance=TOLERANCE, devices=devices, **facts)]
    lines += [row(name, verdict) for name, verdict in verdicts.items()]
    lines += [ORACLES]
    lines += [f"| {name} | {each.generate_differs} |\n" for name, each in RECIPES.items() if each.generate_differs]
    lines += [NOT_RUN]
    lines += [f"| {name} | {NOT_IMAGE_TO_TEXT.get(name, untested)} |\n" for name in others]
    return "".join(lines)


def row(name: str, verdict: Verdict) -> str:
    reason = re.sub(r"^\w+ cannot be paged\.", "It cannot be paged.", without_locations(verdict.reason))
    return f"| {name} | {verdict.result} | {reason} |\n"


def main() -> int:
    parser = arguments(__doc__)
    door = parser.add_mutually_exclusive_group()
    door.add_argument("--vllm", action="store_true", help="go through vLLM, and not `load`")
    door.add_argument("--write", type=Path, help="write the results here, as Markdown")
    args = parser.parse_args()
    names = chosen(args)
    in_this_process()
    import jax

    warnings.simplefilter("ignore")
    verdicts = {}
    for name in names:
        verdicts[name] = (through_vllm if args.vllm else through_load)(args.zoo / name, args.tensor_parallel)
        jax.clear_caches()
        print(row(name, verdicts[name]), end="", flush=True)
    counts = Counter(verdict.result for verdict in verdicts.values())
    print(f"Of {len(names)}:", ", ".join(f"{count} {result}" for result, count in counts.most_common()))
    if args.write:
        args.write.write_text(page(verdicts, args.tensor_parallel))
    return 1 if counts["WRONG"] or not names else 0


if __name__ == "__main__":
    sys.exit(main())
