from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.experimental.layout import Layout
from jax.pallas import tpu as pltpu
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from torch_tpu_bridge.kernels.arrays import stored_transposed
from torch_tpu_bridge.kernels.grouped_matmul import batchable_grouped_matmul, grouped_matmul
from torch_tpu_bridge.parallel.mesh import AXIS, make_mesh

MOSAIC = 'custom_call_target="tpu_custom_call"'


@pytest.mark.parametrize("seed", range(6))
def test_matches_a_product_for_each_choice_and_reads_no_other_expert(seed):
    rng = np.random.default_rng(seed)
    tokens, chosen, count = rng.choice([1, 16, 300]), rng.integers(1, 4), rng.integers(4, 12)
    x, gates = rng.normal(size=(tokens, chosen, 7)).astype("f"), rng.random((tokens, chosen), "f")
    weights = np.append(rng.normal(size=(count, 5, 7)), np.zeros((1, 5, 7)), 0).astype("f")
    experts = rng.choice([0, 2, 2, 2, 2, count - 1, count], (tokens, chosen))
    want = np.einsum("tci,tcoi->tco", x, weights[experts])
    weights[1] = np.nan
    np.testing.assert_allclose(grouped_matmul(x, weights[:-1], experts), want, atol=1e-5)
    got = grouped_matmul(x, weights[:-1].swapaxes(1, 2), experts, gates, transposed=True)
    np.testing.assert_allclose(got, (want * gates[..., None]).sum(1), atol=1e-5)


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("topology", "width"), [("v4:2x2x1", 256), ("v4:2x2x1", 192), ("v6e:2x2", 256), ("v6e:2x2", 192)]
)
def test_on_a_tpu_it_neither_copies_the_experts_nor_uses_them_all(topology, width):
    mesh = make_mesh(1, tiny.tpu_devices(topology))
    shapes = ((64, 8, width), "bfloat16"), ((128, 2048, width), "bfloat16"), ((64, 8), "int32")
    with jax.set_mesh(mesh):
        arguments = (jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, P())) for shape in shapes)
        compiled = grouped_matmul.lower(*arguments).compile()
    assert MOSAIC in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 128 * 2048 * width * 2 / 8
    assert compiled.cost_analysis()["flops"] < 2 * (2 * 64 * 8 * width * 2048)


@pytest.mark.parametrize(
    ("tokens", "shape", "transposed", "dtype"),
    [
        (50, (3, 5, 256, 192), True, "bfloat16"),
        (300, (3, 3, 70, 70), False, "float32"),
        (9, (3, 3, 1100, 1270), True, "float32"),  # several blocks each way, the last of them partial
        (1, (5, 72, 128), False, "bfloat16"),
    ],
)
def test_the_pallas_path_matches_the_xla_path(tokens, shape, transposed, dtype, monkeypatch):
    """The interpreter fills with NaN what was never written, and so are the layers and the expert not asked for."""
    rng, count = np.random.default_rng(0), shape[-3]
    layer = jnp.int32(1) if len(shape) == 4 else None
    weights = rng.normal(size=shape) * shape[-2 if transposed else -1] ** -0.5
    weights[..., 1, :, :] = np.nan
    if layer is not None:
        weights[::2] = np.nan
    x = jnp.asarray(rng.normal(size=(tokens, 3, shape[-2 if transposed else -1])), dtype)
    arguments = x, jnp.asarray(weights, dtype), rng.choice([0, 2, 2, count - 1, count], (tokens, 3))
    multiply = partial(grouped_matmul, layer=layer, transposed=transposed)
    want = np.asarray(multiply(*arguments), "f")
    monkeypatch.setattr(pltpu, "is_tpu_device", lambda: True)
    with jax.set_mesh(make_mesh(1)), pltpu.force_tpu_interpret_mode():
        assert "pallas_call" in str(jax.make_jaxpr(multiply)(*arguments))
        got = np.asarray(multiply(*arguments), "f")
    np.testing.assert_allclose(got, want, atol=1e-5 if dtype == "float32" else 2e-2, equal_nan=False)


