"""Says what a model needs of a TPU, from its config alone."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import torch
from jax.sharding import Mesh
from transformers import PreTrainedConfig

from ..compile_cache.jit import XlaCompiler
from ..errors import InputError
from ..kernels.arrays import ceil_div
from ..parallel.mesh import AXIS, make_mesh
from ..runtime.cache import sequence_pages, token_capacity, weight_bytes
from ..runtime.config import EngineConfig, check_size
from ..runtime.factory import one_host_only
from ..weights.quantization.formats import format_of
from ..weights.source import Source
from ..wrappers.base import CausalModel
from ..wrappers.options import CompileOptions
from .costs import Roofline
from .deployment import Deployment, RefusedStepError
from .plan_report import Plan, PlannedStep
from .serving import vllm_class_if_installed
from .slices import Slice, has_libtpu

# Builds the model for a slice, a number of its devices, and any changes to the `EngineConfig`.
type Deploy = Callable[..., Deployment]


def plan(
    name: str | os.PathLike[str],
    *,
    tpu: str,
    tokens: int | Iterable[int] | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    dtype: str | torch.dtype = "auto",
    tensor_parallel: int | None = None,
    attention: str = "auto",
    layer_loop: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    kv_cache_dtype: str | None = None,
    impl: str | None = None,
    pipeline_parallel: int = 1,
    expert_parallel: bool = False,
    data_parallel: int = 1,
) -> Plan:
    """Say whether a model fits a TPU that need not be here, with the class and sizes that `vllm serve` would give it.

    With libtpu its steps are compiled. Without it they are only lowered, and their temporaries are an estimate.

    Args:
        tpu: A Cloud TPU name, such as "v6e-8".
        tokens: The sizes of the steps to report. 64 and 2,048 by default.
        max_num_seqs: The most sequences in one step. 256 by default.
        data_parallel: How many attention groups of `tensor_parallel` devices share the experts. As in `vllm serve`,
            it needs `expert_parallel`.

    The rest are as for `load`.
    """
    source = Source.at(name, revision, trust_remote_code)
    chosen = Slice.named(tpu)
    counts = [64, 2048] if tokens is None else list(tokens) if isinstance(tokens, Iterable) else [tokens]
    for count in counts:
        check_size("tokens", count)
    if not counts:
        raise InputError("tokens is empty, but it must have the size of at least one step.")
    check_size("data_parallel", data_parallel)
    if data_parallel > 1 and not expert_parallel:
        raise InputError("data_parallel needs expert_parallel here. Without it, plan one replica: they share nothing.")
    sizes = max_model_len, 256 if max_num_seqs is None else max_num_seqs, max(2048, *counts), None
    engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype, impl, steps_in_flight=2)
    config = source.config()
    engine_config.asked_of(config)

    with vllm_class_if_installed(max_model_len) as vllm_class:

        def deploy(where: Slice, devices: int | None = None, **changes: Any) -> Deployment:
            compiler = XlaCompiler(_mesh(where, devices, pipeline_parallel, data_parallel))
            options = CompileOptions(
                compiler, attention, layer_loop, expert_parallel=expert_parallel, attention_groups=int(data_parallel)
            )
            spans_hosts = compiler.mesh.size * where.hosts > where.device_count
            serving = one_host_only if vllm_class and spans_hosts else vllm_class
            return Deployment(where, *replace(engine_config, **changes).choose(config, options, vllm_class=serving))

        return _plan(source.name, config, chosen, tensor_parallel, counts, deploy)


def _mesh(where: Slice, tensor_parallel: int | None, stages: int, groups: int) -> Mesh:
    """The mesh in which each stage has `groups` attention groups of `tensor_parallel` devices."""
    mesh = make_mesh(tensor_parallel, where.lowering_devices, stages)
    if groups == 1:
        return mesh
    each = tensor_parallel or max(mesh.shape[AXIS] // groups, 1)
    needed = groups * each * stages
    if needed > where.device_count:
        asked = f"{groups} attention groups of {each} device(s)" + f" in each of {stages} stages" * (stages > 1)
        raise InputError(f"{asked} need {needed} devices, and {where.name} has {where.device_count}.")
    return make_mesh(groups * each, where.lowering_devices, stages)


def _plan(
    name: str, config: PreTrainedConfig, chosen: Slice, tensor_parallel: int | None, counts: list[int], deploy: Deploy
) -> Plan:
    asked = deploy(chosen, tensor_parallel)
    model = asked.model
    limits = asked.limits
    steps, problem = _steps(asked, counts, getattr(config.get_text_config(), "num_hidden_layers", 1))

    smallest = _smallest_slice(asked, deploy) if problem else None
    advice = [problem, *_ways_out(asked, smallest, config, partial(deploy, chosen, tensor_parallel))] if problem else []
    suggested = smallest or chosen
    if suggested.hosts > 1:
        advice.append(f"{suggested.name} has {suggested.hosts} hosts. See docs/scaling.md.")

    groups = model.options.attention_groups
    speed = partial(_speed, Roofline.of(model), chosen, groups)
    most = limits.max_num_batched_tokens
    sequences, context = _full_batch(asked)
    return Plan(
        model=name,
        tpu=chosen.name,
        devices=model.mesh.size,
        route=model.route,
        fits=not problem,
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=most,
        memory_bytes=chosen.memory,
        weight_bytes=weight_bytes(model),
        cache_bytes=asked.cache_bytes,
        temporary_bytes=asked.temporaries_and_logits(steps),
        cache_tokens=groups * token_capacity(model, limits, max(asked.pages - 1, 0)),
        decode_bound=speed(1, 1, limits.max_model_len),
        batch_decode_bound=speed(sequences, sequences, context),
        prefill_bound=speed(most, 1, min(most, limits.max_model_len)),
        steps=tuple(steps),
        smallest_slice=smallest.name if smallest else None,
        advice=tuple(advice),
        runs_as=str(asked.choice),
        evidence="compiler" if has_libtpu() else "estimate",
        batch_sequences=sequences,
        batch_context=context,
        attention_groups=groups,
    )


def _speed(roofline: Roofline, where: Slice, groups: int, tokens: int, sequences: int, context: int) -> float:
    """A bound in tokens a second. A device reads the KV cache of only its own attention group's sequences."""
    share = ceil_div(sequences, groups) / sequences
    cache = {window: ceil(size * share) for window, size in roofline.cache.items()}
    return roofline._replace(cache=cache).tokens_per_second(where.chip, tokens, sequences, context)


