"""Users' own Flax models."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file

import torch_tpu_bridge as ttb
from torch_tpu_bridge.overrides import registry

nnx = pytest.importorskip("flax.nnx")
EXAMPLES = Path(__file__).parents[2] / "examples"
SERVE = """
import json, sys, vllm
if __name__ == "__main__":
    llm = vllm.LLM(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True, dtype="float32", tensor_parallel_size=2)
    (result,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, vllm.SamplingParams(temperature=0, max_tokens=4))
    print("TOKENS", json.dumps(list(result.outputs[0].token_ids)))
"""


@pytest.fixture
def example(monkeypatch, tmp_path):
    """The example's module, and the same model in PyTorch, whose weights are saved in `tmp_path`."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(registry, "_registered", {})
    own = importlib.import_module("override")
    torch.manual_seed(0)
    parts = {name: torch.nn.Linear(64, 64) for name in ("q", "k", "v", "out")} | {"lm_head": torch.nn.Linear(64, 256)}
    parts = torch.nn.ModuleDict(parts | {"tokens": torch.nn.Embedding(256, 64), "places": torch.nn.Embedding(128, 64)})
    own.OneLayerConfig(architectures=["OneLayerForCausalLM"]).save_pretrained(tmp_path)
    save_file(parts.state_dict(), tmp_path / "model.safetensors")

    def logprobs(tokens):
        x = parts.tokens(torch.tensor(tokens)) + parts.places.weight[: len(tokens)]
        heads = (parts[name](x).view(len(x), 4, 16).transpose(0, 1) for name in "qkv")
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
        return parts.lm_head((x + parts.out(mixed)).tanh()).log_softmax(-1).detach()

    return own, logprobs


def test_runs_an_architecture_that_no_library_has_and_follows_edits_of_its_class(example, tmp_path):
    (own, logprobs), (prompt,) = example, tiny.prompts(9)

    class Sharper(own.OneLayer):
        factor = 1

        def __call__(self, kv_caches, input_ids, attention_metadata):
            return super().__call__(kv_caches, input_ids, attention_metadata) * self.factor

    ttb.register_model("OneLayerForCausalLM", Sharper)
    for Sharper.factor in 1, 3:
        model = ttb.load(tmp_path, impl="flax_nnx", tensor_parallel=2)
        want = (logprobs(prompt) * Sharper.factor).log_softmax(-1)[range(8), prompt[1:]].tolist()
        assert (model.impl, model.score([prompt])) == ("flax_nnx", [pytest.approx(want, abs=1e-4)])


def test_a_class_that_mixes_tokens_outside_attention_is_not_used(example, tmp_path):
    class Leaky(example[0].OneLayer):
        def __call__(self, kv_caches, input_ids, attention_metadata):
            return super().__call__(kv_caches, input_ids, attention_metadata).cumsum(0)

    ttb.register_model("OneLayerForCausalLM", Leaky)
    with pytest.warns(UserWarning, match="mixes tokens"), pytest.raises(ttb.UnsupportedError, match="one_layer"):
        ttb.load(tmp_path, impl="flax_nnx")


@pytest.mark.e2e
def test_an_entry_point_reaches_vllms_worker_process(example, tmp_path):
    pytest.importorskip("vllm")
    (info := tmp_path / "site/own-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch_tpu_bridge.models]\nOneLayerForCausalLM = override:OneLayer\n")
    (tmp_path / "serve.py").write_text(SERVE)
    settings = {"MODEL_IMPL_TYPE": "flax_nnx", "PYTHONPATH": os.pathsep.join(map(str, (info.parent, EXAMPLES)))}
    settings |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    command = sys.executable, tmp_path / "serve.py", tmp_path
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    tokens = json.loads(done.stdout.partition("TOKENS")[2].splitlines()[0])
    assert example[1]([5, 6, 7, *tokens])[2:-1].argmax(-1).tolist() == tokens


def test_names_all_that_a_class_lacks():
    class Wrong(nnx.Module):
        def __init__(self, config, mesh): ...
        def __call__(self, input_ids, **others): ...

    with pytest.raises(
        TypeError, match=r"__init__ lacks the parameter rngs.*needs mesh.*kv_caches, attention_metadata"
    ):
        ttb.register_model("Wrong", Wrong)
    with pytest.raises(TypeError, match=r"not a subclass of flax\.nnx\.Module.*config, rngs.*kv_caches, input_ids"):
        ttb.register_model("Wrong", type("Bare", (), {}))
    with pytest.raises(TypeError, match="must be a class"):
        ttb.register_model("Wrong", print)
    assert "Wrong" not in registry.registered()
