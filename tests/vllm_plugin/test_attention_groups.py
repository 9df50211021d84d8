"""`--data-parallel-size` with `--enable-expert-parallel`: one engine in attention groups, against eager PyTorch."""

import inspect
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import hybrids
import jax.numpy as jnp
import loopback
import pytest
import serving
import tiny
import unpatched
from machines import Host, pathways, process_on, tpu
from serving import completions, greedy
from vllm.config import ParallelConfig as VllmParallelConfig
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1 import request as request_module
from vllm.v1.core.sched import scheduler as scheduler_module

from torch_tpu_bridge.machine import Machine
from torch_tpu_bridge.vllm_plugin import data_parallel
from torch_tpu_bridge.vllm_plugin.parallel_config import ParallelConfig

GROUPS = 3
PAGES = 9  # in each group, of 16 tokens
OPTIONS = serving.QUICK | {"max_model_len": 128, "enable_expert_parallel": True, "num_gpu_blocks_override": PAGES}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
RAY = {"distributed_executor_backend": "ray"}
e2e = pytest.mark.e2e
long = pytest.mark.long


@contextmanager
def serve(folder, groups=GROUPS, **options):
    with serving.serve(folder, groups, **OPTIONS | options) as llm:
        runner = serving.runner(llm)
        assert runner.step.model.options.attention_groups == groups
        runner._cache[:] = [array * jnp.nan for array in runner._cache]
        yield llm
        serving.assert_nothing_leaked(llm)
        assert not scheduler_of(llm).kv_cache_manager._groups


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def run(llm, module, prompts, count, ranks=None):
    """Answer and check the prompts. Give each one's result, the groups of its pages, and its preemptions."""
    engine = llm.llm_engine
    scheduler = scheduler_of(llm)
    groups = ParallelConfig.of(engine.vllm_config).attention_groups
    names = []
    for at, (prompt, rank) in enumerate(zip(prompts, ranks or [None] * len(prompts), strict=True)):
        inputs = {"type": "token", "prompt_token_ids": prompt}
        request = engine.input_processor.process_inputs(
            str(at), inputs, greedy(count), ("generate",), data_parallel_rank=rank
        )
        names.append(engine.add_request(str(at), request, request.params))
    requests = [scheduler.requests[name] for name in names]
    seen = [set() for _ in names]
    results = {}
    while engine.has_unfinished_requests():
        results |= {int(result.request_id): result for result in engine.step()}
        for name, own in zip(names, seen, strict=True):
            pages = scheduler.kv_cache_manager.get_block_ids(name)
            paged = pages[:-1] if serving.runner(llm).step.model.has_state_table else pages
            now = {page % groups for each in paged for page in each if page}
            assert len(now) <= 1
            own |= now
    results = [results[at] for at in range(len(prompts))]
    tiny.assert_greedy(module, prompts, completions(results), count)
    return results, seen, [request.num_preemptions for request in requests]


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    module = tiny.save(folder := tmp_path_factory.mktemp("moe"), "qwen3_moe", **tiny.FAMILIES["qwen3_moe"])
    with serve(folder, tensor_parallel_size=2) as llm:
        yield llm, module


@pytest.fixture
def engine(shared_engine):
    assert shared_engine[0].reset_prefix_cache()
    yield shared_engine
    serving.assert_nothing_leaked(shared_engine[0])


@e2e
def test_the_groups_together_hold_what_one_could_not_and_share_the_experts(engine):
    llm, module = engine
    _, groups, preemptions = run(llm, module, tiny.prompts(100, 90, 110), 12)
    assert sorted(map(sorted, groups)) == [[0], [1], [2]]
    assert preemptions == [0, 0, 0]
    runner = serving.runner(llm)
    assert [array.sharding.shard_shape(array.shape)[1:3] for array in runner._cache] == [(PAGES, 1)]
    experts = [array for name, array in runner.params.items() if "experts" in name]
    assert {array.sharding.shard_shape(array.shape)[-3] for array in experts} == {1}


