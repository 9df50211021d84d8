"""How far each kind of quantization moves a real model's log-probabilities from eager PyTorch's in float32.

    python benchmarks/quality.py [MODEL] [--dtype bfloat16]

The text is the start of the Apache licence and of two of Python's own modules, 512 tokens of each.
"""

import argparse
import difflib
import inspect
import textwrap
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.cache import weight_bytes

LENGTH = 512
SCHEMES = [
    (None, None),
    *((weights, None) for weights in ("int8", "fp8", "w8a8", "int4")),
    *((None, cache) for cache in ("fp8", "fp8_e5m2", "int8")),
    ("int8", "fp8"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    texts = [licence, inspect.getdoc(difflib.SequenceMatcher), inspect.getsource(textwrap)]
    ids = AutoTokenizer.from_pretrained(args.model)(
        texts, truncation=True, max_length=LENGTH, return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)(ids).logits
    want = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()
    print(f"{'quantization':<14}{'kv_cache_dtype':<16}{'mean change':<13}{'perplexity':<12}weights, MiB")
    for weights, cache in SCHEMES:
        options = {"quantization": weights, "kv_cache_dtype": cache, "dtype": args.dtype, "tensor_parallel": 1}
        model = ttb.load(args.model, max_model_len=LENGTH, **options)
        got, size = np.array(model.score(ids)), weight_bytes(model._engine.step.model) / 2**20
        change, perplexity = np.abs(got - want).mean(), np.exp(-got.mean())
        print(f"{weights or '':<14}{cache or '':<16}{change:<13.3f}{perplexity:<12.2f}{size:.0f}")


if __name__ == "__main__":
    main()
