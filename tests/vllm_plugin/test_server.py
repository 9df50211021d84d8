"""`vllm serve` on loopback, through the official client."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import tiny
import torch
from transformers import AutoTokenizer

openai = pytest.importorskip("openai")


def wait_for(condition, server):
    deadline = time.monotonic() + 400
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.2)
    pytest.fail("The server has ended or is stuck.")


def test_serves_streams_refuses_bad_requests_and_exits_cleanly(tmp_path):
    module, tokenizer = tiny.save_with_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-tp", "3", "--dtype", "float32", "--max-num-batched-tokens", "64", "--served-model-name", "tiny"]
    environment = os.environ | {"MODEL_IMPL_TYPE": "vllm", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    server = subprocess.Popen(command, env=environment)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http, max_retries=0)

    def stream(prompt, count=12):
        options = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        return client.completions.create(model="tiny", prompt=prompt, max_tokens=count, **options)

    def streamed(prompt):
        return [token for chunk in stream(prompt) for token in chunk.choices[0].token_ids]

    try:
        wait_for(lambda: http.get("/health").is_success, server)
        with stream([5], 250) as abandoned:
            next(abandoned)
        with pytest.raises(openai.BadRequestError, match="256"):
            stream([5] * 300)
        with pytest.raises(openai.BadRequestError, match="logprob_token_ids is not supported"):
            client.completions.create(model="tiny", prompt=[5], logprobs=1, extra_body={"logprob_token_ids": [1]})

        batch = tiny.prompts(*range(3, 99, 6))
        with ThreadPoolExecutor(16) as pool:
            for prompt, got in zip(batch, pool.map(streamed, batch), strict=True):
                assert got == tiny.eager_logprobs(module, prompt + got)[-13:-1].argmax(-1).tolist()

        messages = [{"role": "user", "content": "Hello"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            want = tokenizer.decode(module.generate(**inputs, max_new_tokens=5)[0, -5:])
        answer = client.chat.completions.create(model="tiny", messages=messages, max_tokens=5, temperature=0)
        assert answer.choices[0].message.content == want

        assert http.get("/health_generate").is_success
        wait_for(
            lambda: 'vllm:kv_cache_usage_perc{engine="0",model_name="tiny"} 0.0\n' in http.get("/metrics").text, server
        )
        children = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        assert server.wait(60) == 0
        assert not [child for child in psutil.wait_procs(children, 20)[1] if child.status() != psutil.STATUS_ZOMBIE]
    finally:
        server.terminate()
        server.wait(60)
