"""A rolled program must compute what the unrolled one does, whatever happens between its layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torch_tpu_bridge.compiler.interpreter import Stacked, execute
from torch_tpu_bridge.compiler.ir import trace
from torch_tpu_bridge.compiler.passes.loops import find_loops
from torch_tpu_bridge.compiler.passes.sharding import make_plan
from torch_tpu_bridge.compiler.passes.token_axes import mark_token_axes
from torch_tpu_bridge.compiler.primitives import attention
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig

LAYERS, TOKENS, WIDTH = 8, 61, 4


def layer(x, w, scale=1.0):
    heads = (x @ w)[:, None]
    return jnp.tanh(attention(heads, heads, heads, AttentionConfig(scale))[:, 0])


def each_layer(step):
    def model(x, *weights):
        seen = [x]
        for i in range(LAYERS):
            seen.append(step(seen, weights, i))
        return seen[-1]

    return model


def run(model):
    """The rounds of its loops, once they are seen to give what it does. Attention counts its calls, so order shows."""
    x, *weights = (np.random.default_rng(i).normal(size=(5 if i == 0 else WIDTH, WIDTH)) for i in range(LAYERS + 1))
    shapes = [(TOKENS, WIDTH), *[(WIDTH, WIDTH)] * LAYERS]
    program = trace(model, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    mark_token_axes(program, TOKENS)
    plan, arrays = make_plan(program, {}, 1), dict(zip(program.inputs[1:], map(jnp.float32, weights), strict=True))
    loops = find_loops(program, arrays, plan.trait)
    columns = [column for loop in loops for column in loop.weights.values()]
    stacked = {v: Stacked(jnp.stack([arrays[w] for w in c]), at) for c in columns for at, v in enumerate(c)}

    def attend(node, operands, calls):
        return operands[0] * node.params["attention_config"].scale + calls / 10, calls + 1

    data = {program.inputs[0]: jnp.float32(x)}
    (want,), _ = execute(program, plan, arrays, data, (), attend, 0.0)
    (got,), _ = execute(program, plan, arrays | stacked, data, loops, attend, 0.0)
    np.testing.assert_allclose(got, want, atol=2e-4)
    return sorted(len(loop.rounds) for loop in loops)


CASES = {
    "plain": (lambda xs, ws, i: xs[-1] + layer(xs[-1], ws[i]), [8]),
    "shared weights": (lambda xs, ws, i: layer(xs[-1], ws[0]), [8]),
    "a constant for each layer": (lambda xs, ws, i: layer(xs[-1], ws[i]) * (1 + i / 7), [8]),
    "the first value is also read by all": (lambda xs, ws, i: layer(xs[-1], ws[i]) + xs[0], [8]),
    "alternating": (lambda xs, ws, i: layer(xs[-1], ws[i], 1 + i % 2), [4]),
    "two kinds in turn": (lambda xs, ws, i: layer(xs[-1], ws[i], 1 + (i < 3)), [2, 5]),  # the 5 begin inside the third
    "one layer is different": (lambda xs, ws, i: -layer(xs[-1], ws[i]) if i == 2 else layer(xs[-1], ws[i]), [3, 5]),
    "all are different": (lambda xs, ws, i: layer(xs[-1], ws[i], 1 / (i + 1)), []),
    "the first and last weights are one": (lambda xs, ws, i: layer(xs[-1], ws[i % 7]), [7]),
}


@pytest.mark.parametrize("name", CASES)
def test_rolls_what_repeats(name):
    step, rounds = CASES[name]
    assert run(each_layer(step)) == rounds


@pytest.mark.parametrize("seed", range(12))
def test_stays_right_when_like_layers_are_wired_unlike(seed):
    rng = np.random.default_rng(seed)
    odd = rng.random((2, LAYERS)) < 0.25
    skips = [rng.integers(i + 1) if odd[0, i] else i for i in range(LAYERS)]
    picks = [rng.integers(LAYERS) if odd[1, i] else i for i in range(LAYERS)]
    assert sum(run(each_layer(lambda xs, ws, i: layer(xs[-1], ws[picks[i]]) + xs[skips[i]]))) <= LAYERS
