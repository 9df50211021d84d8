"""The TPU of this machine: whether JAX can have it, and if not, why."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec

import jax
import psutil
from jax._src import hardware_utils, xla_bridge  # JAX has no public way to ask these without starting

from .errors import BridgeError, extra

CHIP_FILES = re.compile(r"/dev/(accel\d+|vfio/\d+)")
_TARGET_TPU = ContextVar[str | None]("target_tpu", default=None)


def devices() -> list[jax.Device]:
    """As `jax.devices`, but a TPU that goes unused is never passed over in silence."""
    try:
        found = jax.devices()
    except RuntimeError as error:
        advice = obstacle() or "Run torch-tpu-bridge doctor."
        raise BridgeError(f"JAX cannot start. {advice} JAX said: {error}") from error
    if found[0].platform != "tpu" and tpu_chips():
        cause = obstacle() or "JAX did not find it. Run torch-tpu-bridge doctor."
        warnings.warn(f"This machine has a TPU, but the {found[0].platform.upper()} is used. {cause}", stacklevel=4)
    return found


def obstacle() -> str | None:
    """What keeps JAX from a TPU that is here, as advice for the user. None if there is no TPU or no known cause."""
    if not tpu_chips():
        return None
    if not expects_tpu():
        return f"JAX_PLATFORMS is {jax.config.values['jax_platforms']!r}. Unset it."
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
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


def expects_tpu() -> bool:
    """Whether programs are for a TPU: one that JAX would start on, or one that `compiling_for` names.

    Starting JAX to see would take the chips.
    """
    if target_tpu():
        return True
    platforms = jax.config.values["jax_platforms"] or "tpu"
    return platforms.startswith("tpu") and tpu_chips() > 0


def on_a_slice() -> bool:
    """Whether this machine is one of several hosts of a TPU slice."""
    return expects_tpu() and "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def tpu_chips() -> int:
    """How many TPU chips this machine has."""
    count, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return count


def devices_on_a_chip() -> int:
    """How many JAX devices each of this machine's chips shows as."""
    _, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return 2 if version == hardware_utils.TpuVersion.tpu7x else 1


def jax_has_started() -> bool:
    """Whether JAX has initialized its back ends in this process."""
    return xla_bridge.backends_are_initialized()
