"""Joins the processes of a slice, which must come before JAX first looks for its devices."""

import os
from typing import Any

import jax

from .. import machine
from ..errors import InputError

JOIN_SECONDS, HEARTBEAT_SECONDS = 300, 30


def join(address: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Start `jax.distributed`, if the arguments or the environment tell of other hosts, and nobody has yet."""
    sliced = machine.on_a_slice()
    if not (address or sliced or os.environ.get("JAX_COORDINATOR_ADDRESS")) or jax.distributed.is_initialized():
        return
    if not machine.jax_has_started():
        limits: Any = {"initialization_timeout": JOIN_SECONDS, "heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
        jax.distributed.initialize(
            address, count, index, cluster_detection_method="deactivate" if address else None, **limits
        )
    elif address or not sliced:  # a TPU's runtime joins its slice by itself
        raise InputError("JAX has started before its hosts were joined. Call jax.distributed.initialize() first.")
