"""The records that pass between `bench` and its child process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class Status(StrEnum):
    """How a check ended, as the report words it."""

    PASSED = "passed"
    SIMULATED = "agrees off a TPU"
    MEASURED = "measured"
    SKIPPED = "skipped"
    NOT_RUN = "not run"
    FAILED = "FAILED"
    CRASHED = "CRASHED"
    TIMED_OUT = "TIMED OUT"

    @property
    def is_failure(self) -> bool:
        return self in (Status.FAILED, Status.CRASHED, Status.TIMED_OUT)


class Outcome(NamedTuple):
    """The result of one check. `log` is the traceback or the child's output, if it crashed or hung."""

    status: Status
    detail: str
    log: str = ""

    @staticmethod
    def of_difference(difference: float, tolerance: float, remark: str = "") -> "Outcome":
        """The outcome of comparing a difference with its tolerance. NaN fails."""
        status = Status.PASSED if difference <= tolerance else Status.FAILED
        return Outcome(status, f"differs by {difference:.2g} (limit {tolerance:g}){remark}")


class Hardware(NamedTuple):
    """The devices that JAX found. `memory` is the bytes of one, if known. `warnings` are those of its start."""

    platform: str
    kind: str
    devices: int
    hosts: int
    memory: int | None
    warnings: tuple[str, ...] = ()

    @property
    def is_tpu(self) -> bool:
        return self.platform == "tpu"


@dataclass(frozen=True)
class BenchSettings:
    """The command's flags, a temporary folder, and the environment as it was before importing JAX changed it."""

    scratch: Path
    environment: Mapping[str, str] = field(repr=False)
    model: str | None = None
    sequences: int | None = None
    context: int | None = None
    prompt_tokens: int = 32
    new_tokens: int = 64
    tensor_parallel: int | None = None
    load_format: str = "auto"
    trust_remote_code: bool = False

    def sequences_on(self, hardware: Hardware) -> int:
        return self.sequences or (64 if hardware.is_tpu else 2)

    def context_on(self, hardware: Hardware) -> int:
        return self.context or (4096 if hardware.is_tpu else 64)

    def devices_on(self, hardware: Hardware) -> int:
        return self.tensor_parallel or hardware.devices
