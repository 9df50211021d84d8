"""The attention kernel's bandwidth, and a model's tokens a second with and without the layer loop."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from ...chips import chip_of
from ...compile_cache.jit import XlaCompiler
from ...kernels.arrays import ceil_div
from ...kernels.attention import pallas_kernel
from ...kernels.attention.paged import AttentionConfig, Cache, RaggedMetadata, row_width
from ...parallel.mesh import make_mesh
from .kernels import PAGE_SIZE, jit_on, place
from .models import NO_LOOP, SMALL_LLAMA, Load, has_loop
from .records import BenchSettings, Hardware, Outcome, Status

# Llama 3 8B's attention.
_HEADS = 32
_KV_HEADS = 8
_HEAD_SIZE = 128
_LLAMA_1B = SMALL_LLAMA | {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# On a TPU, the share of the unrolled form's speed below which the layer loop fails.
_SLOWEST_LOOP = 0.85


class DecodeProblem(NamedTuple):
    """The positional arguments of one call of `ragged_paged_attention`."""

    q: Array
    k: Array
    v: Array
    cache: Cache
    layer: Array
    sequences: RaggedMetadata


def decode_problem(sequences: int, context: int) -> DecodeProblem:
    """One new token for each sequence, on shuffled pages."""
    q_key, k_key, v_key, table_key, cache_key = jax.random.split(jax.random.key(0), 5)
    normal = partial(jax.random.normal, dtype="bfloat16")
    q = normal(q_key, (sequences, _HEADS, _HEAD_SIZE))
    k = normal(k_key, (sequences, _KV_HEADS, _HEAD_SIZE))
    v = normal(v_key, (sequences, _KV_HEADS, _HEAD_SIZE))
    pages = sequences * ceil_div(context, PAGE_SIZE)
    cache = normal(cache_key, (1, pages, _KV_HEADS, PAGE_SIZE, row_width(_HEAD_SIZE, _HEAD_SIZE)))
    page_table = jax.random.permutation(table_key, pages).reshape(sequences, -1)
    metadata = RaggedMetadata(page_table, jnp.full(sequences, context, jnp.int32), jnp.arange(sequences + 1))
    return DecodeProblem(q, k, v, cache, jnp.int32(0), metadata)


def decode_program(mesh: Mesh, calls: int) -> jax.stages.Wrapped:
    """A program that calls the kernel `calls` times.

    Each call waits for the one before, as a model's layers do, and the cost of a launch is spread over them.
    """

    def call(_: Array, problem: DecodeProblem) -> DecodeProblem:
        q, cache = pallas_kernel.ragged_paged_attention(*problem, attention_config=AttentionConfig(_HEAD_SIZE**-0.5))
        return problem._replace(q=q, cache=cache)

    return jit_on(mesh, partial(lax.fori_loop, 0, calls, call), donate_argnums=0)


def decode_bandwidth(settings: BenchSettings, hardware: Hardware) -> Outcome:
    """The rate at which the kernel reads the KV cache while it decodes.

    Only the keys and values that the sequences have count, and not the rest of their last pages.
    """
    sequences = settings.sequences_on(hardware)
    context = settings.context_on(hardware)
    calls = 32 if hardware.is_tpu else 1
    mesh = make_mesh(1)
    problem = place(mesh, decode_problem(sequences, context))
    program = XlaCompiler(mesh).compile(decode_program(mesh, calls).lower(problem))

    def run() -> None:
        nonlocal problem  # the program donates it
        problem = jax.block_until_ready(program(problem))

    bytes_per_token = _KV_HEADS * 2 * _HEAD_SIZE * problem.cache.dtype.itemsize
    speed = calls * sequences * context * bytes_per_token / _best_seconds(run)
    chip = chip_of(hardware.kind)
    of_peak = f", {speed / chip.bytes_per_second:.0%} of peak" if chip else ""
    remark = of_peak if hardware.is_tpu else ", interpreted"
    return Outcome(Status.MEASURED, f"{sequences} x {context:,} tokens on one device: {speed / 1e9:.4g} GB/s{remark}")


class ModelSpeeds:
    """Times the user's model, or else a Llama with random weights. The looped form is timed once, for both checks."""

    def __init__(self, load: Load, settings: BenchSettings) -> None:
        self._load = load
        self._settings = settings
        self._rates: dict[bool, dict[int, float]] = {}
        self._has_loop = False

    def generation(self, hardware: Hardware) -> Outcome:
        rates = self._tokens_per_second(hardware, layer_loop=True)
        built_in = "Llama 3.2 1B's shape" if hardware.is_tpu else "a small Llama"
        name = "MODEL" if self._settings.model else built_in
        figures = ", ".join(f"{rate:,.1f} at batch {batch}" for batch, rate in rates.items())
        devices = self._settings.devices_on(hardware)
        return Outcome(Status.MEASURED, f"{name} on {devices} device(s), new tokens/s with prefill: {figures}")

    def loop_against_unrolled(self, hardware: Hardware) -> Outcome:
        looped = self._tokens_per_second(hardware, layer_loop=True)
        if not self._has_loop:
            return Outcome(Status.SKIPPED, NO_LOOP)
        unrolled = self._tokens_per_second(hardware, layer_loop=False)
        shares = {batch: looped[batch] / unrolled[batch] for batch in looped}
        figures = ", ".join(f"{share:.0%} at batch {batch}" for batch, share in shares.items())
        detail = f"the loop's share of the unrolled speed is {figures}"
        if not hardware.is_tpu:
            return Outcome(Status.MEASURED, detail)
        status = Status.PASSED if min(shares.values()) >= _SLOWEST_LOOP else Status.FAILED
        return Outcome(status, f"{detail} (limit {_SLOWEST_LOOP:.0%})")

    def _tokens_per_second(self, hardware: Hardware, layer_loop: bool) -> dict[int, float]:
        """The model's new tokens a second, by the size of the batch."""
        if layer_loop in self._rates:
            return self._rates[layer_loop]
        settings = self._settings
        new = settings.new_tokens
        rates = {}
        with closing(self._model(hardware, layer_loop)) as model:
            self._has_loop |= has_loop(model)
            for batch in sorted({1, settings.sequences_on(hardware)}):
                prompts = [[(row + at) % 50 for at in range(settings.prompt_tokens)] for row in range(batch)]
                generate = partial(model.generate, prompts, max_new_tokens=new, temperature=0, ignore_eos=True)
                rates[batch] = batch * new / _best_seconds(generate)
        self._rates[layer_loop] = rates
        return rates

    def _model(self, hardware: Hardware, layer_loop: bool) -> Any:
        settings = self._settings
        length = settings.prompt_tokens + settings.new_tokens
        load = partial(
            self._load,
            tensor_parallel=settings.devices_on(hardware),
            max_model_len=length,
            max_num_seqs=settings.sequences_on(hardware),
            layer_loop=layer_loop,
            compile_cache=settings.scratch / "programs",
        )
        if settings.model:
            return load(settings.model, load_format=settings.load_format, trust_remote_code=settings.trust_remote_code)
        config = _LLAMA_1B if hardware.is_tpu else SMALL_LLAMA
        folder = settings.scratch / "timed"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": length}))
        return load(folder, load_format="dummy", dtype="bfloat16")


def _best_seconds(run: Callable[[], object], rounds: int = 3) -> float:
    """The shortest time of several runs, after one that compiles."""
    run()
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
