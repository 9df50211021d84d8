"""Write a tiny random-weight checkpoint of every image-text-to-text architecture, with its processor and references.

    python sweeps/make_image_zoo.py OUT_DIR [MODEL_TYPE ...]

OUT_DIR/<model_type>/reference.json holds prompts, the greedy continuation that Transformers' `generate` gives in
float32, and each chosen token's log-probability. Those must change with the pictures, or the model counts as not built.
"""

import argparse
import copy
import inspect
import json
import re
import shutil
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from image_recipes import NOT_IMAGE_TO_TEXT, RECIPES, VOCAB, Recipe
from make_zoo import MAX_PARAMETERS, SPECIAL, merged, sharpened, shrink
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from zoo import agrees

NEW_TOKENS = 4
LONGEST = 1024
# Each prompt's text, and the height and width of its pictures. Some models take only one.
ONE_PICTURE = "See {0} and say", [(112, 168)]
TWO_PICTURES = "{0} is not {0}, is it?", [(140, 84), (60, 200)]
OTHER_PICTURE = "{0} is what?", [(140, 84)]
TEMPLATE = (
    "{%% for m in messages %%}{%% for part in m['content'] %%}"
    "{{ '%s' if part['type'] == 'image' else part['text'] }}{%% endfor %%}{%% endfor %%}:"
)
# The widths that must be the language model's.
WIDTHS = "out_hidden_size projection_dim text_hidden_size projector_hidden_size output_hidden_size"


def picture(height: int, width: int, seed: int = 0) -> Image.Image:
    """Blocks of colour with noise on them, so that it stays distinct when it is scaled down."""
    random = np.random.default_rng([height, width, seed])
    blocks = Image.fromarray(random.integers(200, size=(4, 4, 3), dtype=np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blocks) + random.integers(56, size=(height, width, 3), dtype=np.uint8))


def prompt_of(case: dict[str, Any], seed: int = 0) -> dict[str, Any]:
    """A reference's prompt, as both front doors take it."""
    return {"prompt": case["text"], "multi_modal_data": {"image": [picture(*size, seed) for size in case["sizes"]]}}


def make_tokenizer(kind: type, recipe: Recipe) -> Any:
    """One of bytes, with each token that a processor of that kind looks for among its attributes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if recipe.space_before:
        core.normalizer = normalizers.Replace(Regex(f"^(?={re.escape(recipe.space_before * 2)})"), " ")
        core.add_tokens([recipe.space_before])
    usual = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")}
    wanted = re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", inspect.getsource(kind))
    names = {"image_token", *wanted} - {*usual, "add_bos_token", "add_eos_token", *recipe.unnamed}
    named = {name: f"<{name}>" for name in sorted(names)} | recipe.names
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, **usual, extra_special_tokens=named)
    tokenizer.add_tokens([*recipe.tokens, *recipe.ids.values()], special_tokens=True)
    return tokenizer


def make_processor(model_type: str, recipe: Recipe, vision: dict[str, Any]) -> Any:
    """The architecture's own, fitted to the shrunk `vision` config."""
    like = hf.CONFIG_MAPPING[recipe.like or model_type]
    kind = getattr(hf, recipe.processor_class) if recipe.processor_class else hf.PROCESSOR_MAPPING[like]
    parts = {}
    for name in kind.get_attributes():
        if name.endswith("tokenizer"):
            parts[name] = make_tokenizer(kind, recipe)
        elif name == "image_processor":
            backends = hf.IMAGE_PROCESSOR_MAPPING[like]
            image_class = backends.get("torchvision") or backends["pil"]
            has_patches = isinstance(getattr(image_class, "patch_size", None), int) and "patch_size" in vision
            parts[name] = image_class(**({"patch_size": vision["patch_size"]} if has_patches else {}) | recipe.images)
        else:
            part = getattr(hf, f"{name.upper()}_MAPPING").get(like, hf.ParakeetFeatureExtractor)
            part = part["torchvision"] if isinstance(part, dict) else part
            parts[name] = part(**recipe.videos if name == "video_processor" else {})
    marks = [str(x) for name, x in vars(kind(**parts, **recipe.processor)).items() if name.endswith("_token") and x]
    parts["tokenizer"].add_tokens([x for x in marks if x != recipe.space_before], special_tokens=True)
    processor = kind(**parts, **recipe.processor)
    processor.chat_template = TEMPLATE % recipe.mark_for(processor)
    return processor


