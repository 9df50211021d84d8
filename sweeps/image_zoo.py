"""Show a picture to a tiny model of every image-text-to-text architecture, and hold it against Transformers.

    python sweeps/image_zoo.py ZOO_DIR [MODEL_TYPE ...] [--build-only] [--tensor-parallel N]

A model is built if Transformers' own `generate` takes a picture with its default processor. It matches if two prompts
in one batch give the same greedy tokens, with log-probabilities within 2e-3. A refusal is reported. A wrong answer or a
crash fails the run.
"""

import argparse
import copy
import inspect
import json
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from make_zoo import MAX_PARAMETERS, SPECIAL, merged, sharpened, shrink
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from zoo import agrees

NEW_TOKENS = 4
LONGEST = 2048
VOCAB = 1536
# Architectures that are published with another's processor.
PROCESSED_AS = {"cosmos3_omni": "qwen3_vl", "qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v"}
# The widths that must be the language model's.
WIDTHS = "out_hidden_size projection_dim text_hidden_size projector_hidden_size output_hidden_size"


def make_tokenizer(kind: type) -> Any:
    """One of bytes, with each token that a processor of that kind looks for among its attributes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    usual = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")}
    wanted = re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", inspect.getsource(kind))
    named = {
        name: f"<{name}>" for name in sorted({"image_token", *wanted} - {*usual, "add_bos_token", "add_eos_token"})
    }
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **usual, extra_special_tokens=named)


def make_processor(config: Any) -> Any:
    """The architecture's own, with the defaults of each part."""
    like = hf.CONFIG_MAPPING[PROCESSED_AS.get(config.model_type, config.model_type)]
    kind = hf.PROCESSOR_MAPPING[like]
    parts = {"tokenizer": make_tokenizer(kind)}
    for name in {*kind.get_attributes()} - {"tokenizer"}:
        part = getattr(hf, f"{name.upper()}_MAPPING")[like]
        parts[name] = (part.get("torchvision") or part["pil"] if isinstance(part, dict) else part)()
    vision = getattr(config, "vision_config", None)
    if hasattr(parts.get("image_processor"), "patch_size") and hasattr(vision, "patch_size"):
        parts["image_processor"].patch_size = vision.patch_size
    marks = [str(x) for name, x in vars(kind(**parts)).items() if name.endswith("_token") and x]
    parts["tokenizer"].add_tokens(marks, special_tokens=True)
    processor = kind(**parts)
    if getattr(processor, "patch_size", 0) is None:  # LLaVA's take these from a checkpoint
        processor.patch_size = vision.patch_size
        processor.num_additional_image_tokens = 1
        processor.vision_feature_select_strategy = getattr(config, "vision_feature_select_strategy", "default")
    return processor


def fitted(values: dict[str, Any], tokenizer: Any, image_token: int) -> dict[str, Any]:
    """A shrunk config's values, with the tokenizer's ids, and with widths that fit together."""
    values = dict(values)
    for name, value in values.items():
        stem = str(name).removesuffix("_id").removesuffix("_index")
        if isinstance(value, dict):
            values[name] = fitted(value, tokenizer, image_token)
        elif stem == "image_token":
            values[name] = image_token
        elif stem.endswith("_token") and stem != name and isinstance(value, int):
            values[name] = getattr(tokenizer, f"{stem}_id", None) or VOCAB - 1
        elif name in ("vocab_size", "vocab_size_per_layer_input"):
            values[name] = VOCAB
        elif name in WIDTHS.split():
            values[name] = 64
        elif name == "max_position_embeddings":
            values[name] = LONGEST
        elif name == "deepstack_visual_indexes" and value:
            values[name] = [0, 1]
    return values


def make_model(model_type: str, processor: Any) -> Any:
    default = hf.AutoConfig.for_model(model_type)
    values = merged(default.to_dict() | shrink(default), SPECIAL.get(model_type, {}))
    token = getattr(processor, "image_token_id", None)
    token = token or processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    values = fitted(values, processor.tokenizer, token)
    del values["model_type"]
    size = getattr(processor.image_processor, "crop_size", None) or getattr(processor.image_processor, "size", None)
    if size and size.get("height") and isinstance((values.get("vision_config") or {}).get("image_size"), int):
        values["vision_config"]["image_size"] = size["height"]
    config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config)
    if model.num_parameters() > MAX_PARAMETERS:
        raise ValueError(f"still {model.num_parameters() / 1e6:.0f}M parameters")
    for part in model.get_decoder().modules():
        if getattr(part, "mrope_section", None) and hasattr(part, "inv_freq"):
            pairs = len(part.inv_freq)
            sections = [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]
            config.get_text_config().rope_parameters["mrope_section"] = sections
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # some are left unset
        parameter.data.nan_to_num_(0).clamp_(-1, 1)
    return sharpened(model)


def prompts(processor: Any) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    images = [
        Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(112, 168), (140, 84)]
    ]
    return [{"prompt": f"See {processor.image_token} and say", "multi_modal_data": {"image": x}} for x in images]


@torch.no_grad()
def build(model_type: str, folder: Path) -> None:
    """Write the checkpoint, and reference.json with what Transformers answers."""
    processor = make_processor(hf.AutoConfig.for_model(model_type))
    model = make_model(model_type, processor)
    model.generation_config = hf.GenerationConfig(pad_token_id=processor.tokenizer.pad_token_id)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    cases = []
    for prompt in prompts(processor):
        images = [[prompt["multi_modal_data"]["image"]]]
        inputs = processor(text=[prompt["prompt"]], images=images, return_tensors="pt")
        inputs.pop("labels", None)
        if inputs["input_ids"].shape[1] + NEW_TOKENS > LONGEST:
            raise ValueError(f"a picture takes {inputs['input_ids'].shape[1]} tokens")
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        if not best.values.isfinite().all():
            raise ValueError("Transformers' logits are not finite")
        cases.append({"tokens": best.indices.tolist(), "logprobs": best.values.tolist()})
    (folder / "reference.json").write_text(json.dumps(cases))


def verdict(folder: Path, devices: int) -> tuple[str, str]:
    import torch_tpu_bridge as ttb

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            sizes = {"max_model_len": LONGEST, "max_num_batched_tokens": LONGEST, "max_num_seqs": 2}
            model = ttb.load(folder, dtype="float32", tensor_parallel=devices, cache_tokens=4 * LONGEST, **sizes)
            asked = prompts(hf.AutoProcessor.from_pretrained(folder))
            answers = model.generate(asked, max_new_tokens=NEW_TOKENS, ignore_eos=True)
        except ttb.BridgeError as error:
            return "refused", next((str(w.message) for w in warned if "only text" in str(w.message)), str(error))
        except Exception as error:
            return "crashed", f"{type(error).__name__}: {error}"
    cases = json.loads((folder / "reference.json").read_text())
    return "matches" if agrees(cases, [(x.token_ids, x.logprobs) for x in answers]) else "wrong", ""


def outcome(model_type: str, args: argparse.Namespace) -> tuple[str, str]:
    folder = args.zoo / model_type
    if not (folder / "reference.json").exists():
        torch.manual_seed(0)
        try:
            build(model_type, folder)
        except Exception as error:  # any failure here is the recipe's or Transformers'
            return "not built", f"{type(error).__name__}: {error}"
    return ("built", "") if args.build_only else verdict(folder, args.tensor_parallel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES))
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for model_type in args.model_types:
        result, reason = outcome(model_type, args)
        counts[result] += 1
        print(f"| {model_type} | {result} | {' '.join(reason.split())[:200]} |", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.items()))
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
