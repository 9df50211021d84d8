import jax
import numpy as np
import pytest
import tiny
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from torch_tpu_bridge.kernels.grouped_matmul import grouped_matmul
from torch_tpu_bridge.sharding.mesh import make_mesh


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


@pytest.mark.parametrize("width", [192, 256])
@pytest.mark.parametrize("topology", ["v4:2x2x1", "v6e:2x2"])
def test_on_a_tpu_it_neither_copies_the_experts_nor_uses_them_all(topology, width):
    mesh = make_mesh(1, tiny.tpu_devices(topology))
    shapes = ((64, 8, width), "bfloat16"), ((128, 2048, width), "bfloat16"), ((64, 8), "int32")
    with jax.set_mesh(mesh):
        arguments = (jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, P())) for shape in shapes)
        compiled = grouped_matmul.lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 128 * 2048 * width * 2 / 8
    assert compiled.cost_analysis()["flops"] < 2 * (2 * 64 * 8 * width * 2048)
