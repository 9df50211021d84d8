"""A bug of ours surfaces as it is. It is not cached, and it is neither a refusal nor a reason for the dense route."""

import pytest
import tiny
import torch
from transformers.models.llama import modeling_llama

import torch_tpu_bridge as ttb


def broken(*_, **__):
    return list(zip([1], [], strict=True))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {family: tmp_path_factory.mktemp(family) for family in ("llama", "bloom")}
    for family, folder in found.items():
        tiny.save(folder, family, num_hidden_layers=1)
    return found


@pytest.mark.parametrize(
    ("family", "place", "route"),
    [
        ("llama", "compiler.passes.loops._find_loops", "paged"),
        ("llama", "compiler.passes.token_axes._keeps_tokens_apart", "paged"),
        ("llama", "ops.hooks.attention._Mask.limits", "paged"),
        ("llama", "ops.apply._operands", "paged"),
        ("llama", "tracing.empty._shapes_without_values", "paged"),
        ("bloom", "wrappers.dense.step_program._appended", "dense"),
    ],
)
def test_our_bug_is_raised_and_not_remembered(family, place, route, folders, tmp_path, monkeypatch):
    options = {"tensor_parallel": 1, "compile_cache": tmp_path, "max_model_len": 16}
    with monkeypatch.context() as patch:
        patch.setattr(f"torch_tpu_bridge.{place}", broken)
        with pytest.raises(ValueError, match="zip") as raised:
            ttb.load(folders[family], **options)
    assert not isinstance(raised.value, ttb.BridgeError)
    assert ttb.load(folders[family], **options).route == route


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(broken, "ValueError: zip"), (lambda self, x: x @ torch.ones(3, 5), "RuntimeError")],
    ids=["in its own code", "in what it asks of PyTorch"],
)
def test_what_the_model_raises_is_a_refusal(fault, cause, folders, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", fault)
    answer = ttb.is_backend_compatible(folders["llama"])
    assert not answer
    assert f"It raised {cause}" in answer.reasons[0]
