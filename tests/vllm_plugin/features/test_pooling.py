"""`LLM.embed`, `classify` and `score`, against eager Transformers."""

import pytest
import serving
import tiny
import torch
import transformers as hf

pytestmark = pytest.mark.e2e
MINILM, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A cat sat.", "Tensor processing units multiply matrices in a systolic array. " * 7, "Why?"]
OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64, "runner": "pooling"}


def save(folder, auto, family, **changes):
    known = hf.AutoConfig.for_model(family).to_dict()
    config = hf.AutoConfig.for_model(family, **{k: v for k, v in tiny.SIZES.items() if k in known} | changes)
    torch.manual_seed(0)
    tiny.sharpened(module := auto.from_config(config, attn_implementation="eager")).save_pretrained(folder)
    return module


def test_the_real_minilm_reaches_transformers_embeddings():
    inputs = hf.AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    want = (hf.AutoModel.from_pretrained(MINILM)(**inputs)[0] * inputs.attention_mask[..., None]).sum(1)
    with serving.serve(MINILM, tensor_parallel_size=2, max_model_len=128) as llm, tiny.counted() as events:
        got = torch.tensor([each.outputs.embedding for each in llm.embed(TEXTS)])
        assert not events["backend_compile"]
    assert torch.cosine_similarity(got, want).min() > 0.9999
    assert got.norm(dim=1) == pytest.approx([1] * 3)


def test_the_real_cross_encoder_scores_pairs():
    inputs = hf.AutoTokenizer.from_pretrained(RANKER)(["Who sat?"] * 3, TEXTS, padding=True, return_tensors="pt")
    want = hf.AutoModelForSequenceClassification.from_pretrained(RANKER)(**inputs).logits[:, 0].tolist()
    with serving.serve(RANKER, enforce_eager=True) as llm:
        assert [each.outputs.score for each in llm.score("Who sat?", TEXTS)] == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("roberta", {}),
        ("bert", {}),
        ("modernbert", {"local_attention": 8, "classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2}),
        ("qwen3", {"pad_token_id": 7}),
        ("gpt2", {}),
        ("gemma3_text", {"use_bidirectional_attention": True, **tiny.ALTERNATING}),
    ],
)
@torch.no_grad()
def test_classifies_as_the_models_own_head_does(family, changes, tmp_path):
    module = save(tmp_path, hf.AutoModelForSequenceClassification, family, num_labels=3, **changes)
    batch = [*tiny.prompts(1, 40, 17), [5, 0, 6, 7]]
    with serving.serve(tmp_path, tensor_parallel_size=3, **OPTIONS) as llm:
        results = llm.classify([{"prompt_token_ids": prompt} for prompt in batch])
    for prompt, got in zip(batch, results, strict=True):
        assert got.outputs.probs == pytest.approx(module(torch.tensor([prompt])).logits[0].softmax(0), abs=1e-4)


@torch.no_grad()
def test_a_decoder_embeds_by_its_last_token_across_chunks_and_prefixes(tmp_path):
    module, batch = tiny.save_with_tokenizer(tmp_path), tiny.prompts(40, 3)
    with serving.serve(tmp_path, **OPTIONS | {"skip_tokenizer_init": False}, max_num_batched_tokens=16) as llm:
        results = [each for _ in range(2) for each in llm.embed([{"prompt_token_ids": prompt} for prompt in batch])]
    assert results[2].num_cached_tokens
    for prompt, got in zip(batch * 2, results, strict=True):
        want = torch.nn.functional.normalize(module.model(torch.tensor([prompt]))[0][0, -1], dim=0)
        assert got.outputs.embedding == pytest.approx(want, abs=1e-4)


@torch.no_grad()
def test_labels_each_token(tmp_path):
    module, (prompt,) = save(tmp_path, hf.AutoModelForTokenClassification, "bert", num_labels=3), tiny.prompts(9)
    with serving.serve(tmp_path, **OPTIONS) as llm:
        (got,) = llm.encode({"prompt_token_ids": prompt}, pooling_task="token_classify")
    torch.testing.assert_close(got.outputs.data, module(torch.tensor([prompt])).logits[0].softmax(1), atol=1e-4, rtol=0)
