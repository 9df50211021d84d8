"""Multi-host initialization, which must come before JAX first looks for its devices."""

import os

import jax

from .. import machine
from ..errors import InputError

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 30


def join(address: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Start `jax.distributed`, if the arguments or the environment tell of other hosts, and nobody has yet."""
    on_a_slice = machine.on_a_slice()
    has_other_hosts = address or on_a_slice or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if not has_other_hosts or jax.distributed.is_initialized():
        return
    if not machine.jax_has_started():
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate" if address else None,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    elif address or not on_a_slice:  # a TPU's runtime joins its slice by itself
        raise InputError("JAX has started before its hosts were joined. Call jax.distributed.initialize() first.")
