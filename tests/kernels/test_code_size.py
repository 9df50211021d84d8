"""How much code the kernels hand the compiler, what buckets share, and the loops that keep the prefill kernel small."""

from collections import defaultdict
from functools import partial

import jax
import kernel_size
import mosaic
import mosaic_ops
import numpy as np
from jax.extend.core import jaxprs_in_params
from kernel_table import TOKENS, attention, delta_rule, normal, shaped

from torch_tpu_bridge.kernels.attention import pallas_kernel, xla_reference
from torch_tpu_bridge.kernels.attention.decode import DecodeBlocks
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig, RaggedMetadata
from torch_tpu_bridge.kernels.attention.prefill import PrefillBlocks

LLAMA = partial(attention, 8, 2, 128, 128, slots=256, context=8192)  # Llama 3 8B on each of four devices


def test_llamas_kernels_stay_small_and_their_inner_loops_do_no_more_work(old_jaxlib):
    """With its two heads unrolled, the prefill kernel would have 20,474 operations, and 9.84 in a full trip."""
    figures = kernel_size.attention_figures("ours", "v6e", [8, 2], old_jaxlib)
    assert figures["Prefill"] <= 20_474 // 2
    assert figures["In all"] <= 21_500
    assert 5.5 < figures["Full prefill trip"] <= 9.84  # the softmax alone takes 5.5
    assert figures["Full prefill trip"] < figures["Masked prefill trip"] <= 14.4
    assert figures["Full decode trip"] <= 2.52


def test_a_trip_repeats_static_loops_takes_longer_branches_and_skips_dynamic_loops():
    module = mosaic_ops.read("""
        "func.func"() ({
        ^bb0(%arg0: i32, %arg1: i1):
          %0 = "arith.constant"() <{value = 0 : i32}> : () -> i32
          %1 = "arith.constant"() <{value = 1 : i32}> : () -> i32
          %2 = "arith.constant"() <{value = 3 : i32}> : () -> i32
          "scf.if"(%arg1) ({
            "scf.for"(%0, %arg0, %1) ({
              %3 = "math.tanh"(%0) : (f32) -> f32
            }) : (i32, i32, i32) -> ()
          }, {
            "scf.for"(%0, %2, %1) ({
              %4 = "math.exp2"(%0) : (f32) -> f32
            }) : (i32, i32, i32) -> ()
          }) : (i1) -> ()
        }) : () -> ()
    """)
    assert module.size == 9
    assert module.trip() == {"arith.constant": 3, "scf.if": 1, "scf.for": 1, "math.exp2": 3}
    assert [loop.size for loop in module.loops_with("math.tanh")] == [2]


def count_traces(function, buckets):
    """How many times each kernel's body is traced for all these arguments, by its name."""
    bodies = defaultdict(set)

    def visit(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                bodies[equation.params["name"]].add(equation.params["jaxpr"])
            else:
                for inner in jaxprs_in_params(equation.params):
                    visit(inner)

    with mosaic.on_chip("v6e"):
        for arguments in buckets:
            visit(jax.make_jaxpr(function)(*arguments).jaxpr)
    return {name: len(traces) for name, traces in bodies.items()}


def test_large_buckets_share_the_traces_of_both_attention_kernels():
    traces = count_traces(LLAMA().function, [LLAMA(tokens=tokens).large for tokens in (512, 1024, 2048)])
    assert traces[kernel_size.PREFILL] == traces[kernel_size.DECODE] == 1


def test_large_buckets_hand_the_compiler_the_same_attention_kernels():
    rows = LLAMA(tokens=1024), LLAMA(tokens=2048)
    first, second = (set(mosaic.lower(row.function, row.large, "v6e")) for row in rows)
    assert {kernel.name for kernel in first & second} == {kernel_size.PREFILL, kernel_size.DECODE}


def test_large_buckets_share_the_traces_of_the_recurrent_kernels():
    row = delta_rule(1, 1, 128, 128, False)

    def bucket(tokens):
        return jax.tree.map(lambda x: shaped([tokens if n == TOKENS else n for n in x.shape], x.dtype), row.large)

    assert count_traces(row.function, map(bucket, (512, 2048))) == {"delta_rule_prefill": 1, "delta_rule_decode": 1}


def test_prefill_loops_over_heads_and_slabs_and_stops_at_the_last_token():
    """An item has two slabs. One prefill begins in the second, and has an unmasked buffer. A block is padding."""
    rng = np.random.default_rng(0)
    shapes = (130, 32, 64), (130, 2, 64), (130, 2, 64), (1, 6, 2, 128, 128)
    metadata = RaggedMetadata(np.int32([[4, 0, 0], [2, 5, 1]]), np.int32([50, 300]), np.int32([0, 50, 70]))
    sinks, slopes = rng.uniform(0, 1, (2, 32)).astype("f") * np.float32([[4], [0.02]])
    arguments = *(normal(rng, shape, "float32") for shape in shapes), 0, metadata, sinks, slopes
    prefill = PrefillBlocks(heads=2, tokens=64, item=32, buffer=256, chunk=128, batched_heads=1)
    blocks = pallas_kernel.Blocks(DecodeBlocks(heads=2, sequences=2, chunk=128, chunks=1), prefill)
    config = AttentionConfig(0.125)
    kernel = partial(pallas_kernel.ragged_paged_attention, attention_config=config, blocks=blocks)
    reference = partial(xla_reference.ragged_paged_attention, attention_config=config)
    mosaic.check_on_two_cores(kernel, reference, arguments, 2e-5)
