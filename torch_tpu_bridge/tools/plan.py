"""Says what a model needs of a TPU, from its config alone."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import torch
from transformers import PreTrainedConfig

from ..compile_cache.jit import XlaCompiler
from ..errors import InputError
from ..parallel.mesh import make_mesh
from ..progress import waiting
from ..runtime.batch import BatchLimits
from ..runtime.cache import (
    logits_bytes,
    page_bytes,
    sequence_pages,
    serving_pages,
    state_bytes,
    token_capacity,
    weight_bytes,
)
from ..runtime.config import EngineConfig, check_size
from ..runtime.factory import ModelChoice, one_host_only
from ..runtime.routes import make_step
from ..table import in_units
from ..weights.quantization.formats import format_of
from ..weights.source import Source
from ..wrappers.base import CausalModel
from ..wrappers.options import CompileOptions
from .costs import Roofline, collectives
from .plan_report import Plan, PlannedStep
from .serving import vllm_class_if_installed
from .slices import Slice

_SHARE = 0.92  # vLLM's default `gpu_memory_utilization`. Temporaries live in the rest.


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
) -> Plan:
    """Compile a model for a TPU that need not be here, with the class and sizes that `vllm serve` would give it.

    Args:
        tpu: A Cloud TPU name, such as "v6e-8".
        tokens: The sizes of the steps to compile. 64 and 2,048 by default.
        max_num_seqs: The most sequences in one step. 256 by default.

    The rest are as for `load`.
    """
    source = Source.at(name, revision, trust_remote_code)
    chosen = Slice.named(tpu)
    counts = [64, 2048] if tokens is None else list(tokens) if isinstance(tokens, Iterable) else [tokens]
    for count in counts:
        check_size("tokens", count)
    if not counts:
        raise InputError("tokens is empty, but it must have the size of at least one step.")
    sizes = max_model_len, 256 if max_num_seqs is None else max_num_seqs, max(2048, *counts), None
    engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype, impl, steps_in_flight=2)
    config = source.config()
    engine_config.asked_of(config)

    with vllm_class_if_installed(max_model_len) as vllm_class:

        def choose(where: Slice, devices: int | None = None, **changes: Any) -> tuple[ModelChoice, BatchLimits]:
            compiler = XlaCompiler(make_mesh(devices, where.devices, pipeline_parallel))
            options = CompileOptions(compiler, attention, layer_loop, expert_parallel=expert_parallel)
            spans_hosts = compiler.mesh.size * where.hosts > len(where.devices)
            serving = one_host_only if vllm_class and spans_hosts else vllm_class
            return replace(engine_config, **changes).choose(config, options, vllm_class=serving)

        return _plan(source.name, config, chosen, tensor_parallel, counts, choose)


def _plan(
    name: str,
    config: PreTrainedConfig,
    chosen: Slice,
    tensor_parallel: int | None,
    counts: list[int],
    choose: Callable[..., tuple[ModelChoice, BatchLimits]],
) -> Plan:
    """`choose` builds the model for a slice, a number of its devices, and any changes to the `EngineConfig`."""

    def build(*where: Any, **changes: Any) -> tuple[CausalModel, BatchLimits]:
        other, limits = choose(*where, **changes)
        return other.model, limits

    choice, limits = choose(chosen, tensor_parallel)
    model = choice.model
    pages = _pages(chosen, model, limits)
    weights = weight_bytes(model)
    cache = state_bytes(model) + pages * page_bytes(model, limits.page_size)
    steps = [PlannedStep(int(count), len(limits.pack([], count).token_ids)) for count in counts]
    if not (problem := _shortfall(chosen, model, limits)):
        try:
            steps = _compile(steps, model, limits, pages, getattr(config.get_text_config(), "num_hidden_layers", 1))
        except jax.errors.JaxRuntimeError as error:
            if error.error_code_string != "RESOURCE_EXHAUSTED":
                raise
            problem = f"The compiler refuses a step: {str(error).splitlines()[0]}"
    temporaries = logits_bytes(model, limits) + max(step.temporary_bytes for step in steps)
    if not problem and (excess := weights + cache + temporaries - chosen.memory) > 0:
        problem = f"A step's temporaries need {in_units(excess)} more than the cache leaves."

    smallest = None
    advice = [problem] if problem else []
    if problem:
        needed = weights * model.mesh.size / 2  # some of it may be copies
        others = (s for s in Slice.all_of(chosen.generation) if len(s.devices) > model.mesh.size)
        fitting = (s for s in others if len(s.devices) * s.memory > needed and not _shortfall(s, *build(s)))
        smallest = next(fitting, None)
        advice += _ways_out(chosen, smallest, model, limits, partial(build, chosen, tensor_parallel))
        narrower = (
            each for each in _narrower(model, config) if not _shortfall(chosen, *build(chosen, tensor_parallel, **each))
        )
        if _shortfall(chosen, model, limits) and (found := next(narrower, None)):
            advice.append(f"It fits on {chosen.name} with {' and '.join(f'{k}={v!r}' for k, v in found.items())}.")
    if (smallest or chosen).hosts > 1:
        advice.append(f"{(smallest or chosen).name} has {(smallest or chosen).hosts} hosts. See docs/scaling.md.")
    speed = Roofline.of(model).tokens_per_second
    most = limits.max_num_batched_tokens
    sequences = limits.max_num_seqs
    return Plan(
        model=name,
        tpu=chosen.name,
        devices=model.mesh.size,
        route=model.route,
        fits=not problem,
        max_model_len=limits.max_model_len,
        max_num_seqs=sequences,
        max_num_batched_tokens=most,
        memory_bytes=chosen.memory,
        weight_bytes=weights,
        cache_bytes=cache,
        temporary_bytes=temporaries,
        cache_tokens=token_capacity(model, limits, max(pages - 1, 0)),
        decode_bound=speed(chosen.chip, 1, 1),
        batch_decode_bound=speed(chosen.chip, sequences, sequences),
        prefill_bound=speed(chosen.chip, most, 1),
        steps=tuple(steps),
        smallest_slice=smallest.name if smallest else None,
        advice=tuple(advice),
        runs_as=str(choice),
    )


def _pages(where: Slice, model: CausalModel, limits: BatchLimits) -> int:
    room = int(where.memory * _SHARE) - weight_bytes(model)
    return serving_pages(room, model, limits) if room > logits_bytes(model, limits) + state_bytes(model) else 0


def _least_bytes(model: CausalModel, limits: BatchLimits) -> int:
    """Beside the weights, for one sequence of the greatest length."""
    cache = (sequence_pages(model, limits) + 1) * page_bytes(model, limits.page_size)
    return cache + state_bytes(model) + logits_bytes(model, limits)


def _shortfall(where: Slice, model: CausalModel, limits: BatchLimits) -> str | None:
    """Why the model does not fit, if it does not."""
    needed = weight_bytes(model) + _least_bytes(model, limits)
    budget = int(where.memory * _SHARE)
    if needed <= budget:
        return None
    what = "The weights, the logits and one sequence's cache"
    return f"{what} need {in_units(needed)} on each device, where {in_units(budget)} may be used."


def _ways_out(
    chosen: Slice,
    smallest: Slice | None,
    model: CausalModel,
    limits: BatchLimits,
    build: Callable[..., tuple[CausalModel, BatchLimits]],
) -> Iterator[str]:
    yield f"The smallest slice that fits is {smallest.name}." if smallest else f"No {chosen.generation} slice fits."
    pages = _pages(chosen, model, limits) - 1
    length = token_capacity(model, limits, pages)
    if (
        model.gives_back_pages
        and 0 < length < limits.max_model_len
        and _shortfall(chosen, *build(max_model_len=length))
    ):
        length = (int(pages * model.page_share) - 1) * limits.page_size  # at that length every layer keeps its pages
    if 0 < length < limits.max_model_len:
        yield f"It fits on {chosen.name} with a max_model_len of at most {length:,}."


def _narrower(model: CausalModel, config: PreTrainedConfig) -> Iterator[dict[str, str]]:
    """Options that save memory, those that cost the least quality first."""
    asked = model.options.quantization
    base = {"dtype": "bfloat16"} if model.hidden.last.dtype.itemsize > 2 else {}
    caches = [{}, {"kv_cache_dtype": "fp8"}] if model.route == "paged" and not asked.cache else [{}]
    weights = [] if format_of(config) else ["int4"] if asked.weights else ["int8", "int4"]
    for option in ({}, *({"quantization": name} for name in weights)):
        yield from filter(None, (base | option | cache for cache in caches))


def _compile(
    steps: list[PlannedStep], model: CausalModel, limits: BatchLimits, pages: int, layers: int
) -> list[PlannedStep]:
    step = make_step(model, limits)
    done = []
    with waiting("Compiling"), ThreadPoolExecutor(os.cpu_count()) as pool:
        # The largest goes first, since it takes the longest.
        sizes = sorted({each.bucket if model.route == "paged" else each.tokens for each in steps}, reverse=True)
        futures = {size: pool.submit(step.lower(size, pages).compile) for size in sizes}
    for each in steps:
        compiled: Any = futures[each.bucket if model.route == "paged" else each.tokens].result()
        within, around = collectives(compiled.as_text() or "")
        each = replace(each, compiled=compiled, temporary_bytes=compiled.memory_analysis().temp_size_in_bytes)
        per_layer = {kind: count / layers for kind, count in within.items()}
        done.append(replace(each, collectives_per_layer=per_layer, other_collectives=dict(around)))
    return done
