"""vLLM's start and stop profile calls, as a JAX trace."""

from collections.abc import Callable
from typing import Any

import jax
from vllm.config import ProfilerConfig
from vllm.config.profiler import validate_profile_prefix
from vllm.profiler.wrapper import WorkerProfiler

from ..errors import InputError, UnsupportedError


class Profiler(WorkerProfiler):
    """vLLM's base class counts the steps to wait and to record. `settle` returns when the devices are idle."""

    def __init__(self, config: ProfilerConfig, settle: Callable[[], None]) -> None:
        super().__init__(config)
        self._config, self._settle, self._prefix = config, settle, ""

    def switch(self, on: bool, prefix: str | None, profiler_kwargs: Any = None, **counts: int | None) -> None:
        if not self._config.profiler:
            raise InputError("Profiling needs --profiler-config.profiler=torch and a torch_profiler_dir.")
        if profiler_kwargs:
            raise UnsupportedError("profiler_kwargs are PyTorch's, and the trace is JAX's.")
        if on:
            self._prefix = self._prefix if self._active else validate_profile_prefix(prefix) or ""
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
