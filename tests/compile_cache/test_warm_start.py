"""The compile cache, on CPU devices."""

import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from transformers.models.llama import modeling_llama

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.tracing.fingerprint import fingerprint
from torch_tpu_bridge.tracing.named_weights import NamedWeights

SMALL = {"tensor_parallel": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
SIGNS = {"now": 2}
START = """
import json, sys, jax, torch_tpu_bridge as ttb
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
model = ttb.load(sys.argv[1], compile_cache=sys.argv[2], tensor_parallel=2, max_num_batched_tokens=16, max_model_len=64)
prompts = json.loads(sys.argv[3])
model.generate(prompts, max_new_tokens=2, repetition_penalty=1.2, temperature=1)
model.score(prompts[1:])
print(json.dumps([events, [vars(each) for each in model.generate(prompts, max_new_tokens=4, temperature=0)]]))
"""
TWICE = """
import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
for _ in range(2):
    kept = serialize(jax.jit(lambda x: x * x + 1).lower(2.0).compile())
print(deserialize_and_load(*kept, execution_devices=jax.devices()[:1])(2.0))
"""


def start(folder, cache, module, **options):
    """What JAX did, once the answers are seen to be right."""
    with tiny.counted() as events:
        tiny.assert_matches(ttb.load(folder, compile_cache=cache, **SMALL | options), module, lengths=[20], count=2)
    return events


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder, cache = tmp_path_factory.mktemp("llama"), tmp_path_factory.mktemp("cache")
    module = tiny.save(folder)
    assert start(folder, cache, module)["backend_compile"]
    return folder, cache, module


@pytest.mark.e2e
def test_after_two_precompiles_at_once_a_new_process_traces_and_compiles_nothing(tmp_path):
    module, batch = tiny.save(folder := tmp_path / "model"), tiny.prompts(1, 14, 37)
    batch.append(batch[-1])  # it is forked from its twin
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = [sys.executable, "-c", "from torch_tpu_bridge.cli import main; main()", "precompile", folder, *flags]
    both = [subprocess.Popen([*command, "--compile-cache", tmp_path / "cache"]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    moved = folder.rename(tmp_path / "moved")
    output = subprocess.check_output([sys.executable, "-c", START, moved, tmp_path / "cache", json.dumps(batch)])
    events, completions = json.loads(output)
    assert events == []
    tiny.assert_greedy(module, batch, [ttb.Completion(**each) for each in completions], 4)


def test_the_dense_route_starts_warm_too(tmp_path):
    module = tiny.save(tmp_path, "bloom")
    assert start(tmp_path, tmp_path / "cache", module)
    assert not start(tmp_path, tmp_path / "cache", module)


def test_other_weights_use_the_same_programs(warm, tmp_path):
    module = tiny.sharpened(tiny.make_module())
    module.save_pretrained(tmp_path)
    assert not start(tmp_path, warm[1], module)


def test_the_key_is_the_same_before_and_after_the_process_initializes_a_model(monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "smart_apply", raising=False)
    weights = NamedWeights(torch.nn.Linear(2, 2), {})
    before = fingerprint(weights)
    tiny.make_module()
    assert fingerprint(weights) == before


def test_the_key_is_the_same_before_and_after_the_process_uses_torch_compile(monkeypatch):
    for name in "__init__", "__setstate__":
        monkeypatch.setattr(torch.nn.Module, name, vars(torch.nn.Module)[name])
    monkeypatch.setattr(torch.nn.Module, "___needs_generation_tag_patch", True, raising=False)
    weights = NamedWeights(torch.nn.Linear(2, 2), {})
    before = fingerprint(weights)
    constructor = torch.nn.Module.__init__
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert torch.nn.Module.__init__ is not constructor
    assert fingerprint(weights) == before


def test_the_key_is_the_same_in_a_notebook_and_under_ray(monkeypatch):
    weights = NamedWeights(torch.nn.Linear(2, 2), {})
    before = fingerprint(weights)
    monkeypatch.setattr("builtins.__IPYTHON__", True, raising=False)
    monkeypatch.setattr("builtins.display", lambda *values: None, raising=False)
    monkeypatch.setattr("builtins.print", lambda *values, **options: None)
    assert fingerprint(weights) == before


def test_a_missing_program_is_traced_when_it_is_wanted(warm):
    assert start(*warm, max_num_seqs=3)["backend_compile"]


def test_another_config_is_not_mistaken_for_it(warm, tmp_path):
    assert start(tmp_path, warm[1], tiny.save(tmp_path, rms_norm_eps=0.5))["backend_compile"]


@pytest.mark.parametrize("where", ["method", "function"])
def test_code_that_was_patched_is_not_mistaken_for_it(where, warm, monkeypatch):
    if where == "method":
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    else:
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.flip(x, [-1]))
    assert start(*warm)["backend_compile"]


def test_what_a_users_code_reads_is_not_mistaken_either(warm, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1) * SIGNS["now"])
    assert start(*warm)["backend_compile"]
    assert not start(*warm)["backend_compile"]
    monkeypatch.setitem(SIGNS, "now", -1)
    assert start(*warm)["backend_compile"]


def test_damaged_entries_are_rebuilt(tmp_path):
    module, cache = tiny.save(tmp_path), tmp_path / "cache"
    start(tmp_path, cache, module)
    paths = sorted(cache.iterdir())
    for index, (path, data) in enumerate([(path, path.read_bytes()) for path in paths]):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes([data[: len(data) // 2], flipped, b"", paths[index - 1].read_bytes()][index % 4])
    assert start(tmp_path, cache, module)["backend_compile"]
    assert not start(tmp_path, cache, module)


def test_jax_still_loses_the_code_of_what_its_own_cache_gave(tmp_path):
    """Once this fails, `compat.compile_afresh` can go."""
    options = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    result = subprocess.run([sys.executable, "-c", TWICE], env=os.environ | options, capture_output=True, text=True)
    assert "not found" in result.stderr


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="Nothing is kept in the compile cache"):
        assert DiskCache.at(tmp_path / "file/cache").remember(lambda: 3) == 3
