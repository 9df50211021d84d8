"""Cloud TPU slices by name, as devices that the compiler can target."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

from jax.experimental import topologies

from .. import machine
from ..errors import InputError, UnsupportedError, extra

_FLAT = "1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"
_SOLID = "2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8"
# Without these, libtpu asks a metadata server what it is running on, and takes a lock that only one process may hold.
ABSENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_NAME": "local",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Chip(NamedTuple):
    """Google's peak figures for one JAX device, which on 7x is half a chip. A slice's name counts `cores`."""

    kind: str
    bytes_per_second: float
    flops: float
    cores: int
    topologies: tuple[str, ...]
    megacore: bool = False


CHIPS = {
    "v4": Chip("TPU v4", 1200e9, 275e12, 2, _SOLID, megacore=True),
    "v5e": Chip("TPU v5 lite", 819e9, 197e12, 1, _FLAT),
    "v5p": Chip("TPU v5", 2765e9, 459e12, 2, _SOLID, megacore=True),
    "v6e": Chip("TPU v6 lite", 1638e9, 918e12, 1, _FLAT),
    "tpu7x": Chip("TPU7x", 7380e9 / 2, 2307e12 / 2, 2, _SOLID),
}


@dataclass(frozen=True)
class Slice:
    generation: str
    topology: str

    @staticmethod
    def named(name: Any) -> "Slice":
        known = {each.name: each for generation in CHIPS for each in Slice.all_of(generation)}
        if (found := known.get(str(name).strip().lower().replace("v5litepod", "v5e"))) is None:
            raise InputError(f"There is no TPU named {name!r}. The names are {', '.join(known)}.")
        return found

    @staticmethod
    def all_of(generation: str) -> list["Slice"]:
        return [Slice(generation, topology) for topology in CHIPS[generation].topologies]

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * self.chip.cores}"

    @property
    def hosts(self) -> int:
        return 1 if self.topology in _FLAT[:3] else self.chips // 4

    @property
    def memory(self) -> int:
        """The bytes that programs may use on each device."""
        return self.devices[0].device_memory_bytes_limit

    @cached_property
    def devices(self) -> list[Any]:
        if not find_spec("libtpu"):
            raise UnsupportedError(f"Compiling for a TPU needs its compiler. {extra('tpu')}.")
        if not machine.expects_tpu():
            os.environ.update({name: value for name, value in ABSENT.items() if name not in os.environ})
        options: dict[str, Any] = {"chip_config_name": "megacore"} if self.chip.megacore else {}
        if self.topology in _FLAT[:3]:
            options["chips_per_host_bounds"] = (*map(int, self.topology.split("x")), 1)
        return topologies.get_topology_desc(f"{self.generation}:{self.topology}", "tpu", **options).devices
