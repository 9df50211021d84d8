"""How a jitted function finds its executable."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache


def compiler():
    return XlaCompiler.of(Mesh(np.array(jax.devices()[:2]), ("model",)), DiskCache())


def test_equal_placements_share_an_executable_and_any_other_difference_has_its_own():
    def placed(*spec):
        return jax.device_put(host, NamedSharding(maker.mesh, PartitionSpec(*spec)))

    maker, host = compiler(), np.arange(4, dtype=np.float32).reshape(2, 2)
    scale = maker.jit(lambda factor, arrays: arrays[0] * factor, static=1)
    groups = [
        [(2, host), (2, placed()), (2, placed(None, None))],
        [(2, placed("model")), (2, placed("model", None))],
        [(3, host)],
        [(2, host[:1])],
        [(2, host.astype(np.int32))],
    ]
    for count, group in enumerate(groups, 1):
        for factor, array in group * 2:
            np.testing.assert_array_equal(scale(factor, [array]), np.asarray(array) * factor, strict=True)
        assert len(scale.executables) == count
