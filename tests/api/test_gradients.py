"""A compiled module computes no gradients, and never passes them off as zero."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_tpu_bridge as ttb


class Nested(nn.Module):
    def forward(self, batch):
        return {"doubled": batch["x"][0] * 2, "best": batch["x"][0].argmax()}


def dual(compiled, x):
    with forward_ad.dual_level():
        return compiled(forward_ad.make_dual(x.detach(), torch.ones(4)))


def written_in_place(_, x):
    ttb.compile(nn.ReLU(inplace=True))(y := x - 1)
    y.sum().backward()


ATTEMPTS = {
    "grad": lambda compiled, x: torch.autograd.grad(compiled(x).sum(), x, allow_unused=True),
    "jacobian": torch.autograd.functional.jacobian,
    "a residual between eager parts": lambda compiled, x: (compiled(x.tanh()).relu_() + x).sum().backward(),
    "containers": lambda _, x: (ttb.compile(Nested())({"x": [x]})["doubled"] + x).sum().backward(),
    "in place": written_in_place,
    "torch.func": lambda compiled, x: torch.func.jacrev(compiled)(x),
    "forward mode": dual,
    "weights from outside": lambda compiled, x: (
        torch.func.functional_call(compiled, {"bias": x}, torch.ones(4)).sum().backward()
    ),
}


@pytest.fixture(scope="module")
def compiled():
    return ttb.compile(nn.Linear(4, 4).eval())


@pytest.mark.parametrize("case", ATTEMPTS)
def test_differentiating_raises_and_names_the_bridge(compiled, case):
    with pytest.raises(ttb.UnsupportedError, match="torch_tpu_bridge computes no gradients"):
        ATTEMPTS[case](compiled, torch.ones(4, requires_grad=True))


def test_results_convert_and_save_whether_or_not_the_input_requires_gradients(compiled):
    x = torch.ones(4, requires_grad=True)
    want = nn.functional.linear(x, compiled.weight, compiled.bias).detach()
    assert not compiled(x.detach()).requires_grad
    with torch.no_grad():
        assert not compiled(x).requires_grad
    result, file = compiled(x), io.BytesIO()
    torch.save(result, file)
    file.seek(0)
    for got in result.cpu().numpy(), np.asarray(result), copy.deepcopy(result), torch.load(file):
        assert_close(torch.as_tensor(got), want)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_error_from_backward_names_the_option(compiled, requires_grad):
    loss = compiled(torch.ones(4, requires_grad=requires_grad)).sum() / 2
    with pytest.raises(RuntimeError, match="gradients=True"):
        loss.backward()


def test_warns_only_when_called_for_training():
    compiled, x = ttb.compile(nn.Linear(4, 4)), torch.ones(4)
    with pytest.warns(UserWarning, match="training mode.*torch_tpu_bridge") as caught:
        compiled(x)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error", category=UserWarning):
        with torch.no_grad():
            compiled(x)
        compiled.eval()(x)
        compiled.train().requires_grad_(False)(x)
