"""Every Pallas kernel in every form. A row of `FORMS` puts one through all the checks of `kernels/test_for_tpus.py`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import recurrences

from torch_tpu_bridge.kernels.arrays import ceil_div, saturate
from torch_tpu_bridge.kernels.attention import pallas_kernel, sparse, xla_reference
from torch_tpu_bridge.kernels.attention.packed import packed_attention
from torch_tpu_bridge.kernels.attention.paged import (
    UNLIMITED_WINDOW,
    AttentionConfig,
    RaggedMetadata,
    cut_into_runs,
    row_width,
)
from torch_tpu_bridge.kernels.grouped_matmul import expert_mlp, grouped_matmul, unfused_expert_mlp
from torch_tpu_bridge.kernels.matmul.columns import Matrices
from torch_tpu_bridge.kernels.matmul.dense import quantized_matmul
from torch_tpu_bridge.kernels.matmul.experts import ExpertLayers
from torch_tpu_bridge.kernels.quantized import Extent, Quantized
from torch_tpu_bridge.kernels.recurrent import pallas_kernel as recurrent_kernel
from torch_tpu_bridge.kernels.recurrent import xla_reference as recurrent_reference
from torch_tpu_bridge.tools.bench.matrices import random_quantized, swiglu
from torch_tpu_bridge.weights.quantization.formats import FP8, MXFP4, NVFP4
from torch_tpu_bridge.weights.quantization.host import Encoding

TOKENS = 65_536  # Qwen2.5-VL's largest vision bucket, and a large `--max-num-batched-tokens`
shaped = jax.ShapeDtypeStruct


class Form(NamedTuple):
    """A kernel with its static arguments bound.

    Attributes:
        function: Takes pytrees of arrays. It is traced where `pltpu.is_tpu_device()` holds, and must then call Pallas.
        reference: Takes the same, and is run on the CPU.
        large: The shapes of its arguments on one device, at the largest sizes that a warm-up reaches.
        small: Makes arguments for the interpreter from a NumPy generator. They should give both cores work.
        tolerance: How far a result may be from the reference's.
    """

    function: Callable
    reference: Callable
    large: tuple
    small: Callable[[np.random.Generator], tuple]
    tolerance: float = 3e-2


def normal(rng, shape, dtype):
    return saturate(rng.normal(size=shape).astype("f"), dtype)


def attention(
    heads,
    kv_heads,
    key_size,
    value_size,
    *,
    page_size=128,
    tokens=TOKENS,
    slots=1024,
    context=2**17,
    dtype="bfloat16",
    cache_dtype=None,
    per_head=False,
    in_runs=False,
    **settings,
):
    """Ragged paged attention. `per_head` gives it sinks and slopes, and `in_runs` a slot for each token."""
    config = AttentionConfig(key_size**-0.5, **settings)
    width = row_width(key_size, 0 if config.latent else value_size)

    def call(module, q, k, v, cache, metadata, bidirectional, options):
        metadata = cut_into_runs(metadata, bidirectional) if in_runs else metadata
        v = k[..., -value_size:] if config.latent else v
        return module.ragged_paged_attention(q, k, v, cache, 1, metadata, **options, attention_config=config)

    def shapes(tokens, slots, context):
        pages = ceil_div(context, page_size)
        options = dict.fromkeys(["sinks", "slopes"] if per_head else [], shaped((heads,), "float32"))
        if cache_dtype:
            options["scales"] = shaped((kv_heads, 3), "float32")
        return (
            shaped((tokens, heads, key_size), dtype),
            shaped((tokens, kv_heads, key_size), dtype),
            shaped((tokens, kv_heads, value_size), dtype),
            shaped((2, 4 * pages, kv_heads, page_size, width), cache_dtype or dtype),
            RaggedMetadata(shaped((slots, pages), "int32"), shaped((slots,), "int32"), shaped((slots + 1,), "int32")),
            shaped((tokens,), "int32"),
            options,
        )

    def small(rng):
        """Two decodes and two prefills."""
        *arrays, metadata, _, options = shapes(32, 4, 160)
        table = rng.permutation(metadata.page_table.size).reshape(4, -1).astype("i")
        metadata = RaggedMetadata(table, np.int32([70, 19, 1, 150]), np.int32([0, 1, 20, 21, 30]))
        bidirectional = np.int32(np.arange(32) // 8 == 1)
        options = {name: rng.uniform(0.5, 1, x.shape).astype("f") for name, x in options.items()}
        return *(normal(rng, x.shape, x.dtype) for x in arrays), metadata, bidirectional, options

    large = shapes(tokens, slots, context)
    tolerance = 2e-5 if dtype == "float32" else 3e-2
    return Form(partial(call, pallas_kernel), partial(call, xla_reference), large, small, tolerance)


def sparse_attention(heads, key_size, value_size):
    """Latent attention to what an indexer chose. Its writes and its early tokens take the Pallas kernels."""
    dense = attention(heads, 1, key_size, value_size, latent=True)
    config = AttentionConfig(key_size**-0.5, latent=True)

    def call(kernel, q, k, _, cache, metadata, *__):
        batch = sparse.split_batch(metadata, len(q), 12)
        chosen, cache = sparse.choose_keys(q, k, q[..., 0], cache, 0, batch, top_k=12, kernel=kernel)
        v = k[..., -value_size:]
        return sparse.sparse_attention(q, k, v, chosen, cache, 1, batch, attention_config=config, kernel=kernel)

    return dense._replace(function=partial(call, "pallas"), reference=partial(call, "xla"))


def vision_attention(heads, size, slots):
    """A vision tower's attention over `slots` windows or images."""
    config = AttentionConfig(size**-0.5, right_window=UNLIMITED_WINDOW)
    return Form(
        partial(packed_attention, pallas_kernel.ragged_paged_attention, config),
        partial(packed_attention, xla_reference.ragged_paged_attention, config),
        (*[shaped((TOKENS, heads, size), "bfloat16")] * 3, shaped((slots + 1,), "int32")),
        lambda rng: (*normal(rng, (3, 48, 2, size), "bfloat16"), np.int32([0, 20, 21, 48, 48])),
    )


