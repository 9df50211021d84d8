"""A rolled program must compute what the unrolled one does, whatever happens between its layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torch_tpu_bridge.compiler.interpreter import evaluate
from torch_tpu_bridge.compiler.ir import Subscripts
from torch_tpu_bridge.compiler.jaxprs import trace
from torch_tpu_bridge.compiler.passes.loops import roll_loops
from torch_tpu_bridge.compiler.passes.options import PassOptions
from torch_tpu_bridge.compiler.passes.token_axes import mark_token_axes
from torch_tpu_bridge.compiler.primitives import head
from torch_tpu_bridge.compiler.primitives.record import Context, Stacked, TokenMixer

LAYERS, TOKENS, WIDTH = 8, 61, 4


class Counting(TokenMixer):
    """Counts its calls in the cache, so that their order shows."""

    def result(self, x, scale):
        return x

    def subscripts(self, node):
        return Subscripts([("token", None)], ("token", None))

    def cache_row(self, node):
        raise AssertionError

    def run(self, node, operands, context):
        context.cache[0] += 1
        return operands[0] * node.params["scale"] + context.cache[0] / 10


COUNTING = Counting("counting")


def layer(x, w, scale=1.0):
    return jnp.tanh(COUNTING.bind(x @ w, scale=scale))


def each_layer(step):
    def model(*weights_and_x):
        *weights, x = weights_and_x
        seen = [x]
        for i in range(LAYERS):
            seen.append(step(seen, weights, i))
        return head(seen[-1])

    return model


def run(model):
    """The rounds of its loops, once they are seen to give what it does."""
    x, *weights = (np.random.default_rng(i).normal(size=(5 if i == 0 else WIDTH, WIDTH)) for i in range(LAYERS + 1))
    shapes = [*[(WIDTH, WIDTH)] * LAYERS, (TOKENS, WIDTH)]
    program = trace(model, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes), weights="abcdefgh")
    program.tokens = TOKENS
    mark_token_axes(program, PassOptions())
    arrays = dict(zip(program.inputs, map(jnp.float32, [*weights, x]), strict=True))
    (want,) = evaluate(program, arrays, Context(tokens=5, cache=[0.0]))

    loops = roll_loops(program, PassOptions()).loops
    columns = [column for loop in loops for column in loop.weights.values()]
    stacked = {v: Stacked(jnp.stack([arrays[w] for w in c]), at) for c in columns for at, v in enumerate(c)}
    (got,) = evaluate(program, arrays | stacked, Context(tokens=5, cache=[0.0]))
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
    """Some of the layers must be rolled, so that a loop is put to the test, and never all of them."""
    rng = np.random.default_rng(seed)
    odd = (rng.random((2, LAYERS)) < 0.4) & (np.arange(LAYERS) < 4)
    odd[seed % 2, 1 + seed % 3] = True
    skips = [rng.integers(i) if i and odd[0, i] else i for i in range(LAYERS)]
    picks = [rng.integers(i) if i and odd[1, i] else i for i in range(LAYERS)]
    rounds = run(each_layer(lambda xs, ws, i: layer(xs[-1], ws[picks[i]]) + xs[skips[i]]))
    assert 2 <= max(rounds, default=0) < LAYERS
