"""Collectives between the hosts of a slice. Each function is called by all of them, in the same order."""

import json
import socket
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..compile_cache.store import versions
from ..errors import InputError

_MESSAGE_BYTES = 1024


def from_each(value: Any) -> list[Any]:
    """All-gather a small JSON `value` from each host."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def check_versions(reports: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """Raise unless all hosts have the same versions of the packages.

    `reports` are each host's `versions()`, by its name. By default they are gathered.
    """
    if not reports:
        this_host = f"{socket.gethostname()} (process {jax.process_index()})"
        reports = dict(from_each((this_host, versions())))
    (first, expected), *others = reports.items()
    for host, found in others:
        differing = [
            f"{name} {found.get(name)}, not {version}"
            for name, version in expected.items()
            if found.get(name) != version
        ]
        if differing:
            raise InputError(f"The host {host} differs from {first}: it has {'; '.join(differing)}.")
