"""Every kernel in every form, against its reference. A form joins by a row in `FORMS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...compile_cache.jit import XlaCompiler
from ...kernels.arrays import TILE, ceil_div, largest, round_up
from ...kernels.attention import pallas_kernel, sparse, xla_reference
from ...kernels.attention.packed import packed_attention
from ...kernels.attention.paged import UNLIMITED_WINDOW, AttentionConfig, RaggedMetadata, cut_into_runs, row_width
from ...kernels.grouped_matmul import expert_mlp, grouped_matmul
from ...kernels.matmul.columns import Matrices
from ...kernels.matmul.dense import quantized_matmul
from ...kernels.matmul.experts import ExpertLayers
from ...kernels.quantized import Quantized
from ...kernels.recurrent import pallas_kernel as recurrent_kernel
from ...kernels.recurrent import xla_reference as recurrent_reference
from ...kernels.recurrent.segments import Segments, delta_state_shape
from ...parallel.mesh import make_mesh
from ...weights.quantization.formats import FP8, MXFP4, NVFP4
from ...weights.quantization.host import Encoding
from ...weights.quantization.scheme import WEIGHTS
from .matrices import dequantized, random_quantized, swiglu
from .records import BenchSettings, Hardware, Outcome, Status

# Every form's results are of order 1. In bfloat16, attention rounds the softmax's weights too.
TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}
PAGE_SIZE = 128

# A call's positional arguments, which are arrays or pytrees of them, and its static keyword arguments.
type Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class RandomInputs:
    """The source of a form's arguments. They are of a real model's sizes if `full_size`, and small if not."""

    rng: np.random.Generator
    dtype: str
    context: int
    full_size: bool

    def normal(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> np.ndarray:
        """Normally distributed values. For an 8-bit type, they are clipped to its range."""
        values = self.rng.standard_normal(shape, np.float32) * scale
        kind = jnp.dtype(dtype or self.dtype)
        return values.clip(-largest(kind), largest(kind)).astype(kind)


class KernelForm(NamedTuple):
    """A kernel, its reference with the same signature, and what makes their arguments.

    If `is_pallas`, a TPU that does not run it as a Pallas kernel fails the check.
    """

    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[[RandomInputs], Arguments]
    is_pallas: bool = True


def _attention_arguments(
    inputs: RandomInputs,
    *,
    heads: tuple[int, int] = (32, 8),
    sizes: tuple[int, int] = (128, 128),
    cache_dtype: str | None = None,
    options: Sequence[str] = (),
    **settings: Any,
) -> Arguments:
    """Prefills, decodes, an empty slot and padding, on shuffled pages. The default shape is Llama 3 8B's.

    `heads` are those of the queries and of the KV cache, and `sizes` those of a key and a value. `options` names the
    optional arguments to give. `settings` go to `AttentionConfig`, and a `window` or `chunk` is a share of the context.
    """
    context = inputs.context
    kv_heads = heads[1] if inputs.full_size else min(heads[1], 2)
    q_heads = kv_heads * heads[0] // heads[1]
    key_size, value_size = sizes
    spans: dict[str, Any] = {name: int(settings[name] * context) + 1 for name in {"window", "chunk"} & {*settings}}
    config = AttentionConfig(key_size**-0.5, **settings | spans)

    chunk = min(context // 2 + 1, 300)
    starts = np.cumsum([0, 1, chunk, 0, 1, chunk], dtype=np.int32)
    lengths = np.array([context, context, 0, 1, chunk], np.int32)
    pages = len(lengths) * ceil_div(context, PAGE_SIZE)
    page_table = inputs.rng.permutation(pages).astype(np.int32).reshape(len(lengths), -1)
    bidirectional = np.array([0, 1, 0, 1, 0], np.int32) if "bidirectional" in options else None
    metadata = RaggedMetadata(page_table, lengths, starts, bidirectional)  # type: ignore[arg-type]

    tokens = round_up(int(starts[-1]) + 1, TILE)
    # With smaller queries a long context would average out to less than the tolerance.
    q = inputs.normal(tokens, q_heads, key_size, scale=2)
    k = inputs.normal(tokens, kv_heads, key_size)
    v = k[..., -value_size:] if config.latent else inputs.normal(tokens, kv_heads, value_size)
    width = row_width(key_size, 0 if config.latent else value_size)
    cache = inputs.normal(2, pages, kv_heads, PAGE_SIZE, width, scale=16 if cache_dtype else 1, dtype=cache_dtype)

    sinks = inputs.normal(q_heads, scale=4, dtype="float32") if "sinks" in options else None
    slopes = 0.5 ** np.linspace(1, 8, q_heads, dtype=np.float32) if "slopes" in options else None
    scales = None
    if cache_dtype:  # powers of two, so that both sides round each new row alike
        scales = 0.5 ** inputs.rng.integers(4, 6, (kv_heads, 3)).astype(np.float32)
        scales[::2, 0] = 0
    return (q, k, v, cache, np.int32(1), metadata, sinks, slopes, scales), {"attention_config": config}


def _attention(**form: Any) -> KernelForm:
    kernels = pallas_kernel.ragged_paged_attention, xla_reference.ragged_paged_attention
    return KernelForm(*kernels, partial(_attention_arguments, **form))


def _packed_attention() -> KernelForm:
    """Packed attention, as an image encoder uses it: bidirectional, with heads of 80."""
    config = AttentionConfig(80**-0.5, right_window=UNLIMITED_WINDOW)

    def arguments(inputs: RandomInputs) -> Arguments:
        (q, k, v, _, _, metadata, *_), _ = _attention_arguments(inputs, heads=(16, 16), sizes=(80, 80))
        return (q, k, v, metadata.query_starts), {}

    kernel = partial(packed_attention, pallas_kernel.ragged_paged_attention, config)
    reference = partial(packed_attention, xla_reference.ragged_paged_attention, config)
    return KernelForm(kernel, reference, arguments)


def _attention_in_runs() -> KernelForm:
    """Attention for images among text: each run of tokens that see one another becomes a sequence."""

    def call(
        attention: Any, q: Any, k: Any, v: Any, cache: Any, layer: Any, metadata: Any, *rest: Any, **options: Any
    ) -> Any:
        runs = cut_into_runs(metadata, jnp.arange(len(q)) // 7 % 2)
        return attention.ragged_paged_attention(q, k, v, cache, layer, runs, *rest, **options)

    arguments = partial(_attention_arguments, right_window=UNLIMITED_WINDOW)
    return KernelForm(partial(call, pallas_kernel), partial(call, xla_reference), arguments)


def _sparse_attention(top_k: int) -> KernelForm:
    """Latent attention to an indexer's choice. Layer 0 of the cache holds the indexer's keys."""

    def call(
        kernel: str, q: Any, k: Any, v: Any, cache: Any, layer: Any, metadata: Any, *_: Any, **options: Any
    ) -> Any:
        batch = sparse.split_batch(metadata, len(q), top_k)
        chosen, cache = sparse.choose_keys(q, k, q[..., 0], cache, 0, batch, top_k=top_k, kernel=kernel)
        return sparse.sparse_attention(q, k, v, chosen, cache, layer, batch, kernel=kernel, **options)

    arguments = partial(_attention_arguments, heads=(16, 1), sizes=(640, 512), latent=True)
    return KernelForm(partial(call, "pallas"), partial(call, "xla"), arguments)


def _quantized_matmul(encoding: Encoding, int8_inputs: bool = False) -> KernelForm:
    def arguments(inputs: RandomInputs) -> Arguments:
        tokens, width = (64, 2048) if inputs.full_size else (5, 256)
        x = inputs.rng.integers(-127, 128, (tokens, width))  # int8 holds these exactly, so one reference serves w8a8
        x[:, 0] = 127
        x = x * 0.5 ** inputs.rng.integers(6, 9, (tokens, 1))
        matrix = random_quantized(inputs.rng, (2, width, 2 * width), encoding, inputs.dtype, int8_inputs)
        return (x.astype(jnp.dtype(inputs.dtype)), matrix, np.int32(1)), {}

    def reference(x: np.ndarray, matrix: Quantized, layer: int) -> np.ndarray:
        return x.astype(np.float32) @ dequantized(matrix)[layer]

    return KernelForm(quantized_matmul, reference, arguments)


def _experts_in_numpy(x: Any, weights: Any, experts: Any, gates: Any, layer: Any, *, transposed: bool) -> np.ndarray:
    if isinstance(weights, Quantized):
        weights = dequantized(weights)
    matrices = weights if layer is None else weights[layer]
    matrices = matrices if transposed else matrices.swapaxes(1, 2)
    out = np.zeros((*experts.shape, matrices.shape[2]), np.float32)
    for expert, matrix in enumerate(matrices):
        out[experts == expert] = x[experts == expert].astype(np.float32) @ matrix.astype(np.float32)
    return out if gates is None else (out * gates[..., None]).sum(1)


def _grouped_matmul(
    tokens: int,
    sizes: tuple[int, int],
    *,
    stacked: bool = False,
    transposed: bool = False,
    encoding: Encoding | None = None,
) -> KernelForm:
    """A form of the grouped matmul.

    `sizes` are a matrix's inputs and outputs. A `stacked` form reads one layer of several, and applies gates.
    """

    def arguments(inputs: RandomInputs) -> Arguments:
        count, chosen = (16, 4) if inputs.full_size else (4, 2)
        rows, columns = sizes if inputs.full_size else (size // 8 for size in sizes)
        stack = (2, count) if stacked else (count,)
        weights: Any
        if encoding:
            weights = random_quantized(inputs.rng, (*stack, rows, columns), encoding, inputs.dtype)
        else:
            weights = inputs.normal(*stack, *((rows, columns) if transposed else (columns, rows)), scale=rows**-0.5)
        # Expert 0 gets no token, and the id past the last is another device's expert.
        experts = inputs.rng.integers(1, count + 1, (tokens, chosen), np.int32)
        gates = inputs.rng.random((tokens, chosen), np.float32) / 2 if stacked else None
        x = inputs.normal(tokens, chosen, rows)
        return (x, weights, experts, gates, np.int32(1) if stacked else None), {"transposed": transposed}

    def kernel(x: Any, weights: Any, experts: Any, gates: Any, layer: Any, *, transposed: bool) -> jax.Array:
        return grouped_matmul(x, weights, experts, gates, layer=layer, transposed=transposed)

    return KernelForm(kernel, _experts_in_numpy, arguments)


def _expert_mlp(
    tokens: int, sizes: tuple[int, int], encoding: Encoding | None, interleaved: bool = False
) -> KernelForm:
    """A form of the fused experts.

    `sizes` are the hidden size and an expert's width. `interleaved` is as for `swiglu`.
    """

    def arguments(inputs: RandomInputs) -> Arguments:
        count, chosen = (8, 4) if inputs.full_size else (4, 2)
        hidden, width = sizes if inputs.full_size else (256, 128)

        def matrices(rows: int, columns: int) -> Matrices:
            shape = 2, count, rows, columns
            weights: Any
            if encoding:
                weights = random_quantized(inputs.rng, shape, encoding, inputs.dtype)
            else:
                weights = inputs.normal(*shape, scale=rows**-0.5)
            return Matrices(weights, 1, transposed=True)

        biases: Any = (inputs.normal(count, 2 * width, scale=0.3),) * interleaved
        activation = swiglu(width, inputs.dtype, interleaved)
        layers = ExpertLayers(matrices(width, hidden), (matrices(hidden, 2 * width),), biases, activation)
        experts = inputs.rng.integers(1, count + 1, (tokens, chosen), np.int32)
        return (inputs.normal(tokens, hidden), layers, experts, inputs.rng.random(experts.shape, np.float32) / 2), {}

    def reference(x: np.ndarray, layers: ExpertLayers, experts: np.ndarray, gates: np.ndarray) -> np.ndarray:
        rows = x[:, None].repeat(experts.shape[1], 1)
        inner = _experts_in_numpy(rows, layers.ups[0].weights, experts, None, 1, transposed=True)
        inner += sum(np.asarray(bias, np.float32).take(experts, 0, mode="clip") for bias in layers.biases)
        gate, up = (inner[..., ::2], inner[..., 1::2]) if interleaved else np.split(inner, 2, -1)
        return _experts_in_numpy(
            gate / (1 + np.exp(-gate)) * up, layers.down.weights, experts, gates, 1, transposed=True
        )

    return KernelForm(expert_mlp, reference, arguments)


def _recurrent_arguments(
    inputs: RandomInputs, *, heads: tuple[int, int], sizes: tuple[int, int], per_channel: bool = False
) -> Arguments:
    """The delta rule's arguments: prefills, decodes, an empty segment and padding, from every kind of source.

    `heads` are those of the keys and of the values, and `sizes` those of a key and a value.
    """
    key_heads = heads[0] if inputs.full_size else 1
    value_heads = key_heads * heads[1] // heads[0]
    key_size, value_size = sizes
    lengths = np.array([1, inputs.context // 2 + 1, 0, 1, 5], np.int32)
    slots = np.array([[0, 1, 0, 1, -1], [0, 2, 0, 3, 4]], np.int32)
    segments = Segments(np.cumsum(lengths, dtype=np.int32) - lengths, lengths, *slots)  # type: ignore[arg-type]

    tokens = round_up(int(lengths.sum()) + 1, TILE)
    q, k = inputs.normal(2, tokens, key_heads, key_size, dtype="float32")
    q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k))
    v = inputs.normal(tokens, value_heads, value_size, scale=0.5)
    g = -0.02 * inputs.rng.random((tokens, value_heads, key_size if per_channel else 1), np.float32)
    g[inputs.rng.random(g.shape) < 0.01] = -100
    beta = 2 * inputs.rng.random((tokens, value_heads), np.float32)
    state = np.zeros((2, 6, *delta_state_shape(value_heads, key_size, value_size)), np.float32)
    state[..., :value_size, :key_size] = inputs.normal(2, 6, value_heads, value_size, key_size, scale=0.5)
    return (q, k, v, g, beta, state, np.int32(1), segments), {}


def _delta_rule(**form: Any) -> KernelForm:
    kernels = recurrent_kernel.gated_delta_rule, recurrent_reference.gated_delta_rule
    return KernelForm(*kernels, partial(_recurrent_arguments, **form))


def _mamba2(**form: Any) -> KernelForm:
    def arguments(inputs: RandomInputs) -> Arguments:
        (c, b, x, _, dt, *where), _ = _recurrent_arguments(inputs, **form)
        a = -np.geomspace(0.01, 100, x.shape[1], dtype=np.float32)
        return (x, dt, a, b.astype(x.dtype), c.astype(x.dtype), *where), {}

    return KernelForm(recurrent_kernel.mamba2_scan, recurrent_reference.mamba2_scan, arguments)


FORMS = {
    "attention, causal": _attention(),
    "attention, heads of 64": _attention(heads=(14, 2), sizes=(64, 64)),
    "attention, heads of 256": _attention(heads=(8, 1), sizes=(256, 256)),
    "attention, narrow values": _attention(heads=(8, 8), sizes=(192, 128)),
    "attention, sliding window": _attention(window=0.3),
    "attention, chunks": _attention(chunk=0.48),
    "attention, soft cap": _attention(soft_cap=5.0),
    "attention, sinks": _attention(options=["sinks"]),
    "attention, ALiBi": _attention(options=["slopes"]),
    "attention, latent": _attention(heads=(16, 1), sizes=(640, 512), latent=True),
    "attention, fp8 cache": _attention(cache_dtype="float8_e4m3fn"),
    "attention, fp8_e5m2 cache": _attention(cache_dtype="float8_e5m2"),
    "attention, int8 cache": _attention(cache_dtype="int8"),
    "attention, bidirectional": _attention(right_window=UNLIMITED_WINDOW, options=["bidirectional"]),
    "attention, bidirectional window": _attention(window=0.1, right_window=5),
    "attention, bidirectional runs": _attention_in_runs(),
    "attention, sparse": _sparse_attention(top_k=12),
    "attention, packed": _packed_attention(),
    "recurrent, delta rule": _delta_rule(heads=(16, 32), sizes=(128, 128)),
    "recurrent, delta rule, padded heads": _delta_rule(heads=(30, 30), sizes=(96, 192)),
    "recurrent, delta rule, decay by channel": _delta_rule(heads=(32, 32), sizes=(128, 128), per_channel=True),
    "recurrent, Mamba-2": _mamba2(heads=(8, 64), sizes=(128, 64)),
    "grouped matmul, decode": _grouped_matmul(4, (2048, 768)),
    "grouped matmul, prefill": _grouped_matmul(512, (2048, 1536)),
    "grouped matmul, stacked layers": _grouped_matmul(64, (192, 2048), stacked=True),
    "grouped matmul, transposed": _grouped_matmul(64, (2880, 720), transposed=True),
    "grouped matmul, mxfp4": _grouped_matmul(64, (1024, 768), stacked=True, transposed=True, encoding=MXFP4),
    "fused experts, decode": _expert_mlp(16, (2048, 192), None),
    "fused experts, fp8 blocks, decode": _expert_mlp(16, (2048, 768), FP8._replace(group=128)),
    "fused experts, fp8 blocks, prefill": _expert_mlp(300, (2048, 768), FP8._replace(group=128)),
    "fused experts, mxfp4, interleaved": _expert_mlp(16, (2880, 1440), MXFP4, interleaved=True),
    "quantized matmul, int8": _quantized_matmul(WEIGHTS["int8"]),
    "quantized matmul, w8a8": _quantized_matmul(WEIGHTS["w8a8"], int8_inputs=True),
    "quantized matmul, fp8": _quantized_matmul(FP8),
    "quantized matmul, fp8 blocks": _quantized_matmul(FP8._replace(group=128)),
    "quantized matmul, int4": _quantized_matmul(WEIGHTS["int4"]),
    "quantized matmul, int4 act-order": _quantized_matmul(Encoding("int4", 128, True, True, "float16")),
    "quantized matmul, fp4": _quantized_matmul(NVFP4),
}


def check_form(form: KernelForm, dtype: str, settings: BenchSettings, hardware: Hardware) -> Outcome:
    """The largest difference from the reference in any result, on one device."""
    inputs = RandomInputs(np.random.default_rng(0), dtype, settings.context_on(hardware), hardware.is_tpu)
    args, options = form.arguments(inputs)
    mesh = make_mesh(1)
    with jax.set_mesh(mesh):
        placed = place(mesh, args)
        traced = jit_on(mesh, partial(form.kernel, **options)).trace(*placed)
        actual = XlaCompiler(mesh).compile(traced.lower())(*placed)
        difference = _largest_difference(actual, form.reference(*args, **options))

    uses_pallas = "pallas_call" in str(traced.jaxpr)
    remark = ", interpreted" if uses_pallas and not hardware.is_tpu else ""
    outcome = Outcome.of_difference(difference, TOLERANCES[dtype], remark)
    if uses_pallas or not form.is_pallas or outcome.status is Status.FAILED:
        return outcome
    if hardware.is_tpu:
        return Outcome(Status.FAILED, f"the Pallas kernel was not used. The XLA fallback {outcome.detail}")
    return Outcome(Status.SKIPPED, f"the Pallas kernel needs a TPU. The XLA fallback {outcome.detail}")


def jit_on(mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
    """Compile within `shard_map`, where a model's step calls its kernels."""
    replicated = PartitionSpec()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False)
    return jax.jit(mapped, **options)


def place(mesh: Mesh, arrays: Any) -> Any:
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()))


def _largest_difference(actual: Any, expected: Any) -> float:
    """The largest absolute difference between two pytrees of arrays, or NaN if either has one."""

    def difference(a: Any, b: Any) -> np.floating:
        if a.shape != b.shape:
            raise ValueError(f"The kernel gave shape {a.shape}, and its reference {b.shape}.")
        return np.abs(np.asarray(a).astype(np.float32) - np.asarray(b).astype(np.float32)).max()

    return float(np.max(jax.tree.leaves(jax.tree.map(difference, actual, expected))))
