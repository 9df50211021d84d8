"""From a name to a model on its devices."""

import os
import warnings

import torch
from jax.sharding import Mesh

from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import CacheOption, DiskCache
from ..errors import CheckpointError, InputError
from ..parallel.hosts import from_each
from ..parallel.joining import join
from ..parallel.mesh import make_mesh
from ..runtime.cache import check_fit, device_memory
from ..runtime.config import EngineConfig
from ..runtime.images import ImageInputs
from ..runtime.routes import make_step
from ..runtime.vision_encoder import VisionEncoder
from ..weights.adapter import Adapter
from ..weights.checkpoint import Checkpoint
from ..weights.source import Source, context_length
from ..weights.store import Params
from ..wrappers.base import CausalModel
from ..wrappers.multimodal import VisionLanguageModel
from ..wrappers.options import CompileOptions, choose_attention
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
    enable_prefix_caching: bool = True,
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
        pipeline_parallel: How many stages to partition the layers into. Each has `tensor_parallel` devices.
        expert_parallel: Give each device whole experts, and not a part of every one.
        enable_prefix_caching: Compute once what prompts begin with alike, within a call and between calls.
    """
    source = Source.at(name, revision, trust_remote_code)
    if load_format not in ("auto", "dummy"):
        raise InputError(f"load_format is {load_format!r}, but it must be auto or dummy.")
    if not isinstance(enable_prefix_caching, bool):
        raise InputError(f"enable_prefix_caching is {enable_prefix_caching!r}, but it must be True or False.")
    if adapter not in (None, "auto") and load_format == "dummy":
        raise InputError("An adapter needs the model's weights, so load_format cannot be dummy.")
    lora = None if adapter in (None, "auto") else Adapter(adapter)
    sizes = max_model_len, max_num_seqs, max_num_batched_tokens, cache_tokens
    engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype, impl)
    join()
    mesh = make_mesh(tensor_parallel, stages=pipeline_parallel)
    compiler = XlaCompiler.of(mesh, DiskCache.at(compile_cache))
    options = CompileOptions(compiler, attention, layer_loop, expert_parallel=expert_parallel)
    choose_attention(attention, mesh)

    # Read the small files, and refuse bad arguments before any weight is fetched.
    config = source.config()
    context_length(config, max_model_len)
    engine_config.asked_of(config)
    tokenizer = source.tokenizer(config)
    generation_config = source.generation_config(config)
    warn_of_unused(generation_config)
    checkpoint = None if load_format == "dummy" else Checkpoint(source, config)

    # Trace, compile and place.
    model, limits = engine_config.build(config, options, checkpoint, lora)
    if attention == "pallas" and model.why_not_paged:
        warnings.warn(f"The Pallas kernel is not used on the dense route. {model.why_not_paged}.", stacklevel=2)
    check_fit(model, _free_bytes(mesh))

    # Load the weights, and give the KV cache its share of what is left.
    params = _load_weights(model, checkpoint, lora)
    limits, pages = engine_config.size_cache(model, limits, _free_bytes(mesh))
    pages = min(from_each(pages))

    features = []
    encoder = None
    if isinstance(model, VisionLanguageModel):
        features.append(ImageInputs(model))
        try:
            encoder = VisionEncoder(model, source.processor(), limits)
        except CheckpointError as error:
            warnings.warn(f"This model takes only text here. {error}", stacklevel=2)
    engine = Engine(make_step(model, limits), params, pages, features, enable_prefix_caching)
    return Model(source.name, engine, tokenizer, generation_config, adapter=lora, encoder=encoder)


def _load_weights(model: CausalModel, checkpoint: Checkpoint | None, lora: Adapter | None) -> Params:
    if not checkpoint:
        return model.random_weights()
    if lora:
        return model.load_weights(lora.merged(checkpoint.stream(model.module)))
    model.loader.check_complete(checkpoint.names(model.module))
    return model.load_weights(checkpoint.stream(model.module))


def _free_bytes(mesh: Mesh) -> int:
    """On the fullest device of any host."""
    return min(from_each(device_memory(mesh).free))
