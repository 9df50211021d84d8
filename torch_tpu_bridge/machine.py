"""This machine and its TPU: what can be known before JAX starts, and which chips JAX then takes."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import jax
import psutil
from jax._src import clusters, hardware_utils, xla_bridge  # JAX has no public way to ask these without starting

from .errors import BridgeError, cause_of, extra

CHIP_FILES = re.compile(r"/dev/(accel\d+|vfio/\d+)")
_TARGET_TPU = ContextVar[str | None]("target_tpu", default=None)
_ONE_PROCESS = "1,1,1"
_HOST_BOUNDS = {4: "2,2,1", 8: "2,4,1"}  # how a whole host's chips are wired
_FIRST_PORT = 8476  # libtpu's own
_PROXY_ADVICE = "JAX_BACKEND_TARGET must be the address of a running Pathways proxy, as in grpc://HOST:29000."
_left_slice = False


@dataclass(frozen=True)
class Machine:
    """What this process can learn of its host without starting JAX, which would take the chips."""

    chips: int
    generation: str | None  # as JAX names it: v5e, v6e, tpu7x
    visible_chips: tuple[str, ...]  # those that TPU_VISIBLE_CHIPS leaves to this process
    has_libtpu: bool
    platforms: str | None  # JAX_PLATFORMS
    cpu_devices: int | None  # JAX_NUM_CPU_DEVICES
    stands_alone: bool  # whether libtpu has been told to wait for no other process

    @staticmethod
    def here() -> "Machine":
        """The record as of now. It follows the environment, so it is not kept."""
        chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
        visible = os.environ.get("TPU_VISIBLE_CHIPS")
        cpu_devices = jax.config.values["jax_num_cpu_devices"]
        process_bounds = os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS")
        return Machine(
            chips=chips,
            generation=None if version is None else version.name,
            visible_chips=tuple(visible.split(",") if visible else map(str, range(chips))),
            has_libtpu=bool(find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")),
            platforms=jax.config.values["jax_platforms"] or None,
            cpu_devices=cpu_devices if cpu_devices > 0 else None,
            stands_alone=process_bounds == _ONE_PROCESS,
        )

    @property
    def expects_tpu(self) -> bool:
        """Whether it has chips, and JAX has not been told to pass them over."""
        return self.chips > 0 and (self.platforms or "tpu").startswith("tpu")

    @property
    def is_proxied(self) -> bool:
        """Whether JAX is to reach its devices through an IFRT proxy, as on Pathways. They are taken to be a TPU's."""
        return (self.platforms or "").startswith("proxy")

    @property
    def simulates(self) -> bool:
        """Whether the user has asked for CPU devices in place of a TPU's."""
        asks_for_cpu = self.cpu_devices is not None or (self.platforms or "").startswith("cpu")
        return asks_for_cpu and not (self.expects_tpu or self.is_proxied)

    @property
    def devices_per_chip(self) -> int:
        return 2 if self.generation == "tpu7x" else 1

    @property
    def tpu_devices(self) -> int:
        """How many JAX devices the visible chips show as."""
        return len(self.visible_chips) * self.devices_per_chip

    @cached_property
    def hosts(self) -> int:
        """How many hosts libtpu would wait for, this one included.

        GKE lists them in the environment, and a TPU VM in its metadata. Only a machine with chips is asked.
        """
        if not self.expects_tpu or self.stands_alone:
            return 1
        try:
            for cluster in clusters.GkeTpuCluster, clusters.GceTpuCluster:
                if cluster.is_env_present():
                    return len(cluster._get_worker_list_in_slice())
        except (OSError, RuntimeError, ValueError) as error:
            advice = "List them in TPU_WORKER_HOSTNAMES, or set TPU_PROCESS_BOUNDS=1,1,1 if this is the only one."
            raise BridgeError(f"The hosts of this TPU cannot be found. {advice} {cause_of(error)}.") from error
        return 1

    def can_claim(self, chips: int) -> bool:
        """Whether libtpu can drive so many of the host's chips from one process."""
        return chips in (1, 2, 4, len(self.visible_chips))

    def claim(self, chips: Sequence[str]) -> None:
        """Before JAX starts, have libtpu take only these chips, and wait for no other process."""
        # libtpu takes 2,2,1 for a whole host and locks the TPU, so a part of a host is given as a line.
        line = f"1,{len(chips)},1"
        bounds = _HOST_BOUNDS.get(self.chips, line) if len(chips) == self.chips else line
        port = _FIRST_PORT + int(chips[0])
        os.environ.pop("TPU_PROCESS_ADDRESSES_PATH", None)
        os.environ.update(
            TPU_VISIBLE_CHIPS=",".join(chips),
            TPU_CHIPS_PER_PROCESS_BOUNDS=bounds,
            TPU_PROCESS_BOUNDS=_ONE_PROCESS,
            TPU_PROCESS_PORT=str(port),
            TPU_PROCESS_ADDRESSES=f"localhost:{port}",
            CLOUD_TPU_TASK_ID="0",
            # The same under the older names, in which GKE describes the whole slice.
            TPU_CHIPS_PER_HOST_BOUNDS=bounds,
            TPU_HOST_BOUNDS=_ONE_PROCESS,
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
        )


