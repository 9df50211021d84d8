"""Which experts are fused, and that the fused node computes what eager PyTorch does."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from torch_tpu_bridge.compiler.interpreter import evaluate
from torch_tpu_bridge.compiler.jaxprs import trace
from torch_tpu_bridge.compiler.passes.fuse_experts import fuse_experts
from torch_tpu_bridge.compiler.passes.options import PassOptions
from torch_tpu_bridge.compiler.primitives.record import Context
from torch_tpu_bridge.ops.dispatch import traced, tracing, value_of
from torch_tpu_bridge.ops.hooks.experts import Projection, mixture

EXPERTS, TOKENS, HIDDEN, WIDTH = 18, 5, 8, 6


class EagerProjection(Projection):
    def __call__(self, x, experts, gates=None):
        out = torch.einsum("tci,tcoi->tco", x, self.weight[experts])
        out = out if self.bias is None else out + self.bias[experts]
        return out if gates is None else (out * gates[..., None]).sum(1)


def gated_by(activation):
    def layer(projection, x, experts, gates, up, bias, down, _):
        return [mixture(x, experts, gates, projection(up, bias), activation, projection(down))]

    return layer


def apart(projection, x, experts, gates, up, bias, down, other, fault=None):
    """With a matrix each for the gate and the up projection, a row for each choice, and no gates."""
    rows = x[:, None] * gates[..., None]
    gate = projection(other)(rows, experts.flip(1) if fault == "other experts" else experts)
    inner = F.relu(gate).square() * projection(other)(2 * rows if fault == "other rows" else rows, experts)
    return [projection(down)(inner, experts), *[gate] * (fault == "another reader")]


def run(layer, **context):
    """The names of the fused program's matmuls, what it gives, and what PyTorch does."""
    torch.manual_seed(0)
    gates, experts = torch.rand(TOKENS, EXPERTS).topk(2)
    shapes = (2 * WIDTH, HIDDEN), (2 * WIDTH,), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    operands = torch.randn(TOKENS, HIDDEN), experts.int(), gates, *(torch.randn(EXPERTS, *each) / 2 for each in shapes)

    def function(*arrays):
        with tracing():
            tensors = (traced(array, like.dtype) for array, like in zip(arrays, operands, strict=True))
            return [value_of(x) for x in layer(Projection, *tensors)]

    program = trace(function, *(jax.ShapeDtypeStruct(x.shape, x.numpy().dtype) for x in operands))
    program.inputs[1].token_axis = 0
    for weight in program.inputs[3:]:
        weight.is_weight = True
    program = fuse_experts(program, PassOptions(kernel="pallas"))
    names = [node.name for node in program.nodes if node.name in ("expert_mlp", "grouped_matmul")]
    compiled = jax.jit(lambda *x: evaluate(program, dict(zip(program.inputs, x, strict=True)), Context(**context))[0])
    return names, lambda: compiled(*(x.numpy() for x in operands)), layer(EagerProjection, *operands)[0].numpy()


@pytest.mark.parametrize(
    "layer",
    [
        gated_by(lambda x: F.gelu(x[:, :WIDTH], approximate="tanh") * x[:, WIDTH:]),
        gated_by(lambda x: F.gelu(x[:, 1::2].clamp(-1, 1)) * torch.where(x[:, ::2] > 0, x[:, ::2], 0.5)),
        apart,
    ],
    ids=["halves", "interleaved", "apart"],
)
def test_an_elementwise_activation_is_fused(layer):
    names, compute, want = run(layer)
    assert names == ["expert_mlp"]
    np.testing.assert_allclose(compute(), want, atol=2e-5)


@pytest.mark.parametrize(
    "layer",
    [
        gated_by(lambda x: x[:, :WIDTH].softmax(-1)),
        gated_by(lambda x: x[:, :WIDTH].flip(0)),
        gated_by(lambda x: x.reshape(-1, WIDTH)[: 2 * TOKENS]),
        gated_by(lambda x: x[:, :WIDTH] * torch.arange(WIDTH)),
        *(lambda *x, fault=fault: apart(*x, fault) for fault in ("other experts", "other rows", "another reader")),
    ],
)
def test_anything_else_stays_as_grouped_matmuls(layer):
    assert {*run(layer)[0]} == {"grouped_matmul"}


def test_a_steps_padding_goes_to_no_expert():
    _, compute, want = run(apart, tokens=TOKENS, live_tokens=3)
    want[3:] = 0
    np.testing.assert_allclose(compute(), want, atol=2e-5)
