import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge.cli import main

SMALL = "--tensor-parallel", "1", "--max-new-tokens", "5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save_with_tokenizer(folder := tmp_path_factory.mktemp("chatty"))
    return str(folder)


@pytest.fixture(scope="module")
def model(folder):
    return ttb.load(folder, tensor_parallel=1)


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr("torch_tpu_bridge.cli._set_up_vllm", lambda: None)  # its settings would outlast the test

    def run(*args, typed=""):
        monkeypatch.setattr(sys, "argv", ["torch-tpu-bridge", *args])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_generate_prints_only_the_continuation(run, folder, model):
    (want,) = model.generate("[bold]Hi", max_new_tokens=5, temperature=0.8, top_k=20, seed=3)
    code, out, err = run("generate", folder, "[bold]Hi", *SMALL, "--temperature", "0.8", "--top-k", "20", "--seed", "3")
    assert (code, out) == (0, want.text + "\n")
    assert "Loading weights" in err


def test_chat_remembers_the_conversation(run, folder, model):
    history = [{"role": "system", "content": "Be brief."}]
    for text in "Hello", "And?":
        history.append({"role": "user", "content": text})
        history.append({"role": "assistant", "content": model.chat(history, max_new_tokens=5)[0].text})
    code, out, _ = run("chat", folder, *SMALL, "--system", "Be brief.", typed="Hello\r\n\nAnd?")
    assert (code, out) == (0, f"{history[2]['content']}\n{history[4]['content']}\n")


def test_chat_goes_on_when_the_conversation_outgrows_the_model(run, folder):
    code, out, err = run("chat", folder, *SMALL, "--max-model-len", "64", typed="Hello\n" * 5)
    assert (code, len(out.splitlines()) >= 5) == (0, True)
    assert "oldest exchange is forgotten" in err


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["./nowhere", "Hi"], 1, "no model folder at ./nowhere"),
        (["./nowhere", "Hi", "--top-p", "3"], 1, "top_p is 3.0"),
        (["./nowhere", "Hi", "--top-k", "many"], 2, "Invalid value"),
    ],
)
def test_a_mistake_ends_in_a_message(run, args, status, message):
    code, out, err = run("generate", *args)
    assert (code, out) == (status, "")
    assert message in err


def test_check_reports_the_route_and_the_difference(run, tmp_path):
    tiny.save(tmp_path, "bloom")
    code, out, _ = run("check", str(tmp_path))
    assert code == 0
    assert re.search(r"Route: dense\nWhy: .*BloomAttention.*\nMissing operators: none\n.*: \d\S*e-0[4-7] ", out)


def test_check_examines_the_class_that_vllm_serves(run, tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    from torch_tpu_bridge.vllm_plugin.models import attention

    tiny.save(tmp_path, "qwen3")
    primitive = attention.attention
    monkeypatch.setattr(attention, "attention", lambda q, *rest, **named: primitive(2 * q, *rest, **named))
    code, out, _ = run("check", str(tmp_path))
    served = re.search(r"vllm serve runs: vLLM's \S+Qwen3ForCausalLM.*\nLargest difference of that class.*: (.*)", out)
    assert float(served[1]) > 0.1
    assert (code, out.splitlines()[-2:]) == (1, ["First layer that diverges: none", "It does not work."])


def test_check_names_the_first_layer_that_diverges(run, tmp_path, monkeypatch):
    tiny.save(tmp_path, "qwen2", num_hidden_layers=3, **tiny.FAMILIES["qwen2"])
    monkeypatch.setattr(
        "torch_tpu_bridge.ops.hooks.attention._Mask.limits", lambda self: {}
    )  # layer 0 has no window to lose
    code, out, _ = run("check", str(tmp_path))
    assert (code, out.splitlines()[-2:]) == (1, ["First layer that diverges: model.layers.1", "It does not work."])


def test_check_shrinks_a_large_model_and_needs_only_its_config(run, tmp_path):
    sizes = {"hidden_size": 512, "num_hidden_layers": 12, "num_experts": 128, "mlp_only_layers": [0, 1]}
    AutoConfig.for_model("qwen3_moe", **sizes).save_pretrained(tmp_path)
    code, out, _ = run("check", str(tmp_path))
    assert code == 0
    assert re.search(r"shrunk from 1,\d{3},\d{3},\d{3} to 1\d,\d{3},\d{3} parameters", out)


@pytest.mark.e2e
def test_a_flag_that_vllm_refuses_ends_in_a_message(folder):
    pytest.importorskip("vllm")
    command = [
        Path(sys.executable).with_name("torch-tpu-bridge"),
        "precompile",
        folder,
        "--vllm",
        "--max-model-len=9999",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert re.search("Error: vLLM does not start.*9999", done.stderr)