def _steps(asked: Deployment, counts: list[int], layers: int) -> tuple[list[PlannedStep], str | None]:
    """The steps of these sizes, and why the model does not fit, if it does not."""
    steps = asked.lower(counts)
    if asked.problem:
        return steps, asked.problem
    try:
        steps = asked.examine(steps, layers)
    except RefusedStepError as error:
        return steps, str(error)
    return steps, asked.overflow(steps)


def _full_batch(asked: Deployment) -> tuple[int, int]:
    """The most sequences that can decode together, and the longest context that the cache then holds for each."""
    model = asked.model
    limits = asked.limits
    pages = max(asked.pages - 1, 0)
    with_state = (model.slots - 1) // 2 if model.has_state_table else limits.max_num_seqs  # each also has a checkpoint
    groups = model.options.attention_groups
    sequences = max(min(limits.max_num_seqs, with_state, groups * (pages // sequence_pages(model, limits, 1))), 1)
    return sequences, min(token_capacity(model, limits, pages // ceil_div(sequences, groups)), limits.max_model_len)


def _smallest_slice(asked: Deployment, deploy: Deploy) -> Slice | None:
    devices = asked.model.mesh.size
    needed = weight_bytes(asked.model) * devices / 2  # some of it may be copies
    larger = (each for each in Slice.all_of(asked.where.generation) if each.device_count > devices)
    return next((each for each in larger if each.device_count * each.memory > needed and deploy(each).fits), None)


def _ways_out(asked: Deployment, smallest: Slice | None, config: PreTrainedConfig, changed: Deploy) -> Iterator[str]:
    """The changes that would make it fit. Each one is tried before it is named."""
    where = asked.where
    yield f"The smallest slice that fits is {smallest.name}." if smallest else f"No {where.generation} slice fits."
    if not asked.shortfall:
        return
    shorter = (length for length in _shorter(asked) if 0 < length < asked.limits.max_model_len)
    if length := next((length for length in shorter if changed(max_model_len=length).fits), None):
        yield f"It fits on {where.name} with a max_model_len of at most {length:,}."
    if found := next((options for options in _narrower(asked.model, config) if changed(**options).fits), None):
        yield f"It fits on {where.name} with {' and '.join(f'{k}={v!r}' for k, v in found.items())}."


def _shorter(asked: Deployment) -> Iterator[int]:
    """Context lengths that may fit, the longest first."""
    model = asked.model
    limits = asked.limits
    pages = max(asked.pages - 1, 0)
    if model.route == "dense" and asked.room > 0:  # its temporaries grow with the context, as its cache does
        length = limits.max_model_len * asked.room // (asked.sequence_bytes + asked.temporaries)
        yield from (length * eighths // 8 // limits.page_size * limits.page_size for eighths in (8, 6, 4, 3, 2))
        return
    yield token_capacity(model, limits, pages)
    if model.gives_back_pages:  # at a length near its window, every layer keeps its pages
        yield (int(pages * model.page_share) - 1) * limits.page_size


def _narrower(model: CausalModel, config: PreTrainedConfig) -> Iterator[dict[str, str]]:
    """Options that save memory, those that cost the least quality first."""
    asked = model.options.quantization
    base = {"dtype": "bfloat16"} if model.hidden.last.dtype.itemsize > 2 else {}
    caches = [{}, {"kv_cache_dtype": "fp8"}] if model.route == "paged" and not asked.cache else [{}]
    weights = [] if format_of(config) else ["int4"] if asked.weights else ["int8", "int4"]
    for option in ({}, *({"quantization": name} for name in weights)):
        yield from filter(None, (base | option | cache for cache in caches))
