"""Whatever a program does with a split value, and whatever roles its weights get, the result is the unsplit one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from torch_tpu_bridge.compiler.interpreter import execute
from torch_tpu_bridge.compiler.ir import trace
from torch_tpu_bridge.compiler.passes.sharding import make_plan
from torch_tpu_bridge.compiler.passes.token_axes import mark_token_axes
from torch_tpu_bridge.compiler.sharding_roles import Role, role_of
from torch_tpu_bridge.parallel.layout import partition_spec
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.parallel.placement import Placement

WIDTH = 30
STAGES = [
    lambda x, w: x @ w,
    lambda x, w: x @ w.T + w[0],
    lambda x, w: jnp.tanh(x @ w) * x,
    lambda x, w: x - x.mean(1, keepdims=True),
    lambda x, w: jax.nn.softmax(x),
    lambda x, w: jnp.sort(x, 1) + x.cumsum(1) / 9,
    lambda x, w: jnp.tile(x[:, :15] * jnp.sin(x[:, 15:]), (1, 2)),
    lambda x, w: jnp.pad(x[:, 3:10] + x[:, 20:27], [(0, 0), (11, 12)]),
    lambda x, w: jnp.concatenate([x[:, :20], x[:, 10:20]], 1),
    lambda x, w: x.reshape(-1, 5, 6).swapaxes(1, 2).reshape(-1, WIDTH),
    lambda x, w: x.reshape(-1, 15, 2)[..., ::-1].reshape(-1, WIDTH),
    lambda x, w: jnp.stack([x[:, 1::2], -x[:, ::2]], -1).reshape(-1, WIDTH),
    lambda x, w: (x.reshape(-1, 6) @ w[:6, :6]).reshape(-1, WIDTH) + jnp.arange(WIDTH) / 9,
    lambda x, w: x + jnp.take(w, x.argmax(1), 0),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_the_unsplit_result(seed):
    rng = np.random.default_rng(seed)
    stages = [
        STAGES[i] for pair in zip(rng.integers(3, size=4), rng.integers(len(STAGES), size=4), strict=True) for i in pair
    ]
    weights = list(rng.normal(0, WIDTH**-0.5, (len(stages), WIDTH, WIDTH)).astype(np.float32))
    mesh, x = make_mesh(int(rng.choice([2, 3, 4, 7]))), rng.normal(size=(8, WIDTH)).astype(np.float32)

    def function(x, *weights):
        for stage, weight in zip(stages, weights, strict=True):
            x = stage(x, weight)
        return x

    program = trace(function, jax.ShapeDtypeStruct((61, WIDTH), x.dtype), *weights)
    mark_token_axes(program, 61)
    data, *inputs = program.inputs
    plan = make_plan(program, {value: rng.choice(list(Role)) for value in inputs}, mesh.size)
    layouts = [plan.layouts[value] for value in inputs]
    parts = [Placement(w.shape, w.dtype, layout, mesh).put(w) for w, layout in zip(weights, layouts, strict=True)]

    def local(x, *parts):
        return execute(program, plan, dict(zip(inputs, parts, strict=True)), {data: x})[0][0]

    specs = P(), *map(partition_spec, layouts)
    got = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))(x, *parts)
    for shard in got.addressable_shards:
        np.testing.assert_allclose(shard.data, jax.jit(function)(x, *weights), atol=1e-4, rtol=1e-4)


def test_roles_come_from_the_tp_plan_and_otherwise_from_use():
    tp_plan = {"layers.*.up": "colwise", "layers.*.down": "rowwise", "layers.*.odd": "unheard_of"}
    names = (
        "layers.12.up.weight",
        "layers.0.down.weight",
        "layers.1.odd.weight",
        "layers.1.router.weight",
        "head.weight",
    )
    assert [role_of(name, tp_plan) for name in names] == [
        Role.COLUMN,
        Role.ROW,
        Role.BY_USE,
        Role.REPLICATED,
        Role.BY_USE,
    ]