def fitted(values: dict[str, Any]) -> dict[str, Any]:
    """A shrunk config's values, with widths and layer numbers that fit together."""
    values = dict(values)
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = fitted(value)
        elif name in ("vocab_size", "vocab_size_per_layer_input"):
            values[name] = VOCAB
        elif name in WIDTHS.split():
            values[name] = 64
        elif name == "max_position_embeddings":
            values[name] = LONGEST
        elif name == "deepstack_visual_indexes" and value:
            values[name] = [0, 1]
        elif name in ("fullatt_block_indexes", "global_attn_indexes"):
            values[name] = [1, 3]
        elif name == "window_size" and "spatial_merge_size" in values:
            values[name] = 2 * values["spatial_merge_size"] * values["patch_size"]
    return values


def with_token_ids(values: dict[str, Any], processor: Any, recipe: Recipe) -> dict[str, Any]:
    """A config's values with the processor's ids. Each token that it does not know gets a spare id."""
    tokenizer = processor.tokenizer
    spare = iter(range(VOCAB - 1, 0, -1))
    values = dict(values)
    if "vocabulary_map" in values:
        values["vocabulary_map"] = values.pop("vocabulary_map") | {"<image>": processor.image_token_id}
    for name, value in values.items():
        stem = str(name).removesuffix("_id").removesuffix("_index")
        if isinstance(value, dict):
            values[name] = with_token_ids(value, processor, recipe)
        elif name in recipe.ids:
            values[name] = tokenizer.convert_tokens_to_ids(recipe.ids[name])
        elif stem.endswith("_token") and stem != name and (isinstance(value, int) or stem == "image_token"):
            text = getattr(processor, stem, None) or getattr(tokenizer, stem, None)
            known = getattr(processor, f"{stem}_id", None) or (text and tokenizer.convert_tokens_to_ids(str(text)))
            values[name] = known or next(spare)
    return values


