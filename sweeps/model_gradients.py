"""Holds the loss and every gradient of tiny models in training mode to eager PyTorch, through `compile`.

    python sweeps/model_gradients.py [MODEL_TYPE ...] [--causal] [--tensor-parallel N] [--data-parallel N]

Each model gets two batches of different shapes, so the second runs in a padded program. Dropout is set to zero, since
its masks are not eager's. A model matches, is refused with an `UnsupportedError`, or is WRONG, which fails the run.
It is "not run" if eager PyTorch cannot train it.
"""

import argparse
import copy
import os
import re
import sys
import warnings
from collections import Counter
from typing import Any

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import make_zoo
import torch
import transformers

import torch_tpu_bridge as ttb

VERDICTS = "match", "refused", "not run", "WRONG"
SHAPES = (2, 21), (3, 27)  # both cross the zoo's sliding window
TOLERANCE = 1e-3  # of a gradient's largest entry
NOISE = 1e-6  # of the largest entry of all. A key's bias, for one, has a gradient of zero but for rounding.
KINDS = {
    "dense": ["llama", "gpt2", "qwen3"],
    "mixture of experts": ["mixtral", "qwen3_moe", "gpt_oss"],
    "MLA": ["deepseek_v3"],
    "sliding window": ["mistral", "gemma3_text"],
    "recurrent hybrid": ["jamba", "qwen3_next", "lfm2", "mamba2"],
    "encoder": ["bert", "modernbert"],
    "encoder-decoder": ["t5", "bart"],
    "vision": ["vit", "resnet", "convnext"],
}
_AUTO_CLASSES = {
    "encoder": transformers.AutoModelForMaskedLM,
    "encoder-decoder": transformers.AutoModelForSeq2SeqLM,
    "vision": transformers.AutoModelForImageClassification,
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "mixtral": {"output_router_logits": True},  # which adds the load-balancing loss
    "t5": {"d_kv": 16, "decoder_start_token_id": 1},
    "vit": {"image_size": 32, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
}
_RANDOM = re.compile("drop|jitter|noise")


def kind_of(model_type: str) -> str:
    return next((kind for kind, names in KINDS.items() if model_type in names), "causal")


def tiny_model(model_type: str, changes: dict[str, Any]) -> Any:
    """A model in training mode that draws no random numbers."""
    changes = _SPECIAL.get(model_type, {}) | changes
    if auto_class := _AUTO_CLASSES.get(kind_of(model_type)):
        sizes = make_zoo.shrink(transformers.AutoConfig.for_model(model_type))
        unwanted = {"is_decoder", "out_features", "out_indices", "stage_names"}
        sizes = {name: value for name, value in sizes.items() if name not in unwanted}
        model = make_zoo.sharpened(
            auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes | changes))
        )
    else:
        model = make_zoo.tiny_model(model_type, changes)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for owner in filter(None, (vars(module), getattr(getattr(module, "config", None), "__dict__", None))):
            owner.update({name: 0.0 for name, x in owner.items() if _RANDOM.search(name) and type(x) is float})
    return model.train()


def batch(kind: str, rows: int, length: int) -> dict[str, Any]:
    """Each row of text is padded on the right by one token more than the last."""
    if kind == "vision":
        return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.arange(rows) % 2}
    ids = torch.randint(3, make_zoo.VOCAB - 8, (rows, length))
    mask = torch.arange(length) < length - torch.arange(rows)[:, None]
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return inputs if kind == "encoder" else inputs | {"use_cache": False}


def step(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor | None]:
    """The loss, the gradients of the weights and of any image, and the buffers afterwards."""
    inputs = copy.deepcopy(inputs)
    leaves = dict(model.named_parameters())
    if "pixel_values" in inputs:
        leaves["pixel_values"] = inputs["pixel_values"].requires_grad_()
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    buffers = {name: x.detach().clone() for name, x in model.named_buffers()}
    return {"loss": loss.detach()} | {f"{name}.grad": x.grad for name, x in leaves.items()} | buffers


def compare(got: dict[str, Any], want: dict[str, Any]) -> None:
    """A gradient must be None wherever eager PyTorch's is."""
    assert got.keys() == want.keys()
    largest = {name: float(x.double().abs().max()) for name, x in want.items() if x is not None and x.numel()}
    noise = NOISE * max(size for name, size in largest.items() if name.endswith(".grad"))
    for name in want:
        tolerance = TOLERANCE * largest.get(name, 0) + noise if name.endswith(".grad") else 1e-5
        torch.testing.assert_close({name: got[name]}, {name: want[name]}, rtol=1e-5, atol=tolerance)


def verdict(model_type: str, changes: dict[str, Any] | None = None, **options: Any) -> tuple[str, str]:
    """One of `VERDICTS`, and any error. `changes` are to the config, and `options` are those of `compile`."""
    torch.manual_seed(0)
    batches = [batch(kind_of(model_type), *shape) for shape in SHAPES]
    try:
        model = tiny_model(model_type, changes or {})
        eager = copy.deepcopy(model)
        wanted = [step(eager, inputs) for inputs in batches]
    except Exception as error:
        return "not run", _summary(error)
    try:
        compiled = ttb.compile(model, gradients=True, compile_cache=False, **options)
        for inputs, want in zip(batches, wanted, strict=True):
            compare(step(compiled, inputs), want)
    except Exception as error:
        return "refused" if isinstance(error, ttb.UnsupportedError) else "WRONG", _summary(error)
    return "match", ""


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--causal", action="store_true", help="run every causal model type of the zoo")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--data-parallel", type=int, default=1)
    args = parser.parse_args()
    names = args.model_types or [name for names in KINDS.values() for name in names]
    if args.causal:
        names = sorted(make_zoo.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - make_zoo.NOT_TEXT_GENERATORS.keys())
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for name in names:
        result, detail = verdict(name, tensor_parallel=args.tensor_parallel, data_parallel=args.data_parallel)
        jax.clear_caches()
        counts[result] += 1
        print(result, name, f"({kind_of(name)})", detail, flush=True)
    print(", ".join(f"{counts[result]} {result}" for result in VERDICTS))
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
