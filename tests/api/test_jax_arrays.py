"""`ttb.compile` on JAX arrays, against the same module run eagerly on tensors."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from residency import traffic
from torch import nn

import torch_tpu_bridge as ttb

X = torch.linspace(-1, 1, 32).view(8, 4)


@dataclass
class Box:
    content: object


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2)).eval()


def assert_array(got, want):
    assert isinstance(got, jax.Array)
    assert got.shape == want.shape
    np.testing.assert_allclose(np.asarray(got, float), want.detach().double(), atol=1e-4, rtol=1e-4)


def test_arrays_come_back_as_arrays_and_nothing_reaches_the_host(mlp):
    compiled, x = ttb.compile(mlp), jnp.asarray(X)
    with traffic() as seen:
        assert type(compiled(X)) is torch.Tensor
    assert seen.fetched
    with traffic() as seen, jax.transfer_guard("disallow"):
        got = compiled(x)
    assert (seen.fetched, seen.sent) == ([], [])
    assert_array(got, mlp(X))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_sharded_array_gives_a_result_on_its_own_devices(mlp, tensor_parallel, axis_type):
    mesh = Mesh(jax.devices()[1:5], ("batch",), axis_types=(axis_type,))
    x = jax.device_put(X.numpy(), NamedSharding(mesh, PartitionSpec("batch")))
    compiled = ttb.compile(mlp, tensor_parallel=tensor_parallel)
    with jax.set_mesh(mesh):
        with traffic() as seen:
            got = compiled(x)
        total = got + x.sum(1, keepdims=True)
    assert not seen.fetched
    assert_array(total, mlp(X) + X.sum(1, keepdim=True))


def test_a_language_model_takes_int32_ids_and_labels_and_its_own_cache():
    module, ids = tiny.make_module(num_hidden_layers=1), torch.tensor(tiny.prompts(5, 5))
    compiled, arrays = ttb.compile(module), jnp.asarray(ids)
    last = arrays[:, -1:]
    with traffic() as seen:
        got = compiled(arrays, labels=arrays, attention_mask=torch.ones_like(ids))
        following = compiled(last, cache=got.cache)
    want = module(ids, labels=ids)
    assert not seen.fetched
    assert type(got) is type(want)
    assert got.cache is following.cache
    assert_array(got.loss, want.loss)
    assert_array(got["logits"], want.logits)
    assert_array(following.logits, module(ids[:, -1:], cache=want.cache).logits)
    options = {"max_new_tokens": 2, "num_beams": 2}
    assert_array(compiled.generate(arrays, **options), module.generate(ids, **options))


def test_types_are_those_that_the_callers_jax_has():
    compiled = ttb.compile(Function(lambda x, y: (nn.functional.one_hot(x, 3), y.double(), y * 2, x > 0)))
    x, y = np.array([0, 2]), np.ones(2, jnp.bfloat16)
    assert [a.dtype.name for a in compiled(jnp.asarray(x), jnp.asarray(y))] == ["int32", "float32", "bfloat16", "bool"]
    with jax.enable_x64(True):
        assert [a.dtype.name for a in compiled(jnp.asarray(x), jnp.asarray(y))[:2]] == ["int64", "float64"]
        assert ttb.compile(Function(lambda x: x + 1))(jnp.asarray(x, "int32")).dtype == "int32"


def test_integers_that_would_wrap_around_are_refused():
    with pytest.raises(ttb.UnsupportedError, match="do not fit in 32 bits"):
        ttb.compile(Function(lambda x: x << 40))(jnp.arange(2))


def test_containers_are_changed_in_place_and_keep_their_arrays():
    def function(box, log, y):
        log.append(box.content + y)
        return box

    x = jnp.ones(2)
    box, log = Box(x), [x]
    assert ttb.compile(Function(function))(box, log, torch.ones(2)) is box
    assert box.content is log[0] is x
    assert_array(log[1], torch.full((2,), 2.0))


def test_a_write_to_an_array_goes_to_a_copy_with_a_warning():
    x = jnp.ones(2)
    with pytest.warns(UserWarning, match="wrote to a copy") as caught:
        got = ttb.compile(Function(lambda x: x.mul_(3)))(x)
    assert caught[0].filename == __file__
    assert (got.tolist(), x.tolist()) == ([3, 3], [1, 1])


def test_hooks_are_given_tensors(mlp):
    with mlp[0].register_forward_hook(lambda _, args, out: out + torch.ones(6) * args[0].numpy().max()):
        assert_array(ttb.compile(mlp)(jnp.asarray(X)), mlp(X))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacobian])
def test_a_tracer_is_refused_with_the_way_out(mlp, transform):
    with pytest.raises(ttb.UnsupportedError, match=r"ttb\.to_jax"):
        transform(ttb.compile(mlp))(jnp.asarray(X))


def test_a_call_within_a_trace_that_it_owes_nothing_to_runs_at_once(mlp):
    compiled, x = ttb.compile(mlp), jnp.asarray(X)
    assert_array(jax.jit(lambda scale: compiled(x) * scale)(2.0), mlp(X) * 2)


def test_a_type_that_pytorch_lacks_is_refused(mlp):
    for x in jax.random.key(0), jnp.zeros(4, jnp.int4):
        with pytest.raises(ttb.UnsupportedError, match="PyTorch has no type"):
            ttb.compile(mlp)(x)