@pytest.mark.tpu_compiler
def test_knows_which_way_round_a_tpu_stores_a_matrix():
    device = tiny.tpu_devices("v6e:2x2")[0]
    for shape in product([64, 70, 192, 360, 384, 704, 720, 1408, 2048, 2880], repeat=2):
        layout = Layout.from_pjrt_layout(device.client.get_default_layout(jnp.dtype("bfloat16"), shape, device))
        assert stored_transposed(*shape) == (layout.major_to_minor == (1, 0)), shape


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("topology", "tokens", "width", "dtype"),
    [
        ("v6e:2x2", 64, 192, "bfloat16"),
        *((chip, 64, 192, "bfloat16") for chip in ("v5e:2x2", "v5p:2x2x1", "tpu7x:2x2x1")),
        ("v4:2x2x1", 2048, 384, "float32"),  # the largest blocks, in the least VMEM
    ],
)
def test_a_loop_over_layers_reads_stacked_experts_where_they_lie(topology, tokens, width, dtype):
    """Qwen3-30B-A3B's mixture on four devices."""
    mesh, hidden, layers = make_mesh(4, tiny.tpu_devices(topology)), 2048, 48 if dtype == "bfloat16" else 12

    def model(x, up, down, experts):
        def one_layer(layer, x):
            inner = grouped_matmul(x[:, None].repeat(8, 1), up, experts, layer=layer)[..., :width]
            return jax.lax.psum(grouped_matmul(inner, down, experts, x[:, :8], layer=layer), AXIS)

        return jax.lax.fori_loop(0, layers, one_layer, x)

    specs = P(), P(None, None, AXIS), P(None, None, None, AXIS), P()
    shapes = (tokens, hidden), (layers, 128, 8 * width, hidden), (layers, 128, hidden, 4 * width), (tokens, 8)
    arguments = (
        jax.ShapeDtypeStruct(shape, kind, sharding=NamedSharding(mesh, spec))
        for shape, kind, spec in zip(shapes, (dtype, dtype, dtype, "int32"), specs, strict=True)
    )
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(jax.shard_map(model, in_specs=specs, out_specs=P(), check_vma=False)).lower(*arguments).compile()
        )
    itemsize = jnp.dtype(dtype).itemsize
    activations, one_layer = tokens * 8 * hidden * itemsize, 128 * hidden * width * itemsize
    assert compiled.as_text().count(MOSAIC) == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * activations + one_layer / 8


@pytest.mark.tpu_compiler
def test_xla_can_partition_it_over_several_tpus():
    mesh = make_mesh(4, tiny.tpu_devices("v6e:2x2"))
    shapes = ((2, 16, 2, 256), "bfloat16", P()), ((8, 512, 256), "bfloat16", P(None, AXIS)), ((2, 16, 2), "int32", P())
    arguments = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec)) for shape, dtype, spec in shapes
    )
    multiply = jax.vmap(partial(batchable_grouped_matmul, transposed=False), (0, None, 0))
    with jax.set_mesh(mesh):
        compiled = jax.jit(multiply).lower(*arguments).compile()
    assert MOSAIC not in compiled.as_text()
    assert compiled.output_shardings.spec[-1] == AXIS


@pytest.mark.tpu_compiler
def test_compiles_for_sizes_that_no_tile_divides():
    mesh = make_mesh(1, tiny.tpu_devices("v5e:2x2"))
    shapes = ((3, 2, 70), "bfloat16"), ((5, 2100, 70), "bfloat16"), ((3, 2), "int32")
    with jax.set_mesh(mesh):
        arguments = (jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, P())) for shape in shapes)
        assert MOSAIC in grouped_matmul.lower(*arguments).compile().as_text()
