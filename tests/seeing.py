"""Tiny vision-language checkpoints with their processors, and Transformers as their oracle."""

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{%% for m in messages %%}{%% for part in m['content'] %%}"
    "{{ '%s' if part['type'] == 'image' else part['text'] }}{%% endfor %%}{%% endfor %%}:"
)
TEXT = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "vocab_size": 280}
TEXT |= {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
FRAMES = {"size": {"shortest_edge": 64, "longest_edge": 8000}, "patch_size": 4}


def _tokenizer(*others, **named):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<s>", "</s>", *others, *named.values()])
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **usual, extra_special_tokens=named)


def _qwen_template():
    marked = "<|vision_start|><|%s_pad|><|vision_end|>"
    return TEMPLATE % f"{marked % 'video'}' if part['type'] == 'video' else '{marked % 'image'}"


def llava():
    images = hf.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=40)
    settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, _tokenizer("<image>"), 8, chat_template=TEMPLATE % "<image>", **settings)
    vision = VISION | {"model_type": "clip_vision_model", "image_size": 40, "patch_size": 8}
    return processor, hf.LlavaConfig(vision_config=vision, text_config=TEXT.copy(), image_token_index=259)


def gemma3():
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    images = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    (tokenizer := _tokenizer(**named)).add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    processor = hf.Gemma3Processor(images, tokenizer, TEMPLATE % "<start_of_image>", 9)
    text = TEXT | tiny.ALTERNATING | {"head_dim": 16, "sliding_window": 6}
    tokens = {"image_token_index": 259, "boi_token_index": 260, "eoi_token_index": 261, "mm_tokens_per_image": 9}
    return processor, hf.Gemma3Config(
        text_config=text, vision_config=VISION | {"image_size": 48, "patch_size": 8}, **tokens
    )


def llama4():
    marks = "patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"
    images = hf.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    tokenizer = _tokenizer(*(f"<|{mark}|>" for mark in marks))
    processor = hf.Llama4Processor(images, tokenizer, 8, chat_template=TEMPLATE % "<|image|>")
    text = TEXT | {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 70, "attention_chunk_size": 8}
    vision = VISION | {"image_size": 32, "patch_size": 8, "intermediate_size": 128}
    vision |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 24)
    tokens = {"image_token_index": 259, "boi_token_index": 261, "eoi_token_index": 262}
    return processor, hf.Llama4Config(text_config=text | {"no_rope_layers": [1, 0]}, vision_config=vision, **tokens)


def qwen2_5_vl():
    marks = "image_pad", "video_pad", "vision_start", "vision_end"
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 64, "longest_edge": 8000}, patch_size=4)
    tokenizer = _tokenizer(*(f"<|{mark}|>" for mark in marks))
    processor = hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(**FRAMES), _qwen_template())
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 100.0}}
    tokens = {f"{name}_token_id": 259 + n for n, name in enumerate(["image", "video", "vision_start", "vision_end"])}
    return processor, hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens)


def qwen3_5():
    marks = "image_pad", "video_pad", "vision_start", "vision_end"
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 64, "longest_edge": 8000}, patch_size=4)
    tokenizer = _tokenizer(*(f"<|{mark}|>" for mark in marks))
    processor = hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(**FRAMES), _qwen_template())
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 4, "num_position_embeddings": 16}
    rope = {"rope_type": "default", "mrope_section": [2, 2, 2], "mrope_interleaved": True, "rope_theta": 100.0}
    text = TEXT | {"head_dim": 48, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"rope_parameters": rope | {"partial_rotary_factor": 0.25}}
    tokens = {f"{name}_token_id": 259 + n for n, name in enumerate(["image", "video", "vision_start", "vision_end"])}
    return processor, hf.Qwen3_5Config(text_config=text, vision_config=vision, **tokens)


def qwen3_vl():
    processor, like = qwen3_5()
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_theta": 100.0}
    text = TEXT | {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": rope}
    tokens = {name: x for name, x in like.to_dict().items() if name.endswith("_token_id")}
    return processor, hf.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)


