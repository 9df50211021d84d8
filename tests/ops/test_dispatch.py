"""Small PyTorch programs, compiled, against the same programs run eagerly."""

import math

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import torch_tpu_bridge as ttb
from torch_tpu_bridge.ops.dispatch import traced, tracing, value_of
from torch_tpu_bridge.ops.lowerings.table import lowers
from torch_tpu_bridge.ops.tensor import to_numpy, to_torch

OUTSIDE = torch.arange(6.0)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0])


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sample(seed=0, dtype=torch.float32):
    return (torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)) * 2).to(dtype)


def writes_through_views(x):
    y = x.clone()
    earlier = y[1:, ::2]
    y.view(-1)[7] = 5
    y.t()[0].add_(1)
    y.split(2, -1)[1].mul_(3)
    y.unbind()[3].zero_()
    y.unsqueeze(0).permute(2, 0, 1)[1:3].copy_(x[:, 0])
    y.narrow(1, 1, 3).movedim(0, 1).mT.tensor_split(3)[1].sub_(2)
    y.data[0].detach().chunk(2)[1].neg_()
    y[:0] = 1
    return y, earlier, x


def writes_through_views_that_repeat_entries(x):
    y = x.t().clone()
    earlier = y.diagonal(1), y.unfold(0, 3, 1), y[1].expand(2, 4), y[1:].as_strided((2, 2), (1, 7))
    y.diagonal(-1).add_(1)
    y.unfold(0, 3, 1)[1].mul_(2)
    y[0].expand(3, 4)[1].sub_(3)
    y[2].expand(3, 4).fill_(7)
    y[2:].as_strided((2, 3), (5, 1), 9).neg_()
    y.fill_diagonal_(4)
    return y, *earlier


def writes_through_other_types(x):
    y, z = x.float().clone(), x.float().clone()
    bits, pairs = y.view(torch.int32), torch.view_as_complex(z.view(4, 3, 2))
    y[1:].view(torch.int32)[:, 0] &= 0x7FFF0000
    y.view(torch.uint8)[0, 2] = 3
    flipped = pairs.conj()
    pairs[0] *= 1j
    pairs.real[1].zero_()
    flipped[2].add_(2j)
    flipped.imag[3].add_(1)
    torch.view_as_real(pairs)[0, 0] = 9
    return y, bits, z, flipped, flipped.imag, pairs.abs(), pairs.mH


def changes_shapes_in_place(x):
    y, z, w = x.clone(), x.clone(), x.clone()
    earlier = y[0]
    y.t_().unsqueeze_(0).transpose_(0, 2).squeeze_()[0].add_(1)
    before = z.view(-1)
    z.data = y[1:]
    z.mul_(2)
    w.resize_(2, 5)
    return y, earlier, z, before, w, x.new_empty(0).set_(y), x.clone().resize_(30)[:24], x.clone().as_strided_([2], [3])


def writes_to_out(x):
    y, values, indices = torch.zeros_like(x), x.new_empty(0), torch.empty(0, dtype=torch.long)
    torch.add(x[0], 1, out=y[1])
    torch.matmul(x[:, :4], x[:, :2], out=y[:, 2:4])
    torch.max(x, 1, out=(values, indices))
    torch.cat([x[0, :2], x[1, :4]], out=y[3])
    return y, values, indices, torch.arange(3, out=x.new_empty(3)), torch.sum(x > 0, 0, out=x.new_empty(6))


def writes_in_place_by_other_names(x):
    y, z, counts = x.clone(), x.clone(), x.int()
    y.pow_(2).clamp_(max=3).addcmul_(x, x).lerp_(x, 0.5).tril_(1)
    torch._foreach_add_([y, z], 2)
    F.relu(z, inplace=True)
    counts <<= 2
    counts //= 3
    counts %= -5
    return y, z, counts.cumsum_(0), F.dropout(y, training=False).add_(1)


def writes_to_its_argument(x):
    x[1:, 0] *= 2
    return x.sum(0)


def writes_to_booleans_and_integers(x):
    flags, counts = x > 0, torch.zeros(4, 6, dtype=torch.long)
    flags[1:3] &= x[:2] > 0
    counts[:, 2] += flags.sum(1)
    return flags, counts


def assigns_by_index(x):
    y, z = x.clone(), torch.empty_like(x).fill_(2)
    y[x > 0] = 0
    y[:, x[0] > 0] = x[:, :1]
    y[x[:, 0] > 0] = x[0]
    z[:, torch.tensor([4, -1])] = x[:, :2]
    z.view(2, 2, 6)[[0, 1], :, [2, 3]] = x[:2, :2]
    z.index_put_((torch.tensor([1, 1]),), x[0], accumulate=True)
    return y, z, x.masked_fill(x < 0, float("-inf")), x.masked_scatter(x > 0, -x)


