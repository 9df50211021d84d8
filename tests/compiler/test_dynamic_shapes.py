"""Programs replayed in arrays of fixed size, with NaN past the live entries, against the same at their true size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from torch_tpu_bridge import UnsupportedError
from torch_tpu_bridge.compiler.interpreter import evaluate
from torch_tpu_bridge.compiler.jaxprs import trace
from torch_tpu_bridge.compiler.passes.fit_shapes import fit_dynamic_shapes
from torch_tpu_bridge.compiler.primitives.record import Context

CAPACITY = 20
TABLE = np.arange(32, dtype=np.float32)


def stretch(function):
    traces = {n: trace(function, jax.ShapeDtypeStruct((3, n), "float32")) for n in (5, 6, CAPACITY - 1)}
    return fit_dynamic_shapes(traces)


PROGRAMS = {
    "reductions": lambda x: (
        x.sum(1),
        x.max(1),
        x.min(),
        x.prod(1),
        x.argmax(1),
        x.argmin(1),
        (x < 9).all(),
        x.mean(1),
    ),
    "attention": lambda x: (jax.nn.softmax(x.T @ x) @ x.T,),
    "joins": lambda x: (jnp.concatenate([x, x[:, :1], -x], 1), jnp.concatenate([x, x])),
    "slices": lambda x: (x[:, -2:], x[:, 1:-1], lax.slice(TABLE, [32 - x.shape[1]], [32]) + x),
    "pads": lambda x: (jnp.pad(x, [(1, 0), (2, 3)], constant_values=7), jnp.pad(x[:, :1], [(0, 0), (x.shape[1], 1)])),
    "reshapes": lambda x: (x.reshape(-1), x.T.reshape(-1), x.reshape(-1, 3)),
    "orders": lambda x: (x[:, ::-1], jnp.sort(x), jnp.argsort(x), *lax.top_k(x, 2), x.cumsum(1)),
    "scatter": lambda x: (jnp.zeros(2).at[(x[0] > 0).astype(int)].add(x[1]),),
    "counts": lambda x: (x * (jnp.arange(x.shape[1]) + x.shape[1]), x[:, jnp.array([-1, 0])], jnp.int32(x.shape[1])),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_junk_past_the_live_entries_never_reaches_a_result(name):
    program = stretch(PROGRAMS[name])
    run = jax.jit(lambda x, count: evaluate(program, {program.inputs[0]: x}, Context(length=count, capacity=CAPACITY)))
    for count in 3, 11, CAPACITY:
        x = np.random.default_rng(count).normal(size=(3, count)).astype(np.float32)
        padded = np.pad(x, [(0, 0), (0, CAPACITY - count)], constant_values=np.nan)
        for got, want in zip(run(padded, count), PROGRAMS[name](jnp.asarray(x)), strict=True):
            np.testing.assert_allclose(got[tuple(map(slice, want.shape))], want, rtol=1e-5, atol=1e-6)


IRREGULAR = {
    "branch": lambda x: x + 1 if x.shape[1] > 10 else x - 1,
    "loop": lambda x: sum(x[:, i] for i in range(x.shape[1])),
    "curve": lambda x: x / x.shape[1] ** 0.5,
    "window": lambda x: x[:, -8:],
    "backward sum": lambda x: lax.cumsum(x, 1, reverse=True),
    "convolution": lambda x: lax.conv(x[None], jnp.ones((3, 3, 3)), (1,), "SAME"),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_refuses_what_does_not_simply_grow(name):
    with pytest.raises(UnsupportedError, match="changes with the length"):
        stretch(IRREGULAR[name])
