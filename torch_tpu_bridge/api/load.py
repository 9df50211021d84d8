"""From a name, or a model in memory, to a model on its devices."""

import os
import warnings
from typing import Any

import torch
from jax.sharding import Mesh
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import CacheOption, DiskCache
from ..errors import CheckpointError, InputError, UnsupportedError
from ..parallel.hosts import from_each
from ..parallel.joining import join
from ..parallel.mesh import make_mesh, replica_meshes
from ..runtime.cache import check_fit
from ..runtime.config import EngineConfig
from ..runtime.images import ImageInputs
from ..runtime.memory import device_memory
from ..runtime.routes import make_step
from ..runtime.vision.encoder import VisionEncoder
from ..tracing.hooks import has_user_hooks
from ..tracing.user_code import user_method
from ..weights.adapter import Adapter
from ..weights.checkpoint import Checkpoint
from ..weights.in_memory import InMemoryModel
from ..weights.source import Source, context_length
from ..weights.store import Params
from ..wrappers.base import CausalModel
from ..wrappers.multimodal import VisionLanguageModel
from ..wrappers.options import CompileOptions, choose_attention
from .engine import Engine
from .model import Model
from .options import warn_of_unused


def load(
    name: str | os.PathLike[str] | torch.nn.Module,
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | str | os.PathLike[str] | None = None,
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
    data_parallel: int = 1,
) -> Model:
    """Load a causal language model, sharded over `tensor_parallel` devices.

    Args:
        name: A folder, a name on the Hugging Face hub, or a Transformers model in memory. That is copied as it is now,
            with any PEFT adapters merged.
        tokenizer: A tokenizer, a processor, or where a tokenizer is saved. The checkpoint's, by default.
        dtype: "auto" (the checkpoint's), "bfloat16", "float32", or a torch dtype.
        tensor_parallel: How many devices each replica has. All are used, by default.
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
        data_parallel: How many replicas of the model share out the prompts.
    """
    in_memory = None
    if isinstance(name, torch.nn.Module):
        in_memory = _in_memory(name, revision, adapter, load_format)
    source = Source("") if in_memory else Source.at(name, revision, trust_remote_code)
    processor = tokenizer if isinstance(tokenizer, ProcessorMixin) and hasattr(tokenizer, "image_processor") else None
    if load_format not in ("auto", "dummy"):
        raise InputError(f"load_format is {load_format!r}, but it must be auto or dummy.")
    if not isinstance(enable_prefix_caching, bool):
        raise InputError(f"enable_prefix_caching is {enable_prefix_caching!r}, but it must be True or False.")
    if adapter not in (None, "auto") and load_format == "dummy":
        raise InputError("An adapter needs the model's weights, so load_format cannot be dummy.")
    lora = None if adapter in (None, "auto") else Adapter(adapter)
    sizes = max_model_len, max_num_seqs, max_num_batched_tokens, cache_tokens
    given: dict[str, Any] = {"in_memory": in_memory, "has_processor": processor is not None}
    engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype, impl, **given)
    join()
    mesh = make_mesh(tensor_parallel, stages=pipeline_parallel, replicas=data_parallel)
    if data_parallel > 1 and mesh.is_multi_process:
        raise UnsupportedError("The replicas of load must be on one host. Use vllm serve for data parallelism on more.")
    choose_attention(attention, mesh)
    store = DiskCache.at(compile_cache)

    # Read the small files, and refuse bad arguments before any weight is fetched.
    config = in_memory.config if in_memory else source.config()
    context_length(config, max_model_len)
    engine_config.asked_of(config)
    chosen_tokenizer = _tokenizer(tokenizer, source, config, trust_remote_code)
    generation_config = in_memory.generation_config if in_memory else source.generation_config(config)
    warn_of_unused(generation_config)
    checkpoint = None if in_memory or load_format == "dummy" else Checkpoint(source, config)

    engines = []
    for own_mesh in replica_meshes(mesh):
        # Trace, compile and place.
        compiler = XlaCompiler.of(own_mesh, store)
        options = CompileOptions(compiler, attention, layer_loop, expert_parallel=expert_parallel)
        model, limits = engine_config.build(config, options, checkpoint, lora)
        check_fit(model, _free_bytes(own_mesh))

        # Load the weights, and give the KV cache its share of what is left.
        params = model.load_weights(in_memory.stream()) if in_memory else _load_weights(model, checkpoint, lora)
        limits, pages = engine_config.size_cache(model, limits, _free_bytes(own_mesh))
        features = [ImageInputs(model)] if isinstance(model, VisionLanguageModel) else []
        engines.append(Engine(make_step(model, limits), params, min(from_each(pages)), features, enable_prefix_caching))

    engine, *replicas = sorted(engines, key=lambda each: each.step.limits.max_model_len)
    model = engine.step.model
    if attention == "pallas" and model.why_not_paged:
        warnings.warn(f"The Pallas kernel is not used on the dense route. {model.why_not_paged}.", stacklevel=2)
    encoder = None
    if isinstance(model, VisionLanguageModel):
        try:
            encoder = VisionEncoder(model, processor or source.processor(), engine.step.limits)
        except CheckpointError as error:
            warnings.warn(f"This model takes only text here. {error}", stacklevel=2)
    title = in_memory.name if in_memory else source.name
    return Model(title, engine, chosen_tokenizer, generation_config, adapter=lora, encoder=encoder, replicas=replicas)


def _in_memory(module: torch.nn.Module, revision: object, adapter: object, load_format: str) -> InMemoryModel:
    for name, value in {"revision": revision, "adapter": adapter, "load_format": load_format}.items():
        if value not in (None, "auto"):
            raise InputError(f"{name} is for a checkpoint, and cannot be given with a model in memory.")
    in_memory = InMemoryModel(module)
    if method := user_method(in_memory.module):
        warnings.warn(
            f"{method} is traced once, on many tokens and with no cache. Code that tells decoding from prefill by "
            "either would always see a prefill. ttb.compile traces each call as it is.",
            stacklevel=3,
        )
    if has_user_hooks(module):
        warnings.warn(
            f"The forward hooks of {type(module).__name__} run only while it is traced, and what they compute then "
            "becomes part of the model. ttb.compile runs them at every call.",
            stacklevel=3,
        )
    return in_memory


def _tokenizer(given: Any, source: Source, config: PreTrainedConfig, trust: bool) -> PreTrainedTokenizerBase | None:
    if given is None:
        return source.tokenizer(config) if source.name else None
    if isinstance(given, str | os.PathLike):
        other = Source.at(given, None, trust)
        found = other.tokenizer()
        if found is None:
            raise CheckpointError(other.hub_status.fault or f"{other.name} has no tokenizer.")
        return found
    found = given.tokenizer if isinstance(given, ProcessorMixin) else given
    if not isinstance(found, PreTrainedTokenizerBase):
        raise InputError(f"tokenizer must be one of Transformers', or where one is saved, not {type(given).__name__}.")
    return found


def _load_weights(model: CausalModel, checkpoint: Checkpoint | None, lora: Adapter | None) -> Params:
    if not checkpoint:
        return model.random_weights()
    if lora:
        return model.load_weights(lora.merged(checkpoint.stream(model.module)))
    model.loader.check_complete(checkpoint.names(model.module))
    return model.load_weights(checkpoint.stream(model.module))


def _free_bytes(mesh: Mesh) -> int:
    """The free memory of the fullest device of any host."""
    return min(from_each(device_memory(mesh).free))
