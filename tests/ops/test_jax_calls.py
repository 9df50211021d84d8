"""`torchax.interop` within a compiled module, against the same computation in PyTorch."""

import re

import jax
import jax.numpy as jnp
import mosaic
import pytest
import torch
from jax._src import tpu_info
from jax.experimental import pallas as pl
from jax.pallas import tpu as pltpu
from torch import nn
from torch.testing import assert_close

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compat import import_torchax
from torch_tpu_bridge.compile_cache.jit import Jitted

torchax = import_torchax()
interop = torchax.interop
X = torch.linspace(-1, 1, 16 * 128).view(16, 128)
KEY = jax.random.key(0)
NOISE = torch.tensor(jax.random.uniform(KEY, (128,)).tolist())


class Around(nn.Module):
    """A function between two layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(128, 128)
        self.function = function
        self.last = nn.Linear(128, 2)
        self.eval()

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def add_block_number(x, interpret=True):
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.lax.fori_loop(0, 2, lambda _, y: y * 2, x_ref[...]) + pl.program_id(0)

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    options = {"grid": (len(x) // 8,), "in_specs": [block], "out_specs": block, "interpret": interpret}
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def with_nested_values(x):
    def function(parts, dtype, *, scale):
        return {"sum": (parts[0] + parts[1]["y"]).astype(dtype) * scale, "name": "kept"}

    found = interop.call_jax(function, (x.T, {"y": X.T}), torch.bfloat16, scale=2)
    assert found["name"] == "kept"
    return found["sum"].T.float()


def with_indices(x):
    order = interop.call_jax(jnp.argsort, x)
    assert order.dtype == torch.int64
    return interop.call_jax(jnp.take_along_axis, x, order.flip(1), 1)


def with_a_write_to_the_result(x):
    interop.call_jax(lambda x: x, x)[0].zero_()
    return x


def with_a_view_first_read_in_a_loop(x):
    row = x[0]
    x.mul_(2)
    return interop.fori_loop(0, 3, lambda i, y: y + row * i, x) + row


def within_torchaxs_environment(x):
    with torchax.tensor.Environment.__new__(torchax.tensor.Environment):
        return x.to(torch.float64).float() + torch.ones(128)


def numbered(x):
    return x.softmax(1) + torch.arange(128)


sine = interop.torch_view(jnp.sin)
CASES = {
    "call_jax": (lambda x: interop.call_jax(lambda x: x + jnp.ones(128), x), lambda x: x + 1),
    "a view of a function made earlier": (sine, torch.sin),
    "views of values": (lambda x: interop.torch_view(jnp.cos(interop.jax_view(x))), torch.cos),
    "nested values": (with_nested_values, lambda x: (x + X).bfloat16().float() * 2),
    "indices": (with_indices, lambda x: x.sort(descending=True).values),
    "float64": (lambda x: (interop.call_jax(jnp.add, x.double(), 1e9) - 1e9).float(), lambda x: x),
    "a random key": (interop.torch_view(lambda x: x + jax.random.uniform(KEY, (128,))), lambda x: x + NOISE),
    "a write": (with_a_write_to_the_result, lambda x: x),
    "jax_jit": (
        interop.jax_jit(lambda x: x.softmax(1) + torch.arange(128)),
        lambda x: x.softmax(1) + torch.arange(128),
    ),
    "fori_loop": (with_a_view_first_read_in_a_loop, lambda x: 2 * x + 8 * x[0]),
    "gradient_checkpoint": (interop.gradient_checkpoint(torch.tanh), torch.tanh),
    "j2t_autograd": (interop.j2t_autograd(lambda x: x * x), torch.square),
    "environment": (within_torchaxs_environment, lambda x: x + 1),
    "pallas in the TPU's interpreter": (
        lambda x: interop.call_jax(add_block_number, x, interpret=pltpu.InterpretParams()),
        lambda x: x * 4 + torch.arange(len(x))[:, None] // 8,
    ),
    "pallas": (interop.torch_view(add_block_number), lambda x: x * 4 + torch.arange(len(x))[:, None] // 8),
}


@pytest.mark.parametrize("case", CASES)
def test_a_module_calls_jax(case):
    function, oracle = CASES[case]
    assert_close(ttb.compile(Around(function))(X), Around(oracle)(X), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("case", ["indices", "float64", "jax_jit", "pallas"])
def test_code_that_a_hook_leaves_on_the_host_calls_jax_too(case):
    function, oracle = CASES[case]
    module = Around(function)
    module.first.register_forward_hook(lambda *_: None)
    assert_close(ttb.compile(module)(X), Around(oracle)(X), atol=1e-3, rtol=1e-4)


def test_a_kernel_runs_on_two_devices_and_at_each_batch_size():
    function, oracle = CASES["pallas"]
    compiled = ttb.compile(Around(function), tensor_parallel=2)
    for x in X, X[:8], X.repeat(2, 1)[:24]:
        assert_close(compiled(x), Around(oracle)(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2, "data_parallel": 2}])
def test_a_kernel_reaches_mosaic_with_no_64_bit_types(options, monkeypatch, request):
    """XLA cannot partition a kernel, and the interpreter would not show that."""

    def lower_for_a_tpu(jitted, *args):
        with mosaic.recorded_kernels() as kernels:
            jitted.trace(*args).lower(lowering_platforms=("tpu",))
        raise StopIteration(kernels)

    def twice(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: add_block_number(y, interpret=False), x)

    monkeypatch.setattr(tpu_info, "get_device_kind", lambda: "TPU v6 lite")
    monkeypatch.setattr(tpu_info, "get_num_device_cores", lambda: 1)
    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(Jitted, "__call__", lower_for_a_tpu)
    with pytest.raises(StopIteration) as stopped:
        ttb.compile(Around(interop.torch_view(twice)), **options)(X)
    (kernel,) = stopped.value.value
    assert not re.search(r"\b[if]64\b", re.sub(r"array<i64.*?>|= \d+ : i64", "", kernel.old_ir))


@jax.custom_vjp
def kernel_with_a_derivative(x):
    return add_block_number(x)


kernel_with_a_derivative.defvjp(lambda x: (add_block_number(x), None), lambda _, g: (g * 4,))


def with_several_results(x):
    def function(x, index):
        return jnp.sin(x)[index] + jax.lax.stop_gradient(x), x.argmax(1), jnp.cos(x)

    first, index, _ = interop.call_jax(function, x, torch.arange(16).flip(0))
    return first.mul_(2) + index[:, None]


DIFFERENTIABLE = {
    "several results": (with_several_results, lambda x: (x.sin().flip(0) + x.detach()) * 2 + x.argmax(1, True)),
    "complex": (lambda x: interop.call_jax(jnp.square, torch.complex(x, 2 * x)).imag, lambda x: 4 * x * x),
    "custom_vjp": (interop.torch_view(kernel_with_a_derivative), CASES["pallas"][1]),
}


def gradients_of(module):
    module(X).square().mean().backward()
    return [parameter.grad for parameter in module.parameters()]


def compiled_for_gradients(function, is_hooked):
    module = Around(function)
    if is_hooked:
        module.first.register_forward_hook(lambda *_: None)
    return ttb.compile(module, gradients=True)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_gradients_pass_through_a_jax_function(case, is_hooked):
    function, oracle = DIFFERENTIABLE[case]
    got = gradients_of(compiled_for_gradients(function, is_hooked))
    assert_close(got, gradients_of(Around(oracle)), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("case", ["several results", "custom_vjp"])
def test_to_jax_differentiates_a_jax_function(case):
    function, oracle = DIFFERENTIABLE[case]
    params, apply = ttb.to_jax(Around(function))
    got = jax.jit(jax.grad(lambda params: jnp.square(apply(params, X.numpy())).mean()))(params)
    got = [torch.tensor(got[name].tolist()) for name in params]
    assert_close(got, gradients_of(Around(oracle)), atol=1e-3, rtol=1e-4)


LOST = {
    "a view": (CASES["views of values"][0], "would be lost"),
    "a callback": (interop.jax_jit(lambda x: x.detach() * x), "calls back"),
    "a closure": (lambda x: interop.fori_loop(0, 2, lambda _, y: y + x, torch.zeros_like(x)), "calls back|gradient"),
    "a while loop": (
        interop.torch_view(lambda x: jax.lax.while_loop(lambda y: y.max() > 0.1, lambda y: y / 2, x)),
        "JAX cannot differentiate",
    ),
}


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("case", LOST)
def test_a_gradient_that_would_be_lost_or_wrong_is_refused(case, is_hooked):
    function, message = LOST[case]
    with pytest.raises(ttb.UnsupportedError, match=message):
        gradients_of(compiled_for_gradients(function, is_hooked))


def test_torchaxs_own_functions_are_back_after_the_trace():
    ttb.compile(Around(sine))(X)
    with pytest.raises(AssertionError, match=r"torch\.Tensor"):
        sine(X)


def test_a_bitwise_reduction_ignores_the_padding():
    class AllBits(nn.Module):
        def forward(self, x):
            return interop.call_jax(lambda array: jnp.bitwise_and.reduce(array, 1), x)

    compiled = ttb.compile(AllBits(), compile_cache=False)
    for length in 3, 5:
        assert compiled(torch.full((2, length), 14)).tolist() == [14, 14]
