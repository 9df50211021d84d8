"""Multi-host initialization, which must come before JAX first looks for its devices."""

import logging
import os
import warnings

import jax

from .. import machine
from ..errors import BridgeError, InputError, cause_of

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 30

logger = logging.getLogger(__name__)


def join(address: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Start `jax.distributed` at `address` or JAX_COORDINATOR_ADDRESS, if there is one and nobody has yet."""
    if not (address or os.environ.get("JAX_COORDINATOR_ADDRESS")) or jax.distributed.is_initialized():
        return
    if not machine.jax_has_started():
        _initialize(address, count, index)
    elif address or machine.Machine.here().hosts == 1:  # a TPU's runtime joins its slice by itself
        raise InputError("JAX has started before its hosts were joined. Call jax.distributed.initialize() first.")


def join_slice(devices: int | None) -> None:
    """Join the other hosts of this TPU slice, unless this one has enough `devices`. None asks for all."""
    if devices is None and machine.has_left_slice():
        warnings.warn(
            "An earlier call kept this process to one host of its slice, so this model gets only that host's devices. "
            "To use them all, begin with jax.distributed.initialize().",
            stacklevel=1,
        )
    if machine.jax_has_started() or jax.distributed.is_initialized():
        return
    here = machine.Machine.here()
    if (devices is not None and devices <= here.tpu_devices) or here.hosts == 1:
        return
    total = here.hosts * here.tpu_devices
    if devices not in (None, total):
        raise InputError(f"A model takes up to this host's {here.tpu_devices} devices or all {total}, not {devices}.")
    logger.warning(
        "Waiting up to %d seconds for all %d hosts of this slice to run this program. JAX then ends the process. "
        "With a tensor_parallel of %d or less, this host would run alone.",
        JOIN_SECONDS,
        here.hosts,
        here.tpu_devices,
    )
    _initialize()


def _initialize(address: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Start `jax.distributed`. Without an `address`, JAX finds all three arguments for itself."""
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate" if address else None,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except RuntimeError as error:
        raise BridgeError(f"The hosts have not all joined. Each must run this program. {cause_of(error)}.") from error
