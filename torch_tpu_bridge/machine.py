"""The TPU of this machine: whether JAX can have it, and if not, why."""

import os
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec

import jax
import psutil
from jax._src import hardware_utils, xla_bridge  # JAX has no public way to ask these without starting

from .errors import BridgeError, extra

CHIP_FILES = re.compile(r"/dev/(accel\d+|vfio/\d+)")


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
    """What keeps JAX from a TPU that is here."""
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
    """The other processes that have a chip open, as far as this user may see. psutil lists only ordinary files."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error), os.scandir(f"/proc/{process.pid}/fd") as files:
            if process.pid != os.getpid() and any(CHIP_FILES.fullmatch(os.path.realpath(file)) for file in files):
                found.append(f"process {process.pid} ({process.name()})")
    return found


def expects_tpu() -> bool:
    """Whether JAX would start on a TPU. Starting it to see would take the chips."""
    return (jax.config.values["jax_platforms"] or "tpu").startswith("tpu") and tpu_chips() > 0


def on_a_slice() -> bool:
    return expects_tpu() and "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def tpu_chips() -> int:
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def devices_on_a_chip() -> int:
    return 2 if hardware_utils.num_available_tpu_chips_and_device_id()[1] == hardware_utils.TpuVersion.tpu7x else 1


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()
