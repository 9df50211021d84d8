"""From a name to a model on its devices."""

import os
import warnings

import torch

from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import CacheOption, DiskCache
from ..errors import CheckpointError, InputError
from ..parallel.hosts import from_each
from ..parallel.joining import join
from ..parallel.mesh import make_mesh
from ..runtime.cache import check_fit, device_memory
from ..runtime.config import EngineConfig
from ..runtime.routes import make_step
from ..runtime.vision_encoder import VisionEncoder
from ..weights.adapter import Adapter
from ..weights.checkpoint import Checkpoint
from ..weights.source import Source, context_length
from ..wrappers.base import CompileOptions
from ..wrappers.multimodal import VisionLanguageModel
from ..wrappers.paged import choose_attention
from .engine import Engine
from .model import Model
from .options import warn_of_unused


def load(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "auto",
    tensor_parallel: int | None = None,
    max_model_len: int | None = None,
    attention: str = "auto",
    impl: str | None = None,
    load_format: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    kv_cache_dtype: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    max_num_seqs: int = 64,
    max_num_batched_tokens: int | None = None,
    cache_tokens: int | None = None,
    layer_loop: bool = True,
    compile_cache: CacheOption = True,
    pipeline_parallel: int = 1,
    expert_parallel: bool = False,
) -> Model:
    """Load a causal language model from a folder or the Hugging Face hub, sharded over `tensor_parallel` devices.

    Args:
        dtype: "auto" (the checkpoint's), "bfloat16", "float32", or a torch dtype.
        tensor_parallel: How many devices to use. All, by default.
        max_model_len: The most tokens in a prompt and its continuation. The model's own limit, by default.
        attention: "pallas" (interpreted off a TPU), "xla", or "auto" for Pallas on a TPU and XLA elsewhere.
        impl: As the environment variable MODEL_IMPL_TYPE, which is its default.
        load_format: "dummy" makes random weights and reads none.
        quantization: "int8", "fp8", "int4", or "w8a8" for int8 activations too. A quantized checkpoint needs none.
        kv_cache_dtype: "fp8" or "int8" halves a bfloat16 cache.
        adapter: A PEFT LoRA folder or hub name. It is added to the weights as they load.
        max_num_seqs: The most sequences in one step.
        max_num_batched_tokens: The most tokens in one step. Longer prompts are cut into chunks.
        cache_tokens: The size of the KV cache. Prompts wait their turn for it.
        layer_loop: Compile repeated layers once, as a loop. If False, each is compiled in its place.
        compile_cache: A folder for compiled programs, True for the default one, or False. Trust it as you would code.
        pipeline_parallel: How many stages to deal the layers out to. Each has `tensor_parallel` devices.
        expert_parallel: Give each device whole experts, and not a part of every one.
    """
    source = Source.at(name, revision, trust_remote_code)
    if load_format not in ("auto", "dummy"):
        raise InputError(f"load_format is {load_format!r}, but it must be auto or dummy.")
    if adapter not in (None, "auto") and load_format == "dummy":
        raise InputError("An adapter needs the model's weights, so load_format cannot be dummy.")
    lora = None if adapter in (None, "auto") else Adapter(adapter)
    sizes = max_model_len, max_num_seqs, max_num_batched_tokens, cache_tokens
    engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype, impl)
    join()
    mesh = make_mesh(tensor_parallel, stages=pipeline_parallel)
    options = CompileOptions(
        XlaCompiler.of(mesh, DiskCache.at(compile_cache)), attention, layer_loop, expert_parallel=expert_parallel
    )
    choose_attention(attention, mesh)

    config = source.config()
    context_length(config, max_model_len)
    engine_config.asked_of(config)
    tokenizer, generation_config = source.tokenizer(config), source.generation_config(config)
    warn_of_unused(generation_config)
    checkpoint = None if load_format == "dummy" else Checkpoint(source, config)
    model, limits = engine_config.build(config, options, checkpoint, lora)
    if attention == "pallas" and model.why_not_paged:
        warnings.warn(f"The Pallas kernel is not used on the dense route. {model.why_not_paged}.", stacklevel=2)
    check_fit(model, min(from_each(device_memory(mesh).free)))
    if checkpoint and not lora:
        model.weights.check_whole(checkpoint.names(model.module), model.param_store)
    weights = checkpoint and checkpoint.stream(model.module)
    params = model.load_weights(lora.merged(weights) if lora else weights) if weights else model.random_weights()
    limits, pages = engine_config.size_cache(model, limits, min(from_each(device_memory(mesh).free)))
    pages = min(from_each(pages))
    engine, encoder = Engine(make_step(model, limits), params, pages), None
    if isinstance(model, VisionLanguageModel):
        try:
            encoder = VisionEncoder(model, source.processor(), limits)
        except CheckpointError as error:
            warnings.warn(f"This model takes only text here. {error}", stacklevel=2)
    return Model(source.name, engine, tokenizer, generation_config, adapter=lora, encoder=encoder)
