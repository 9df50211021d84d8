"""Pages that go to host memory and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import AXIS, make_mesh
from torch_tpu_bridge.runtime.host_pages import HostPages


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint8])
def test_pages_come_back_to_other_places_with_no_collective_and_no_copy_of_the_cache(dtype):
    compiler = XlaCompiler(make_mesh(2))
    sharding = NamedSharding(compiler.mesh, PartitionSpec(None, None, AXIS))
    values = np.random.default_rng(0).integers(100, size=(3, 200, 2, 4, 8)).astype(dtype)
    host = HostPages(compiler, [jax.ShapeDtypeStruct(values.shape, dtype, sharding=sharding)])
    cache = [jax.device_put(values, sharding)]
    sources, keys, targets = range(11), range(50, 61), range(15, 4, -1)
    host.store(cache, sources, keys)
    (result,) = host.load(cache, targets, keys)
    expected = values.copy()
    expected[:, targets] = values[:, sources]
    np.testing.assert_array_equal(result, expected)
    for call in host.calls():
        (executable,) = call.function.executables.values()
        assert "all-" not in executable.as_text()
        assert call.memory.while_running < values.nbytes / 2 / 4
