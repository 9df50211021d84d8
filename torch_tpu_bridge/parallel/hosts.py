"""What the processes of a slice must do together. Each function is called by all of them, in the same order."""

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
    """Each host's `value`, which is a little JSON."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def check_versions(reports: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """`reports` are each host's `versions()`, by its name. By default they are gathered."""
    reports = reports or dict(from_each((f"{socket.gethostname()} (process {jax.process_index()})", versions())))
    (first, ours), *others = reports.items()
    for host, theirs in others:
        if differing := [
            f"{name} {theirs.get(name)}, not {ours[name]}" for name in ours if theirs.get(name) != ours[name]
        ]:
            raise InputError(f"The host {host} differs from {first}: it has {'; '.join(differing)}.")
