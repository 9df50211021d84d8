"""What make_image_zoo.py must be told of each architecture, for its tiny model and its processor to fit together."""

from dataclasses import dataclass, field
from typing import Any

VOCAB = 1536


@dataclass(frozen=True)
class Recipe:
    """How one architecture differs from its shrunk defaults.

    Attributes:
        default: Arguments of the config that is to be shrunk.
        config: Changes to the shrunk config, by dotted names.
        like: The model type whose processor it is published with.
        processor_class: That processor's name, if Transformers does not map it.
        processor: Arguments of the processor.
        images: Arguments of the image processor.
        videos: Arguments of the video processor.
        call: Arguments with which the processor is called.
        mark: What stands for a picture in a prompt, if that is not the processor's `image_token`.
        tokens: Other special tokens that the processor writes.
        names: The text of the tokenizer's named tokens, where vLLM expects the published one.
        unnamed: Attributes that the processor looks for, and the tokenizer must not have.
        ids: The token whose id each of these config fields has.
        space_before: A token whose run at the start of a text gets a space before it, as from SentencePiece.
        generate_differs: Why `generate` disagrees with `forward`, which then gives the reference.
    """

    default: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    like: str | None = None
    processor_class: str | None = None
    processor: dict[str, Any] = field(default_factory=dict)
    images: dict[str, Any] = field(default_factory=dict)
    videos: dict[str, Any] = field(default_factory=dict)
    call: dict[str, Any] = field(default_factory=dict)
    mark: str | None = None
    tokens: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)
    unnamed: tuple[str, ...] = ()
    ids: dict[str, str] = field(default_factory=dict)
    space_before: str | None = None
    generate_differs: str | None = None
    takes_one_picture: bool = False
    takes_no_text: bool = False

    def mark_for(self, processor: Any) -> str:
        return str(processor.image_token) if self.mark is None else self.mark


ROBOT_POLICY = "A robot's policy. It gives actions, and has no `generate`."
NOT_IMAGE_TO_TEXT = {
    "diffusion_gemma": "It denoises a block of tokens at a time, and has no next token to compare.",
    "evolla": "It takes proteins.",
    "instructblipvideo": "It takes only video.",
    "mistral4": "It is a language model alone. Its checkpoints with a tower are `mistral3`.",
    "udop": "It takes each word's box on the page, from an OCR program.",
    "pi0": ROBOT_POLICY,
    "pi05": ROBOT_POLICY,
    "shieldgemma2": "A classifier, whose processor writes its own prompts. Its model is `gemma3`.",
}


def square(side: int) -> dict[str, Any]:
    return {"size": {"height": side, "width": side}}


def cropped(side: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}


def tower(side: Any, patch: Any, name: str = "vision_config") -> dict[str, Any]:
    return {f"{name}.image_size": side, f"{name}.patch_size": patch}


def sam(side: int, name: str = "vision_config") -> dict[str, Any]:
    return tower(side, 16, name) | {f"{name}.window_size": 3, f"{name}.mlp_dim": 96, f"{name}.output_channels": 16}


