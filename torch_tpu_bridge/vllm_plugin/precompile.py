"""Fills the compile cache for `vllm serve`, by starting vLLM's own engine on a worker that has no weights."""

import os
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, ClassVar
from unittest import mock

from vllm import AsyncEngineArgs, LLMEngine
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from .. import machine
from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import DiskCache
from ..errors import InputError, cause_of
from ..runtime.cache import DeviceMemory, weight_bytes
from ..tools.precompile import target_devices
from ..tools.slices import Slice
from .parallel_config import ParallelConfig
from .worker import BridgeWorker


class CompilingWorker(BridgeWorker):
    tpu: ClassVar[str | None] = None
    _loads = False

    def _compiler(self, parallel: ParallelConfig, store: DiskCache) -> XlaCompiler:
        compiler, self._empty = target_devices(self.tpu, parallel.tensor_parallel, store, parallel.stages)
        return compiler

    def _memory(self) -> DeviceMemory:
        models = filter(None, (getattr(self, "_model", None), self._features.draft))
        return self._empty._replace(free=self._empty.free - sum(map(weight_bytes, models)))


def precompile(model: str, tpu: str | None, flags: Sequence[str], own: dict[str, Any]) -> int:
    """`flags` are the engine's, and `own` goes into its additional config. Return how many programs were new."""
    if tpu:
        Slice.named(tpu).devices  # noqa: B018  (this sets libtpu's variables, which it would not on a TPU)
    with (
        mock.patch.object(machine, "expects_tpu", (lambda: True) if tpu else machine.expects_tpu),
        mock.patch.object(CompilingWorker, "tpu", tpu),
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1"),
    ):
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="torch-tpu-bridge precompile --vllm"))
        args = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model, *flags]))
        args.worker_cls, args.enforce_eager = f"{__name__}.{CompilingWorker.__name__}", False
        args.skip_tokenizer_init, args.additional_config = True, own | args.additional_config
        # Every host and replica has these programs.
        args.distributed_executor_backend, args.data_parallel_size = None, 1
        try:
            engine = LLMEngine.from_engine_args(args, UsageContext.OPENAI_API_SERVER)
        except (OSError, ValueError) as error:
            raise InputError(f"vLLM does not start. {cause_of(error).partition(' [type=')[0]}") from error
        (compiled,) = engine.collective_rpc(attrgetter("compiled"))
        engine.engine_core.shutdown()
    return compiled
