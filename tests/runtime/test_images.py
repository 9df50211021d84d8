"""Vision-language models, through both front doors."""

import pytest
import seeing
import serving
import tiny
from PIL import Image, ImageDraw
from seeing import picture
from transformers import LlamaModel

import torch_tpu_bridge as ttb

QUESTIONS = [
    ("Look at ", picture(0), " and say"),
    ("Look at ", picture(1), " and say"),
    (picture(2, 100, 70), " or ", picture(0), "?"),
    ("No picture",),
]
OPTIONS = {"max_num_batched_tokens": 16, "max_model_len": 256}


@pytest.mark.parametrize("family", ["gemma3", "llama4", "llava", "qwen2_5_vl"])
def test_chat_matches_transformers(family, tmp_path):
    seeing.save(tmp_path, family)
    model = ttb.load(tmp_path, tensor_parallel=2, **OPTIONS)
    answers = model.chat([seeing.conversation(*parts) for parts in QUESTIONS], max_new_tokens=4, ignore_eos=True)
    seeing.assert_as_generate(tmp_path, QUESTIONS, answers)
    plain = model.chat([{"role": "user", "content": "No picture"}], max_new_tokens=4, ignore_eos=True)
    assert plain[0].token_ids == answers[3].token_ids
    with pytest.raises(ttb.InputError, match="cannot be prepared"):
        model.chat(seeing.conversation(tmp_path / "absent.png"))


def test_images_are_refused_if_the_language_model_skips_its_hooks(tmp_path, monkeypatch):
    seeing.save(tmp_path, "llava")
    monkeypatch.setattr(LlamaModel, "__call__", LlamaModel.forward)
    with pytest.warns(UserWarning, match="LlamaModel is run without its hooks"):
        model = ttb.load(tmp_path, tensor_parallel=1, **OPTIONS)
    with pytest.raises(ttb.UnsupportedError):
        model.chat(seeing.conversation(*QUESTIONS[0]))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "llama4", "llava"])
@pytest.mark.e2e
def test_vllm_matches_transformers_and_compiles_nothing(family, tmp_path):
    seeing.save(tmp_path, family)
    chats = [seeing.for_vllm(*parts) for parts in QUESTIONS]
    with serving.serve(tmp_path, tensor_parallel_size=2, **OPTIONS) as llm, tiny.counted() as events:
        rounds = [[llm.chat(chat, serving.greedy(4))[0] for chat in chats], llm.chat(chats, serving.greedy(4))]
        assert not events["backend_compile"]
    assert rounds[0][1].num_cached_tokens == 0 < rounds[1][1].num_cached_tokens
    seeing.assert_as_generate(tmp_path, QUESTIONS * 2, serving.completions(rounds[0] + rounds[1]))


def test_a_model_that_takes_only_text_says_so(tmp_path):
    tiny.save_with_tokenizer(tmp_path)
    with pytest.raises(ttb.UnsupportedError, match="only text"):
        ttb.load(tmp_path).chat(seeing.conversation(picture(0)))


def test_a_model_that_does_more_with_its_pictures_is_refused(tmp_path, monkeypatch):
    seeing.save(tmp_path, "llava")
    model = ttb.load(tmp_path)
    scatter = seeing.torch.Tensor.masked_scatter
    monkeypatch.setattr(seeing.torch.Tensor, "masked_scatter", lambda x, mask, rows: x + scatter(0 * x, mask, rows))
    with pytest.raises(ttb.UnsupportedError, match="does more with an image"):
        model.chat(seeing.conversation(picture(0)))


@pytest.mark.e2e
@pytest.mark.long
def test_the_real_smolvlm_answers_as_in_transformers(tmp_path):
    seeing.save_smolvlm(tmp_path, longest_edge=1024)
    ImageDraw.Draw(drawing := Image.new("RGB", (400, 200), "white")).ellipse((120, 20, 280, 180), "red")
    question = drawing, "What is in the picture?"
    model = ttb.load(tmp_path, dtype="float32", tensor_parallel=1, max_model_len=512)
    answers = model.chat(seeing.conversation(*question), max_new_tokens=8, ignore_eos=True)
    with serving.serve(tmp_path, enforce_eager=True, max_model_len=512, max_num_batched_tokens=64) as llm:
        answers += serving.completions(llm.chat(seeing.for_vllm(*question), serving.greedy(8)))
    seeing.assert_as_generate(tmp_path, [question] * 2, answers)
    assert "red" in answers[0].text.lower()