def assigns_what_a_mask_selects(x):
    y, rows, best = x.clone(), x[:, 1] > 0, F.one_hot(x[0].argmax(), 6).bool()
    y[x > 0] += 1
    y[x < -1] = x[x < -1].exp() * y[x < -1]
    y[rows] = F.linear(x[rows].float() * OUTSIDE, OUTSIDE.diag()).to(x.dtype)
    y[2][x[2] < 1] = x[0][best]
    y[0, best] = x[1, :1]
    y[F.one_hot(x.argmin(1), 6).bool()] = x[:, 2]
    return y


def indexes_by_one_number_in_a_tensor(x):
    y, row, column = x.clone(), x[:, 0].argmax(), x[0].argmin()
    seen = y[row]
    y[row, column] = 9
    y[..., column - 6].add_(1)
    y[row][1:3] *= 2
    return y, seen, x[None, row, torch.tensor([1, 2])], OUTSIDE[column], x[[row, row - 1], 0]


def copies_are_not_views(x):
    y, z, rolled = x.t().reshape(-1), x.to(torch.float16), x.roll(0, 0)
    y += 1
    z *= 2
    rolled -= 1
    return x, y, z, rolled


def makes_tensors(x):
    made = [torch.tensor([1.0, 2.0]), torch.from_numpy(np.arange(3)), torch.eye(3), torch.linspace(0, 1, 5)]
    made += [torch.full((2,), 3), x.new_ones(3), x.new_tensor([1, 2]), torch.full_like(x, 2), torch.Tensor([1, 2])]
    made += [torch.tensor([x[0, 0], x.max(), 3]), torch.as_tensor([[x.argmax()], [2]]), x.new_tensor([x.argmin()])]
    made += [torch.hann_window(6), torch.kaiser_window(4), torch.tril_indices(3, 3)]
    made += [torch.from_numpy(array := np.ones(2)) * x[0, 0], torch.tensor([x.data_ptr() == x.clone().data_ptr(), 0])]
    array += 1
    for tensor in made:
        tensor[0] += x.argmax()
    return made


def takes_shapes_from_known_values(x):
    keep, counts = torch.arange(6) % 3 > 0, torch.tensor([2, 0, 1, 3])
    y = x.clone()
    y[torch.tensor([0, 1, 2, 3]), keep] = 0
    torch._assert_async(x.isfinite().all())
    torch._check_tensor_all(x.isfinite())
    picked = x[:, keep], x.masked_select(keep), keep.nonzero(), *counts.unique(return_counts=True), counts.bincount()
    return y, *picked, x.repeat_interleave(counts, 0), *x.tensor_split(counts[2:]), x * counts.sum().item()


def promotes(x):
    whole, small, flags, one = x.long(), (x * 9).to(torch.int8), x > 0, torch.tensor(0.1, dtype=torch.float64)
    byte = small.to(torch.uint8)
    compared = whole > 0.5, byte == -1, byte < small, x.bfloat16() == x, flags == 1, (x * 0 + 0.1).half() == 0.1
    added = flags + flags, flags * 2, flags + 0.5, byte + 300, byte + small, -byte, x * one, whole * one, flags.exp()
    mixed = torch.where(flags, whole, x), torch.cat([whole, x]), torch.stack([flags, small]), whole.clamp(0.5, 2.5)
    summed = flags.sum(), (byte + 200).sum(0), small.cumsum(1), flags.cumsum(0), x.sum(0, dtype=torch.int32)
    return *compared, *added, *mixed, *summed, torch.where(flags, 1, 0.5), x.to(torch.uint8), whole**whole, 2**whole


def divides(x):
    a, b = (x * 7).long(), x.flip(0).long() * 2 + 1
    pairs = (
        (a, b),
        (a, -3),
        (a.float(), b),
        (a.float() * 41, 41),
        (a.float() * 41, b[0, 0] * 0 + 41),
        (x.float(), -0.75),
    )
    trunc = [torch.div(*pair, rounding_mode="trunc") for pair in pairs]
    return (a * 41 / 41).long(), trunc, [(p // q, p % q, torch.fmod(p, q), p / q) for p, q in pairs], 7 // b, 7 % b


def meets_special_values(x):
    y = x[0].float().abs() * SPECIAL
    pointwise = y.sign(), y.relu(), y.clamp(-1, 1), y // 0, y.maximum(x[1]), y.nan_to_num(), y**2, y.tanh(), y.bool()
    return *pointwise, *y.sort(), *y.sort(descending=True), y.argmax(), *y.flip(0).cummax(0), y.median(), y.amin()


EXACT = [
    writes_through_views,
    writes_through_views_that_repeat_entries,
    writes_through_other_types,
    changes_shapes_in_place,
    writes_to_out,
    writes_in_place_by_other_names,
    writes_to_its_argument,
    writes_to_booleans_and_integers,
    assigns_by_index,
    assigns_what_a_mask_selects,
    indexes_by_one_number_in_a_tensor,
    copies_are_not_views,
    makes_tensors,
    takes_shapes_from_known_values,
    promotes,
    divides,
    meets_special_values,
    lambda x: (*x.long().sort(), x.long().argsort(0, descending=True), x.repeat_interleave(2, 1), x[x.argmax(0) - 4]),
]
ROUNDED = [
    lambda x: (x * 0.5, 1 - x, x / 3, x**2.0, 2**x, x.abs() ** 0.5, torch.add(x, x[0], alpha=3), x.sub(1, alpha=2)),
    lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu(x), F.softplus(x), x.softmax(-1)),
    lambda x: (F.layer_norm(x, (6,), x[0], x[1]), F.layer_norm(x, (4, 6), eps=0.5), F.rms_norm(x, (6,))),
    lambda x: (F.linear(x, x[:3], x[0, :3]), x @ x.t(), torch.addmm(x[:, 0], x, x.t(), beta=2, alpha=0.5)),
    lambda x: ((long := x.abs().flatten().repeat(200)).sum(), long.mean(), long.cumsum(0), long.var(), long.norm()),
]


@pytest.mark.parametrize(
    ("program", "dtype"), [(each, torch.float32) for each in EXACT] + [(each, torch.bfloat16) for each in ROUNDED]
)
def test_gives_the_values_and_dtypes_of_eager_pytorch(program, dtype):
    compiled = ttb.compile(Program(program))
    tolerances = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}
    for seed in range(3):  # a value frozen in while tracing would show
        x, y = sample(seed, dtype), sample(seed, dtype)
        torch.testing.assert_close((compiled(x), x), (program(y), y), equal_nan=True, **tolerances)


