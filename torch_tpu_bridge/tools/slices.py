"""Cloud TPU slices by name, as devices that programs can be lowered and compiled for."""

import itertools
import math
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from .. import machine
from ..chips import CHIPS, SINGLE_HOST, Chip
from ..errors import InputError, UnsupportedError, extra

_CHIPS_PER_HOST = 4  # in every other topology
# libtpu's environment where no TPU is used. Without it, libtpu asks a metadata server what it is running on, and
# takes a lock that only one process may hold.
ABSENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_NAME": "local",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True)
class DescribedDevice:
    """A TPU device as its chip's table describes it. It needs no libtpu, and programs can only be lowered for it.

    An `AbstractMesh` would not do, since it has no devices to ask for their platform or to order by their coordinates.
    """

    id: int
    device_kind: str
    num_cores: int
    coords: tuple[int, ...]
    core_on_chip: int
    platform: str = "tpu"
    process_index: int = 0

    @property
    def client(self) -> Any:
        return jax.local_devices()[0].client

    def default_memory(self) -> Any:
        return jax.local_devices()[0].default_memory()

    def addressable_memories(self) -> Any:
        return jax.local_devices()[0].addressable_memories()


def has_libtpu() -> bool:
    """Whether the TPU's compiler is installed."""
    return bool(find_spec("libtpu"))


def configure_libtpu() -> None:
    """Set the environment in which libtpu, if it is installed, compiles on a machine that uses no TPU.

    A variable that the user has set is left as it is.
    """
    if has_libtpu() and not machine.expects_tpu():
        for name, value in ABSENT.items():
            os.environ.setdefault(name, value)


def require_libtpu() -> None:
    """Raise unless the TPU's compiler is installed."""
    if not has_libtpu():
        raise UnsupportedError(f"Compiling for a TPU needs its compiler. {extra('tpu')}.")


@dataclass(frozen=True)
class Slice:
    """A Cloud TPU slice, such as v5e-8, which need not be attached to this machine.

    Get one from `named` or `all_of`. They call `configure_libtpu`, which must come before `devices` is read.
    """

    generation: str
    topology: str

    @staticmethod
    def named(name: object) -> "Slice":
        """The slice of this name, which is a user's argument."""
        known = {each.name: each for generation in CHIPS for each in Slice.all_of(generation)}
        normalized = str(name).strip().lower().replace("v5litepod", "v5e")
        if normalized not in known:
            raise InputError(f"There is no TPU named {name!r}. The names are {', '.join(known)}.")
        return known[normalized]

    @staticmethod
    def all_of(generation: str) -> list["Slice"]:
        """The slices of one generation, smallest first."""
        configure_libtpu()
        return [Slice(generation, topology) for topology in CHIPS[generation].topologies]

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of chips along each axis."""
        return tuple(int(size) for size in self.topology.split("x"))

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * self.chip.cores}"

    @property
    def hosts(self) -> int:
        return 1 if self.topology in SINGLE_HOST else self.chips // _CHIPS_PER_HOST

    @property
    def device_count(self) -> int:
        return self.chips * (1 if self.chip.megacore else self.chip.cores)

    @property
    def memory(self) -> int:
        """The bytes that programs may use on each device."""
        return self.devices[0].device_memory_bytes_limit if has_libtpu() else self.chip.memory_bytes

    @property
    def lowering_devices(self) -> list[Any]:
        """Devices that programs can be lowered for: `devices` with libtpu, and else described ones."""
        if has_libtpu():
            return self.devices
        machine.keep_to_host()  # they borrow this process's client
        x, y, z = (*self.shape, 1)[:3]
        per_chip = self.device_count // self.chips
        places = itertools.product(range(z), range(y), range(x), range(per_chip))
        return [
            DescribedDevice(number, self.chip.kind, self.chip.cores // per_chip, (i, j, k), core)
            for number, (k, j, i, core) in enumerate(places)
        ]

    @cached_property
    def devices(self) -> list[jax.Device]:
        """Devices that programs can be compiled for, and not run on. They need libtpu."""
        require_libtpu()
        machine.keep_to_host()
        options: dict[str, Any] = {}
        if self.chip.megacore:
            options["chip_config_name"] = "megacore"
        if self.topology in SINGLE_HOST:
            options["chips_per_host_bounds"] = (*self.shape, 1)
        return topologies.get_topology_desc(f"{self.generation}:{self.topology}", "tpu", **options).devices
