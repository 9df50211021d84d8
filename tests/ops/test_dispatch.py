"""Small PyTorch programs, traced and jitted, against the same programs run eagerly."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from torch_tpu_bridge import UnsupportedError
from torch_tpu_bridge.ops.dispatch import traced, tracing, value_of
from torch_tpu_bridge.ops.tensor import to_numpy

OUTSIDE = torch.arange(6.0)


def run(program, x):
    dtypes = []

    @jax.jit
    def function(array):
        with tracing():
            results = program(traced(array, x.dtype))
        dtypes.extend(result.dtype for result in results)
        return [value_of(result) for result in results]

    return function(to_numpy(x)), dtypes


def writes_through_views(x):
    y = x.clone()
    earlier = y[1:, ::2]
    y.view(-1)[7] = 5
    y.t()[0].add_(1)
    y.split(2, -1)[1].mul_(3)
    y.unbind()[3].zero_()
    y.unsqueeze(0).permute(2, 0, 1)[1:3].copy_(x[:, 0])
    return y, earlier, x


def writes_to_booleans_and_integers(x):
    flags, counts = x > 0, torch.zeros(4, 6, dtype=torch.long)
    flags[1:3] &= x[:2] > 0
    counts[:, 2] += flags.sum(1)
    return flags, counts


def assigns_by_index(x):
    y, z = x.clone(), torch.empty_like(x).fill_(2)
    y[x > 0] = 0
    z[:, torch.tensor([4, 1])] = x[:, :2]
    return y, z, x.masked_fill(x < 0, float("-inf"))


def copies_are_not_views(x):
    y = x.t().reshape(-1)
    y += 1
    z = x.to(torch.float16)
    z *= 2
    return x, y, z


PROGRAMS = [
    writes_through_views,
    writes_to_booleans_and_integers,
    assigns_by_index,
    copies_are_not_views,
    lambda x: (x * 0.5, 1 - x, x / 3, x**2.0, 2**x, x.abs() ** 0.5, torch.add(x, x[0], alpha=3), x.sub(1, alpha=2)),
    lambda x: (x.long() / 2, x.long() // 2, x.long() % 3, x.long() * 1.5, x.argmax(-1), x.float() + x),
    lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu(x), F.softplus(x), x.softmax(-1)),
    lambda x: (F.layer_norm(x, (6,), x[0], x[1]), F.layer_norm(x, (4, 6), eps=0.5), F.rms_norm(x, (6,))),
    lambda x: (F.linear(x, x[:3], x[0, :3]), x @ x.t(), torch.addmm(x[:, 0], x, x.t(), beta=2, alpha=0.5)),
    lambda x: (F.embedding(x[:2].argmax(0), x), x[torch.arange(4), x.argmax(-1)], x[-1, -4:], x[3:1], x * OUTSIDE),
    lambda x: (*x.topk(2), *x.topk(3, 0, False), x.gather(1, x[:1].topk(2)[1]), x.scatter(1, x.topk(2)[1], 7.0)),
    lambda x: (x.scatter(0, x[:, :3].topk(2, 0)[1], -x), x.clone().scatter_(-1, x.argmin(1, True), x)),
    lambda x: (*x.chunk(4, -1), *x.split([1, 3]), torch.stack([x, -x], -1).flatten(1), F.pad(x, (1, 2))),
    lambda x: (
        torch.full((2,), 3),
        torch.ones(2),
        x.new_zeros(3),
        x * torch.tensor(3).item(),
        F.dropout(x, 0.5, False),
    ),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_gives_the_values_and_dtypes_of_eager_pytorch(program, dtype):
    x = (torch.randn(4, 6, generator=torch.Generator().manual_seed(0)) * 2).to(dtype)
    got, dtypes = run(program, x)
    want = program(x.clone())
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert dtypes == [tensor.dtype for tensor in want]
    for array, tensor in zip(got, want, strict=True):
        np.testing.assert_allclose(np.float32(array), tensor.float(), rtol=tolerance, atol=tolerance, strict=True)


def test_an_index_out_of_range_gives_nan_and_not_a_neighbour():
    got, _ = run(lambda x: (x[x[0].long() * 4], F.embedding(x[0].long() * 4, x)), torch.ones(4, 6))
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on the value"),
        (lambda x: x[x > 0], "shape of the result"),
        (lambda x: x.nonzero(), "shape of the result"),
        (lambda x: x + torch.randn(6), "random"),
        (lambda x: OUTSIDE.add_(x[0]), "outlives"),
        (lambda x: OUTSIDE[:2].add_(x[0, :2]), "outlives"),
        (lambda x: x[1:].as_strided((2, 2), (1, 2)), "as_strided"),
        (lambda x: x.clone().t_(), r"aten\.t_"),
    ],
)
def test_refuses_what_it_cannot_reproduce_and_says_where(program, cause):
    class Culprit(torch.nn.Module):
        def forward(self, x):
            return [program(x)]

    with pytest.raises(UnsupportedError, match=rf"{cause}.*in Culprit, .*test_dispatch.py:\d+"):
        run(Culprit(), torch.ones(4, 6))
