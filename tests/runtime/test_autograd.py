"""`compile(module, gradients=True)` gives eager PyTorch's gradients, or raises."""

import copy
import random
from functools import partial

import pytest
import tiny
import torch
from custom_functions import Decay
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_tpu_bridge as ttb

close = partial(assert_close, rtol=1e-4, atol=1e-5)
compiled = partial(ttb.compile, gradients=True, compile_cache=False)


class Net(nn.Module):
    """Two linear layers, and any code around them."""

    def __init__(self, code, **others):
        super().__init__()
        torch.manual_seed(0)
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.code = code
        for name, part in others.items():
            setattr(self, name, part())

    def forward(self, *args):
        return self.code(self, *args)


def mlp():
    return Net(lambda m, x: m.b(m.a(x).tanh()))


def batch(rows=3):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)).requires_grad_()


def gradients(module):
    return {name: x.grad for name, x in module.named_parameters()}


def assert_as_eager(module, step=lambda module, x: module(x).sin().sum().backward(), **options):
    """`step` is given each of the two modules with an input, and what it returns is compared too."""
    outcomes = []
    for each in copy.deepcopy(module), compiled(module, **options):
        x = batch()
        outcomes.append((step(each, x), x.grad, gradients(each), dict(each.named_buffers())))
    assert any(x is not None for x in (outcomes[0][1], *outcomes[0][2].values()))
    close(outcomes[1], outcomes[0])


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5) * (ctx.saved_tensors[0].abs() < 1)


