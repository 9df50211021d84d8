"""A server that takes requests while its smaller buckets compile. The tests say when each compile may end."""

import threading
from collections import defaultdict
from concurrent.futures import wait
from functools import partial
from types import SimpleNamespace

import hybrids
import jax
import numpy as np
import pytest
import serving
import tiny
from jax.sharding import Mesh
from vllm import EngineArgs
from vllm.usage.usage_lib import UsageContext

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache import jit
from torch_tpu_bridge.compile_cache.jit import Call, Jitted, XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.memory import DeviceMemory, bytes_on_each_device
from torch_tpu_bridge.runtime.step import Step
from torch_tpu_bridge.vllm_plugin import background
from torch_tpu_bridge.vllm_plugin.background import ServingPrograms
from torch_tpu_bridge.vllm_plugin.worker import BridgeWorker

OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
EARLY = serving.QUICK | {"enforce_eager": False, "max_num_batched_tokens": 64, "max_num_seqs": 2}


class Gates:
    """Holds back the compile of each program that is left for later, by its place among those."""

    def __init__(self):
        self.later, self.errors = [], {}
        self.events = defaultdict(threading.Event)

    def open(self, *places):
        for place in places:
            self.events[place].set()
        assert not wait([self.later[place].future for place in places], 100).not_done


@pytest.fixture
def gates(monkeypatch):
    def compile_all(calls, later):
        gates.later = list(later)
        return jit.compile_all(calls, gates.later)

    def held(place, event, finish):
        assert event.wait(100)
        if place in gates.errors:
            raise gates.errors[place]
        finish()

    def begin(self, *args):
        keys, call = [call.key for call in gates.later], Call(self, args)
        finish = real_begin(self, *args)
        if not finish or call.key not in keys or call.future:
            return finish
        return partial(held, keys.index(call.key), gates.events[keys.index(call.key)], finish)

    gates, real_begin = Gates(), Jitted.begin
    monkeypatch.setattr(background, "compile_all", compile_all)
    monkeypatch.setattr(Jitted, "begin", begin)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    yield gates
    for event in gates.events.values():
        event.set()
    wait([call.future for call in gates.later if call.future])


def start(cache=False, sizes=()):
    """Programs for buckets of 2, 16, 64 and 256, whose results have as many numbers unless `sizes` says otherwise."""
    program = XlaCompiler.of(Mesh(np.array(jax.devices()[:1]), ("model",)), DiskCache.at(cache)).jit(jax.lax.neg)
    step = SimpleNamespace(limits=BatchLimits(64, 4, 256, 16, 2))
    step.call_for = lambda bucket, pages: Call(program, (np.ones(dict(sizes).get(bucket, bucket), np.float32),))
    step.bucket_for = partial(Step.bucket_for, step)
    programs = ServingPrograms(step, 1, [step.call_for(bucket, 1) for bucket in step.limits.buckets[::-1]], [], True)
    programs.announce()
    return programs


def chosen(programs):
    return [programs.step.bucket_for(tokens) for tokens in (1, 3, 17, 65)]


def test_a_bucket_is_used_once_it_is_compiled_and_has_run_and_a_warm_start_leaves_none_for_later(gates, tmp_path):
    programs, probed = start(tmp_path), []
    programs.admit(probed.append, None)
    assert (programs.compiled, len(programs.ready), chosen(programs), probed) == (1, 1, [256] * 4, [])
    gates.open(1)
    assert chosen(programs) == [256] * 4
    programs.admit(probed.append, programs.working_bytes())
    assert (chosen(programs), probed) == ([16, 16, 256, 256], [16])
    gates.open(0, 2)
    programs.admit(probed.append, programs.working_bytes())
    assert (chosen(programs), probed, programs.compiling) == ([2, 16, 64, 256], [16, 2, 64], {})
    warm = start(tmp_path)
    assert (warm.compiled, len(warm.ready), chosen(warm), warm.compiling) == (0, 4, [2, 16, 64, 256], {})


def test_a_call_of_a_program_that_is_under_way_waits_for_it(gates):
    start()
    threading.Timer(0.05, gates.events[0].set).start()
    with tiny.counted() as events:
        assert gates.later[0]().tolist() == [-1, -1]
        gates.open(0, 1, 2)
    assert events == {"backend_compile": 3}


def test_a_bucket_that_fails_is_logged_and_a_larger_one_goes_on_serving(gates, caplog):
    def probe(bucket):
        if bucket == 64:
            raise OUT_OF_MEMORY

    gates.errors[0] = RuntimeError("Mosaic failed")
    programs = start(sizes={16: 2**20})
    room = programs.working_bytes()
    gates.open(0, 1, 2)
    programs.admit(probe, room)
    assert (chosen(programs), programs.compiling) == ([256] * 4, {})
    for cause in "2 tokens has failed", "Mosaic failed", "16 tokens, the programs need 4.00 MiB", "64 tokens runs out":
        assert cause in caplog.text


