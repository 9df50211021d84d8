"""Measures the local devices: the kernel's error against its reference, its bandwidth, and a model's speed."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import BridgeError
from ..kernels.attention import pallas_kernel, xla_reference
from ..kernels.attention.paged import AttentionConfig, Cache, RaggedMetadata, row_width
from ..parallel.mesh import make_mesh
from .slices import CHIPS

# Llama 3 8B's attention.
_HEADS = 32
_KV_HEADS = 8
_HEAD_SIZE = 128
_SCALE = _HEAD_SIZE**-0.5

_PAGE_SIZE = 128
# Values are of order 1, and the kernel rounds the softmax's weights to the type of the cache.
TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}


class AttentionProblem(NamedTuple):
    """The positional arguments of one call of `ragged_paged_attention`."""

    q: Array
    k: Array
    v: Array
    cache: Cache
    layer: Array
    sequences: RaggedMetadata


def measure(
    load: Callable[..., Any], devices: int, sequences: int | None, context: int | None, prompt: int, new: int
) -> Iterator[str]:
    """Lines for a reader, each as soon as it is known. The kernel runs on one device, and the model on `devices`."""
    mesh = make_mesh(1)
    device = mesh.devices.flat[0]
    kind = device.device_kind
    on_tpu = device.platform == "tpu"
    sequences = sequences or (64 if on_tpu else 2)
    context = context or (4096 if on_tpu else 64)
    caveat = "" if on_tpu else " The kernel is interpreted, and no speed below says anything of a TPU."
    yield f"Measured on {kind}.{caveat}"
    for dtype, tolerance in TOLERANCES.items():
        difference = largest_difference(mesh, context, dtype)
        yield f"Kernel against its XLA reference in {dtype}: differs by {difference:.2g} ({tolerance} passes)"
        if not difference <= tolerance:
            raise BridgeError('The kernel is wrong on this device. Load models with attention="xla".')
    speed = decode_bytes_per_second(mesh, sequences, context, 32 if on_tpu else 1)
    share = "".join(f", {speed / chip.bytes_per_second:.0%} of peak" for chip in CHIPS.values() if chip.kind == kind)
    yield f"Kernel, decoding {sequences} x {context:,} tokens on one device: {speed / 1e9:.4g} GB/s{share}"
    model = load(tensor_parallel=devices, max_model_len=prompt + new, max_num_seqs=sequences)
    for batch in sorted({1, sequences}):
        prompts = [[(row + position) % 50 for position in range(prompt)] for row in range(batch)]
        seconds = best_seconds(partial(model.generate, prompts, max_new_tokens=new, temperature=0, ignore_eos=True))
        yield f"Model, batch {batch} on {devices} device(s), with prefill: {batch * new / seconds:,.1f} new tokens/s"


def make_problem(new: Sequence[int], lengths: Sequence[int], dtype: str) -> AttentionProblem:
    """Sequences of `lengths`, whose last `new` tokens are queries, on shuffled pages."""
    q_key, k_key, v_key, table_key, cache_key = jax.random.split(jax.random.key(0), 5)
    tokens = sum(new)
    q = jax.random.normal(q_key, (tokens, _HEADS, _HEAD_SIZE), dtype)
    k = jax.random.normal(k_key, (tokens, _KV_HEADS, _HEAD_SIZE), dtype)
    v = jax.random.normal(v_key, (tokens, _KV_HEADS, _HEAD_SIZE), dtype)
    pages_per_sequence = -(-max(lengths) // _PAGE_SIZE)
    pages = len(new) * pages_per_sequence
    cache = jax.random.normal(cache_key, (1, pages, _KV_HEADS, _PAGE_SIZE, row_width(_HEAD_SIZE, _HEAD_SIZE)), dtype)
    page_table = jax.random.permutation(table_key, pages).reshape(len(new), pages_per_sequence)
    sequences = RaggedMetadata(page_table, jnp.array(lengths), jnp.array(np.cumsum([0, *new])))
    return AttentionProblem(q, k, v, cache, jnp.int32(0), sequences)


def difference_program(mesh: Mesh, attention_config: AttentionConfig) -> jax.stages.Wrapped:
    """A program that gives the largest difference between the kernel and its reference, in outputs and KV cache."""

    def difference(problem: AttentionProblem) -> Array:
        actual = pallas_kernel.ragged_paged_attention(*problem, attention_config=attention_config)
        expected = xla_reference.ragged_paged_attention(*problem, attention_config=attention_config)
        errors = [jnp.abs(a.astype("float32") - b).max() for a, b in zip(actual, expected, strict=True)]
        return jnp.stack(errors).max()

    return _jit_replicated(mesh, difference)


def decode_program(mesh: Mesh, calls: int) -> jax.stages.Wrapped:
    """A program that calls the kernel `calls` times.

    Each call waits for the one before, as a model's layers do, and the cost of a launch is spread over them.
    """

    def call(_: Array, problem: AttentionProblem) -> AttentionProblem:
        q, cache = pallas_kernel.ragged_paged_attention(*problem, attention_config=AttentionConfig(_SCALE))
        return problem._replace(q=q, cache=cache)

    return _jit_replicated(mesh, partial(lax.fori_loop, 0, calls, call), donate_argnums=0)


def largest_difference(mesh: Mesh, context: int, dtype: str) -> float:
    """The kernel's error against its reference, for a batch of prefills, decodes and an empty slot."""
    chunk = min(context // 2 + 1, 300)
    problem = _place(mesh, make_problem([1, chunk, 0, 1, chunk], [context, context, 0, 1, chunk], dtype))
    if dtype == "bfloat16":
        attention_config = AttentionConfig(_SCALE)
    else:
        attention_config = AttentionConfig(_SCALE, window=context // 3 + 1, soft_cap=30.0)
    return float(difference_program(mesh, attention_config)(problem))


def decode_bytes_per_second(mesh: Mesh, sequences: int, context: int, calls: int) -> float:
    """The rate at which the kernel reads the KV cache while it decodes.

    Only the keys and values that the sequences have count, and not the rest of their last pages.
    """
    program = decode_program(mesh, calls)
    problem = _place(mesh, make_problem([1] * sequences, [context] * sequences, "bfloat16"))

    def run() -> None:
        nonlocal problem  # the program donates it
        problem = jax.block_until_ready(program(problem))

    seconds = best_seconds(run)
    bytes_per_token = _KV_HEADS * 2 * _HEAD_SIZE * problem.cache.dtype.itemsize
    return calls * sequences * context * bytes_per_token / seconds


def best_seconds(run: Callable[[], object], rounds: int = 3) -> float:
    """The shortest time of several runs, after one that compiles."""
    run()
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _jit_replicated(mesh: Mesh, function: Callable[[AttentionProblem], Any], **options: Any) -> jax.stages.Wrapped:
    replicated = PartitionSpec()
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False), **options
    )


def _place(mesh: Mesh, problem: AttentionProblem) -> AttentionProblem:
    return jax.device_put(problem, NamedSharding(mesh, PartitionSpec()))
