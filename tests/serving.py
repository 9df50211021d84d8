"""The real vLLM, with its engine in this process so that tests can look inside."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest

import torch_tpu_bridge as ttb

vllm = pytest.importorskip("vllm")
QUICK = {"skip_tokenizer_init": True, "enforce_eager": True, "max_num_batched_tokens": 16, "max_model_len": 64}


@contextmanager
def serve(model, data_parallel_size=1, **options):
    # vLLM collects all garbage as it starts and stops, which takes seconds with this much imported.
    # And `LLM` refuses `data_parallel_size` before a platform is asked, so that goes to the engine's arguments.
    arguments = partial(vllm.EngineArgs, data_parallel_size=data_parallel_size)
    with mock.patch("gc.collect"), mock.patch("vllm.entrypoints.llm.EngineArgs", arguments):
        llm = vllm.LLM(str(model), **{"dtype": "float32", "max_num_seqs": 8} | options)
    try:
        yield llm
    finally:
        with mock.patch("gc.collect"):
            llm.llm_engine.engine_core.shutdown()


def runner(llm):
    return llm.collective_rpc(lambda worker: worker.runner)[0]


def generate(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def greedy(count, **options):
    return vllm.SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True, "logprobs": 0} | options)


def completions(results):
    outputs = [result.outputs[0] for result in results]
    logprobs = [[row[token].logprob for row, token in zip(o.logprobs, o.token_ids, strict=True)] for o in outputs]
    return [
        ttb.Completion(o.text, list(o.token_ids), each, o.finish_reason)
        for o, each in zip(outputs, logprobs, strict=True)
    ]


def assert_nothing_leaked(llm):
    core = llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests():  # the runner hears of an ending with the next step
        llm.llm_engine.step()
    assert not runner(llm).sequences
    for manager in core.scheduler.kv_cache_manager.coordinator.single_type_managers:
        assert manager.block_pool.get_num_free_blocks() == manager.block_pool.num_gpu_blocks - 1
