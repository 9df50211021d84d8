"""The room that the cache leaves for a step, and the warm-up's runs."""

import jax
import pytest
import serving
import tiny

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.jit import Jitted
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.runtime.memory import DeviceMemory, bytes_on_each_device
from torch_tpu_bridge.runtime.warm_up import first_guess, pages_beside_temporaries
from torch_tpu_bridge.vllm_plugin.worker import BridgeWorker

ROOM = 3200
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\nDetails")


def sized(needed, reported, device=10**6):
    """Pages of 10 bytes, and the sizes that were compiled for."""
    compiled = []

    def working_bytes(pages):
        compiled.append(pages)
        if pages * 10 + needed > device:
            raise OUT_OF_MEMORY
        return needed

    first = (ROOM - max(first_guess(ROOM, ROOM), reported.read() or 0)) // 10
    pages = pages_beside_temporaries(
        first, ROOM, lambda room: room // 10, lambda pages: pages * 10, working_bytes, reported
    )
    return pages, compiled


def test_the_guess_alone_never_turns_a_model_away():
    assert [first_guess(ROOM, spare) for spare in (500, 30, -1)] == [100, 30, 100]


def test_programs_that_need_little_are_compiled_once():
    assert sized(50, DiskCache()) == (310, [310])


def test_the_cache_shrinks_for_programs_that_need_more_and_the_next_start_knows(tmp_path):
    assert sized(1000, DiskCache.at(tmp_path)) == (215, [310, 215])
    assert sized(1000, DiskCache.at(tmp_path)) == (215, [215])


def test_it_also_shrinks_if_the_compiler_refuses_the_first_size():
    assert sized(1000, DiskCache(), device=3400) == (215, [310, 2, 215])


def test_a_step_that_leaves_no_room_is_named():
    with pytest.raises(ttb.InputError, match=r"no room for the KV cache.*--max-num-batched-tokens"):
        sized(3190, DiskCache())


def test_a_cache_that_cannot_shrink_is_not_tried_again():
    tried = iter([1000])
    with pytest.raises(ttb.InputError, match="--max-num-seqs"):
        pages_beside_temporaries(64, ROOM, lambda _: 64, lambda _: 3000, lambda _: next(tried), DiskCache())


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["qwen3", "bloom"])
def test_a_server_leaves_room_for_every_program_and_has_run_each_before_a_request(family, tmp_path, monkeypatch):
    module, batch, free, ran = tiny.save(tmp_path, family), tiny.prompts(5, 20), 1_000_000, set()
    call = Jitted.__call__
    monkeypatch.setattr(Jitted, "__call__", lambda self, *args: ran.add((self, self._key(args))) or call(self, *args))
    monkeypatch.setattr(BridgeWorker, "_memory", lambda self: DeviceMemory(free, free))
    options = serving.QUICK | {"enforce_eager": False, "gpu_memory_utilization": 1.0, "max_num_seqs": 2}
    with serving.serve(tmp_path, **options) as llm:
        runner, before = serving.runner(llm), set(ran)
        tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)
        assert ran == before
        temporaries = max(function.executables[key].memory_analysis().temp_size_in_bytes for function, key in ran)
        assert temporaries > free / 32, "The first guess must be too low for this test."
        assert free / 4 < bytes_on_each_device(runner._cache) < free - temporaries


@pytest.mark.e2e
def test_a_step_that_runs_out_of_memory_stops_the_start(tmp_path, monkeypatch):
    def run(self, *args):
        if self._jitted.__wrapped__.func.__name__ == "_step":
            raise OUT_OF_MEMORY
        return call(self, *args)

    tiny.save(tmp_path, "qwen3")
    call = Jitted.__call__
    monkeypatch.setattr(Jitted, "__call__", run)
    options = serving.QUICK | {"enforce_eager": False, "max_num_seqs": 2}
    with pytest.raises(ttb.InputError, match=r"Lower --gpu-memory-util.*space hbm"), serving.serve(tmp_path, **options):
        pass
