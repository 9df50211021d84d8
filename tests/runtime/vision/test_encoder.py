"""One architecture for each way of encoding images, as the sweep runs them all."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import image_zoo
import make_image_zoo
import numpy as np
import pytest
import seeing
import serving
import tiny
import torch
import transformers as hf
from make_image_zoo import picture

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.vision.buckets import _runs_of_sequences
from torch_tpu_bridge.runtime.vision.pixels import like_sample, without_text

LONG = pytest.mark.long
ON_HOST = "matches, partly on the host"


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "result"),
    [
        ("ovis2", "matches"),  # the marks around an image get embeddings of their own
        ("hunyuan_vl", ON_HOST),  # M-RoPE with four axes, and a tower that reads its grid in Python
        pytest.param("aria", "matches", marks=LONG),  # positions that fall on the edges of a fractional `arange`
        pytest.param("gemma3n", "matches", marks=LONG),  # it replaces the image token's embedding after the lookup
        pytest.param("granite4_vision", "matches", marks=LONG),  # features for the layers that its config names
        pytest.param("glm4v", "matches", marks=LONG),  # a tower that computes with its grid
        pytest.param("kimi_k25", "matches", marks=LONG),  # patches with several axes
        pytest.param("deepseek_vl_hybrid", "matches", marks=LONG),  # a tower that picks its attention from a table
        pytest.param("apertus1p5", ON_HOST, marks=LONG),  # a VQ tokenizer
    ],
)
def test_matches_transformers(family, result, tmp_path):
    make_image_zoo.build(family, tmp_path)
    assert image_zoo.through_load(tmp_path, devices=2).result == result


@pytest.mark.e2e
@LONG
def test_a_model_that_adds_images_to_their_tokens_embeddings_is_refused(tmp_path):
    make_image_zoo.build("molmo2", tmp_path)
    result, reason = image_zoo.through_load(tmp_path, devices=1)
    assert result == "refused"
    assert "does more with an image" in reason


@pytest.mark.e2e
@LONG
def test_vllm_gives_a_tower_the_mask_that_its_processor_leaves_out(tmp_path):
    make_image_zoo.build("lfm2_vl", tmp_path)
    assert image_zoo.through_vllm(tmp_path, devices=1).result == "matches"


@pytest.mark.e2e
@pytest.mark.parametrize(
    "family", ["cosmos3_edge", *(pytest.param(x, marks=LONG) for x in ("idefics2", "llava_onevision1_5"))]
)
def test_a_tower_that_has_no_buckets_compiles_nothing_after_the_warm_up(family, tmp_path):
    make_image_zoo.build(family, tmp_path)
    module = hf.AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    encoder = ttb.load(tmp_path, dtype="float32", tensor_parallel=2, max_model_len=256)._encoder
    with pytest.warns(UserWarning, match="partly on the host"):  # noqa: PT031
        encoder.check()
        encoder.warm_up()
    for size in (70, 300), (410, 390):
        inputs = encoder.processor(text=[encoder.processor.image_token], images=[picture(*size)], return_tensors="pt")
        with tiny.counted() as events:
            rows = encoder.encode(inputs, inputs.pop("input_ids")[0]).rows
        assert not events["backend_compile"]
        inputs = without_text(inputs)
        with torch.no_grad():
            features = module.get_image_features(**inputs).pooler_output
        np.testing.assert_allclose(rows, torch.cat([x.reshape(-1, x.shape[-1]) for x in features]), atol=2e-3)


@pytest.mark.e2e
def test_threads_may_bring_a_model_its_first_images(tmp_path):
    make_image_zoo.build("llava", tmp_path)
    model = ttb.load(tmp_path, dtype="float32", tensor_parallel=1, max_model_len=64)
    case = json.loads((tmp_path / "reference.json").read_text())[0]

    def ask(delay):
        time.sleep(delay)
        return model.generate(make_image_zoo.prompt_of(case), max_new_tokens=4, ignore_eos=True)[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, np.arange(8) * 0.05)) == [case["tokens"]] * 8


@pytest.mark.e2e
@LONG
def test_the_warm_up_follows_the_servers_processor_settings(tmp_path):
    seeing.save(tmp_path, "gemma4_e")
    options = {"mm_processor_kwargs": {"max_soft_tokens": 140}, "max_model_len": 256, "max_num_batched_tokens": 256}
    with serving.serve(tmp_path, **options) as llm, tiny.counted() as events:
        (result,) = llm.chat(seeing.for_vllm(picture(90, 90)), serving.greedy(2))
        assert not events["backend_compile"]
    assert len(result.prompt_token_ids) > 100
    assert len(result.outputs[0].token_ids) == 2


def test_windows_share_a_call_and_a_whole_image_has_its_own():
    assert _runs_of_sequences([0, 100, 200, 300, 1300, 1310]) == [[0, 100, 200], [200, 300], [300, 1300], [1300, 1310]]
    assert [len(run) for run in _runs_of_sequences(list(range(21)))] == [17, 5]


def patches(rows, columns):
    """LFM2-VL's inputs, whose patches are padded."""
    mask = (torch.arange(8) < rows * columns).int()[None]
    shapes = torch.tensor([[rows, columns]])
    return {"pixel_values": torch.ones(1, 8, 3), "spatial_shapes": shapes, "pixel_attention_mask": mask}


def test_a_mask_that_was_left_out_follows_from_the_shapes():
    whole = patches(2, 3)
    given = {"pixel_values": whole["pixel_values"][0].double(), "spatial_shapes": whole["spatial_shapes"][0]}
    torch.testing.assert_close(like_sample(given, patches(1, 2), whole), whole)


def test_a_mask_that_was_left_out_and_does_not_follow_is_an_error():
    sample = patches(1, 2)
    sample["pixel_attention_mask"] = sample["pixel_attention_mask"].flip(1)
    given = {name: x for name, x in patches(2, 3).items() if "mask" not in name}
    with pytest.raises(ttb.UnsupportedError, match="needs pixel_attention_mask"):
        like_sample(given, sample, sample)


def test_an_input_that_only_large_images_have_is_kept():
    """In vLLM's names for Step 3.7."""
    sample = {"pixel_values": torch.ones(1, 3, 8, 8), "num_local_patches": torch.tensor([0])}
    tiles = torch.ones(2, 3, 4, 4)
    given = {"pixel_values": torch.ones(3, 8, 8), "num_patches": torch.tensor(2), "patch_pixel_values": tiles}
    want = sample | {"num_local_patches": torch.tensor([2]), "pixel_values_local": tiles}
    torch.testing.assert_close(like_sample(given, sample, want), want)
