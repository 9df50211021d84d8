"""The devices' memory where there are no `memory_stats`, as on Pathways."""

import gc
from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from machines import pathways, process_on

import torch_tpu_bridge as ttb
from torch_tpu_bridge.parallel.mesh import AXIS, make_mesh
from torch_tpu_bridge.runtime import memory


def test_each_shard_counts_once_on_its_own_device():
    mesh = make_mesh(2)
    gc.collect()
    before = memory.live_bytes()
    sharded, replicated = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in ([AXIS], []))
    places = sharded, replicated, jax.devices()[2], replicated.with_memory_kind("pinned_host")
    arrays = [jax.device_put(np.ones(1000, np.float32), place) for place in places]
    for _ in range(2):
        assert memory.live_bytes() - before == {0: 6000, 1: 6000, 2: 4000}
        np.asarray(arrays[0])


def test_pathways_has_the_chips_size_less_what_is_on_the_fullest_device():
    used = Counter({1: 5, 2: 7, 9: 11})
    with process_on(pathways("v6e-16")), mock.patch.object(memory, "live_bytes", return_value=used):
        size = int(31.25 * 2**30)
        assert memory.device_memory(make_mesh(4)) == (size, size - 7)
        with mock.patch.dict(memory.CHIPS, clear=True), pytest.raises(ttb.UnsupportedError, match="not TPU v6 lite"):
            memory.device_memory(make_mesh(4))