@pytest.mark.parametrize("program", [writes_through_views_that_repeat_entries, assigns_by_index, promotes, divides])
def test_gives_the_same_in_32_bits(program):
    dtypes = []

    @jax.jit
    def function(array):
        with tracing():
            results = jax.tree.leaves(program(traced(array, torch.float32)))
        dtypes.extend(result.dtype for result in results)
        return [value_of(result) for result in results]

    got = list(map(to_torch, function(to_numpy(sample())), dtypes))
    torch.testing.assert_close(got, jax.tree.leaves(program(sample())))


def test_an_index_out_of_range_gives_nan_and_not_a_neighbour():
    program = Program(lambda x: (x[x[0].long() * 4], F.embedding(x[0].long() * 4, x), x[x[0, 0].long() * 4]))
    assert all(result.isnan().all() for result in ttb.compile(program)(torch.ones(4, 6)))


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on the value"),
        (lambda x: x[x > 0], "shape of the result"),
        (lambda x: x[x > 0].mean(), "shape of the result"),
        (lambda x: x * len(x[x > 0]), "shape of the result"),
        (lambda x: torch.ones_like(x[x > 0]).sum(), "shape of the result"),
        (lambda x: x.nonzero(), "shape of the result"),
        (lambda x: x + torch.randn(6), "random"),
        (lambda x: F.dropout(x), "random"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "random"),
        (lambda x: OUTSIDE.add_(x[0]), "outlives"),
        (lambda x: OUTSIDE[:2].add_(x[0, :2]), "outlives"),
        (lambda x: setattr(OUTSIDE, "data", x), "outlives"),
        (lambda x: x.unfold(1, 3, 1).add_(1), "share memory"),
        (lambda x: x[x.argmax()].as_strided([2], [1]), "as_strided"),
        (lambda x: torch.special.airy_ai(x), r"aten\.special_airy_ai"),
    ],
)
def test_refuses_what_it_cannot_reproduce_and_says_where(program, cause):
    with pytest.raises(ttb.UnsupportedError, match=rf"{cause}.*in Program, .*test_dispatch.py:\d+") as raised:
        ttb.compile(Program(program))(torch.ones(4, 6))
    assert str(raised.value).count("(in Program") == 1


def test_says_where_even_if_the_message_ends_like_a_location():
    def refuse(x):
        raise ttb.UnsupportedError("Too long (in tokens)")

    with pytest.raises(ttb.UnsupportedError, match=r"\(in tokens\) \(in Program, "):
        ttb.compile(Program(refuse))(sample())


def test_a_crash_in_a_lowering_names_the_operator(monkeypatch):
    monkeypatch.setitem(lowers, torch.ops.aten.neg, lambda x: x.no_such_method())
    with pytest.raises(ttb.UnsupportedError, match=r"aten\.neg.*no_such_method.*in Program"):
        ttb.compile(Program(torch.neg))(sample())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: torch._assert_async(torch.arange(3).sum() > 3, "too few"), "too few"),
        (lambda x: x.long().add_(0.5), "be cast"),
        (lambda x: x[0].clone().add_(x), "shape"),
    ],
)
def test_raises_where_eager_pytorch_does(program, message):
    for function in program, ttb.compile(Program(program)):
        with pytest.raises(RuntimeError, match=message):
            function(sample())


def test_a_fractional_arange_is_rounded_once_where_float64_is_held_in_32_bits():
    """Idefics3's tower takes its positions from such edges, so the last bit decides them."""
    want = torch.arange(1 / 70, 1.0, 1 / 70)

    def edges(zero):
        with tracing():
            return value_of(torch.arange(1 / 70, 1.0, 1 / 70) + traced(zero, torch.float32))

    assert np.array_equal(jax.jit(edges)(np.float32(0)), want)
