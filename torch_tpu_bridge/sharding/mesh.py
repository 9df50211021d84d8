"""The devices that one model is spread over."""

from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ..errors import InputError

AXIS = "model"


def make_mesh(tensor_parallel: int | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A line of devices, ordered so that neighbours on it are neighbours on the interconnect."""
    devices = jax.devices() if devices is None else devices
    count = len(devices) if tensor_parallel is None else tensor_parallel
    if type(count) is not int or not 1 <= count <= len(devices):
        hint = " Set JAX_NUM_CPU_DEVICES to simulate more." if devices[0].platform == "cpu" else ""
        found = f"{len(devices)} {devices[0].platform} device(s)"
        raise InputError(f"tensor_parallel is {count!r}, but it must be from 1 to the {found} here.{hint}")
    # JAX can order only a whole block of the topology, so order all the devices and take the first.
    return Mesh(mesh_utils.create_device_mesh((len(devices),), devices)[:count], (AXIS,))
