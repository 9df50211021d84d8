"""Count what the TPU's compiler is handed: each kernel's operations after Mosaic's layout passes. It needs no libtpu.

    uv pip install --target .venv/old-jaxlib --no-deps jaxlib==0.8.1
    python benchmarks/kernel_size.py --old-jaxlib .venv/old-jaxlib
    python benchmarks/kernel_size.py --old-jaxlib .venv/old-jaxlib --tables attention --chips v6e

attention: ours beside JAX's ragged paged attention, at Llama 3 8B's shapes on four devices. A trip's figure is the
    operations that run in it for each key, and in prefill for each key and 128 queries.
forms: every kernel in tests/kernel_table.py. A form's kernels of one name are added up.
buckets: all of a server's steps for Llama 3 8B on four devices, and the CPU seconds to trace and lower them.

docs/kernels.md has the method.
"""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

import jax  # noqa: E402
import kernel  # noqa: E402
import mosaic  # noqa: E402
import mosaic_ops  # noqa: E402
from jax.sharding import Mesh  # noqa: E402
from kernel_table import FORMS  # noqa: E402

from torch_tpu_bridge.tools.slices import Slice  # noqa: E402

PREFILL, DECODE, CACHE_WRITE = "ragged_paged_attention", "paged_decode", "paged_cache_write"
SERVER = {"max_model_len": 8192, "max_num_seqs": 256, "max_num_batched_tokens": 2048, "page_size": 128}

type Row = list[str]


@cache
def laid_out(lowered: mosaic.MosaicKernel, old_jaxlib: Path) -> mosaic_ops.Operation:
    return mosaic_ops.read(mosaic.lay_out(lowered, old_jaxlib))


def inner_loop(module: mosaic_ops.Operation) -> mosaic_ops.Operation:
    """The innermost loop that both fetches and multiplies."""
    return module.loops_with("tpu.enqueue_dma", "tpu.matmul")[-1]


def attention_figures(name: str, chip: str, heads: list[int], old_jaxlib: Path) -> dict[str, float]:
    """The sizes of one of `kernel.KERNELS`, and the work of its trips. JAX has one kernel for prefill and decode."""
    where = Slice.named(kernel.CHIPS[chip])
    with jax.set_mesh(Mesh(where.lowering_devices[:1], ("device",))), mosaic.recorded_kernels() as recorded:
        built = kernel.KERNELS[name](*heads)
        jax.jit(built.function).trace(*built.arguments).lower(lowering_platforms=("tpu",))
    modules = {each.name: laid_out(each, old_jaxlib) for each in recorded}
    prefill, decode = (modules[PREFILL], modules[DECODE]) if name == "ours" else [*modules.values()] * 2
    figures = {
        "Prefill": prefill.size,
        "In all": sum(module.size for module in modules.values()),
        "Full prefill trip": inner_loop(prefill).trip().total() * 128 / built.trips.prefill,
        "Full decode trip": inner_loop(decode).trip().total() / built.trips.decode,
    }
    if name == "ours":
        masked = prefill.loops_with("tpu.matmul")[-1]
        figures["Decode"] = decode.size
        figures["Cache write"] = modules[CACHE_WRITE].size
        figures["Masked prefill trip"] = masked.trip().total() * 128 / built.trips.masked
    return figures


def attention_table(args: argparse.Namespace) -> Iterator[Row]:
    sizes = "Prefill", "Decode", "Cache write", "In all"
    trips = "Full prefill trip", "Masked prefill trip", "Full decode trip"
    yield ["Chip", "Kernel", *sizes, *trips]
    for chip in args.chips:
        for name in "ours", "jax", "jax-16":
            try:
                figures = attention_figures(name, chip, args.heads, args.old_jaxlib)
            except mosaic.LayoutError as error:
                print(error, file=sys.stderr)
                yield [chip, name, "refused by the passes"]
                continue
            cells = {title: f"{figure:,}" if title in sizes else f"{figure:.2f}" for title, figure in figures.items()}
            yield [chip, name, *(cells.get(title, "") for title in sizes + trips)]


def forms_table(args: argparse.Namespace) -> Iterator[Row]:
    yield ["Form", "Kernel", *args.chips]
    generations = [Slice.named(kernel.CHIPS[chip]).generation for chip in args.chips]
    for name, form in FORMS.items():
        sizes: dict[str, Counter[str]] = defaultdict(Counter)
        for generation in generations:
            for each in mosaic.lower(form.function, form.large, generation):
                sizes[each.name][generation] += laid_out(each, args.old_jaxlib).size
        for kernel_name, by_chip in sizes.items():
            yield [name, kernel_name, *(f"{by_chip[generation]:,}" for generation in generations)]


def buckets_table(args: argparse.Namespace) -> Iterator[Row]:
    import torch

    from torch_tpu_bridge.compile_cache.jit import XlaCompiler
    from torch_tpu_bridge.parallel.mesh import make_mesh
    from torch_tpu_bridge.runtime.batch import BatchLimits
    from torch_tpu_bridge.runtime.step import PagedStep
    from torch_tpu_bridge.weights.source import Source
    from torch_tpu_bridge.wrappers.options import CompileOptions
    from torch_tpu_bridge.wrappers.transformers import TransformersForCausalLM, build_module

    def lower_buckets(model: TransformersForCausalLM) -> float:
        jax.clear_caches()
        step = PagedStep(model, BatchLimits(**SERVER))
        start = time.process_time()
        for tokens in step.limits.buckets:
            function, shapes = step.call_for(tokens, 256)
            function.trace(*shapes).lower(lowering_platforms=("tpu",))
        return time.process_time() - start

    yield ["Chip", "Kernels", "Distinct", "Operations", "Operations of the distinct", "Trace and lower, CPU s"]
    module = build_module(Source(str(TESTS / "configs/llama-8b")).config(), torch.bfloat16)
    for chip in args.chips:
        mesh = make_mesh(4, Slice.named(kernel.CHIPS[chip]).lowering_devices)
        model = TransformersForCausalLM(module, CompileOptions(XlaCompiler(mesh)))
        with mosaic.recorded_kernels() as recorded:
            lower_buckets(model)
        seconds = min(lower_buckets(model) for _ in range(3))
        totals = (sum(laid_out(each, args.old_jaxlib).size for each in some) for some in (recorded, set(recorded)))
        yield [chip, *(f"{count:,}" for count in (len(recorded), len(set(recorded)), *totals)), f"{seconds:.1f}"]


TABLES = {"attention": attention_table, "forms": forms_table, "buckets": buckets_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--old-jaxlib", type=Path, required=True, help="a folder in which jaxlib 0.8.1 is installed")
    for flag, choices in ("--tables", TABLES), ("--chips", kernel.CHIPS):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--heads", nargs=2, type=int, default=[8, 2], metavar=("QUERY", "KV"), help="on one device")
    args = parser.parse_args()
    if not (args.old_jaxlib / "jaxlib").is_dir():
        parser.error(f"{args.old_jaxlib} holds no jaxlib.")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    for table in args.tables:
        rows = TABLES[table](args)
        titles = next(rows)
        print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
        for row in rows:
            print("|", " | ".join(row), "|", flush=True)
        print()


if __name__ == "__main__":
    main()
