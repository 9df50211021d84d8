"""Hooks under `ttb.compile`, against the same hooks in eager PyTorch."""

import threading
from types import SimpleNamespace

import pytest
import tiny
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from torch.testing import assert_close

import torch_tpu_bridge as ttb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.linspace(-1, 1, 8).view(2, 4)
STRENGTH = 0.0


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4))).eval()


def test_a_steering_hook_follows_whatever_it_reads_and_compiles_nothing_more(module, monkeypatch):
    held = SimpleNamespace(scale=1.0)
    vector = torch.zeros(4)
    module[0].register_forward_hook(lambda _, args, out: out * held.scale + STRENGTH)
    module[1][1].register_forward_pre_hook(lambda _, args: args[0].add_(vector))
    compiled = ttb.compile(module)
    compiled.register_forward_hook(lambda _, args, out: out if out.sum().item() > 0 else -out)
    compiled(X)
    changes = [
        lambda: setattr(held, "scale", 3.0),
        lambda: monkeypatch.setitem(globals(), "STRENGTH", 0.5),
        lambda: vector.data.fill_(2),
    ]
    with tiny.counted() as events:
        for change in changes:
            change()
            assert_close(compiled(X), module(X))
        for amount in 1.0, 2.0:
            with module[0].register_forward_hook(lambda _, args, out, amount=amount: out - amount):
                assert_close(compiled(X), module(X))
    assert not events["backend_compile"]
    assert_close(compiled.forward(X), module.forward(X))


@pytest.mark.parametrize("scope", ["submodule", "global"])
def test_a_capturing_hook_runs_once_a_call_from_when_it_is_added_until_it_is_removed(module, scope):
    kept, compiled = [], ttb.compile(module, compile_cache=False)
    compiled(X)
    register = module[1][0].register_forward_hook if scope == "submodule" else register_module_forward_hook
    with register(lambda part, args, out: kept.append((id(part), out.detach().numpy()))):
        with tiny.counted() as events:
            compiled(X)
            compiled(X * 2)
        module(X)
        module(X * 2)
    compiled(X)
    assert len(kept) == (4 if scope == "submodule" else 20)
    assert_close(kept[: len(kept) // 2], kept[len(kept) // 2 :])
    assert events["backend_compile"] == 3  # the three layers did not fall back to PyTorch
    assert not any("forward" in vars(part) for part in module.modules())


class Stashing(nn.Module):
    def forward(self, x):
        self.stash = x * 2
        return x + 1


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Stashing(), nn.Linear(4, 4))
        self.gain = nn.Parameter(torch.ones(4))
        self.features = {}
        self.body[0].register_forward_hook(lambda part, args, out: self.features.update(out=out, stash=part.stash))

    def forward(self, x):
        return [self.body(x * self.gain) + self.features["out"] * self.features["stash"]]


def test_hooks_and_forwards_read_what_each_other_keeps():
    module = Extractor().eval()
    compiled = ttb.compile(module)
    for x in X, X * 3:
        assert_close(compiled(x)[0][0].numpy(), module(x)[0][0].detach().numpy())


def test_a_hook_may_edit_weights_and_call_the_model(module):
    compiled, seen = ttb.compile(module), []

    def scale_weights(part, args):
        part.weight.data.copy_(torch.eye(4) * args[0].max())

    module[0].register_forward_pre_hook(scale_weights)
    module[0].register_forward_hook(lambda _, args, out: seen.append(ttb.compile(module[1])(out)))
    for x in X, X * 2:
        assert_close([compiled(x), seen[-1]], [module(x)] * 2)


def test_another_thread_still_runs_the_module_eagerly(module):
    results = []

    def run_elsewhere(*_):
        thread = threading.Thread(target=lambda: results.append(module[1](X)))
        thread.start()
        thread.join()

    module[0].register_forward_hook(run_elsewhere)
    ttb.compile(module)(X)
    assert results[0].requires_grad


def test_a_vector_that_a_hook_adds_cannot_be_trained_in_silence(module):
    vector = torch.zeros(4, requires_grad=True)
    module[0].register_forward_hook(lambda _, args, out: out + vector)
    loss = ttb.compile(module)(X).sum() + vector.square().sum()
    with pytest.raises(ttb.UnsupportedError, match="torch_tpu_bridge"):
        loss.backward()


def test_hooks_of_a_module_outside_the_compiled_one_are_warned_of(module):
    class Borrower(nn.Module):
        def forward(self, x):
            return module(x)

    compiled = ttb.compile(Borrower())
    compiled(X)
    module[0].register_forward_hook(lambda _, args, out: out + 1)
    with pytest.warns(UserWarning, match="hooks of (Sequential|Linear)"):
        compiled(X)


def test_the_hooks_of_libraries_leave_one_program(module):
    prune.l1_unstructured(module[0], "weight", 0.5)
    llama, ids = tiny.make_module(), torch.tensor(tiny.prompts(5))
    want = llama(ids, output_hidden_states=True).hidden_states
    with tiny.counted() as events, torch.no_grad():
        assert_close(ttb.compile(module, compile_cache=False)(X), module(X))
        got = ttb.compile(llama, compile_cache=False)(ids, output_hidden_states=True).hidden_states
        assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert events["backend_compile"] == 2


def test_steers_generation_and_returns_hidden_states():
    module, ids = tiny.make_module(), torch.tensor(tiny.prompts(5))
    steering, options = {"strength": 0.0}, {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
    module.model.layers[0].register_forward_hook(lambda _, args, out: out + steering["strength"])
    compiled = ttb.compile(module)
    plain = compiled.generate(ids, **options)
    steering["strength"] = 2.0
    with tiny.counted() as events:
        steered = compiled.generate(ids, **options | {"max_new_tokens": 12})
    assert not events["backend_compile"]
    assert_close(steered, module.generate(ids, **options | {"max_new_tokens": 12}))
    assert not steered[:, :11].equal(plain)
    got, want = (each(ids, output_hidden_states=True).hidden_states for each in (compiled, module))
    assert_close(got, want, atol=1e-4, rtol=1e-4)
