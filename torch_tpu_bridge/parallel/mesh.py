"""The device mesh of one model: an axis for tensor parallelism, and one for pipeline stages if there are several."""

import math
from collections.abc import Sequence
from numbers import Integral

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from .. import machine
from ..errors import InputError
from . import hosts
from .joining import join_slice

AXIS = "model"
STAGE = "stage"
DATA = "data"


def make_mesh(
    tensor_parallel: int | None = None, devices: Sequence[jax.Device] | None = None, stages: int = 1, replicas: int = 1
) -> Mesh:
    """A line of devices for each stage of a pipeline, in the order that JAX finds best for the interconnect.

    With several `replicas`, the mesh has a first axis for them. On a slice it has all the hosts' devices, or else some
    of this host's alone. Only the first waits for the others.
    """
    for name, size in {"pipeline_parallel": stages, "data_parallel": replicas}.items():
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"{name} is {size!r}, but it must be a whole number of at least 1.")
    outer = {axis: int(size) for axis, size in {DATA: replicas, STAGE: stages}.items() if size > 1}
    lines = math.prod(outer.values())
    by_default = devices is None
    if devices is None:
        if tensor_parallel is None:
            join_slice(None)
        elif isinstance(tensor_parallel, Integral):  # anything else is refused below
            join_slice(tensor_parallel * lines)
        devices = machine.devices()
    width = max(len(devices) // lines, 1) if tensor_parallel is None else tensor_parallel
    count = int(width) * lines if isinstance(width, Integral) else 0
    if not 1 <= count <= len(devices):
        hint = _how_to_get_more(devices[0].platform)
        found = f"{len(devices)} {devices[0].platform} device(s)"
        each = f" for each of {stages} stages" * (stages > 1) + f" in each of {replicas} replicas" * (replicas > 1)
        raise InputError(f"tensor_parallel is {width!r}{each}, but it must be from 1 to the {found} here.{hint}")
    if by_default and jax.process_count() > 1:
        hosts.check_versions()
        if jax.local_device_count() < count < len(devices):
            raise InputError(f"A model that spans hosts must use all their {len(devices)} devices, and not {count}.")
        devices = devices if count == len(devices) else jax.local_devices()
    # JAX orders only a whole block of the topology, which the first devices make if their number divides all.
    block = devices if len(devices) % count else devices[:count]
    if not outer:
        return Mesh(mesh_utils.create_device_mesh((len(block),), block)[:count], (AXIS,))
    shape = (*outer.values(), int(width)) if len(block) == count else (len(block),)
    ordered = mesh_utils.create_device_mesh(shape, block, allow_split_physical_axes=True)
    return Mesh(ordered.ravel()[:count].reshape(*outer.values(), -1), (*outer, AXIS))


def replica_meshes(mesh: Mesh) -> list[Mesh]:
    """The mesh of each replica by itself."""
    return [Mesh(devices, mesh.axis_names[1:]) for devices in mesh.devices] if DATA in mesh.shape else [mesh]


def _how_to_get_more(platform: str) -> str:
    """The end of a message about too few devices."""
    if platform == "cpu":
        return " Set JAX_NUM_CPU_DEVICES to simulate more."
    if machine.Machine.here().stands_alone:
        return " This host runs alone. If it is part of a slice, call jax.distributed.initialize() before any model."
    return ""


def stages_of(mesh: Mesh) -> int:
    """The number of pipeline stages."""
    return mesh.shape.get(STAGE, 1)
