"""The Pallas kernel and its XLA reference against attention written out in NumPy."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax._src.pallas.mosaic.interpret import interpret_pallas_call, utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from tiny import long

from torch_tpu_bridge.errors import UnsupportedError
from torch_tpu_bridge.kernels.attention import pallas_kernel, xla_reference
from torch_tpu_bridge.kernels.attention.decode import DecodeBlocks
from torch_tpu_bridge.kernels.attention.paged import (
    UNLIMITED_WINDOW,
    AttentionConfig,
    RaggedMetadata,
    cut_into_runs,
    row_width,
)
from torch_tpu_bridge.kernels.attention.prefill import PrefillBlocks

# These programs run once, so optimising their machine code would take longer than it saves.
run_once = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
KERNELS = {
    "xla": run_once(xla_reference.ragged_paged_attention, static_argnames="attention_config"),
    "pallas": run_once(pallas_kernel.ragged_paged_attention, static_argnames=("attention_config", "blocks")),
}
LAYER = 1


def small_blocks(heads):
    """So that sequences cross blocks of tokens, chunks and buffers."""
    return pallas_kernel.Blocks(
        DecodeBlocks(heads, sequences=2, chunk=128, chunks=2),
        PrefillBlocks(heads, tokens=32, item=16, buffer=256, chunk=128),
    )


@dataclass
class Case:
    slots: tuple = ((1, 70), (0, 0), (21, 21), (1, 1), (9, 150), (1, 33))  # (new tokens, tokens in all)
    heads: int = 4
    kv_heads: int = 2
    key_size: int = 64
    value_size: int | None = None
    page_size: int = 16
    dtype: str = "float32"
    window: int | None = None
    soft_cap: float | None = None
    chunk: int | None = None
    sinks: bool = False
    alibi: bool = False
    padding: int = 5
    right_window: int = 0
    bidirectional: tuple | None = None
    cache_dtype: str | None = None  # only for compiling


def plain_attention(q, k, v, attention_config, sinks, slopes):
    group = q.shape[1] // k.shape[1]
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(group, 1)) * attention_config.scale
    if attention_config.soft_cap:
        scores = attention_config.soft_cap * np.tanh(scores / attention_config.soft_cap)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    run = np.arange(len(k)) // (attention_config.chunk or len(k))
    visible = (
        (distance >= -attention_config.right_window)
        & (distance < (attention_config.window or len(k)))
        & (run[-len(q) :, None] == run)
    )
    weights = np.exp(scores - (0 if slopes is None else slopes[:, None, None] * abs(distance))) * visible
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / total, v.repeat(group, 1))


def check(kernel, case, seed=0, poisoned=None):
    """Whatever a sequence must not read is NaN: free pages, rows past its end, rows behind its window, padding.

    A page that lies wholly behind the window has a stale entry in the page table.
    """
    rng = np.random.default_rng(seed)
    key_size, value_size, page_size = case.key_size, case.value_size or case.key_size, case.page_size
    width = row_width(key_size, value_size)
    attention_config = AttentionConfig(key_size**-0.5, case.window, case.soft_cap, case.chunk, case.right_window)
    slopes = 0.5 ** np.arange(1, case.heads + 1, dtype=np.float32) if case.alibi else None
    sinks = rng.normal(size=case.heads).astype(np.float32) if case.sinks else None
    needed = [-(-total // page_size) for _, total in case.slots]
    free = list(rng.permutation(sum(needed) + 2))
    stale_page = free.pop()
    table = np.full((len(needed), max(needed) + 1), stale_page, np.int32)
    before = np.full((2, len(free) + 1, case.kv_heads, page_size, width), np.nan, np.float32)
    after = before.copy()
    starts = np.cumsum([0, *(new for new, _ in case.slots)], dtype=np.int32)
    count = starts[-1] + case.padding
    shapes = (case.heads, key_size), (case.kv_heads, key_size), (case.kv_heads, value_size)
    inputs = [np.full((count, *shape), np.nan) for shape in shapes]
    want = np.zeros((count, case.heads, value_size))
    for slot, (new, total) in enumerate(case.slots):
        if not new:
            continue
        q, k, v = (
            rng.normal(size=(n, *shape)).astype(jnp.dtype(case.dtype)).astype(np.float64)
            for n, shape in zip((new, total, total), shapes, strict=True)
        )
        if slot == poisoned:
            v[:] = np.nan
        table[slot, : needed[slot]] = [free.pop() for _ in range(needed[slot])]
        rows = np.concatenate([k, np.zeros((total, case.kv_heads, width - key_size - value_size)), v], 2)
        computed = total - new
        first = max(computed - (case.window or total) + 1, computed - computed % (case.chunk or total), 0)
        table[slot, : first // page_size] = stale_page
        for cache, at in (before, np.arange(first, computed)), (after, np.arange(first, total)):
            cache[LAYER, table[slot, at // page_size], :, at % page_size] = rows[at]
        for array, part in zip(inputs, (q, k, v), strict=True):
            array[starts[slot] : starts[slot + 1]] = part[-new:]
        own = (
            replace(attention_config, right_window=0)
            if case.bidirectional and not case.bidirectional[slot]
            else attention_config
        )
        want[starts[slot] : starts[slot + 1]] = plain_attention(q, k, v, own, sinks, slopes)

    bidirectional = case.bidirectional and np.array(case.bidirectional, np.int32)
    sequences = RaggedMetadata(table, np.array([total for _, total in case.slots], np.int32), starts, bidirectional)
    arrays = [jnp.asarray(array, case.dtype) for array in (*inputs, before)]
    out, cache = kernel(*arrays, LAYER, sequences, sinks, slopes, attention_config=attention_config)
    assert out.dtype == case.dtype
    np.testing.assert_array_equal(np.asarray(cache, np.float32), after)
    np.testing.assert_allclose(np.asarray(out, np.float32), want, atol=2e-5 if case.dtype == "float32" else 2e-2)
    return table


CASES = {
    "grouped": Case(),
    "multi-head, size 80": Case(heads=3, kv_heads=3, key_size=80),
    "multi-query, size 96": Case(heads=7, kv_heads=1, key_size=96, dtype="bfloat16"),
    "size 256, soft cap, window": Case(key_size=256, soft_cap=2.0, window=20, dtype="bfloat16"),
    "sinks, window of one": Case(sinks=True, window=1),
    "chunks": Case(chunk=24, window=20),
    "ALiBi": Case(heads=6, alibi=True, sinks=True, soft_cap=2.0),
    "values narrower than keys": Case(key_size=192, value_size=128),
    "nothing but padding": Case(slots=((0, 0), (0, 0)), padding=16),
    "far positions": Case(slots=((3, 33_000), (1, 66_000)), heads=2, kv_heads=1, page_size=256),
    "far positions, window": Case(slots=((20, 40_000),), heads=2, kv_heads=1, window=100),
    "more heads than a block": Case(slots=((40, 45), (1, 20)), heads=24, kv_heads=24, key_size=256),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_matches_plain_attention(kernel, case):
    check(KERNELS[kernel], CASES[case])


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 550, "sinks": True, "alibi": True, "page_size": 48}, {"right_window": 140}, {"chunk": 700}],
)
def test_the_reference_takes_a_long_prefill_in_large_blocks_and_its_end_in_small_ones(options):
    check(KERNELS["xla"], Case(slots=((1, 70), (300, 900), (130, 130), (40, 200)), **options))


def test_a_right_window_within_chunks_is_refused():
    with pytest.raises(UnsupportedError, match="chunked and bidirectional"):
        AttentionConfig(1.0, chunk=24, right_window=5)


@pytest.mark.parametrize("seed", [0, 1, *map(long, range(2, 12))])
@pytest.mark.parametrize("kernel", KERNELS)
def test_matches_plain_attention_on_random_batches(kernel, seed):
    rng = np.random.default_rng(seed)
    new = [int(rng.choice([0, 1, 1, rng.integers(2, 50)])) for _ in range(6)]
    kv_heads = int(rng.choice([1, 2, 4]))
    case = Case(
        slots=tuple((n, n + int(rng.choice([0, rng.integers(600)]))) for n in new),
        heads=kv_heads * int(rng.choice([1, 3, 4, 8])),
        kv_heads=kv_heads,
        key_size=int(rng.choice([16, 64, 80, 128])),
        page_size=int(rng.choice([16, 32, 128])),
        dtype=str(rng.choice(["float32", "bfloat16"])),
        window=rng.choice([None, int(rng.integers(1, 300))]),
        soft_cap=rng.choice([None, 3.0]),
        sinks=bool(rng.integers(2)),
        padding=int(rng.integers(1, 40)),
        chunk=rng.choice([None, None, int(rng.integers(1, 300))]),
        alibi=bool(rng.integers(2)),
    )
    blocks = small_blocks(min(kv_heads, 2))
    check(partial(KERNELS[kernel], blocks=blocks) if kernel == "pallas" else KERNELS[kernel], case, seed)


@pytest.mark.parametrize(
    "options",
    [
        {"right_window": UNLIMITED_WINDOW, "bidirectional": (1, 0, 1, 1, 1)},
        {"right_window": 20, "window": 21},
        {"right_window": UNLIMITED_WINDOW},
    ],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_attends_both_ways(kernel, options):
    case = Case(slots=((3, 3), (20, 30), (1, 9), (0, 0), (70, 290)), **options)
    check(partial(KERNELS[kernel], blocks=small_blocks(2)) if kernel == "pallas" else KERNELS[kernel], case)


@pytest.mark.parametrize(
    "slots",
    [
        ((3, 3), (20, 30), (1, 9), (0, 0), (40, 290), (1, 140), (5, 5)),
        ((0, 0), (0, 0), (0, 0), (1, 9), (7, 8), (0, 0), (0, 0)),
    ],
    ids=["the last calls overlap", "empty slots at both ends"],
)
def test_takes_more_slots_than_fit_smem_in_several_calls(slots):
    case = Case(slots=slots, right_window=UNLIMITED_WINDOW, bidirectional=(1, 0, 1, 1, 1, 0, 0))
    check(partial(KERNELS["pallas"], blocks=small_blocks(2)._replace(slots=3)), case)


@pytest.mark.parametrize("kernel", KERNELS)
def test_stores_the_rows_of_runs_that_share_a_tile(kernel):
    """As for Gemma 3, where an image's tokens and the text around them are in slots of their own."""

    def in_runs(q, k, v, cache, layer, sequences, *per_head, **options):
        runs = cut_into_runs(jax.tree.map(jnp.asarray, sequences), jnp.arange(len(q)) // 5 % 2)
        return KERNELS[kernel](q, k, v, cache, layer, runs, *per_head, **options)

    check(in_runs, Case())


@pytest.mark.parametrize("kernel", KERNELS)
def test_nan_in_one_sequence_stays_there(kernel):
    check(KERNELS[kernel], Case(), poisoned=2)


@pytest.mark.parametrize(
    "options",
    [{"window": 300}, {"window": 20, "page_size": 256, "dtype": "bfloat16"}, {"chunk": 100}],
    ids=["window over several chunks", "window within a long page", "chunked attention"],
)
@pytest.mark.parametrize(
    "slots", [((1, 320), (1, 5), (1, 430), (1, 700)), ((40, 470), (3, 3))], ids=["decode", "prefill"]
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_nan_behind_the_window_does_not_reach_the_result(kernel, slots, options):
    """The windows begin in the middle of a page, so the page is read and its first rows are masked."""
    case = Case(slots=slots, **options)
    fits_small_blocks = kernel == "pallas" and case.page_size <= 128
    check(partial(KERNELS[kernel], blocks=small_blocks(2)) if fits_small_blocks else KERNELS[kernel], case)


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (300, 400)])
def test_decode_reads_each_page_that_it_needs_once_and_no_other(window, chunk, monkeypatch):
    lengths, page_size, reads = (1, 32, 33, 0, 128, 129, 331, 332, 400, 401, 790), 32, Counter()

    class Counted(interpret_pallas_call.DMA):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            source = utils.to_range(self.src_transforms)
            if len(source) == 5 and source[3].stop - source[3].start == page_size:  # storing a row reads half a page
                reads.update((source[1], head) for head in range(source[2].start, source[2].stop))

    monkeypatch.setattr(interpret_pallas_call, "DMA", Counted)
    case = Case(tuple((min(n, 1), n) for n in lengths), kv_heads=4, page_size=page_size, window=window, chunk=chunk)
    table = check(partial(KERNELS["pallas"], blocks=small_blocks(2)), case)
    needed = {
        table[slot, key // page_size]
        for slot, n in enumerate(lengths)
        for key in range(n)
        if not window or (n - key <= window and key // chunk == (n - 1) // chunk)
    }
    assert reads == {(page, head): 1 for page in needed for head in range(4)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_the_twin_does_no_work_in_proportion_to_the_cache(dtype):
    def cost(pages):
        new = jax.ShapeDtypeStruct((16, 2, 64), dtype if dtype == "float32" else "bfloat16")
        sequences = RaggedMetadata(jnp.zeros((4, pages // 4), "int32"), jnp.zeros(4, "int32"), jnp.zeros(5, "int32"))
        options = {"attention_config": AttentionConfig(1.0), "bytes_of": "float8_e4m3fn" if dtype == "uint8" else None}
        step = jax.jit(partial(xla_reference.ragged_paged_attention, **options), donate_argnums=3)
        cache = jax.ShapeDtypeStruct((2, pages, 2, 16, 128), dtype)
        compiled = step.lower(new, new, new, cache, LAYER, sequences).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]

    assert cost(40_000) == pytest.approx(cost(400), rel=0.05)


TPU_SHAPES = {
    "llama": Case(heads=8, kv_heads=2, key_size=128, page_size=128, dtype="bfloat16"),
    "gemma": Case(heads=16, kv_heads=8, key_size=256, page_size=64, dtype="bfloat16", window=4096, soft_cap=50.0),
    "odd": Case(heads=21, kv_heads=3, key_size=80, sinks=True, alibi=True, chunk=1000),
    "small heads": Case(heads=32, kv_heads=32, key_size=64, dtype="bfloat16"),
    "long": Case(heads=8, kv_heads=1, key_size=128, dtype="bfloat16"),
    "two-way": Case(heads=48, kv_heads=48, dtype="bfloat16", right_window=UNLIMITED_WINDOW),
    "fp8": Case(heads=8, kv_heads=2, key_size=128, page_size=128, dtype="bfloat16", cache_dtype="float8_e4m3fn"),
    "int8": Case(heads=8, kv_heads=2, key_size=64, page_size=32, dtype="bfloat16", cache_dtype="int8"),
}
CHIPS = "v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("topology", "shape"),
    [(chip, shape) for chip in CHIPS for shape in TPU_SHAPES],
)
def test_compiles_for_tpus_and_updates_the_cache_in_place(topology, shape):
    """256 sequences of 131,072 tokens, or 16 of a million: a page table larger than any chip's SMEM."""
    case, tokens = TPU_SHAPES[shape], 512
    slots, context = (16, 2**20) if shape == "long" else (256, 2**17)
    devices = tiny.tpu_devices(topology)[:4]
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))

    def array(shape, dtype=case.dtype, axis=None):
        spec = P() if axis is None else P(*[None] * axis, "model")
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    q, kv = (array((tokens, 4 * heads, case.key_size), axis=1) for heads in (case.heads, case.kv_heads))
    width = row_width(case.key_size, case.key_size)
    cache = array(
        (8, 65_536 // case.page_size, 4 * case.kv_heads, case.page_size, width), case.cache_dtype or case.dtype, 2
    )
    table = array((slots, context // case.page_size), "int32")
    sequences = RaggedMetadata(table, array((slots,), "int32"), array((slots + 1,), "int32"))
    sinks = array((4 * case.heads,), axis=0) if case.sinks else None
    args = q, kv, kv, cache, array((), "int32"), sequences, sinks, sinks if case.alibi else None
    step = jax.shard_map(
        partial(
            pallas_kernel.ragged_paged_attention,
            attention_config=AttentionConfig(0.1, case.window, case.soft_cap, case.chunk, case.right_window),
        ),
        mesh=mesh,
        in_specs=jax.tree.map(lambda a: a.sharding.spec, args),
        out_specs=(q.sharding.spec, cache.sharding.spec),
        check_vma=False,
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(step, donate_argnums=3).lower(*args).compile()
    memory, cache_bytes = compiled.memory_analysis(), cache.size * cache.dtype.itemsize // 4
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 3
    assert memory.alias_size_in_bytes == cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes // 8
