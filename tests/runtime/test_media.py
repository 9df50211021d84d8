"""Today's vision-language families, videos and prompt embeddings, through both front doors."""

import base64

import numpy as np
import pytest
import seeing
import serving
import tiny
import torch
from seeing import hf, picture

import torch_tpu_bridge as ttb

QUESTIONS = [
    ("Look at ", picture(0), " and say"),
    ("Look at ", picture(1), " and say"),
    (picture(2, 100, 64), " or ", picture(0), "?"),
    ("No picture",),
]
# How many tokens a step has. Each cuts some image in two.
FAMILIES = {"qwen3_vl": 16, "qwen3_5": 16, "gemma4": 80, "gemma4_e": 16, "pixtral": 64, "mistral3": 16}
QUICK = "qwen3_vl", "mistral3"
SLOW = pytest.mark.e2e, pytest.mark.long


def slow(test):
    return SLOW[0](SLOW[1](test))


def sizes(family):
    return {"max_num_batched_tokens": FAMILIES.get(family, 32), "max_model_len": 512}


@pytest.mark.parametrize("family", [x if x in QUICK else pytest.param(x, marks=SLOW) for x in FAMILIES])
def test_chat_matches_transformers(family, tmp_path):
    seeing.save(tmp_path, family)
    model = ttb.load(tmp_path, tensor_parallel=2, **sizes(family))
    answers = model.chat([seeing.conversation(*parts) for parts in QUESTIONS], max_new_tokens=4, ignore_eos=True)
    seeing.assert_as_generate(tmp_path, QUESTIONS, answers)


@pytest.mark.parametrize("family", FAMILIES)
@slow
def test_vllm_matches_transformers_and_compiles_nothing(family, tmp_path):
    seeing.save(tmp_path, family)
    chats = [seeing.for_vllm(*parts) for parts in QUESTIONS]
    with serving.serve(tmp_path, tensor_parallel_size=2, **sizes(family)) as llm, tiny.counted() as events:
        results = [*(llm.chat(chat, serving.greedy(4))[0] for chat in chats), *llm.chat(chats, serving.greedy(4))]
        assert not events["backend_compile"]
    seeing.assert_as_generate(tmp_path, QUESTIONS * 2, serving.completions(results))


@pytest.mark.parametrize("family", ["paligemma2", "paligemma"])
@slow
def test_a_whole_prompt_attends_both_ways(family, tmp_path):
    seeing.save(tmp_path, family)
    asked = [("<image>caption en", picture(0)), ("<image>what is it?", picture(0)), ("<image>caption en", picture(1))]
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for text, image in asked]
    too_long = prompts[0] | {"prompt": "<image>" + "a" * 25}
    options = {"max_num_batched_tokens": 32, "max_model_len": 64}
    model = ttb.load(tmp_path, tensor_parallel=2, **options)
    answers = model.generate(prompts, max_new_tokens=12, ignore_eos=True)
    with pytest.raises(ttb.InputError, match="max_num_batched_tokens is 32"):
        model.generate(too_long)
    if family == "paligemma2":
        with pytest.raises(ttb.InputError, match="sliding window is 30"):
            model.generate(prompts[0] | {"prompt": "<image>" + "a" * 20})
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    inputs = [processor(text=text, images=image, return_tensors="pt") for text, image in asked]
    seeing.assert_continues(tmp_path, inputs, answers)

    prompts = [prompt | {"prompt": prompt["prompt"].removeprefix("<image>")} for prompt in [*prompts, too_long]]
    with serving.serve(tmp_path, tensor_parallel_size=2, enforce_eager=True, **options) as llm:
        *results, refused = llm.generate(prompts, serving.greedy(12))
    assert "max_num_batched_tokens is 32" in refused.outputs[0].stop_reason
    assert [result.prompt_token_ids for result in results] == [x["input_ids"][0].tolist() for x in inputs]
    seeing.assert_continues(tmp_path, inputs, serving.completions(results))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
@slow
def test_a_video_beside_an_image(family, tmp_path):
    seeing.save(tmp_path, family)
    frames = np.stack([picture(seed, 32, 24) for seed in range(4)])
    text = "a<|vision_start|><|video_pad|><|vision_end|>b<|vision_start|><|image_pad|><|vision_end|>c"
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    model = ttb.load(tmp_path, tensor_parallel=2, **sizes(family))
    prompt = {"prompt": text, "multi_modal_data": {"video": frames, "image": picture(0)}}
    answers = model.generate(prompt, max_new_tokens=4, ignore_eos=True)
    inputs = processor(text=[text], videos=[frames], images=[picture(0)], return_tensors="pt")
    seeing.assert_continues(tmp_path, [inputs], answers)
    chat = [{"role": "user", "content": [{"type": "video", "video": frames}, {"type": "text", "text": "What?"}]}]
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    seeing.assert_continues(tmp_path, [inputs], model.chat(chat, max_new_tokens=4, ignore_eos=True))
    (broken := tmp_path / "broken.mp4").write_bytes(b"not a video")
    with pytest.raises(ttb.InputError, match="cannot be prepared"):
        model.chat([{"role": "user", "content": [{"type": "video", "video": str(broken)}]}])
    with pytest.raises(ttb.InputError, match="max_model_len is 512"):
        model.generate(prompt | {"prompt": text + "a" * 480})

    metadata = {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3], "duration": 2.0}
    prompt["multi_modal_data"]["video"] = frames, metadata | {"do_sample_frames": False}
    with serving.serve(tmp_path, tensor_parallel_size=2, **sizes(family)) as llm, tiny.counted() as events:
        results = [llm.generate(prompt, serving.greedy(4))[0] for _ in range(2)]
        assert not events["backend_compile"]
    assert results[1].num_cached_tokens
    sampling = {"video_metadata": [metadata], "do_sample_frames": False}
    inputs = processor(text=[text], videos=[frames], images=[picture(0)], return_tensors="pt", **sampling)
    assert results[0].prompt_token_ids == inputs["input_ids"][0].tolist()
    seeing.assert_continues(tmp_path, [inputs] * 2, serving.completions(results))


