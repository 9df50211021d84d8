"""Compile our attention kernel, JAX's and tokamax's for absent TPUs, and count the bundles in their inner loops.

    uv pip install tokamax==0.0.18 && python benchmarks/kernel.py
    python benchmarks/kernel.py --chips v6e --kernels ours jax --cases decode

A batch's figure is the bundles of each inner loop times its trips, over the batch's KV tokens. A full trip's is the
bundles of one trip that has no padding or mask to spare, for each key (in prefill, for each key and 128 queries).
docs/kernels.md has the method. tokamax takes minutes for each chip.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import bundles
import jax
from jax.pallas import cdiv
from jax.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_tpu_bridge.kernels.arrays import LANES
from torch_tpu_bridge.kernels.attention import pallas_kernel
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig, RaggedMetadata
from torch_tpu_bridge.kernels.attention.prefill import aligned_tokens
from torch_tpu_bridge.tools.slices import Slice

TOKENS, SLOTS, CONTEXT, PAGE, SIZE, PAGES = 2048, 64, 8192, 128, 128, 4096
CHIPS = {"v5e": "v5e-4", "v6e": "v6e-4", "7x": "tpu7x-8"}

type Batch = list[tuple[int, int]]  # (new tokens, tokens in all)
_DECODES = [(1, 255 + 125 * i) for i in range(SLOTS)]
CASES = {
    "decode": _DECODES,
    "prefill": [(TOKENS, CONTEXT)],
    "mixed": [*_DECODES[::2], (1024, 4096), (700, 700), (292, 1500)],
}


class Cost(NamedTuple):
    """A batch's bundles, a full trip's bundles for a key in decode and for a query and key in prefill, and blocks."""

    batch: Callable[[Batch], float]
    decode: float
    prefill: float
    blocks: str


class Trips(NamedTuple):
    """What a trip of each inner loop does, as if for all heads: keys in decode, and queries times keys in prefill."""

    decode: float
    prefill: float
    masked: float | None = None


class Kernel(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cost: Callable[[Path], Cost]
    trips: Trips | None = None


def array(*shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(jax.sharding.get_mesh(), PartitionSpec()))


ints = partial(array, dtype="int32")


def ours(heads: int, kv_heads: int) -> Kernel:
    group, new, cache = heads // kv_heads, array(TOKENS, kv_heads, SIZE), array(1, PAGES, kv_heads, PAGE, 2 * SIZE)
    sequences = RaggedMetadata(ints(SLOTS, CONTEXT // PAGE), ints(SLOTS), ints(SLOTS + 1))
    vmem = pltpu.get_tpu_info().vmem_capacity_bytes
    d, p, _ = pallas_kernel.choose_blocks(TOKENS, group, cache, sequences.page_table.shape, vmem, 1)
    trips = Trips(
        d.chunks * d.chunk * d.heads / kv_heads,
        p.item * p.buffer * p.heads / kv_heads,
        p.item * p.chunk * p.batched_heads / kv_heads,
    )

    def cost(dump: Path) -> Cost:
        step = bundles.inner_loop(bundles.find(dump, "paged_decode"))
        short, clear = step.loops
        buffer = bundles.inner_loop(bundles.find(dump, "ragged_paged_attention"))
        # Each branch has a loop over heads, unless one pass takes them all. Only the masked one clears rows.
        passes = p.heads // p.batched_heads
        (clear_masked,) = (loop for loop in buffer.loops if not loop.has("vmatmul"))
        around = [loop for loop in buffer.loops if clear_masked in loop.loops]
        masked_heads, masked = around[0], around[-1]
        unmasked_heads = sum(loop.size for loop in buffer.loops if loop not in (*around, clear_masked))
        # With the few bundles that set up the masked branch.
        whole = buffer.size - masked_heads.size + (passes - 1) * unmasked_heads
        setup = buffer.own + passes * (masked_heads.size - masked.size)

        def decodes(lengths: list[int]) -> int:
            steps = cdiv(sum(cdiv(length, d.chunk) for length in lengths), d.chunks)
            cleared = steps * d.chunks * d.chunk // LANES - sum(length // LANES for length in lengths)
            shorts = steps * d.chunks - sum(length // d.chunk for length in lengths)
            return steps * (step.size - short.size) + shorts * (short.size - clear.size) + cleared * clear.size

        def item(position: int, end: int) -> int:
            unmasked = max(position, 0) // p.buffer
            chunks = cdiv(end - unmasked * p.buffer, p.chunk)
            cleared = cdiv(end, p.chunk) * p.chunk // LANES - end // LANES
            edge = chunks * (masked.size - clear_masked.size) + cleared * clear_masked.size
            return unmasked * whole + (cdiv(end, p.buffer) - unmasked) * setup + passes * edge

        def batch(slots: Batch) -> int:
            total = 0
            for (count, length), end in zip(slots, accumulate(count for count, _ in slots), strict=True):
                start = end - count
                while count > 1 and start < end:
                    first = min(start - start % aligned_tokens(group), start - start % p.tokens + p.tokens - p.item)
                    start = min(end, first + p.item)
                    total += item(length - end + first, length - end + start)
            return total * kv_heads // p.heads + decodes([n for count, n in slots if count == 1]) * kv_heads // d.heads

        return Cost(
            batch,
            (step.size - short.size) / trips.decode,
            whole / trips.prefill,
            f"{d.chunks} x {d.chunk} keys; {p.item} queries x {p.buffer} keys",
        )

    def function(cache: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *rest: Any) -> Any:
        return pallas_kernel.ragged_paged_attention(q, k, v, cache, *rest, attention_config=AttentionConfig(SIZE**-0.5))

    return Kernel(function, (cache, array(TOKENS, heads, SIZE), new, new, ints(), sequences), cost, trips)


def from_jax(heads: int, kv_heads: int, pages: int | None = None) -> Kernel:
    """It stores no rows, so a scatter does. Without `pages` it has the blocks that it would choose on the chip."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel, tuned_block_sizes

    chip, dtype = pltpu.get_tpu_info(), jax.numpy.dtype("bfloat16")
    block_heads, rows = kernel.get_min_heads_per_blk(heads, 2 * kv_heads, dtype, dtype)
    with mock.patch.object(jax, "devices", return_value=list(jax.sharding.get_mesh().devices.flat)):
        key = dtype, dtype, block_heads, rows // 2, SIZE, PAGE, TOKENS, CONTEXT // PAGE
        default_pages, queries = tuned_block_sizes.get_tuned_block_sizes(*key)
    keys = (pages or default_pages) * PAGE

    def function(cache: jax.Array, q: jax.Array, new: jax.Array, at: jax.Array, *sequences: jax.Array) -> Any:
        cache = cache.at[at // PAGE, at % PAGE].set(new)
        blocks = {"num_kv_pages_per_block": keys // PAGE, "num_queries_per_block": queries}
        options = {"sm_scale": SIZE**-0.5, "vmem_limit_bytes": chip.vmem_capacity_bytes * 7 // 8}
        return kernel.ragged_paged_attention(q, cache, *sequences, **blocks, **options), cache

    def cost(dump: Path) -> Cost:
        trip = bundles.inner_loop(bundles.find(dump, "ragged_paged_attention_kernel")).size * heads // block_heads

        def batch(slots: Batch) -> int:
            """Each block of queries passes over all the keys of each sequence that it touches."""
            spans = zip(slots, accumulate(count for count, _ in slots), strict=True)
            return trip * sum(
                (cdiv(end, queries) - (end - count) // queries) * cdiv(n, keys) for (count, n), end in spans
            )

        return Cost(batch, trip / keys, trip / (queries * keys), f"{queries} queries x {keys} keys")

    arrays = array(PAGES, PAGE, 2 * kv_heads, SIZE), array(TOKENS, heads, SIZE), array(TOKENS, 2 * kv_heads, SIZE)
    tables = ints(TOKENS), ints(SLOTS), ints(SLOTS, CONTEXT // PAGE), ints(SLOTS + 1), ints(1)
    share = block_heads / heads
    return Kernel(function, (*arrays, *tables), cost, Trips(keys * share, queries * keys * share))


def from_tokamax(heads: int, kv_heads: int) -> Kernel:
    from tokamax._src.ops.batched_rpa.kernel import wrapper

    def function(cache: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *sequences: jax.Array) -> Any:
        return wrapper.ragged_paged_attention(q, k, v, cache, *sequences, sm_scale=SIZE**-0.5)

    def loop(path: Path) -> tuple[int, ...]:
        """The bundles of a trip, leaving out all its branches, then its tiles, and a tile's queries and keys."""
        return bundles.inner_loop(path).own, *map(int, re.findall(r"-b(\d+)-q(\d+)-k(\d+)", path.name)[0])

    def total(slots: Batch, trip: int, tiles: int, queries: int, keys: int) -> int:
        """Tiles are taken to be packed perfectly into trips, and those above the diagonal to be skipped."""
        ends = (min(end, n) for count, n in slots for end in range(n - count + queries, n + queries, queries))
        return trip * cdiv(sum(cdiv(end, keys) for end in ends), tiles)

    def cost(dump: Path) -> Cost:
        d, p = loop(bundles.find(dump, "RPAd")), loop(bundles.find(dump, "RPAm"))
        return Cost(
            lambda slots: total([s for s in slots if s[0] == 1], *d) + total([s for s in slots if s[0] > 1], *p),
            d[0] / (d[1] * d[3]),
            p[0] / (p[1] * p[2] * p[3]),
            f"{d[1]} x {d[3]} keys; {p[1]} x {p[2]} queries x {p[3]} keys",
        )

    cache, new = (
        array(*wrapper.get_kv_cache_shape(PAGES, PAGE, kv_heads, SIZE, "bfloat16")),
        array(TOKENS, kv_heads, SIZE),
    )
    tables = ints(SLOTS), ints(SLOTS * CONTEXT // PAGE), ints(SLOTS + 1), ints(3)
    return Kernel(function, (cache, array(TOKENS, heads, SIZE), new, new, *tables), cost)


KERNELS = {"ours": ours, "jax": from_jax, "jax-16": partial(from_jax, pages=16), "tokamax": from_tokamax}


def build(name: str, chip: str, heads: list[int]) -> tuple[Kernel, tuple[float, float]]:
    """Trace and compile a kernel, and say how many seconds it took, of the CPU and of the clock."""
    with jax.set_mesh(Mesh(Slice.named(CHIPS[chip]).devices[:1], ("device",))):
        jax.jit(jax.numpy.exp).lower(array(8, LANES)).compile()  # the compiler's start-up is not the kernel's
        kernel = KERNELS[name](*heads)
        cpu, wall = time.process_time(), time.perf_counter()
        jax.jit(kernel.function, donate_argnums=0).lower(*kernel.arguments).compile()
    return kernel, (time.process_time() - cpu, time.perf_counter() - wall)


def seconds_of(name: str, chip: str, heads: list[int]) -> tuple[float, float]:
    return build(name, chip, heads)[1]


def figures_of(name: str, chip: str, heads: list[int], cases: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as dump:
        os.environ["LIBTPU_INIT_ARGS"] = bundles.flags(dump)
        cost = build(name, chip, heads)[0].cost(Path(dump))
    batches = [cost.batch(CASES[case]) / sum(length for _, length in CASES[case]) for case in cases]
    return [cost.blocks, *(f"{figure:.3f}" for figure in (*batches, cost.decode, cost.prefill * 128))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, choices in ("--chips", CHIPS), ("--cases", CASES), ("--kernels", KERNELS):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--heads", nargs=2, type=int, default=[8, 2], metavar=("QUERY", "KV"), help="on one device")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    if "tokamax" in args.kernels and not find_spec("tokamax"):
        print("tokamax is left out. To include it: uv pip install tokamax==0.0.18", file=sys.stderr)
        args.kernels.remove("tokamax")
    titles = "Chip", "Kernel", "A trip", *args.cases, "full decode trip", "full prefill trip", "CPU s", "Wall s"
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    # libtpu reads its flags once, and a dump slows the compile, so counting and timing each get a new process.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for chip, name in product(args.chips, args.kernels):
            figures = pool.submit(figures_of, name, chip, args.heads, args.cases).result()
            runs = [pool.submit(seconds_of, name, chip, args.heads) for _ in range(1 if name == "tokamax" else 3)]
            times = [f"{seconds:.1f}" for seconds in min(run.result() for run in runs)]
            print("|", " | ".join([chip, name, *figures, *times]), "|", flush=True)


if __name__ == "__main__":
    main()
