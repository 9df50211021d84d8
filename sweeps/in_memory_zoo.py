"""Holds a compiled model's `generate`, and `load` of a model in memory, to Transformers, for each tiny causal model.

    python sweeps/in_memory_zoo.py [MODEL_TYPE ...] [--every N]

A model is saved and opened with `from_pretrained`, as a user's would be. It then samples from a left-padded batch,
and a prompt is scored. Other tokens or scores than Transformers' are WRONG, and so is any error but a refusal.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

import jax
import make_zoo
import torch
import transformers

import torch_tpu_bridge as ttb

IDS = torch.tensor([[0, 0, 0, 0, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "max_new_tokens": 4, "do_sample": True}


def opened(model_type: str, folder: str) -> Any:
    torch.manual_seed(0)
    model = make_zoo.tiny_model(model_type, {})
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def sampled(model: Any) -> list[list[int]]:
    torch.manual_seed(0)
    return model.generate(**INPUTS).tolist()


def generate_verdict(model: Any, expected: list[list[int]], reasons: BufferingHandler) -> str:
    reasons.flush()
    assert sampled(ttb.compile(model, compile_cache=False)) == expected, "other tokens"
    return "general" if any("general path" in record.getMessage() for record in reasons.buffer) else "paged"


def load_verdict(model: Any) -> str:
    prompt = IDS[1]
    logprobs = model(prompt[None], use_cache=False).logits[0].log_softmax(-1)
    loaded = ttb.load(model, tensor_parallel=1, max_model_len=32, max_num_seqs=2, compile_cache=False)
    expected = logprobs[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(loaded.score(prompt.tolist())[0]), expected, atol=2e-3, rtol=0)
    return loaded.route


def judged(check: Callable[..., str], *arguments: Any) -> tuple[str, str]:
    try:
        return check(*arguments), ""
    except Exception as error:
        verdict = "refused" if isinstance(error, ttb.BridgeError) else "WRONG"
        return verdict, f" ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth model")
    args = parser.parse_args()
    names = args.names or sorted(
        make_zoo.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - make_zoo.NOT_TEXT_GENERATORS.keys()
    )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    reasons = BufferingHandler(sys.maxsize)
    logger = logging.getLogger("torch_tpu_bridge")
    logger.addHandler(reasons)
    logger.setLevel(logging.INFO)
    counts = {"generate": Counter[str](), "load": Counter[str]()}
    for name in names[:: args.every]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = opened(name, folder)
                expected = sampled(model)
            except Exception as error:
                print(f"{name}: Transformers cannot run it ({type(error).__name__})", flush=True)
                continue
            found = {
                "generate": judged(generate_verdict, model, expected, reasons),
                "load": judged(load_verdict, model),
            }
        for door, (verdict, _) in found.items():
            counts[door][verdict] += 1
        print(f"{name}: " + ", ".join(f"{door} {''.join(each)}" for door, each in found.items()), flush=True)
        jax.clear_caches()
    for door, count in counts.items():
        print(f"{door}: {dict(count)}")
    return int(any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