@e2e
def test_a_rank_names_the_group_and_only_a_short_group_preempts(engine):
    llm, module = engine
    _, groups, preemptions = run(llm, module, tiny.prompts(40, 45, 30, 1), 40, ranks=[2, 2, 2, 0])
    assert groups == [{2}, {2}, {2}, {0}]
    assert preemptions[0] == preemptions[3] == 0 < min(preemptions[1:3])
    with pytest.raises(VLLMValidationError, match=r"3 is out of range \[0, 3\)"):
        run(llm, module, [[5]], 1, ranks=[3])


@e2e
def test_a_prefix_draws_a_request_to_its_group_and_is_no_hit_in_another(engine):
    llm, module = engine
    stem, tail, other = tiny.prompts(20, 9, 70)
    run(llm, module, [stem], 2, ranks=[0])
    (_, result), groups, _ = run(llm, module, [other, stem + tail], 4, ranks=[0, None])  # that group is the fullest
    assert (result.num_cached_tokens, groups) == (16, [{0}, {0}])
    (result,), groups, _ = run(llm, module, [stem + tail], 2, ranks=[1])
    assert (result.num_cached_tokens, groups) == (0, [{1}])


@e2e
def test_a_common_prefix_does_not_keep_requests_waiting_for_one_group(engine):
    llm, module = engine
    stem, *tails = tiny.prompts(80, 33, 34)
    run(llm, module, [[*stem, 5]], 1, ranks=[0])
    results, groups, preemptions = run(llm, module, [stem + tail for tail in tails], 10)
    assert [result.num_cached_tokens for result in results] == [80, 0]
    assert (groups, preemptions) == ([{0}, {1}], [0, 0])


@e2e
def test_a_prefix_in_use_spreads_before_its_group_is_full(engine):
    llm, module = engine
    stem, *tails = tiny.prompts(16, 2, 3)
    run(llm, module, [[*stem, 5]], 1, ranks=[0])
    _, groups, _ = run(llm, module, [stem + tail for tail in tails], 10)
    assert groups == [{0}, {1}]