def keep_to_host() -> None:
    """Give a host that has not joined its slice its own chips alone. libtpu would wait for the others for ever."""
    global _left_slice
    if jax_has_started() or jax.distributed.is_initialized():
        return
    here = Machine.here()
    has_bounds = os.environ.keys() & {"TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"}
    _left_slice |= here.hosts > 1
    if here.hosts > 1 or (here.expects_tpu and here.stands_alone and not has_bounds):
        here.claim(here.visible_chips)


def has_left_slice() -> bool:
    """Whether `keep_to_host` has parted this process from other hosts."""
    return _left_slice


def devices() -> list[jax.Device]:
    """As `jax.devices`, but a TPU that goes unused is never passed over in silence."""
    keep_to_host()
    here = Machine.here()
    try:
        found = jax.devices()
    except RuntimeError as error:
        advice = _PROXY_ADVICE if here.is_proxied else obstacle() or "Run torch-tpu-bridge doctor."
        raise BridgeError(f"JAX cannot start. {advice} JAX said: {error}") from error
    if found[0].platform != "tpu" and here.chips:
        cause = obstacle() or "JAX did not find it. Run torch-tpu-bridge doctor."
        warnings.warn(f"This machine has a TPU, but the {found[0].platform.upper()} is used. {cause}", stacklevel=4)
    return found


def obstacle() -> str | None:
    """What keeps JAX from a TPU that is here, as advice for the user. None if there is no TPU or no known cause."""
    here = Machine.here()
    if not here.chips or here.is_proxied:
        return None
    if not here.expects_tpu:
        return f"JAX_PLATFORMS is {here.platforms!r}. Unset it."
    if not here.has_libtpu:
        return f"The TPU's runtime is missing. {extra('tpu')}."
    if held := holders():
        return f"The TPU is held by {' and '.join(held)}. It serves one process at a time, so end the other first."
    return None


def holders() -> list[str]:
    """The other processes that have a chip open, as far as this user may see."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and _has_a_chip_open(process.pid):
                found.append(f"process {process.pid} ({process.name()})")
    return found


def _has_a_chip_open(pid: int) -> bool:
    with os.scandir(f"/proc/{pid}/fd") as files:  # psutil lists only ordinary files
        return any(CHIP_FILES.fullmatch(os.path.realpath(file)) for file in files)


@contextmanager
def compiling_for(tpu: str | None) -> Iterator[None]:
    """Within this, programs are for the slice named `tpu` and not for this machine, so a TPU's defaults apply.

    It carries the name through code that has no argument for it, such as vLLM's start-up. None means this machine.
    """
    token = _TARGET_TPU.set(tpu)
    try:
        yield
    finally:
        _TARGET_TPU.reset(token)


def target_tpu() -> str | None:
    """The name that `compiling_for` was given, if any."""
    return _TARGET_TPU.get()


def expects_tpu(on_ray: bool = False) -> bool:
    """Whether programs are for a TPU: one that JAX would start on, or one that `compiling_for` names.

    `on_ray` says that Ray's workers run them. The head may have no chips, so those are TPU hosts unless simulated.
    """
    if target_tpu():
        return True
    here = Machine.here()
    return not here.simulates if on_ray else here.expects_tpu or here.is_proxied


def jax_has_started() -> bool:
    """Whether JAX has initialized its back ends in this process."""
    return xla_bridge.backends_are_initialized()
