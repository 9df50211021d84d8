"""`vllm serve` on loopback, through the official client."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import endurance
import loopback
import psutil
import pytest
import seeing
import serving
import tiny
import torch
from PIL import Image, ImageDraw
from transformers import AutoTokenizer

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.e2e


def test_serves_streams_refuses_bad_requests_and_exits_cleanly(tmp_path):
    module, tokenizer = tiny.save_with_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)

    def stream(prompt, count=12):
        options = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        return client.completions.create(model="it", prompt=prompt, max_tokens=count, **options)

    def streamed(prompt):
        return [token for chunk in stream(prompt) for token in chunk.choices[0].token_ids]

    with loopback.server(tmp_path, "-tp", 3, "--max-num-batched-tokens", 64) as (server, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http, max_retries=0)
        with stream([5], 250) as abandoned:
            next(abandoned)
        with pytest.raises(openai.BadRequestError, match="256"):
            stream([5] * 300)
        with pytest.raises(openai.BadRequestError, match="logprob_token_ids is not supported"):
            client.completions.create(model="it", prompt=[5], logprobs=1, extra_body={"logprob_token_ids": [1]})

        batch = tiny.prompts(*range(3, 99, 6))
        with ThreadPoolExecutor(16) as pool:
            for prompt, got in zip(batch, pool.map(streamed, batch), strict=True):
                assert got == tiny.eager_logprobs(module, prompt + got)[-13:-1].argmax(-1).tolist()

        messages = [{"role": "user", "content": "Hello"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            want = tokenizer.decode(module.generate(**inputs, max_new_tokens=5)[0, -5:])
        answer = client.chat.completions.create(model="it", messages=messages, max_tokens=5, temperature=0)
        assert answer.choices[0].message.content == want

        assert http.get("/health_generate").is_success
        loopback.wait_for(
            lambda: 'vllm:kv_cache_usage_perc{engine="0",model_name="it"} 0.0\n' in http.get("/metrics").text, server
        )
        children = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        assert server.wait(60) == 0
        assert not [child for child in psutil.wait_procs(children, 20)[1] if child.status() != psutil.STATUS_ZOMBIE]


def test_adapters_are_added_and_removed_while_serving(tmp_path):
    tiny.save_with_tokenizer(base := tmp_path / "base")
    module = tiny.save_adapter(base, tmp_path / "good", ["v_proj"])
    tiny.save_adapter(base, tmp_path / "wide", ["v_proj"], r=32)
    request = {"model": "good", "prompt": [5, 6], "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    with loopback.server(base, "--enable-lora", "--enforce-eager", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as (_, http):
        good, wide = (
            http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(tmp_path / name)})
            for name in ("good", "wide")
        )
        assert (good.status_code, "--max-lora-rank is 16" in wide.text) == (200, True)
        got = http.post("/v1/completions", json=request).json()["choices"][0]["token_ids"]
        assert got == tiny.eager_logprobs(module, [5, 6, *got])[1:-1].argmax(-1).tolist()
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "good"}).is_success
        assert http.post("/v1/completions", json=request).status_code == 404


def test_serves_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    want = seeing.hf.AutoModel.from_pretrained(name)(
        **AutoTokenizer.from_pretrained(name)("A cat", return_tensors="pt")
    )
    with loopback.server(name) as (_, http):
        got = http.post("/v1/embeddings", json={"model": "it", "input": "A cat"}).json()["data"][0]["embedding"]
    assert torch.cosine_similarity(torch.tensor([got]), want[0].mean(1)) > 0.9999


def test_answers_about_a_picture(tmp_path):
    seeing.save_smolvlm(tmp_path, longest_edge=512)
    ImageDraw.Draw(drawing := Image.new("RGB", (400, 100), "white")).ellipse((160, 10, 240, 90), "blue")
    drawing.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    question = drawing, "What colour is it?"
    messages = seeing.conversation(*question, image=lambda _: {"type": "image_url", "image_url": {"url": url}})
    request = {"model": "it", "messages": messages, "max_tokens": 3, "temperature": 0, "logprobs": True}
    with loopback.server(tmp_path, "--max-model-len", 256, "--enforce-eager") as (_, http):
        (choice,) = http.post("/v1/chat/completions", json=request | {"return_token_ids": True}).json()["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    seeing.assert_as_generate(tmp_path, [question], [serving.ttb.Completion("", choice["token_ids"], logprobs, "stop")])
    assert "blue" in choice["message"]["content"].lower()


@pytest.mark.long
def test_endures_mixed_requests(tmp_path):
    tiny.save_with_tokenizer(tmp_path / "model", max_position_embeddings=1024)
    assert endurance.endure(str(tmp_path / "model"), 400, 608, tmp_path) == []