def test_a_failed_run_that_takes_the_cache_with_it_is_raised(gates):
    def probe(bucket):
        raise OUT_OF_MEMORY if bucket else RuntimeError("Array has been deleted")

    programs = start()
    gates.open(0)
    with pytest.raises(RuntimeError, match="deleted"):
        programs.admit(probe, None)


def test_cancelling_waits_for_no_compile_and_begins_no_other(gates):
    programs = start()
    futures = [call.future for call in gates.later]
    programs.cancel()
    assert futures[2].cancelled()
    assert not any(future.done() and not future.cancelled() for future in futures)


@pytest.mark.parametrize(
    ("context", "given", "expected"),
    [
        (UsageContext.OPENAI_API_SERVER, {}, True),
        (UsageContext.OPENAI_API_SERVER, {"background_compile": False}, False),
        (UsageContext.LLM_CLASS, {}, None),
    ],
)
def test_only_a_server_does_so_unasked(context, given, expected, tmp_path):
    tiny.save(tmp_path)
    config = EngineArgs(str(tmp_path), skip_tokenizer_init=True, additional_config=given).create_engine_config(context)
    assert config.additional_config.get("background_compile") is expected


@pytest.mark.e2e
@pytest.mark.parametrize(("save", "family"), [(tiny.save, "qwen3"), (hybrids.save, "qwen3_next")])
def test_answers_are_right_while_buckets_arrive_in_their_midst(save, family, gates, tmp_path, monkeypatch):
    def run(params, cache, batch, *rest):
        steps.append((len(batch.token_ids), int(batch.sequences.query_starts[-1])))
        if len(steps) == 3:
            gates.open(1)
        if len(steps) == 6:
            gates.open(0)
        return real_run(params, cache, batch, *rest)

    module, batch, steps = save(tmp_path, family), tiny.prompts(5, 20), []
    with serving.serve(
        tmp_path, additional_config={"background_compile": True, "compile_cache": False}, **EARLY
    ) as llm:
        step = serving.runner(llm).step
        real_run = step.run
        monkeypatch.setattr(step, "run", run)
        with tiny.counted() as events:
            results = serving.generate(llm, batch, serving.greedy(8))
    tiny.assert_greedy(module, batch, serving.completions(results), 8)
    assert [bucket for bucket, _ in steps[:8]] == [64, 64, 64, 16, 16, 16, 2, 2]
    assert [bucket for bucket, tokens in steps if not tokens] == [16, 2]
    assert events == {"backend_compile": 2}


@pytest.mark.e2e
def test_a_cache_that_shrinks_leaves_room_for_later_buckets_and_the_next_start_has_them_all(tmp_path, monkeypatch):
    module, batch, free = tiny.save(tmp_path, "qwen3"), tiny.prompts(5), 1_500_000
    monkeypatch.setattr(BridgeWorker, "_memory", lambda self: DeviceMemory(free, free))
    settings = {"background_compile": True, "compile_cache": str(tmp_path / "cache")}
    options = EARLY | {"max_num_batched_tokens": 16, "gpu_memory_utilization": 1.0, "additional_config": settings}
    for expected in [2], []:
        with serving.serve(tmp_path, **options) as llm:
            programs, runner = llm.collective_rpc(lambda worker: worker._programs)[0], serving.runner(llm)
            assert list(programs.compiling) == expected
            wait([future for _, future in programs.compiling.values()])
            tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)
            assert runner.step.bucket_for(1) == 2
            page = bytes_on_each_device(runner._cache) // programs.pages
            cache = (programs.pages - 1) * page  # the share does not count the page that vLLM keeps empty
            assert free / 32 < programs.working_bytes() < free - cache


@pytest.mark.e2e
def test_several_hosts_wait_for_every_bucket(gates, tmp_path, monkeypatch):
    tiny.save(tmp_path)
    monkeypatch.setattr("torch_tpu_bridge.vllm_plugin.worker.jax", SimpleNamespace(process_count=lambda: 2))
    options = EARLY | {"max_num_batched_tokens": 16, "additional_config": {"background_compile": True}}
    with serving.serve(tmp_path, **options) as llm:
        assert (gates.later, serving.runner(llm).step.bucket_for(1)) == ([], 2)


@pytest.mark.e2e
def test_the_setting_is_true_or_false(tmp_path):
    tiny.save(tmp_path)
    options = EARLY | {"additional_config": {"background_compile": "false"}}
    with pytest.raises(ttb.InputError, match="must be true or false"), serving.serve(tmp_path, **options):
        pass
