"""The profiler behind vLLM's `start_profile` and `stop_profile`, which records a JAX trace."""

from collections.abc import Callable
from typing import Any

import jax
from vllm.config import ProfilerConfig
from vllm.config.profiler import validate_profile_prefix
from vllm.profiler.wrapper import WorkerProfiler

from ..errors import InputError, UnsupportedError


class Profiler(WorkerProfiler):
    """A worker's profiler, which writes a JAX trace to `torch_profiler_dir`.

    vLLM's base class counts the steps to wait and to record. `settle` returns when the devices are idle.
    """

    def __init__(self, config: ProfilerConfig, settle: Callable[[], None]) -> None:
        super().__init__(config)
        self._config = config
        self._settle = settle
        self._prefix = ""

    def switch(
        self, on: bool, prefix: str | None, profiler_kwargs: dict[str, Any] | None = None, **counts: int | None
    ) -> None:
        """Start or stop. The trace goes in the subfolder `prefix`, and `counts` are the steps to wait and to record."""
        if not self._config.profiler:
            raise InputError("Profiling needs --profiler-config.profiler=torch and a torch_profiler_dir.")
        if profiler_kwargs:
            raise UnsupportedError("profiler_kwargs are PyTorch's, and the trace is JAX's.")
        if on:
            if not self._active:
                self._prefix = validate_profile_prefix(prefix) or ""
            self.start(**counts)
        else:
            self.stop()

    def _start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = int(self._config.torch_profiler_with_stack)
        jax.profiler.start_trace(f"{self._config.torch_profiler_dir}/{self._prefix}", profiler_options=options)

    def _stop(self) -> None:
        self._settle()
        jax.profiler.stop_trace()
