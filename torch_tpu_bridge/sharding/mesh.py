"""The devices that one model is spread over."""

from collections.abc import Sequence
from numbers import Integral

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ..errors import InputError, UnsupportedError

AXIS = "model"


def make_mesh(tensor_parallel: int | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A line of devices, in the order that JAX finds best for the interconnect."""
    if devices is None and jax.process_count() > 1:
        raise UnsupportedError(f"These devices span {jax.process_count()} hosts, and only one is supported.")
    devices = jax.devices() if devices is None else devices
    count = len(devices) if tensor_parallel is None else tensor_parallel
    if not isinstance(count, Integral) or not 1 <= count <= len(devices):
        hint = " Set JAX_NUM_CPU_DEVICES to simulate more." if devices[0].platform == "cpu" else ""
        found = f"{len(devices)} {devices[0].platform} device(s)"
        raise InputError(f"tensor_parallel is {count!r}, but it must be from 1 to the {found} here.{hint}")
    # JAX orders only a whole block of the topology, which the first devices make if their number divides all.
    block = devices if len(devices) % count else devices[:count]
    return Mesh(mesh_utils.create_device_mesh((len(block),), block)[:count], (AXIS,))