def overridden(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`values` with `changes`, whose names may lead into sub-configs, as "vision_config.depth" does."""
    values = copy.deepcopy(values)
    for path, value in changes.items():
        *parents, name = path.split(".")
        place = values
        for parent in parents:
            place = place[parent]
        place[name] = value
    return values


def shrunk_values(model_type: str, recipe: Recipe) -> dict[str, Any]:
    default = hf.AutoConfig.for_model(model_type, **copy.deepcopy(recipe.default))
    values = merged(default.to_dict() | shrink(default), SPECIAL.get(model_type, {}))
    if (text := values.get("text_config")) and model_type not in SPECIAL:
        values["text_config"] = text | SPECIAL.get(text.get("model_type"), {})
    del values["model_type"]
    return overridden(fitted(values), recipe.config)


def make_model(model_type: str, values: dict[str, Any]) -> Any:
    config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config)
    if model.num_parameters() > MAX_PARAMETERS:
        raise ValueError(f"still {model.num_parameters() / 1e6:.0f}M parameters")
    for part in model.modules():
        sections = getattr(part, "mrope_section", None)
        if isinstance(sections, list) and hasattr(part, "inv_freq") and sum(sections) != len(part.inv_freq):
            pairs = len(part.inv_freq)
            sections = [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]
            config.get_text_config().rope_parameters["mrope_section"] = sections
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # some are left unset
        parameter.data.nan_to_num_(0).clamp_(-1, 1)
    for parameter in sharpened(model).parameters():
        if parameter.ndim >= 4:  # a convolution. With that much noise, a deep stack of them would amplify rounding.
            parameter.data /= parameter[0, ..., 0].numel() ** 0.5
    return model


def pixel_sum(inputs: Mapping[str, Any]) -> float:
    """A checksum of a processor's pixels that does not depend on their layout."""
    return sum(float(x.double().abs().sum()) for name, x in inputs.items() if "pixel_values" in name)


def by_generate(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """The logits of each greedy token."""
    options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(**inputs, **options).logits)


def by_forward(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """The same, from an uncached pass for each."""
    ids = inputs["input_ids"]
    logits = []
    for _ in range(NEW_TOKENS):
        logits.append(model(**inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits[:, -1])
        ids = torch.cat([ids, logits[-1].argmax(-1, keepdim=True)], 1)
    return torch.cat(logits)


def answer(model: Any, processor: Any, case: dict[str, Any], recipe: Recipe, seed: int = 0) -> dict[str, Any]:
    images = prompt_of(case, seed)["multi_modal_data"]["image"]
    text = None if recipe.takes_no_text else [case["text"]]
    inputs = processor(text=text, images=images if len(images) == 1 else [images], return_tensors="pt", **recipe.call)
    inputs = {name: x for name, x in inputs.to(torch.float32).items() if name != "labels"}
    if "input_ids" in inputs and inputs["input_ids"].shape[1] + NEW_TOKENS > LONGEST:
        raise ValueError(f"a prompt takes {inputs['input_ids'].shape[1]} tokens")
    logits = by_forward(model, inputs) if recipe.generate_differs else by_generate(model, inputs)
    best = logits.log_softmax(-1).max(-1)
    if not best.values.isfinite().all():
        raise ValueError("Transformers' logits are not finite")
    if len(best.values) != NEW_TOKENS:
        raise ValueError("Transformers stopped early")
    ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
    prepared = {"ids": ids, "pixel_sum": pixel_sum(inputs)}
    return case | prepared | {"tokens": best.indices.tolist(), "logprobs": best.values.tolist()}


@torch.no_grad()
def build(model_type: str, folder: Path) -> None:
    torch.manual_seed(0)
    recipe = RECIPES.get(model_type, Recipe())
    values = shrunk_values(model_type, recipe)
    processor = make_processor(model_type, recipe, values.get("vision_config") or {})
    model = make_model(model_type, with_token_ids(values, processor, recipe))
    if recipe.generate_differs:  # `forward` would take one that it had generated for a placeholder
        model.get_output_embeddings().weight[model.config.image_token_id] = 0
    ids = {"pad_token_id": processor.tokenizer.pad_token_id, "bos_token_id": processor.tokenizer.bos_token_id}
    start = {"decoder_start_token_id": ids["bos_token_id"]} if model.config.is_encoder_decoder else {}
    model.generation_config = hf.GenerationConfig(**ids, **start)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)

    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    second = OTHER_PICTURE if recipe.takes_one_picture else TWO_PICTURES
    asked = [{"text": text.format(recipe.mark_for(processor)), "sizes": sizes} for text, sizes in (ONE_PICTURE, second)]
    cases = [answer(model, processor, case, recipe) for case in asked]
    other = answer(model, processor, asked[0], recipe, seed=1)
    if agrees(cases[:1], [(other["tokens"], other["logprobs"])]):
        raise ValueError("its answer does not depend on the picture")
    (folder / "reference.json").write_text(json.dumps(cases))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    every = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - NOT_IMAGE_TO_TEXT.keys())
    parser.add_argument("model_types", nargs="*", default=every)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    failed = 0
    for model_type in args.model_types:
        try:
            build(model_type, args.out / model_type)
        except Exception as error:  # any failure here is the recipe's or Transformers', so report it and go on
            shutil.rmtree(args.out / model_type, ignore_errors=True)
            print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
            failed += 1
    print(f"built {len(args.model_types) - failed} of {len(args.model_types)} in {args.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
