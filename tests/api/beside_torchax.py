"""torchax's own tensors beside ours. They change the process for good, so `test_torchax.py` runs this in another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from residency import traffic
from torch import nn
from torch.testing import assert_close

import torch_tpu_bridge as ttb

X = torch.linspace(-1, 1, 12).view(3, 4)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).eval().requires_grad_(False)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(scope="module", autouse=True)
def torchax():
    """After an import that failed, and after a call of ours."""
    with pytest.raises(AttributeError):
        import torchax
    assert_close(ttb.compile(mlp())(X), mlp()(X))
    ttb.enable_torchax()
    ttb.enable_torchax()
    import torchax

    return torchax


@pytest.fixture
def enabled(torchax):
    torchax.enable_globally()
    yield
    torchax.disable_globally()


def assert_torchax(got, want):
    assert got.device.type == "jax"
    np.testing.assert_allclose(got.jax(), want.detach().numpy(), atol=1e-4, rtol=1e-4)


def test_torchax_works_by_itself(torchax, enabled):
    want = mlp()(X)
    module, x = mlp().to("jax"), X.to("jax")
    assert_torchax(module(x), want)
    assert_torchax(torchax.compile(module)(x), want)
    assert_torchax(torchax.interop.call_jax(jnp.sin, x) + torch.ones(4, device="jax"), X.sin() + 1)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        want = layer(X[None])
        assert_torchax(layer.to("jax")(X[None].to("jax")), want)


def test_our_calls_leave_torchaxs_modes_and_the_others_as_they_were(torchax):
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, module = [], mlp()
    module[0].register_forward_hook(lambda _, args, out: torch.sinc(out))
    with torchax.default_env(), Noting(), torchax.default_env():
        before = torch.overrides._get_current_function_mode_stack()
        got = ttb.compile(module)(X)
        with pytest.raises(ZeroDivisionError):
            ttb.compile(Function(lambda: 1 / 0))()
        assert torch.overrides._get_current_function_mode_stack() == before
        assert torch.ones(1, device="jax").jax() == 1
    assert torch.sinc in seen
    assert_close(got, module(X))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
def test_pytorch_still_trains_on_the_cpu():
    module = nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(module.parameters())
    with torch.random.fork_rng():
        for x in torch.utils.data.DataLoader(X, batch_size=3, pin_memory=True):
            torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False).sum().backward()
    optimizer.step()
    assert_close(module.weight.grad[0], X.sum(0))


def test_torchax_tensors_come_back_as_such_and_nothing_reaches_the_host(enabled):
    compiled, x = ttb.compile(mlp(), tensor_parallel=2), X.to("jax")
    with traffic() as seen:
        got = compiled(x)
        of_a_view = compiled(x[1:])
    assert not seen.fetched
    assert_torchax(got + x[:, :2], mlp()(X) + X[:, :2])
    assert_torchax(of_a_view, mlp()(X[1:]))
    assert_close(compiled(X), mlp()(X))
    assert isinstance(compiled(x.jax()), jax.Array)


def test_one_torchax_tensor_among_the_arguments_decides_the_kind(enabled):
    assert_torchax(ttb.compile(Function(torch.addcmul))(X, jnp.asarray(X), X.to("jax")), X + X * X)


def test_weights_on_torchaxs_device_stay_there_and_are_followed(enabled):
    oracle, module, x = mlp(), mlp().to("jax"), X.to("jax")
    compiled = ttb.compile(module, tensor_parallel=2)
    with traffic() as seen:
        before = compiled(x)
        module[0].weight.mul_(2)
        after = compiled.train()(x)
    assert (seen.fetched, seen.sent) == ([], [])
    assert_torchax(before, oracle(X))
    oracle[0].weight.mul_(2)
    assert_torchax(after, oracle.train()(X))
    assert_torchax(module[1].running_var, oracle[1].running_var)
    assert_torchax(module[1].num_batches_tracked, oracle[1].num_batches_tracked)


def test_writes_reach_a_tensor_and_the_base_of_a_view(enabled):
    compiled, x, want = ttb.compile(Function(lambda x, *_: x.mul_(2))), X.to("jax"), X * 2
    assert compiled(x) is x
    compiled(x[:1])
    want[:1] *= 2
    assert_torchax(x, want)
    with pytest.raises(ttb.UnsupportedError, match="shares its memory"):
        compiled(x, x[:1])


def test_a_module_may_name_torchaxs_device(enabled):
    module = Function(lambda x: x.to("jax") + torch.arange(4, device="jax") + torch.tensor(1.0, device="jax"))
    assert_torchax(ttb.compile(module)(X.to("jax")), X + torch.arange(4) + 1)


def test_a_torchax_tensor_that_the_module_does_not_hold_is_refused(enabled):
    constant = X.to("jax")
    with pytest.raises(ttb.UnsupportedError, match="a parameter or a buffer"):
        ttb.compile(Function(lambda x: x + constant))(X)


def test_gradients_are_refused(torchax, enabled):
    with pytest.raises(ttb.UnsupportedError, match="no gradients"):
        ttb.compile(mlp())(X.to("jax").requires_grad_())
    with pytest.raises(ttb.UnsupportedError, match=r"ttb\.to_jax"):
        torchax.interop.jax_jit(lambda x: ttb.compile(mlp())(x))(X.to("jax"))


def test_a_language_model_on_torchaxs_device_generates(torchax):
    module, ids = tiny.make_module(num_hidden_layers=1), torch.tensor(tiny.prompts(5))
    options = {"num_beams": 2, "max_new_tokens": 4}
    want = module.generate(ids, **options)
    logits = module(ids).logits
    with torchax.default_env():
        compiled = ttb.compile(module.to("jax"))
        assert_torchax(compiled(ids.to("jax")).logits, logits)
        assert_torchax(compiled.generate(ids.to("jax"), **options), want)


def test_load_works_while_torchax_is_enabled(torchax, tmp_path):
    module = tiny.save(tmp_path, num_hidden_layers=1)
    prompts = tiny.prompts(5)
    with torchax.default_env():
        assert ttb.is_backend_compatible(str(tmp_path))
        completions = ttb.load(str(tmp_path), tensor_parallel=1).generate(prompts, max_new_tokens=2, temperature=0)
    tiny.assert_greedy(module, prompts, completions, 2)
