"""A worker's choice of devices: a slice, a host, or a data-parallel replica's share of one."""

import math

import jax
from jax.sharding import Mesh

from .. import machine
from ..errors import InputError
from ..parallel.joining import join
from ..parallel.mesh import make_mesh
from .parallel_config import ParallelConfig


def worker_mesh(parallel: ParallelConfig, rank: int, replica: int) -> Mesh:
    """Start JAX, and make the mesh of the worker of this `rank`. `replica` counts the replicas on this host."""
    here = machine.Machine.here()
    _check_slice(here, parallel)
    shares_host = parallel.replicas > 1 and not parallel.coordinator  # Ray gives each replica whole hosts
    devices = None
    if parallel.hosts > 1:
        join(parallel.coordinator, parallel.hosts, rank)
    elif parallel.device_ids:
        devices = _devices_named(parallel.device_ids[replica * parallel.devices :][: parallel.devices], here)
    elif shares_host and here.expects_tpu and not machine.jax_has_started():
        here.claim(_chips_of(replica, here, parallel))
    elif shares_host:
        devices = machine.devices()[replica * parallel.devices :]
        if len(devices) < parallel.devices and jax.default_backend() == "cpu":
            devices = None  # each process simulates its own
    return make_mesh(parallel.tensor_parallel, devices, parallel.stages)


def _devices_named(ids: list[int], here: machine.Machine) -> list[jax.Device]:
    """The devices at these indices among all that the process could have. It leaves the other chips free."""
    claims = here.expects_tpu and not machine.jax_has_started()
    count = here.tpu_devices if claims else len(machine.devices())
    if not all(0 <= each < count for each in ids):
        raise InputError(f"--device-ids has {ids}, but the devices here are numbered from 0 to {count - 1}.")
    if claims:
        per_chip = here.devices_per_chip
        chips = sorted({each // per_chip for each in ids})
        if not here.can_claim(len(chips)):
            raise InputError(f"--device-ids {ids} are on {len(chips)} chips, but a process takes 1, 2 or 4, or all.")
        here.claim([here.visible_chips[chip] for chip in chips])
        ids = [chips.index(each // per_chip) * per_chip + each % per_chip for each in ids]
    found = machine.devices()
    return [found[each] for each in ids]


def _check_slice(here: machine.Machine, parallel: ParallelConfig) -> None:
    """Raise if the model needs other hosts, and libtpu would wait for some that have no worker."""
    needs_others = parallel.hosts > 1 or parallel.devices > here.tpu_devices
    if not needs_others or here.hosts <= parallel.hosts:
        return
    problem = f"{parallel.devices} devices are more than this host's {here.tpu_devices}"
    if not parallel.coordinator:
        raise InputError(f"{problem}. To serve on its whole slice, pass --distributed-executor-backend ray.")
    raise InputError(f"{problem}, so all {here.hosts} hosts of its slice must take part, and not {parallel.hosts}.")


def _chips_of(replica: int, here: machine.Machine, parallel: ParallelConfig) -> tuple[str, ...]:
    """A replica's share of the host's chips. Two processes cannot share a chip."""
    visible = here.visible_chips
    count = math.ceil(parallel.devices / here.devices_per_chip)
    chips = visible[replica * count : (replica + 1) * count]
    if len(chips) < count or not here.can_claim(count):
        share = f"{count} of this host's {len(visible)} chips"
        raise InputError(f"Replica {replica} cannot have {share}. Each takes 1, 2 or 4 whole chips, or all.")
    return chips
