"""Measures the devices that are here: the kernel against its twin, its bandwidth, and a model's speed."""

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
_HEADS, _KV_HEADS, _HEAD_SIZE, _PAGE = 32, 8, 128, 128
_SCALE = _HEAD_SIZE**-0.5
# Values are of order 1, and the kernel rounds the softmax's weights to the type of the cache.
TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}


class AttentionProblem(NamedTuple):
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
    kind, on_tpu = mesh.devices.flat[0].device_kind, mesh.devices.flat[0].platform == "tpu"
    sequences, context = sequences or (64 if on_tpu else 2), context or (4096 if on_tpu else 64)
    yield f"Measured on {kind}." + " The kernel is interpreted, and no speed below says anything of a TPU." * (
        not on_tpu
    )
    for dtype, tolerance in TOLERANCES.items():
        difference = largest_difference(mesh, context, dtype)
        yield f"Kernel against its twin in {dtype}: differs by {difference:.2g} ({tolerance} passes)"
        if not difference <= tolerance:
            raise BridgeError('The kernel is wrong on this device. Load models with attention="xla".')
    speed = decode_bytes_per_second(mesh, sequences, context, 32 if on_tpu else 1)
    share = "".join(f", {speed / chip.bytes_per_second:.0%} of peak" for chip in CHIPS.values() if chip.kind == kind)
    yield f"Kernel, decoding {sequences} x {context:,} tokens on one device: {speed / 1e9:.4g} GB/s{share}"
    model = load(tensor_parallel=devices, max_model_len=prompt + new, max_num_seqs=sequences)
    for batch in sorted({1, sequences}):
        prompts = [[(row + at) % 50 for at in range(prompt)] for row in range(batch)]
        seconds = best_seconds(partial(model.generate, prompts, max_new_tokens=new, temperature=0, ignore_eos=True))
        yield f"Model, batch {batch} on {devices} device(s), with prefill: {batch * new / seconds:,.1f} new tokens/s"


def make_problem(new: Sequence[int], lengths: Sequence[int], dtype: str) -> AttentionProblem:
    """Sequences of `lengths`, whose last `new` tokens are queries, on shuffled pages."""
    pages, keys = -(-max(lengths) // _PAGE), iter(jax.random.split(jax.random.key(0), 5))
    q, k, v = (jax.random.normal(next(keys), (sum(new), n, _HEAD_SIZE), dtype) for n in (_HEADS, _KV_HEADS, _KV_HEADS))
    shape = 1, len(new) * pages, _KV_HEADS, _PAGE, row_width(_HEAD_SIZE, _HEAD_SIZE)
    table = jax.random.permutation(next(keys), shape[1]).reshape(len(new), pages)
    sequences = RaggedMetadata(table, jnp.array(lengths), jnp.array(np.cumsum([0, *new])))
    return AttentionProblem(q, k, v, jax.random.normal(next(keys), shape, dtype), jnp.int32(0), sequences)


def difference_program(mesh: Mesh, attention_config: AttentionConfig) -> Any:
    def difference(problem: AttentionProblem) -> Array:
        pairs = (
            module.ragged_paged_attention(*problem, attention_config=attention_config)
            for module in (pallas_kernel, xla_reference)
        )
        return jnp.stack([jnp.abs(a.astype("float32") - b).max() for a, b in zip(*pairs, strict=True)]).max()

    return _on(mesh, difference)


def decode_program(mesh: Mesh, calls: int) -> Any:
    """Each call waits for the one before, as a model's layers do, and the cost of a launch is spread over them."""

    def call(_: Array, problem: AttentionProblem) -> AttentionProblem:
        q, cache = pallas_kernel.ragged_paged_attention(*problem, attention_config=AttentionConfig(_SCALE))
        return problem._replace(q=q, cache=cache)

    return _on(mesh, partial(lax.fori_loop, 0, calls, call), donate_argnums=0)


def largest_difference(mesh: Mesh, context: int, dtype: str) -> float:
    """Between the kernel and its twin, in results and cache, for a batch of prefills, decodes and an empty slot."""
    chunk = min(context // 2 + 1, 300)
    problem = _place(mesh, make_problem([1, chunk, 0, 1, chunk], [context, context, 0, 1, chunk], dtype))
    attention_config = (
        AttentionConfig(_SCALE)
        if dtype == "bfloat16"
        else AttentionConfig(_SCALE, window=context // 3 + 1, soft_cap=30.0)
    )
    return float(difference_program(mesh, attention_config)(problem))


def decode_bytes_per_second(mesh: Mesh, sequences: int, context: int, calls: int) -> float:
    """Only the keys and values that the sequences have count, and not the rest of their last pages."""
    program = decode_program(mesh, calls)
    state = [_place(mesh, make_problem([1] * sequences, [context] * sequences, "bfloat16"))]
    seconds = best_seconds(lambda: state.append(jax.block_until_ready(program(state.pop()))))
    return calls * sequences * context * _KV_HEADS * 2 * _HEAD_SIZE * state[0].cache.dtype.itemsize / seconds


def best_seconds(run: Callable[[], Any], rounds: int = 3) -> float:
    """After a round that compiles."""
    run()
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _on(mesh: Mesh, function: Callable[[AttentionProblem], Any], **options: Any) -> Any:
    whole = PartitionSpec()
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False), **options)


def _place(mesh: Mesh, problem: AttentionProblem) -> AttentionProblem:
    return jax.device_put(problem, NamedSharding(mesh, PartitionSpec()))
