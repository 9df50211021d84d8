"""Starts and ends `vllm serve` on loopback, for benchmarks and tests."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx
import psutil

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def wait_for(condition: Callable[[], Any], process: subprocess.Popen) -> None:
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.2)
    raise RuntimeError("The server has ended or is stuck.")


@contextmanager
def server(
    model: Any, *flags: Any, log: IO | None = None, **environment: str
) -> Iterator[tuple[subprocess.Popen, httpx.Client]]:
    """The process, and a client for it. The model goes by the name "it"."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--served-model-name", "it", *flags]
    environment = os.environ | _QUIET | {"MODEL_IMPL_TYPE": "vllm", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | environment
    process = subprocess.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)
    try:
        # A connection is not kept, since the server may close an idle one just as it is used again.
        limits = httpx.Limits(max_keepalive_connections=0)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=200, limits=limits)
        wait_for(lambda: http.get("/health").is_success, process)
        yield process, http
    finally:
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        for each in process, *children:
            with suppress(psutil.NoSuchProcess):
                each.kill()