@slow
def test_a_video_file(tmp_path):
    cv2 = pytest.importorskip("cv2")
    seeing.save(tmp_path, "qwen3_vl")
    file = tmp_path / "clip.mp4"
    writer = cv2.VideoWriter(str(file), cv2.VideoWriter_fourcc(*"mp4v"), 2.0, (32, 32))
    for seed in range(4):
        writer.write(np.asarray(picture(seed, 4, 4).resize((32, 32))))
    writer.release()
    question = {"type": "text", "text": "What?"}
    chat = [{"role": "user", "content": [{"type": "video", "video": str(file)}, question]}]
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    try:
        inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    except ImportError:
        pytest.skip("Transformers decodes a video file with torchcodec, which needs FFmpeg's libraries.")
    answers = ttb.load(tmp_path, **sizes("qwen3_vl")).chat(chat, max_new_tokens=4, ignore_eos=True)

    def by_url(content):
        url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
        return [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}, question]}]

    with serving.serve(tmp_path, enforce_eager=True, **sizes("qwen3_vl")) as llm:
        with pytest.raises(Exception, match=r"(?i)video"):
            llm.chat(by_url(file.read_bytes()[:200]), serving.greedy(4))
        answers += serving.completions(llm.chat(by_url(file.read_bytes()), serving.greedy(4)))
    seeing.assert_continues(tmp_path, [inputs] * 2, answers)


def test_prompt_embeddings_beside_token_ids(tmp_path):
    module = tiny.save(tmp_path)
    table = module.get_input_embeddings()
    (ids,) = tiny.prompts(40)
    first, second = torch.randn(2, 40, table.embedding_dim, generator=torch.Generator())
    by_id = torch.arange(40) % 3 == 0
    prompts = [{"prompt_embeds": first}, {"prompt_embeds": second}, {"prompt_token_ids": ids}, {"prompt_embeds": first}]
    prompts += [{"prompt_embeds": second, "prompt_token_ids": ids, "prompt_is_token_ids": by_id.tolist()}]
    options = serving.QUICK | {"enable_prompt_embeds": True, "tensor_parallel_size": 2}
    with serving.serve(tmp_path, **options) as llm:
        bad = [{"prompt_embeds": first[:, 1:]}, {"prompt_embeds": first / 0}]
        narrow, infinite, *results = llm.generate(bad + prompts, serving.greedy(4))
    assert "must be floats of shape" in narrow.outputs[0].stop_reason
    assert "not finite" in infinite.outputs[0].stop_reason
    words = table(torch.tensor(ids))
    wanted = first, second, words, first, torch.where(by_id[:, None], words, second)
    for rows, got in zip(wanted, serving.completions(results), strict=True):
        whole = torch.cat([rows, table(torch.tensor(got.token_ids[:-1]))])
        best = module(inputs_embeds=whole[None]).logits[0, -4:].log_softmax(-1).max(-1)
        assert got.token_ids == best.indices.tolist()
        assert got.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)


@slow
def test_prompt_embeddings_beside_an_image(tmp_path):
    seeing.save(tmp_path, "qwen3_vl")
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    text = "a<|vision_start|><|image_pad|><|vision_end|>b"
    inputs = [processor(text=["Only some words here"], return_tensors="pt")]
    inputs += [processor(text=[text], images=[picture(0)], return_tensors="pt")]
    table = hf.AutoModelForImageTextToText.from_pretrained(tmp_path).get_input_embeddings()
    prompts = [{"prompt_embeds": table(inputs[0]["input_ids"][0]).detach()}]
    prompts += [{"prompt": text, "multi_modal_data": {"image": picture(0)}}]
    with serving.serve(tmp_path, enable_prompt_embeds=True, enforce_eager=True, **sizes("qwen3_vl")) as llm:
        results = llm.generate(prompts, serving.greedy(4))
    seeing.assert_continues(tmp_path, inputs, serving.completions(results))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "mistral3"])
@slow
def test_bfloat16_stays_near_transformers(family, tmp_path):
    seeing.save(tmp_path, family)
    chat = seeing.conversation(*QUESTIONS[0])
    model = ttb.load(tmp_path, dtype="bfloat16", tensor_parallel=1, **sizes(family))
    (answer,) = model.chat(chat, max_new_tokens=1)
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    logprobs = hf.AutoModelForImageTextToText.from_pretrained(tmp_path)(**inputs).logits[0, -1].log_softmax(-1)
    assert answer.logprobs == pytest.approx(logprobs[answer.token_ids].tolist(), abs=0.2)


@slow
def test_prompt_embeddings_are_refused_if_a_model_also_reads_the_ids(tmp_path):
    seeing.save(tmp_path, "gemma4_e")
    options = serving.QUICK | {"enable_prompt_embeds": True}
    with pytest.raises(ttb.UnsupportedError, match="--enable-prompt-embeds cannot"), serving.serve(tmp_path, **options):
        pass
