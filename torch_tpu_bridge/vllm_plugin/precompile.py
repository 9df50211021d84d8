"""Ahead-of-time compilation for `vllm serve`: vLLM's own engine is started on a worker that loads no weights."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from vllm import AsyncEngineArgs, LLMEngine
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from .. import machine
from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import DiskCache
from ..errors import InputError
from ..runtime.cache import weight_bytes
from ..runtime.memory import DeviceMemory
from ..tools.precompile import target_devices
from ..tools.slices import Slice, require_libtpu
from .parallel_config import ParallelConfig
from .support import cause_of_refusal
from .worker import BridgeWorker

# The engine must run in this process, where `machine.compiling_for` holds.
_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}


class CompilingWorker(BridgeWorker):
    """A worker that compiles its programs and loads no weights.

    It compiles for the slice that `machine.compiling_for` names, or else for the devices here.
    """

    _loads = False

    def _compiler(self, parallel: ParallelConfig, store: DiskCache) -> XlaCompiler:
        compiler, memory = target_devices(machine.target_tpu(), parallel.tensor_parallel, store, parallel.stages)
        self._memory_before_loading = memory
        return compiler

    def _memory(self) -> DeviceMemory:
        """The devices' memory, as it would be with the weights of the models that have been built so far."""
        models = getattr(self, "_model", None), self._features.draft
        taken = sum(weight_bytes(model) for model in models if model)
        before = self._memory_before_loading
        return before._replace(free=before.free - taken)


def precompile(model: str, tpu: str | None, flags: Sequence[str], own: dict[str, Any]) -> int:
    """Fill the compile cache, and return how many programs were new.

    `flags` are the engine's, and `own` goes into its additional config.
    """
    if tpu:
        Slice.named(tpu)  # this configures libtpu, which it would not do within `compiling_for`
        require_libtpu()
    with machine.compiling_for(tpu), _environment(_ENVIRONMENT):
        arguments = _engine_arguments(model, flags, own)
        try:
            engine = LLMEngine.from_engine_args(_one_replica(arguments), UsageContext.OPENAI_API_SERVER)
        except (OSError, ValueError) as error:
            raise InputError(f"vLLM does not start. {cause_of_refusal(error)}.") from error
        (compiled,) = engine.collective_rpc(attrgetter("compiled"))
        engine.engine_core.shutdown()
    return compiled


def _engine_arguments(model: str, flags: Sequence[str], own: dict[str, Any]) -> AsyncEngineArgs:
    """What `vllm serve` would make of `flags`, changed to run one `CompilingWorker`."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="torch-tpu-bridge precompile --vllm"))
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model, *flags]))
    arguments.worker_cls = f"{__name__}.{CompilingWorker.__name__}"
    arguments.enforce_eager = False
    arguments.skip_tokenizer_init = True
    arguments.additional_config = own | arguments.additional_config
    # Every host has the same programs.
    arguments.distributed_executor_backend = None
    return arguments


def _one_replica(arguments: AsyncEngineArgs) -> AsyncEngineArgs:
    """The arguments for one of their replicas. Attention groups are one engine, and stay."""
    if arguments.data_parallel_size > 1:
        config = copy.deepcopy(arguments).create_engine_config()
        arguments.data_parallel_size = ParallelConfig.of(config).attention_groups
    return arguments


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables` until the block ends, and then also undo whatever vLLM has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
