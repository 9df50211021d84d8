"""Prefill and decode in two `vllm serve` processes on loopback, with the test as their proxy."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import fleet
import hybrids
import loopback
import psutil
import pytest
import tiny

pytest.importorskip("vllm")
from torch_tpu_bridge.vllm_plugin.disaggregation.channel import ClaimServer, send_claim

pytestmark = pytest.mark.e2e
SMALL = "--max-model-len", 256, "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--enforce-eager"
SECONDS_TO_FAIL = 30  # as the docs state


@contextmanager
def servers(model, policy, *flags):
    """A producer on two devices and a consumer on one."""

    def start(role, devices):
        config = json.dumps(fleet.transfer_config(role, policy) | {"kv_ip": "127.0.0.1"})
        return stack.enter_context(
            loopback.server(model, "--kv-transfer-config", config, "-tp", devices, *SMALL, *flags)
        )

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(start, ["kv_producer", "kv_consumer"], [2, 1]))


def complete(http, prompt, count, transfer=None):
    request = {"model": "it", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    return http.post("/v1/completions", json=request | {"return_token_ids": True, "kv_transfer_params": transfer})


def ticket_for(producer, prompt):
    return complete(producer, prompt, 1, fleet.PREFILL).json()["kv_transfer_params"]


def tokens(response):
    return response.json()["choices"][0]["token_ids"]


def metric(http, name):
    return float(re.search(rf"^vllm:{name}.* (\S+)$", http.get("/metrics").text, re.MULTILINE)[1])


def assert_as_one_server(producer, consumer, prompts):
    for prompt in prompts:
        alone = tokens(complete(producer, prompt, 8))
        assert tokens(complete(consumer, prompt, 8, ticket_for(producer, prompt))) == alone
    assert metric(consumer, 'prompt_tokens_by_source_total.*"local_compute"') == len(prompts)


def decode_as_the_producer_is_killed(process, producer, consumer, prompt):
    """It is frozen once it has granted the pages, and killed while the consumer waits for them."""
    ticket = ticket_for(producer, prompt)
    doomed = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    grants = []

    def relay(claim):
        if not grants:
            grants.append(send_claim((ticket["remote_host"], ticket["remote_port"]), claim, 30))
            for each in doomed[::-1]:
                each.suspend()
        return grants[0]

    with closing(ClaimServer("127.0.0.1", 0, relay)) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, consumer, prompt, 8, ticket | {"remote_port": server.server_address[1]})
        try:
            loopback.wait_for(lambda: grants, process)
            time.sleep(1)
            assert not answer.done()
        finally:
            for each in doomed:
                each.kill()
        return answer.result(SECONDS_TO_FAIL)


@pytest.mark.long
def test_the_real_model_gives_one_servers_tokens_and_recomputes_if_the_producer_dies():
    *prompts, last = [504, 3575, 282, 4649, 314], *tiny.prompts(40, 20)
    with servers(tiny.SMOLLM, "recompute") as ((process, producer), (server, consumer)):
        assert_as_one_server(producer, consumer, prompts)
        alone = tokens(complete(producer, last, 8))
        assert tokens(decode_as_the_producer_is_killed(process, producer, consumer, last)) == alone
        loopback.wait_for(lambda: not metric(consumer, "kv_cache_usage_perc"), server)


def test_a_hybrid_gives_one_servers_tokens_and_its_request_fails_if_the_producer_dies(tmp_path):
    module = hybrids.save(tmp_path, "qwen3_next", rounds=1)
    *prompts, last = tiny.prompts(2, 33, 70, 50)
    with servers(tmp_path, "fail", "--skip-tokenizer-init") as ((process, producer), (server, consumer)):
        assert_as_one_server(producer, consumer, prompts)
        loopback.wait_for(lambda: not metric(producer, "kv_cache_usage_perc"), process)
        failure = decode_as_the_producer_is_killed(process, producer, consumer, last)
        assert (failure.status_code, "the transfer broke off" in failure.text) == (500, True)
        got = tokens(complete(consumer, last, 8))
        assert got == tiny.eager_logprobs(module, last + got)[-9:-1].argmax(1).tolist()
        loopback.wait_for(lambda: not metric(consumer, "kv_cache_usage_perc"), server)