class AuxiliaryLoss(torch.autograd.Function):
    """DeepSeek's way to train on a loss that is never returned."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


def without_gradients(m, x):
    with torch.no_grad():
        scale = m.b(x)
    return m.a(x) * scale


def written_through_views(m, x):
    y = m.a(x)
    y[:, 1:3].mul_(m.b(x)[:, :2].detach())
    y.T[0] = x[:, 3]
    return y.relu_()


def with_tensor_hook(m, x):
    y = m.a(x)
    y.register_hook(lambda grad: -2 * grad)
    return m.b(y)


def with_inner_gradient(m, x):
    (force,) = torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)
    return force


CODE = {
    "detach and data": lambda m, x: m.a(x) * m.b(x).detach() + m.b.bias.data + torch.tensor([x[0, 0]] * 4),
    "no_grad": without_gradients,
    "custom Function": lambda m, x: m.b(StraightThrough.apply(m.a(x))),
    "a backward that ignores its gradient": lambda m, x: Decay.apply(m.a(x).tanh()),
    "a gradient of zero": lambda m, x: m.a(x).floor(),
    "an empty result": lambda m, x: m.a(x)[:0],
    "kinks": lambda m, x: (z := m.a(x) - m.a(x).detach()).abs() + z.clamp(0, 1) + z.amax() + z.norm() + z.relu(),
    "writes through views": written_through_views,
    "tensor hook": with_tensor_hook,
    "autograd.grad within": with_inner_gradient,
    "index with no axes": lambda m, x: m.a(x)[x[:, 0].argmax()],
    "a weight as the result": lambda m, x: m.a.weight,
    "checkpoint": lambda m, x: checkpoint(lambda y: m.b(y.tanh()), m.a(x), use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(lambda y: m.b(y.tanh()), m.a(x), use_reentrant=True),
}


@pytest.mark.parametrize("case", CODE)
def test_the_modules_code_means_what_it_does_in_eager(case):
    assert_as_eager(Net(CODE[case]))


def test_tied_frozen_and_padding_weights():
    module = Net(lambda m, x: m.b(m.a(m.table(torch.tensor([0, 2, 2])) + x)), table=lambda: nn.Embedding(4, 4, 0))
    module.b.weight = module.a.weight
    module.a.bias.requires_grad_(False)
    assert_as_eager(module)
    assert not module.table.weight.grad[0].any()


LAYERS = {
    "batch norm": (lambda: nn.BatchNorm1d(4), lambda layer, x: layer(x)),
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), lambda layer, x: layer(x)[0]),
    "gru": (lambda: nn.GRU(4, 3, bias=False), lambda layer, x: layer(x)[1]),
    "embedding bag": (lambda: nn.EmbeddingBag(5, 4, padding_idx=1), lambda layer, x: x * layer((x > 0).long())),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), lambda layer, x: layer(x)),
    "encoder with padding": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval(),
        lambda layer, x: layer(x[None], src_key_padding_mask=torch.tensor([[False, False, True]])),
    ),
}


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_trains_as_in_eager(case):
    layer, call = LAYERS[case]
    assert_as_eager(Net(lambda m, x: call(m.layer, m.a(x)), layer=layer))


def test_a_result_that_is_not_used_gives_no_gradient():
    def code(m, x):
        return m.a(x), AuxiliaryLoss.apply((m.a(x) * 0).sqrt(), m.b(x).sum())

    assert_as_eager(Net(code), lambda module, x: module(x)[0].sum().backward())


def training_loop(module, x):
    optimizer = torch.optim.AdamW(module.parameters(), 0.1, fused=True)
    norms = []
    for _ in range(3):
        optimizer.zero_grad()
        first, second = module(x), module(2 * x)
        first.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(module.parameters(), 1.0))
        optimizer.step()
    return norms


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2, "data_parallel": 2}], ids=str)
def test_a_loop_that_accumulates_clips_and_steps(options):
    assert_as_eager(mlp(), training_loop, **options)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_around_the_module(use_reentrant):
    assert_as_eager(mlp(), lambda module, x: checkpoint(module, x, use_reentrant=use_reentrant).sum().backward())


def test_a_write_to_an_argument_is_differentiated():
    def step(module, x):
        y = 2 * x
        (module(y) + y).sum().backward()
        return y

    assert_as_eager(Net(lambda m, x: m.a(x.relu_())), step)


def test_an_attribute_that_is_trained_on_is_carried_out():
    def code(m, x):
        m.penalty = m.b(x).square().mean()
        return m.a(x)

    assert_as_eager(Net(code), lambda module, x: [(module(x * n).sum() + module.penalty).backward() for n in (1, 2)])


def test_a_pruned_layer_trains_for_several_steps():
    modules = mlp(), mlp()
    for module in modules:
        prune.l1_unstructured(module.a, "weight", 0.5)
    close(training_loop(compiled(modules[0]), batch()), training_loop(modules[1], batch()))


def test_forward_and_backward_hooks_run_at_every_call():
    def step(module, x):
        seen = []

        def keep(_, args, output):
            output.retain_grad()
            seen.append(output)
            return 2 * output

        module.a.register_forward_hook(keep)
        module.b.register_full_backward_hook(lambda _, grad_input, grad_output: seen.append(grad_input[0]))
        for scale in 1, 2:
            module(scale * x).sum().backward()
        return seen, seen[0].grad

    assert_as_eager(mlp(), step)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_a_wrapper_set_around_forward_applies_once(call, hooked):
    def step(module, x):
        inner = module.forward
        module.forward = lambda x: 2 * inner(x)
        if hooked:
            module.a.register_forward_hook(lambda _, args, output: output + 1)
        getattr(module, call)(x).sin().sum().backward()

    assert_as_eager(mlp(), step)


def test_autocast_applies_with_and_without_gradients():
    outcomes = []
    for module in mlp(), compiled(mlp()):
        with torch.autocast("cpu", torch.bfloat16):
            result = module(batch())
            with torch.no_grad():
                evaluated = module(batch())
        result.float().sum().backward()
        outcomes.append((result, evaluated, gradients(module), module(batch())))
    assert_close(*outcomes, rtol=2**-6, atol=2**-8)


DROPOUTS = {
    "plain": lambda x: F.dropout(x, 0.25) * F.dropout(torch.ones_like(x), 0.25),
    "checkpoint": lambda x: checkpoint(DROPOUTS["plain"], x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(DROPOUTS["plain"], x, use_reentrant=True),
}


@pytest.mark.parametrize("case", DROPOUTS)
def test_dropout_follows_the_seed_and_keeps_its_mask_for_backward(case):
    module = compiled(Net(lambda m, x: DROPOUTS[case](x)))
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = module(x), module(x)
    first.sum().backward()
    close(x.grad, first)
    close(first.unique(), torch.tensor([0, 1 / 0.75**2]))
    assert first.bool().float().mean() == pytest.approx(0.75**2, abs=0.03)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(module(x), first)


def test_random_operators_have_their_distributions_without_gradients_too():
    def draw(count=4000):
        x = torch.ones(count)
        shifted = torch.normal(3 * x, 2), x.clone().normal_(1, 3), x.clone().uniform_(2, 5), x.clone().exponential_(2)
        integers = torch.randint(2, 9, (count,)), torch.randint_like(x, 4), torch.randperm(count) / count
        return torch.stack([torch.rand(count), torch.randn_like(x), torch.bernoulli(x / 5), *shifted, *integers])

    with torch.no_grad():
        got, want = (torch.std_mean(each(), 1) for each in (compiled(Net(lambda m: draw())), draw))
    assert_close(got, want, rtol=0.1, atol=0.06)


def test_a_module_that_draws_nothing_leaves_the_generator_alone():
    module = compiled(Net(lambda m, x: x if torch.rand([]) < 0.0 else m.a(x)))
    state = torch.get_rng_state()
    module(batch()).sum().backward()
    assert torch.equal(torch.get_rng_state(), state)
    assert module.a.weight.grad is not None


def test_what_eager_refuses_is_refused():
    module = compiled(mlp())
    loss = module(batch()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = module(batch()).sum()
    with torch.no_grad():
        module.b.bias += 1  # its value is not needed
        loss.backward(retain_graph=True)
        module.b.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = compiled(Net(lambda m, x: m.a(x).exp().add_(1)))(batch()).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


OUTSIDE = nn.Parameter(torch.ones(4))


def watched(m, x):
    x.register_hook(print)
    return m.a(x)


def keeping_gradient(m, x):
    x.register_hook(lambda grad: setattr(m, "kept", grad) or grad)
    return m.a(x)


def keeping_list(m, x):
    m.losses = [m.b(x).sum()]
    return m.a(x)


REFUSED = {
    "neither an argument nor held": lambda m, x: m.a(x) * OUTSIDE,
    "would get none": lambda m, x: m.a(x) * StraightThrough.apply(OUTSIDE),
    "must return a gradient": watched,
    "backward pass changes Net.kept": keeping_gradient,
    "keeps tensors that require gradients in Net.losses": keeping_list,
    "Python's or NumPy's random numbers": lambda m, x: m.a(x) * random.random(),
    "a generator or a seed": lambda m, x: m.a(x) * torch.rand(4, generator=torch.Generator()),
    "sparse=True": lambda m, x: F.embedding((x > 0).long(), m.a.weight, sparse=True),
    "calls backward itself": lambda m, x: m.b(x).sum().backward() or m.a(x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_trace_would_lose_is_refused(reason):
    with pytest.raises(ttb.UnsupportedError, match=reason):
        compiled(Net(REFUSED[reason]))(batch()).sum().backward()
    assert OUTSIDE.grad is None


def test_other_kinds_of_derivative_are_refused():
    module, x = compiled(mlp()), batch()
    with pytest.raises(ttb.UnsupportedError, match="second derivatives"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)
    with pytest.raises(ttb.UnsupportedError, match=r"torch\.func"):
        torch.func.jacrev(module)(x)


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda x: x.register_hook(print)])
def test_the_gradient_of_a_result_within_the_graph_cannot_be_watched(watch):
    hidden, loss = compiled(Net(lambda m, x: (y := m.a(x), m.b(y).sum())))(batch())
    watch(hidden)
    hidden.sum().backward(retain_graph=True)
    with pytest.raises(ttb.UnsupportedError, match="forward hook instead"):
        loss.backward()


def test_checkpointing_between_graph_breaks_is_refused():
    module = Net(CODE["reentrant checkpoint"])
    module.a.register_forward_hook(lambda *_: None)
    with pytest.raises(ttb.UnsupportedError, match="checkpointing does not work"):
        compiled(module)(batch())


def test_padded_batches_of_any_length_share_programs():
    eager = tiny.make_module(num_hidden_layers=1).train()
    eager.set_attn_implementation("sdpa")
    module = compiled(copy.deepcopy(eager))
    module.gradient_checkpointing_enable()
    for step, length in enumerate([9, 14, 11, 23]):
        ids = torch.tensor(tiny.prompts(length, length))
        mask = torch.arange(length) < torch.tensor([[length], [5]])
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        with tiny.counted() as events:
            for each in eager, module:
                each.zero_grad()
                each(**inputs).loss.backward()
        close(gradients(module), gradients(eager))
        assert step < 2 or not events["backend_compile"]