@e2e
@pytest.mark.parametrize("speculate", [False, pytest.param(True, marks=long)])
def test_sliding_windows_give_back_pages_within_their_group(speculate, tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    module = tiny.save(tmp_path, "gpt_oss", num_local_experts=4, **layers)
    prompts = tiny.prompts(200, 3, 70, 150, 90)
    options = {"max_model_len": 256, "num_gpu_blocks_override": 30, "speculative_config": NGRAM if speculate else None}
    with serve(tmp_path, 2, **options) as llm:
        assert serving.runner(llm).step.model.gives_back_pages
        run(llm, module, prompts, 12)
        run(llm, module, prompts[2:3], 2, ranks=[1])
        (result,), _, _ = run(llm, module, prompts[2:3], 4, ranks=[1])
        assert result.num_cached_tokens == 64


@e2e
@long
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_hybrid_has_its_pages_in_groups_and_its_state_over_all_devices(family, tmp_path):
    module = hybrids.save(tmp_path, family, **({"first_k_dense_replace": 0} if family == "kimi_linear" else {}))
    stem, *others = tiny.prompts(70, 40, 45, 61, 3)
    with serve(tmp_path, 2, tensor_parallel_size=2, enable_prefix_caching=True) as llm:
        assert max(run(llm, module, others, 45, ranks=[1, 1, 0, 0])[2]) > 0
        _, first, _ = run(llm, module, [stem], 2)
        (result,), groups, _ = run(llm, module, [stem + others[3]], 5)
        assert (result.num_cached_tokens, groups) == (64, first)


@e2e
@long
def test_adapters_and_pipeline_stages_work_in_groups(tmp_path):
    base = tiny.save(tmp_path / "base", "mixtral", num_hidden_layers=4)
    tuned = tiny.save_adapter(tmp_path / "base", tmp_path / "lora", ["q_proj", "k_proj", "v_proj", "o_proj"])
    prompts = [{"prompt_token_ids": prompt} for prompt in tiny.prompts(50, 20, 7)]
    adapters = [None, *[LoRARequest("tuned", 1, str(tmp_path / "lora"))] * 2]
    with serve(tmp_path / "base", 2, enable_lora=True, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        results = llm.generate(prompts, greedy(5), lora_request=adapters, use_tqdm=False)
    for module, result in zip((base, tuned, tuned), results, strict=True):
        tiny.assert_greedy(module, [result.prompt_token_ids], completions([result]), 5)


@e2e
@long
def test_two_hosts_exchange_their_groups_tokens(tmp_path):
    ray = pytest.importorskip("ray")
    module = tiny.save(tmp_path, "mixtral", sliding_window=None)
    prompts = tiny.prompts(70, 3, 21)
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    try:
        with (
            mock.patch.object(Machine, "here", return_value=replace(Machine.here(), cpu_devices=2)),
            serving.serve(tmp_path, 4, **OPTIONS | RAY) as llm,
        ):
            assert llm.collective_rpc(lambda worker: worker._options.attention_groups) == [4, 4]
            tiny.assert_greedy(module, prompts, completions(serving.generate(llm, prompts, greedy(6))), 6)
    finally:
        ray.shutdown()


@e2e
@long
def test_after_precompile_the_groups_compile_nothing(tmp_path):
    module = tiny.save(tmp_path, "mixtral")
    cache = tmp_path / "cache"
    flags = "--dtype=float32", "--max-num-seqs=8", "--max-model-len=128", "--max-num-batched-tokens=16"
    command = [Path(sys.executable).with_name("torch-tpu-bridge"), "precompile", tmp_path, "--vllm", *flags]
    command += ["--expert-parallel", f"--compile-cache={cache}", "--", "-dp", "2", f"--num-gpu-blocks-override={PAGES}"]
    subprocess.run(command, check=True)
    with serve(tmp_path, 2, enforce_eager=False, additional_config={"compile_cache": str(cache)}) as llm:
        assert llm.collective_rpc(lambda worker: worker.compiled) == [0]
        run(llm, module, tiny.prompts(5, 20), 3)


@e2e
@long
def test_a_sequence_that_one_group_cannot_hold_is_refused(tmp_path):
    tiny.save(tmp_path, "mixtral", sliding_window=None)
    with pytest.raises(ValueError, match="maximum model length is 64"), serve(tmp_path, num_gpu_blocks_override=5):
        pass


@e2e
@long
def test_the_server_is_one_engine_behind_its_api_servers_and_takes_the_rank_header(tmp_path, capfd):
    module = tiny.save_with_tokenizer(tmp_path, "mixtral")
    flags = "-tp", 2, "-dp", 2, "--enable-expert-parallel", "--max-model-len", 64, "--max-num-batched-tokens", 16
    (prompt,) = tiny.prompts(37)
    request = {"model": "it", "prompt": prompt, "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    with loopback.server(tmp_path, *flags, "--max-num-seqs", 4, "--enable-prompt-tokens-details") as (_, http):
        for rank, cached in ("1", 0), ("0", 0), ("1", 32):
            answer = http.post("/v1/completions", json=request, headers={"X-data-parallel-rank": rank}).json()
            tokens = answer["choices"][0]["token_ids"]
            assert tokens == tiny.eager_logprobs(module, prompt + tokens)[-6:-1].argmax(1).tolist()
            assert (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0) == cached
        assert http.post("/v1/completions", json=request, headers={"X-data-parallel-rank": "2"}).status_code == 400
    logged = "".join(capfd.readouterr())
    assert logged.count("device(s): [") == logged.count("device(s): [0, 1, 2, 3]") == 1


def unknown_type(config):
    config.model_type = "only_in_vllm"
    return config


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """What the front end makes of `-tp 2 -dp 2 --enable-expert-parallel` and more on a host, and what it logs."""
    tiny.save(folder := tmp_path_factory.mktemp("model"), "mixtral")

    def configure(host, headless=False, **options):
        flags = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True} | options
        with process_on(host), mock.patch.object(data_parallel.logger, "info") as info:
            arguments = serving.vllm.EngineArgs(str(folder), skip_tokenizer_init=True, **flags)
            serving.vllm.platforms.current_platform.pre_register_and_update()  # as parsing a command line does
            config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless)
        logged = "".join(call.args[0] % call.args[1:] for call in info.call_args_list)
        return ParallelConfig.of(config), config.parallel_config.data_parallel_size, logged

    return configure


@pytest.mark.parametrize(
    ("host", "options", "groups", "devices"),
    [
        (tpu("v6e-8")[0], {"pipeline_parallel_size": 2}, 2, 8),
        (tpu("v6e-8")[0], {"device_ids": [4, 5, 6, 7]}, 2, 4),
        (tpu("v6e-16")[0], RAY | {"data_parallel_size": 8}, 8, 16),
        (Host(), RAY | {"additional_config": {"attention_groups": True}}, 2, 4),
        (pathways("v6e-16"), {"data_parallel_size": 8}, 8, 16),
    ],
)
def test_the_ranks_become_one_engine(host, options, groups, devices, configure):
    parallel, engines, logged = configure(host, **options)
    assert (parallel.attention_groups, parallel.devices, parallel.replicas, engines) == (groups, devices, 1, 1)
    assert "attention groups of one engine" in logged


@pytest.mark.parametrize(
    ("host", "options", "reason"),
    [
        (tpu("v6e-8")[0], {"kv_offloading_size": 1}, "--kv-offloading-size"),
        (tpu("v6e-8")[0], {"scheduling_policy": "priority"}, "--scheduling-policy"),
        (tpu("v6e-8")[0], {"scheduler_cls": "users.Scheduler"}, "--scheduler-cls"),
        (tpu("v6e-8")[0], {"data_parallel_rank": 1}, "from outside this server"),
        (tpu("v6e-8")[0], {"data_parallel_size_local": 1}, "from outside this server"),
        (tpu("v6e-8")[0], {"headless": True}, "--headless"),
        (tpu("v6e-8")[0], {"additional_config": {"attention_groups": False}}, "attention_groups is false"),
        (tpu("v6e-8")[0], {"data_parallel_size": 3, "device_ids": [*range(6)]}, "the 6 chips"),
        (tpu("v6e-16")[0], RAY | {"data_parallel_size": 4}, "neither one host's nor one slice's"),
        (tpu("v6e-16")[0], RAY | {"data_parallel_size": 8, "hf_overrides": unknown_type}, "cannot span hosts"),
        (Host(), RAY, "no TPU by which to know"),
        (Host(), {}, "JAX_NUM_CPU_DEVICES"),
    ],
)
def test_what_cannot_be_one_engine_keeps_its_replicas_and_says_why(host, options, reason, configure):
    parallel, engines, logged = configure(host, **options)
    assert (parallel.attention_groups, parallel.devices, parallel.expert_parallel) == (1, 2, True)
    assert parallel.replicas == engines == options.get("data_parallel_size", 2)
    assert reason in logged


def test_replicas_without_expert_parallelism_stay_replicas(configure):
    parallel, engines, logged = configure(tpu("v6e-8")[0], enable_expert_parallel=False)
    assert (parallel.attention_groups, engines, logged) == (1, 2, "")


@pytest.mark.parametrize(
    ("wanted", "options", "message"),
    [
        (2, {}, "must be true or false"),
        (True, {"kv_offloading_size": 1}, "since --kv-offloading-size"),
        (True, {"enable_expert_parallel": False}, "since --enable-expert-parallel is not set"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(wanted, options, message, configure):
    with pytest.raises(ValueError, match=message):
        configure(tpu("v6e-8")[0], **options, additional_config={"attention_groups": wanted})


def test_vllms_scheduler_still_names_its_own_cache_manager():
    """Once this fails, `compat.choose_cache_manager` can go."""
    assert "self.kv_cache_manager = KVCacheManager(" in unpatched.source(scheduler_module, "Scheduler", "__init__")


def test_vllms_scheduler_still_does_not_see_a_requests_rank():
    """Once this fails, `compat.pass_rank_to_scheduler` can go."""
    assert "data_parallel_rank" not in inspect.getsource(request_module)


def test_the_config_still_does_not_say_whether_it_is_headless():
    """Once this fails, `compat.before_headless_config` can go."""
    assert not [
        name for each in (VllmConfig, VllmParallelConfig) for name in each.__annotations__ if "headless" in name
    ]