ANY_SIZE = {"size": {"shortest_edge": 3136, "longest_edge": 200704}}
TILES = {"crop_to_patches": True, "max_patches": 4}
GRIDS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
THIRDS = {"text_config.rope_parameters.mrope_section": [4, 2, 2]}
QWEN_IDS = {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
QWEN_NAMES = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN = {"mark": "<|vision_start|><|image_pad|><|vision_end|>", "ids": QWEN_IDS, "names": QWEN_NAMES}
OMNI = {
    "mark": "<vision_bos_token><image_token><vision_eos_token>",
    "config": {"vision_start_token_id": 0},
    "ids": {"vision_start_token_id": "<vision_bos_token>"},
}
GLM_IDS = {"image_start_token_id": "<|begin_of_image|>", "image_end_token_id": "<|end_of_image|>"}
GLM_IDS |= {"video_start_token_id": "<|begin_of_video|>", "video_end_token_id": "<|end_of_video|>"}
GLM = {
    "mark": "<|begin_of_image|><|image|><|end_of_image|>",
    "ids": GLM_IDS,
    "names": {"image_token": "<|image|>", "video_token": "<|video|>"},
}
IDEFICS3 = Recipe(
    config=tower(32, 8),
    processor={"image_seq_len": 4},
    images={"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
)
LLAVA_NEXT = Recipe(config=tower(32, 8) | GRIDS, processor=CLIP, images=cropped(32) | GRIDS)
MISTRAL3 = Recipe(processor={"patch_size": 14, "spatial_merge_size": 2}, images={"patch_size": 14})
INTERNVL = {
    "config": tower([32, 32], [8, 8]) | {"image_seq_length": 4},
    "processor": {"image_seq_length": 4},
    "images": square(32) | TILES,
}
NEWLINES = tuple("\n" * count for count in range(1, 5))
GEMMA3_IDS = {"image_token_index": "<image_token>"}
GEMMA4 = {
    "images": {"max_soft_tokens": 70},
    "default": {"vision_config": {"default_output_length": 70, "num_soft_tokens": 70}},
}
MUSE = {"out_hidden_size": 256}
BLIP2 = Recipe(
    config={"qformer_config.encoder_hidden_size": 64} | tower(32, 8),
    processor={"num_query_tokens": 32},
    images=square(32),
    mark="",
    unnamed=("image_token",),
    takes_one_picture=True,
)
OCR_TILES = square(128) | {"tile_size": 64, "max_patches": 4}

RECIPES = {
    "apertus1p5": Recipe(
        config={
            "audio_config.codebook_dim": 64,
            "audio_config.codebook_size": 16,
            "audio_config.num_filters": 2,
            "vision_config.codebook_size": 256,
            "vision_config.base_channels": 32,
            "vision_config.latent_channels": 32,
            "vision_config.num_res_blocks": 1,
            "image_token_offset": 1024,
            "audio_token_offset": 1280,
            "text_config.output_vocab_size": 1024,
        }
    ),
    "aria": Recipe(config=tower(980, 14) | {"vision_config.num_hidden_layers": 1}, images={"max_image_size": 490}),
    "aya_vision": Recipe(
        config=tower(32, 8) | {"alignment_intermediate_size": 32},
        processor={"patch_size": 16, "img_size": 32},
        images=square(32) | TILES,
    ),
    "blip": Recipe(
        config=tower(32, 8) | {"text_config.encoder_hidden_size": 64},
        images=square(32),
        mark="",
        takes_one_picture=True,
    ),
    "blip-2": BLIP2,
    "chameleon": Recipe(
        config={
            "vq_config.resolution": 32,
            "vq_config.base_channels": 32,
            "vq_config.latent_channels": 32,
            "vq_config.num_embeddings": 100,
            "vq_config.channel_multiplier": [1, 1, 2],
            "vocabulary_map": {f"IMGIMG{''.join(chr(65 + int(d)) for d in str(n))}Z": 1000 + n for n in range(100)},
        },
        processor={"image_seq_length": 64},
        images=cropped(32),
    ),
    "cohere2_vision": Recipe(
        config=tower(32, 8) | {"alignment_intermediate_size": 32}, images=square(32) | TILES | {"patch_size": 2}
    ),
    "cohere_compass": Recipe(
        mark="<|VISION_START|><|IMAGE_PAD|><|VISION_END|>",
        unnamed=("image_token", "video_token", "vision_start_token", "vision_end_token"),
    ),
    "cosmos3_edge": Recipe(config=THIRDS, images=ANY_SIZE, call={"return_mm_token_type_ids": True}, **QWEN),
    "cosmos3_omni": Recipe(like="qwen3_vl", **QWEN),
    "deepseek_ocr2": Recipe(
        config=sam(128, "vision_config.sam_config")
        | {
            "vision_config.sam_config.downsample_channels": [32, 64],
            "text_config.mlp_layer_types": ["dense", "sparse"] * 2,
            "text_config.num_experts_per_tok": 2,
        },
        images=square(1024) | {"max_patches": 2},
    ),
    "deepseek_vl": Recipe(config=tower(32, 8), processor={"num_image_tokens": 16}, images=square(32)),
    "deepseek_vl_hybrid": Recipe(
        config=tower(32, 8) | sam(128, "high_res_vision_config"),
        processor={"num_image_tokens": 16},
        images=square(32) | {"high_res_size": {"height": 128, "width": 128}},
    ),
    "dots3_note": Recipe(
        config={"vision_config.mlp_layer_types": ["dense", "sparse"] * 2}, images={"temporal_patch_size": 1}
    ),
    "emu3": Recipe(
        config={
            "vq_config.channel_multiplier": [1, 1, 1, 1],
            "vq_config.hidden_size": 32,
            "vq_config.num_attention_heads": 1,
            "vocabulary_map": {"<|extra_200|>": 999} | {f"<|visual token {n:06}|>": 1000 + n for n in range(16)},
        },
        images={"size": {"min_pixels": 1024, "max_pixels": 4096}, "min_pixels": 1024, "max_pixels": 4096},
        takes_one_picture=True,  # Transformers pads several to one size, and its tokenizer then sees the padding
    ),
    "ernie4_5_vl_moe": Recipe(
        config={"text_config.rope_parameters.mrope_section": [3, 3, 2], "text_config.moe_intermediate_size": [32, 16]},
        videos={"draw_on_frames": False},
    ),
    "fast_vlm": Recipe(
        like="llava",
        config={
            "vision_config.architecture": "fastvit_t8",
            "vision_config.hidden_size": 768,
            "vision_config.model_args": {"inference_mode": True, "layers": [1] * 4, "layer_scale_init_value": 1.0},
        },
        processor={"patch_size": 32},
        images=cropped(64),
    ),
    "florence2": Recipe(
        config={
            "vision_config.embed_dim": [8, 16, 32, 64],
            "vision_config.depths": [1] * 4,
            "vision_config.num_heads": [1, 2, 2, 4],
            "vision_config.num_groups": [1, 2, 2, 4],
        },
        images=cropped(64) | {"image_seq_length": 5},
        mark="",
        takes_one_picture=True,
    ),
    "fuyu": Recipe(tokens=("|NEWLINE|", "<s>", "<0x04>"), space_before="|SPEAKER|", mark="", takes_one_picture=True),
    "gemma3": Recipe(
        config=tower(48, 8) | {"mm_tokens_per_image": 9},
        processor={"image_seq_length": 9},
        images=square(48),
        ids=GEMMA3_IDS,
        tokens=NEWLINES,
    ),
    "gemma3n": Recipe(
        config={
            "vision_config.hidden_size": 2048,
            "vision_config.vocab_size": 2,
            "audio_config.vocab_size": 2,
            "vision_config.vocab_offset": VOCAB - 4,
            "audio_config.vocab_offset": VOCAB - 2,
        },
        images=square(128),
        tokens=NEWLINES,
    ),
    "gemma4": Recipe(**GEMMA4),
    "gemma4_unified": Recipe(
        **GEMMA4,
        config={
            "text_config.sliding_window": 80,
            "vision_config.mm_embed_dim": 64,
            "vision_config.output_proj_dims": 64,
        },
    ),
    "git": Recipe(config=tower(32, 8), images=cropped(32), mark="", takes_one_picture=True),
    "glm46v": Recipe(**GLM),
    "glm4v": Recipe(**GLM),
    "glm4v_moe": Recipe(like="glm4v", **GLM),
    "glm5_next": Recipe(config={"text_config.num_key_value_heads": 4}, **GLM),
    "glm_ocr": Recipe(like="glm46v", **GLM),
    "glmga": Recipe(processor_class="Glm46VProcessor", **GLM),
    "got_ocr2": Recipe(
        config=sam(1024),
        ids={"image_token_index": "<imgpad>"},
        images=square(1024),
        mark="<img><imgpad></img>",
        takes_one_picture=True,
    ),
    "granite4_vision": Recipe(
        config=tower(32, 8)
        | GRIDS
        | {"downsample_rate": "2/4", "deepstack_layer_map": [[-2, 0], [-1, 1]], "spatial_target_layers": [2, 3]}
        | {"qformer_config.encoder_hidden_size": 64},
        processor=CLIP | {"downsample_rate": "2/4"},
        images=cropped(32) | GRIDS,
    ),
    "granite_docling": Recipe(config=tower(128, 8), processor={"image_seq_len": 16}, images=square(128) | TILES),
    "hunyuan_vl": Recipe(
        config={"text_config.head_dim": 16, "text_config.rope_parameters.mrope_section": [2, 2, 2, 2]},
        images=ANY_SIZE,
        mark="<image_start_token><image_token><image_end_token>",
    ),
    "hy_v4_vl": Recipe(config={"text_config.rope_parameters.mrope_section": [2, 1, 1]}, images=ANY_SIZE),
    "idefics": Recipe(
        config=tower(32, 8) | {"alpha_initializer": "ones"},
        images={"image_size": 32} | square(32),
        mark="<image>",
        tokens=("<image>", "<fake_token_around_image>"),
        unnamed=("image_token",),
    ),
    "idefics2": Recipe(images={"size": {"shortest_edge": 64, "longest_edge": 128}}),
    "idefics3": IDEFICS3,
    "instructblip": BLIP2,
    "internvl": Recipe(**INTERNVL),
    "janus": Recipe(
        config=tower(32, 8)
        | {
            "vq_config.base_channels": 32,
            "vq_config.channel_multiplier": [1, 1],
            "vq_config.image_token_embed_dim": 64,
        },
        processor={"num_image_tokens": 16},
        images=square(32),
    ),
    "kimi_k25": Recipe(config={"projection_hidden_size": 64}),
    "kosmos-2": Recipe(
        processor_class="Kosmos2Processor", config=tower(32, 8), images=cropped(32), mark="", takes_one_picture=True
    ),
    "kosmos-2.5": Recipe(
        processor_class="Kosmos2_5Processor",
        config={"latent_query_num": 8},
        processor={"num_image_tokens": 8},
        images={"max_patches": 64},
        mark="",
        takes_one_picture=True,
    ),
    "lfm3_vl": Recipe(
        mark="<|vision_start|><|image|><|vision_end|>", names=GLM["names"], tokens=tuple(QWEN_IDS.values())
    ),
    "llama4": Recipe(
        config=tower(32, 8)
        | {"vision_config.intermediate_size": 256}
        | {
            f"vision_config.{name}": 24 for name in ("vision_output_dim", "projector_input_dim", "projector_output_dim")
        },
        processor={"patch_size": 8},
        images=square(32) | {"max_patches": 4},
        ids={"image_token_index": "<|patch|>"},
    ),
    "llava": Recipe(config=tower(32, 8), processor=CLIP, images=cropped(32)),
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": Recipe(
        config=tower(32, 8) | GRIDS,
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        images=square(32) | GRIDS,
        generate_differs="`generate` drops `batch_num_images`, and so tiles images that the processor did not.",
    ),
    "llava_onevision1_5": Recipe(images={"temporal_patch_size": 1}),
    "minimax_m3_vl": Recipe(tokens=("]<]start of image[>[", "]<]end of image[>[")),
    "mistral3": MISTRAL3,
    "mistral_large4": MISTRAL3,
    "mllama": Recipe(images=square(28)),
    "molmo2": Recipe(
        config={"adapter_config.vision_feature_layer": [3, 1], "vision_config.num_position_embeddings": 144}
        | tower([48, 48], 4),
        images=square(48) | {"max_crops": 2},
        tokens=("<im_col>", "<frame_start>", "<frame_end>", "<im_low>"),
        ids={
            "image_patch_id": "<im_patch>",
            "image_start_token_id": "<im_start>",
            "image_end_token_id": "<im_end>",
            "low_res_image_start_token_id": "<low_res_im_start>",
        },
    ),
    "muse_glimmer": Recipe(config=MUSE),
    "muse_spark": Recipe(config=MUSE | {"audio_config.hidden_sizes": [8, 8, 16, 16]}),
    "nemotron_h_omni": Recipe(
        config={"vision_hidden_size": 64}, images={"min_num_patches": 16, "max_num_patches": 256}
    ),
    "ovis2": Recipe(
        config=tower(32, 8) | {"visual_indicator_token_ids": list(range(260, 265))},
        processor={"image_seq_length": 16},
        images=square(32) | TILES,
        tokens=("<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"),
        ids={"image_token_id": "<IMG_ATOM>"},
    ),
    "ovis2_5": Recipe(images=ANY_SIZE),
    "paligemma": Recipe(
        config=tower(32, 8), images=square(32) | {"image_seq_length": 16}, tokens=NEWLINES, takes_one_picture=True
    ),
    "perception_lm": Recipe(
        config={
            "vision_config.architecture": "vit_pe_core_large_patch14_336",
            "vision_config.model_args": {
                "embed_dim": 64,
                "depth": 2,
                "num_heads": 4,
                "img_size": [56, 56],
                "ref_feat_shape": [4, 4],
                "global_pool": "",
                "use_post_transformer_norm": False,
            },
            "projector_pooling_ratio": 2,
        },
        processor={"patch_size": 14},
        images={"tile_size": 56, "max_num_tiles": 4},
        takes_one_picture=True,
    ),
    "pix2struct": Recipe(
        config={"text_config.d_kv": 16, "vision_config.d_kv": 16},
        images={"max_patches": 16},
        mark="",
        takes_one_picture=True,
        takes_no_text=True,
    ),
    "pp_chart2table": Recipe(config=sam(128), images=square(128), mark="<image_token>" * 4),
    "pp_formulanet": Recipe(
        config=sam(128) | {"vision_config.post_conv_in_channels": 16, "vision_config.decoder_hidden_size": 64},
        images=square(128),
        mark="",
        takes_one_picture=True,
        takes_no_text=True,
    ),
    "qianfan_ocr": Recipe(**INTERNVL, mark="<image>"),
    "qwen2_5_omni_thinker": Recipe(like="qwen2_5_omni", **OMNI),
    "qwen2_5_vl": Recipe(**QWEN),
    "qwen2_vl": Recipe(**QWEN),
    "qwen3_5": Recipe(**QWEN),
    "qwen3_5_moe": Recipe(**QWEN),
    "qwen3_omni_moe_thinker": Recipe(like="qwen3_omni_moe", **OMNI),
    "qwen3_vl": Recipe(**QWEN),
    "qwen3_vl_moe": Recipe(like="qwen3_vl", **QWEN),
    "smolvlm": IDEFICS3,
    "step3p7": Recipe(
        config={
            "text_config.per_layer_config": {},
            "text_config.sliding_window": 16,
            "vision_config.intermediate_size": 96,
        },
        images={"patch_size": 504},
        ids={"image_token_id": "<im_patch>"},
        tokens=("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"),
    ),
    "t5gemma2": Recipe(
        config=tower(48, 8, "encoder.vision_config") | {"encoder.mm_tokens_per_image": 9},
        processor={"image_seq_length": 9},
        images=square(48),
        ids=GEMMA3_IDS,
        tokens=NEWLINES,
    ),
    "unlimited_ocr": Recipe(
        config=sam(128, "vision_config.sam_config")
        | {
            "vision_config.sam_config.downsample_channels": [32, 64],
            "vision_config.encoder_config.num_key_value_heads": 4,
            "text_config.num_key_value_heads": 4,
        },
        images=OCR_TILES,
    ),
    "video_llava": Recipe(config=tower(32, 8), processor=CLIP, images=cropped(32)),
    "vision-encoder-decoder": Recipe(
        default={"encoder": {"model_type": "vit"}, "decoder": {"model_type": "trocr"}},
        like="vit",
        processor_class="TrOCRProcessor",
        mark="",
        takes_one_picture=True,
        takes_no_text=True,
    ),
    "vipllava": Recipe(config=tower(32, 8) | {"vision_feature_layer": [-2, -3, 1]}, processor=CLIP, images=cropped(32)),
}