def _pixtral_parts(merge):
    images = hf.PixtralImageProcessor(size={"longest_edge": 80}, patch_size=4)
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = hf.PixtralProcessor(images, tokenizer, 4, merge, TEMPLATE % "[IMG]")
    vision = VISION | {"model_type": "pixtral", "image_size": 80, "patch_size": 4, "head_dim": 16}
    text = TEXT | {"model_type": "mistral", "head_dim": 16, "sliding_window": None}
    return processor, {
        "vision_config": vision,
        "text_config": text,
        "image_token_index": 259,
        "vision_feature_layer": -1,
    }


def pixtral():
    processor, settings = _pixtral_parts(1)
    return processor, hf.LlavaConfig(vision_feature_select_strategy="full", **settings)


def mistral3():
    processor, settings = _pixtral_parts(2)
    return processor, hf.Mistral3Config(spatial_merge_size=2, **settings)


def paligemma(**text):
    images = hf.SiglipImageProcessor(size={"height": 24, "width": 24}, image_seq_length=9)
    (tokenizer := _tokenizer(image_token="<image>")).add_tokens(["\n"])
    processor = hf.PaliGemmaProcessor(images, tokenizer)
    vision = VISION | {"image_size": 24, "patch_size": 8, "projection_dim": 48, "vision_use_head": False}
    text = TEXT | {"model_type": "gemma", "head_dim": 16, "vocab_size": len(tokenizer)} | text
    sizes = {"projection_dim": 48, "hidden_size": 48, "vocab_size": len(tokenizer)}
    return processor, hf.PaliGemmaConfig(vision_config=vision, text_config=text, image_token_index=259, **sizes)


def paligemma2():
    return paligemma(model_type="gemma2", sliding_window=30, query_pre_attn_scalar=16)


def gemma4(**text):
    """As the 26B and 31B models: an image attends both ways in the sliding layers, and the others' keys are values."""
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
    tokenizer = _tokenizer(**named, boa_token="<|audio>", eoa_token="<audio|>")
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    processor = hf.Gemma4Processor(*parts, TEMPLATE % "<|image|>", 70)
    usual = TEXT | tiny.ALTERNATING | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 6}
    usual |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
    usual |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 280, "final_logit_softcapping": 30.0}
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 128}
    vision |= {"standardize": True, "default_output_length": 70}
    tokens = {f"{name}_token_id": 259 + n for n, name in enumerate(["image", "boi", "eoi", "audio", "boa"])}
    tokens |= {"eoa_token_index": 264, "video_token_id": 265}
    return processor, hf.Gemma4Config(text_config=usual | text, vision_config=vision, **tokens)


def gemma4_e():
    """As E2B and E4B: each layer has an embedding of its own, and images are causal."""
    return gemma4(hidden_size_per_layer_input=8, use_bidirectional_attention=None, attention_k_eq_v=False)


def save(folder, family):
    processor, config = globals()[family]()
    torch.manual_seed(0)
    module = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in module.parameters():  # some are left unset
        parameter.data.nan_to_num_(0).clamp_(-1, 1)
    tiny.sharpened(module).save_pretrained(folder)
    processor.save_pretrained(folder)


def save_smolvlm(folder, longest_edge):
    """The real model, with fewer tiles to an image, since each takes a CPU seconds. A tile has 512 pixels a side."""
    hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM).save_pretrained(folder)
    hf.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": longest_edge}).save_pretrained(folder)


def picture(seed, width=50, height=35):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def conversation(*parts, image=lambda x: {"type": "image", "image": x}):
    return [
        {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else image(x) for x in parts]}
    ]


def for_vllm(*parts):
    return conversation(*parts, image=lambda x: {"type": "image_pil", "image_pil": x})


def assert_as_generate(folder, questions, completions):
    processor = hf.AutoProcessor.from_pretrained(folder)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    prompts = [processor.apply_chat_template(conversation(*parts), **options) for parts in questions]
    assert_continues(folder, prompts, completions)


@torch.no_grad()
def assert_continues(folder, prompts, completions):
    """`prompts` are a processor's outputs."""
    module = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for prompt, completion in zip(prompts, completions, strict=True):
        inputs = {name: x for name, x in prompt.to(torch.float32).items() if name != "labels"}
        options = {"max_new_tokens": len(completion.token_ids), "output_logits": True, "return_dict_in_generate": True}
        best = torch.cat(module.generate(**inputs, eos_token_id=None, **options).logits).log_softmax(-1).max(-1)
        assert completion.token_ids == best.indices.tolist()
        assert completion.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)
