import io
import sys

import pytest
import tiny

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
