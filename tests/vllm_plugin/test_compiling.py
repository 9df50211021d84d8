import re
import subprocess
import sys
from pathlib import Path

import pytest
import serving
import tiny


def answers(llm, module):
    batch = tiny.prompts(5, 20)
    tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(3))), 3)


@pytest.mark.parametrize(("loop", "rounds"), [(True, [5]), (False, [])])
@pytest.mark.e2e
def test_the_layers_of_vllms_own_class_run_as_a_loop_unless_told_not_to(loop, rounds, tmp_path):
    module = tiny.save(tmp_path, "qwen3", num_hidden_layers=5)
    with serving.serve(tmp_path, additional_config={"layer_loop": loop}, **serving.QUICK) as llm:
        model = serving.runner(llm).step.model
        assert type(model.module).__module__.startswith("vllm.")
        assert model.model_spec.rounds == rounds
        answers(llm, module)


@pytest.mark.e2e
def test_after_precompile_the_engine_compiles_nothing_and_its_next_start_traces_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", "vllm")
    module, cache = tiny.save(tmp_path, "qwen3"), str(tmp_path / "cache")
    flags = "--dtype=float32", "--max-num-seqs=8", "--max-model-len=64", "--max-num-batched-tokens=16"
    args = ["precompile", str(tmp_path), "--vllm", f"--compile-cache={cache}", *flags]
    # In a process of its own: vLLM's logging setup would close the streams that pytest captures.
    done = subprocess.run([Path(sys.executable).with_name("torch-tpu-bridge"), *args], capture_output=True, text=True)
    assert re.search("Compiled [1-9]", done.stdout), done.stderr
    options = serving.QUICK | {"enforce_eager": False, "additional_config": {"compile_cache": cache}}
    for unwanted in "backend_compile", "jaxpr_trace":
        with tiny.counted() as events, serving.serve(tmp_path, **options) as llm:
            answers(llm, module)
        assert not events[unwanted]