def experts(count, inputs, outputs, dtype, *, tokens=TOKENS, transposed=False):
    """The grouped matmul, on a stack of layers in which each token takes eight experts."""

    def call(x, weights, chosen):
        return grouped_matmul(x, weights, chosen, layer=1, transposed=transposed)

    def weights(count, inputs, outputs):
        return (2, count, inputs, outputs) if transposed else (2, count, outputs, inputs)

    def small(rng):
        """With two blocks of outputs, one for each core."""
        x = normal(rng, (9, 2, 128), dtype) / 16
        return x, normal(rng, weights(3, 128, 2304), dtype), rng.integers(4, size=(9, 2), dtype="i")

    large = (
        shaped((tokens, 8, inputs), dtype),
        shaped(weights(count, inputs, outputs), dtype),
        shaped((tokens, 8), "int32"),
    )
    return Form(call, call, large, small, 2e-5 if dtype == "float32" else 3e-2)


def stacked_shapes(stack, inputs, outputs, encoding, dtype, int8_inputs=False):
    """The shapes of a stack of `[in, out]` matrices, which are tiled if they have an `encoding`."""
    if not encoding:
        return shaped((*stack, inputs, outputs), dtype)
    like = random_quantized(np.random.default_rng(0), (encoding.group or 1, 1), encoding, dtype, int8_inputs)
    like = replace(like, unpadded=Extent(inputs, outputs, inputs // (encoding.group or inputs)))
    parts = {name: shaped((*stack, *sizes), getattr(like, name).dtype) for name, sizes in like.tiled_shapes().items()}
    return replace(like, **parts)


def untiled(tree):
    """Its quantized matrices as the XLA reference takes them."""
    is_quantized = lambda x: isinstance(x, Quantized)  # noqa: E731
    return jax.tree.map(lambda x: x.trimmed() if is_quantized(x) else x, tree, is_leaf=is_quantized)


def linear(inputs, outputs, encoding, dtype="bfloat16", *, tokens=TOKENS, int8_inputs=False):
    """The quantized matmul, on a stack of layers."""

    def small(rng):
        """With a block of outputs for each core."""
        matrix = random_quantized(rng, (2, 256, 200), encoding, dtype, int8_inputs)
        return normal(rng, (5, 256), dtype), matrix, np.int32(1)

    def reference(x, matrix, layer):
        return matrix[layer].multiply(x)

    stack = stacked_shapes((2,), inputs, outputs, encoding, dtype, int8_inputs)
    large = shaped((tokens, inputs), dtype), stack, shaped((), "int32")
    return Form(quantized_matmul.__wrapped__, reference, large, small, 2e-5 if dtype == "float32" else 4e-2)


def quantized_experts(count, inputs, outputs, encoding, *, tokens=TOKENS, int8_inputs=False):
    """The grouped matmul of quantized weights."""

    def call(x, weights, chosen):
        return grouped_matmul.__wrapped__(x, weights, chosen, layer=1, transposed=True)

    def small(rng):
        """Expert 0 has no token, expert 2 spans the two cores' tiles, and 3 is another device's."""
        weights = random_quantized(rng, (2, 3, 256, 200), encoding, "bfloat16", int8_inputs)
        return normal(rng, (90, 2, 256), "bfloat16"), weights, rng.choice(np.int32([1, 2, 2, 3]), (90, 2))

    stack = stacked_shapes((2, count), inputs, outputs, encoding, "bfloat16", int8_inputs)
    large = shaped((tokens, 8, inputs), "bfloat16"), stack, shaped((tokens, 8), "int32")
    return Form(call, lambda *arguments: call(*untiled(arguments)), large, small, 4e-2)


def fused_experts(
    count, hidden, width, encoding, dtype="bfloat16", *, tokens=TOKENS, interleaved=False, ids=(1, 2, 2, 3)
):
    """An expert's projections and SwiGLU in one kernel. In the small case, tokens choose among `ids`, of 3 experts."""

    def layers(matrices, bias, hidden, width):
        up, down = (Matrices(matrices(*sizes), 1, True) for sizes in ((hidden, 2 * width), (width, hidden)))
        return ExpertLayers(down, (up,), (bias,) * interleaved, swiglu(width, dtype, interleaved))

    def small(rng):
        def matrices(*sizes):
            if encoding:
                return random_quantized(rng, (2, 3, *sizes), encoding, dtype)
            return saturate(rng.normal(size=(2, 3, *sizes)).astype("f") * sizes[0] ** -0.5, dtype)

        rows = min(tokens, 130)
        sizes = (256, 256) if width % 128 == 0 else (160, 96)
        experts = layers(matrices, normal(rng, (3, 2 * sizes[1]), dtype) / 4, *sizes)
        gates = rng.random((rows, 2), "f") / 2
        return normal(rng, (rows, sizes[0]), dtype), experts, rng.choice(np.int32(ids), (rows, 2)), gates

    def reference(*arguments):
        return unfused_expert_mlp(*untiled(arguments))

    def shapes(*sizes):
        return stacked_shapes((2, count), *sizes, encoding, dtype)

    experts = layers(shapes, shaped((count, 2 * width), dtype), hidden, width)
    large = shaped((tokens, hidden), dtype), experts, shaped((tokens, 8), "int32"), shaped((tokens, 8), dtype)
    return Form(expert_mlp.__wrapped__, reference, large, small, 2e-5 if dtype == "float32" else 4e-2)


def recurrent(name, case, key_heads, heads, *sizes, dtype="bfloat16", tolerance=3e-2):
    """The recurrent kernels' function `name`, on arguments that `case` makes."""

    def arguments(rng, lengths, key_heads, heads):
        tokens = sum(lengths) + 4
        segments = recurrences.place(rng, lengths, tokens)
        *inputs, state, layer, segments = case(rng, segments, tokens, key_heads, heads, *sizes, dtype=dtype)
        return *inputs, np.nan_to_num(state), np.int32(layer), segments

    def small(rng):
        """Two decodes and two prefills, with a head for each core."""
        return arguments(rng, [1, 130, 0, 1, 5], 1, 2)

    *inputs, state, layer, segments = arguments(np.random.default_rng(0), [1], key_heads, heads)
    large = (
        *(shaped((TOKENS, *x.shape[1:]) if x.ndim > 1 else x.shape, x.dtype) for x in inputs),
        shaped((2, 256, *state.shape[2:]), state.dtype),
        layer,
        jax.tree.map(lambda x: shaped((TOKENS,), x.dtype), segments),
    )
    # Not the jitted function, which would keep the interpreter's settings of its first call.
    return Form(
        getattr(recurrent_kernel, name).__wrapped__, getattr(recurrent_reference, name), large, small, tolerance
    )


delta_rule = partial(recurrent, "gated_delta_rule", recurrences.delta_case)
mamba2 = partial(recurrent, "mamba2_scan", recurrences.mamba2_case)

FORMS = {
    "attention": attention(32, 8, 128, 128),
    "attention, float32, every mask and bias": attention(
        6, 2, 80, 80, page_size=16, dtype="float32", per_head=True, window=100, chunk=120, soft_cap=30.0
    ),
    "attention, fp8 cache, ten million keys": attention(
        10, 2, 128, 128, context=10 * 2**20, cache_dtype="float8_e4m3fn"
    ),
    "attention, int8 cache, a sequence a token": attention(
        8, 1, 64, 64, page_size=32, slots=TOKENS, cache_dtype="int8"
    ),
    "attention, latent": attention(16, 1, 576, 512, latent=True),
    "attention, sparse": sparse_attention(4, 192, 128),
    "attention, bidirectional runs": attention(
        4, 2, 256, 256, in_runs=True, window=1024, right_window=UNLIMITED_WINDOW
    ),
    "attention, read only": attention(20, 20, 64, 64, context=1500, read_only=True, right_window=UNLIMITED_WINDOW),
    "attention, vision windows": vision_attention(16, 80, slots=4099),
    "experts": experts(256, 7168, 4096, "bfloat16"),
    "experts, float32, transposed": experts(128, 2880, 2880, "float32", transposed=True),
    "quantized matmul, AWQ": linear(14336, 4096, Encoding("int4", 128, True, scale_dtype="float16"), tokens=16),
    "quantized matmul, act-order, float32": linear(1024, 576, Encoding("int4", 32, True, True), "float32"),
    "quantized matmul, w8a8": linear(4096, 14336, Encoding("int8"), int8_inputs=True),
    "quantized experts, NVFP4": quantized_experts(128, 1536, 4096, NVFP4),
    "fused experts, fp8 blocks": fused_experts(128, 2048, 768, FP8._replace(group=128)),
    "fused experts, MXFP4, decode": fused_experts(32, 2880, 2880, MXFP4, tokens=16, interleaved=True),
    "fused experts, plain, none active": fused_experts(128, 2048, 192, None, tokens=64, ids=[3]),
    "delta rule": delta_rule(16, 32, 128, 128, False),
    "delta rule, float32, padded heads": delta_rule(30, 30, 96, 192, False, dtype="float32", tolerance=2e-5),
    "delta rule, a decay for each channel": delta_rule(32, 32, 128, 128, True),
    "mamba2": mamba2(8, 128, 80, 256, tolerance=0.12),  # its results reach 15, and the others' 4
}
