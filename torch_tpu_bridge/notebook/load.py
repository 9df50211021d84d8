"""From a name to a model on its devices."""

import os
import warnings
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import InputError, UnsupportedError
from ..impl import chosen_impl
from ..loading.checkpoint import Checkpoint
from ..loading.source import Source, context_length
from ..runtime.batch import Limits
from ..runtime.cache import check_cache_fit, check_fit, device_memory, pages_within
from ..runtime.routes import make_step, wrap
from ..sharding.mesh import make_mesh
from ..wrappers.paged import choose_attention
from ..wrappers.transformers import build_module
from .engine import Engine
from .model import Model
from .options import warn_of_unused, whole_number

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "float16": torch.float16}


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
    adapter: str | None = None,
    max_num_seqs: int = 64,
    max_num_batched_tokens: int | None = None,
    cache_tokens: int | None = None,
) -> Model:
    """Load a causal language model from a folder or the Hugging Face hub, sharded over `tensor_parallel` devices.

    Args:
        dtype: "auto" (the checkpoint's), "bfloat16", "float32", or a torch dtype.
        tensor_parallel: How many devices to use. All, by default.
        max_model_len: The most tokens in a prompt and its continuation. The model's own limit, by default.
        attention: "pallas" (interpreted off a TPU), "xla", or "auto" for Pallas on a TPU and XLA elsewhere.
        impl: As the environment variable MODEL_IMPL_TYPE, which is its default.
        load_format: "dummy" makes random weights and reads none.
        max_num_seqs: The most sequences in one step.
        max_num_batched_tokens: The most tokens in one step. Longer prompts are cut into chunks.
        cache_tokens: The size of the KV cache. Prompts wait their turn for it.
    """
    source = Source.at(name, revision, trust_remote_code)
    _check_choices(dtype, chosen_impl(impl), load_format)
    _check_sizes(
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        cache_tokens=cache_tokens,
    )
    for option, value in {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype, "adapter": adapter}.items():
        if value not in (None, "auto"):
            raise UnsupportedError(f"{option}={value!r} is not supported.")
    mesh = make_mesh(tensor_parallel)
    choose_attention(attention, mesh)

    config = source.config()
    on_tpu = mesh.devices.flat[0].platform == "tpu"
    step_tokens = max_num_batched_tokens or (2048 if on_tpu else 512)
    limits = Limits(context_length(config, max_model_len), int(max_num_seqs), int(step_tokens), 128 if on_tpu else 32)
    tokenizer, generation_config = source.tokenizer(), source.generation_config(config)
    warn_of_unused(generation_config)

    checkpoint = None if load_format == "dummy" else Checkpoint(source, getattr(config, "transformers_weights", None))
    chosen_dtype = _choose_dtype(dtype, config, checkpoint)

    def build(paged: bool) -> PreTrainedModel:
        module = build_module(config, chosen_dtype, source.trust_remote_code, paged, revision)
        return checkpoint.untie(module) if checkpoint else module

    model = wrap(build, mesh, limits, attention)
    if attention == "pallas" and model.why_not_paged:
        warnings.warn(f"The Pallas kernel is not used on the dense route. {model.why_not_paged}.", stacklevel=2)
    check_fit(model, device_memory(mesh).free)
    params = model.load_weights(checkpoint.stream(model.module)) if checkpoint else model.random_weights()

    useful = limits.pages_for(limits.max_model_len) * max_num_seqs
    affordable = pages_within(device_memory(mesh).free // 2, model, limits)
    pages = limits.pages_for(int(cache_tokens)) if cache_tokens else min(useful, affordable)
    check_cache_fit(model, pages, limits.page_size)
    if (room := pages * limits.page_size) < limits.max_model_len:
        if max_model_len or not room:
            raise InputError(f"The cache holds {room} tokens, fewer than max_model_len ({limits.max_model_len}).")
        warnings.warn(
            f"The cache holds {room} tokens, so max_model_len is {room} and not {limits.max_model_len}.", stacklevel=2
        )
        limits = replace(limits, max_model_len=room)
    return Model(source.name, Engine(make_step(model, limits), params, pages), tokenizer, generation_config)


def _check_choices(dtype: str | torch.dtype, impl: str, load_format: str) -> None:
    if dtype not in ("auto", *_DTYPES, *_DTYPES.values()):
        raise InputError(f"dtype is {dtype!r}, but it must be auto, bfloat16 or float32.")
    if load_format not in ("auto", "dummy"):
        raise InputError(f"load_format is {load_format!r}, but it must be auto or dummy.")
    if impl == "flax_nnx":
        warnings.warn("No Flax override is registered for this model, so it runs through PyTorch.", stacklevel=3)


def _check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if not (whole_number(size) and size > 0) if size is not None else name == "max_num_seqs":
            raise InputError(f"{name} is {size!r}, but it must be a whole number of at least 1.")


def _choose_dtype(wanted: str | torch.dtype, config: PreTrainedConfig, checkpoint: Checkpoint | None) -> torch.dtype:
    chosen = wanted if wanted != "auto" else config.dtype or (checkpoint.dtype() if checkpoint else torch.float32)
    chosen = _DTYPES.get(chosen, chosen) if isinstance(chosen, str) else chosen
    if chosen == torch.float16:
        warnings.warn("TPUs do not compute in float16, so the model runs in bfloat16.", stacklevel=3)
    return torch.bfloat16 if chosen in (torch.float16, torch.bfloat16) else torch.float32
