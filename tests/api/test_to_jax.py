"""`to_jax` gives a pure function, which JAX's transformations take as PyTorch would."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from custom_functions import Decay
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch import nn

import torch_tpu_bridge as ttb

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
IDS = np.array([[0, 1, 2], [3, 0, 3], [4, 4, 1], [2, 0, 0]], np.int32)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Subtle(nn.Module):
    """Each of its parts would fool `jax.grad` of a plain trace."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 4, padding_idx=0)
        self.inner = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(3).eval()
        self.head = nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.head.bias.requires_grad_(False)

    def forward(self, ids, scale=1.0):
        x = self.table(ids)
        return self.head(self.norm(Reversed.apply(self.inner(x))) * x.detach().cos()) * scale


def assert_gradients(found, module):
    assert found.keys() >= dict(module.named_parameters()).keys()
    for name, array in found.items():
        tensor = module.state_dict(keep_vars=True)[name]
        close(array, np.zeros(tensor.shape) if tensor.grad is None else tensor.grad, err_msg=name)


@pytest.fixture
def subtle():
    module = Subtle()
    module(torch.tensor(IDS)).sin().sum().backward()
    return module, *ttb.to_jax(module)


def test_gradients_are_pytorchs(subtle):
    module, params, apply = subtle
    assert module.state_dict().keys() - params.keys() == {"head.weight", "norm.num_batches_tracked"}

    def loss(params, scale):
        return jnp.sin(jax.jit(apply)(params, IDS, scale=scale)).sum()

    for function in loss, jax.checkpoint(loss):
        gradients, by_scale = jax.grad(function, (0, 1))(params, 1.0)
        assert_gradients(gradients, module)
    result = module(torch.tensor(IDS)).detach()
    close(by_scale, (result.cos() * result).sum())


def test_a_backward_that_ignores_its_gradient_is_run():
    module = nn.Linear(3, 2)
    module.register_forward_hook(lambda _, args, output: Decay.apply(output.tanh()))
    module(torch.ones(3)).sum().backward()
    params, apply = ttb.to_jax(module)
    assert_gradients(jax.grad(lambda params: apply(params, jnp.ones(3)).sum())(params), module)


def test_vmap_gives_each_examples_gradient(subtle):
    module, params, apply = subtle
    gradient = jax.grad(lambda params, ids: jnp.sin(apply(params, ids[None])).sum())
    each = jax.jit(jax.vmap(gradient, (None, 0)))(params, IDS)
    assert_gradients({name: x.sum(0) for name, x in each.items()}, module)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_and_batches(subtle, kind):
    module, params, apply = subtle
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {name: PartitionSpec(None, "model") if x.ndim == 2 else PartitionSpec() for name, x in params.items()}
    params = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in params.items()}
    ids = jax.device_put(IDS, NamedSharding(mesh, PartitionSpec("data")))
    gradient = jax.grad(lambda params, ids: jnp.sin(apply(params, ids)).sum())
    assert_gradients(jax.jit(gradient)(params, ids), module)
    with jax.set_mesh(mesh):
        assert_gradients(jax.jit(partial(gradient))(params, ids), module)


def test_it_stays_what_the_module_was(subtle):
    module, params, apply = subtle
    want = module(torch.tensor(IDS)).detach()
    module.train().inner = nn.Identity()
    with torch.no_grad():
        module.table.weight.zero_()
    close(apply(params, IDS), want)
    assert module.norm.training
    assert isinstance(module.inner, nn.Identity)


def test_a_language_models_output_passes_through_jit_and_export():
    module = tiny.make_module(num_hidden_layers=1)
    params, apply = ttb.to_jax(module)
    ids = torch.tensor(IDS).long()
    want = module(ids, labels=ids)
    want.loss.backward()
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "tpu"])(params, IDS, labels=IDS)
    got = exported.call(params, IDS, labels=IDS)
    assert type(got) is type(want)
    assert got.keys() == want.keys()
    close(got.logits, want.logits.detach())
    assert_gradients(jax.grad(lambda params: apply(params, IDS, labels=IDS).loss)(params), module)
    following = jax.jit(apply)(params, IDS[:, :1], past_key_values=got.past_key_values)
    close(following.logits, module(ids[:, :1], past_key_values=want.past_key_values).logits.detach())


def test_dropout_takes_a_key():
    params, apply = ttb.to_jax(nn.Dropout(0.5))
    x = jnp.ones(1000)
    with pytest.raises(ttb.UnsupportedError, match="rng_key"):
        apply(params, x)
    first, second = (apply(params, x, rng_key=jax.random.key(seed)) for seed in (0, 1))
    assert (first != second).mean() == pytest.approx(0.5, abs=0.06)
    close(jax.grad(lambda x: apply(params, x, rng_key=jax.random.key(0)).sum())(x), first)


def test_what_is_not_pure_or_not_pytorchs_is_refused(subtle):
    module, params, apply = subtle
    with pytest.raises(ttb.UnsupportedError, match="first derivatives only"):
        jax.grad(jax.grad(lambda scale: jnp.sin(apply(params, IDS, scale)).sum()))(1.0)
    with pytest.raises(ttb.UnsupportedError, match="writes to BatchNorm1d"):
        ttb.to_jax(module.train())[1](params, IDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda params: IDS, "first argument"),
        (lambda params: {}, "lacks 8"),
        (lambda params: params | {"head.weight": params["table.weight"]}, "tied to table.weight"),
        (lambda params: params | {"head.bias": jnp.ones(1)}, "has shape"),
        (lambda params: params | {"head.bias": jnp.ones(5, jnp.bfloat16)}, "is bfloat16"),
    ],
)
def test_wrong_params_are_named(subtle, change, message):
    _, params, apply = subtle
    with pytest.raises(ttb.InputError, match=message):
        apply(change(params), IDS)
