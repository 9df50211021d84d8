"""The TPU generations, and their published figures."""

from typing import NamedTuple

SINGLE_HOST = "1x1", "2x2", "2x4"
_TOPOLOGIES_2D = *SINGLE_HOST, "4x4", "4x8", "8x8", "8x16", "16x16"
_TOPOLOGIES_3D = "2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8"


class Chip(NamedTuple):
    """A TPU generation: Google's peak figures for one JAX device, and the topologies that it comes in.

    On 7x a device is half a chip. A slice's name counts `cores`, of which each chip has so many. `gibibytes` is the HBM
    that programs may use, as the compiler's out-of-memory errors give it: the runtime keeps the rest.
    """

    kind: str
    bytes_per_second: float
    flops: float
    gibibytes: float
    cores: int
    topologies: tuple[str, ...]
    megacore: bool = False

    @property
    def memory_bytes(self) -> int:
        return int(self.gibibytes * 2**30)


CHIPS = {
    "v4": Chip("TPU v4", 1200e9, 275e12, 30.75, 2, _TOPOLOGIES_3D, megacore=True),
    "v5e": Chip("TPU v5 lite", 819e9, 197e12, 15.75, 1, _TOPOLOGIES_2D),
    "v5p": Chip("TPU v5", 2765e9, 459e12, 95.74, 2, _TOPOLOGIES_3D, megacore=True),
    "v6e": Chip("TPU v6 lite", 1638e9, 918e12, 31.25, 1, _TOPOLOGIES_2D),
    "tpu7x": Chip("TPU7x", 7380e9 / 2, 2307e12 / 2, 94.75, 2, _TOPOLOGIES_3D),
}


def chip_of(device_kind: str) -> Chip | None:
    """The generation that has this JAX `device_kind`, or None if it is not a TPU that we know."""
    return next((chip for chip in CHIPS.values() if chip.kind == device_kind), None)
