"""vLLM's class with no engine around it, so that `plan` and `check` examine what `vllm serve` would run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.logging import LoggingConfig
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
    model_parallel_is_initialized,
)
from vllm.ir import enable_torch_wrap
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_file_store_init_method

from ...blame import ModelCodeError, model_code
from ...errors import UnsupportedError
from ...runtime.factory import ModelFactory, VllmClass
from ...wrappers.base import CausalModel
from ...wrappers.options import CompileOptions
from ..platform import BridgePlatform
from ..support import cause_of_refusal
from .selection import vllm_class


@contextmanager
def vllms_class(max_model_len: int | None) -> Iterator[VllmClass]:
    """A function by which the model factory builds vLLM's class. Its models are valid until the block ends."""
    with ExitStack() as cleanup:

        def build(factory: ModelFactory, options: CompileOptions) -> CausalModel:
            config = _serving_config(factory, max_model_len)
            cleanup.enter_context(set_current_vllm_config(config))
            cleanup.enter_context(config.kernel_config.ir_op_priority.set_priority())
            cleanup.enter_context(enable_torch_wrap(bool(config.compilation_config.ir_enable_torch_wrap)))
            if not model_parallel_is_initialized():  # vLLM's layers ask for their process group, even a group of one
                init_distributed_environment(
                    world_size=1,
                    rank=0,
                    distributed_init_method=get_file_store_init_method(),
                    local_rank=0,
                    backend="gloo",
                )
                cleanup.callback(destroy_distributed_environment)
                ensure_model_parallel_initialized(1, 1)
                cleanup.callback(destroy_model_parallel)
            return vllm_class(config, factory, options)

        yield build


def _serving_config(factory: ModelFactory, max_model_len: int | None) -> VllmConfig:
    """The config that `vllm serve` would make for the factory's checkpoint."""
    if not isinstance(current_platform, BridgePlatform):
        raise UnsupportedError("vLLM has found a platform of its own here, and MODEL_IMPL_TYPE is not set")
    if not factory.config.architectures:
        raise UnsupportedError("its config names no architecture")
    arguments = EngineArgs(
        model=factory.source.name,
        revision=factory.source.revision,
        trust_remote_code=factory.source.trust_remote_code,
        dtype=cast(Any, factory.dtype),
        max_model_len=cast(int, max_model_len),
        load_format="auto" if factory.checkpoint else "dummy",
        skip_tokenizer_init=True,
        logging_config=LoggingConfig(configure_logging=False),  # that would close every log handler of the process
    )
    try:
        with model_code():
            return arguments.create_engine_config()
    except UnsupportedError as error:
        raised = error.__cause__ if isinstance(error, ModelCodeError) else None
        raise UnsupportedError(f"vLLM does not start with it. {cause_of_refusal(raised or error)}") from error
