"""Trace and compile Llama's step for an absent TPU, beside tpu-inference. Each runs in a new process, with no cache.

    uv venv --python 3.12 PEER && uv pip install --python PEER --prerelease=allow vllm-tpu==0.32.0
    python benchmarks/compile_time.py --peer PEER/bin/python

Both have steps of 64 and 2,048 tokens, 64 sequences, 8,192 tokens of context and 256 pages of 128. Ours includes the
logits, and the peer's does not. Neither includes imports, or making the model's objects.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

HERE = Path(__file__).parent
CONFIGS, BUCKETS = HERE.parent / "tests/configs", (2048, 64)


def ours(config: str, tpu: str, loop: bool, threads: int) -> tuple[float, float]:
    """Seconds of tracing, and in all."""
    import torch

    from torch_tpu_bridge.compile_cache.jit import XlaCompiler
    from torch_tpu_bridge.parallel.mesh import make_mesh
    from torch_tpu_bridge.runtime.batch import BatchLimits
    from torch_tpu_bridge.runtime.step import PagedStep
    from torch_tpu_bridge.tools.slices import Slice
    from torch_tpu_bridge.weights.source import Source
    from torch_tpu_bridge.wrappers.options import CompileOptions
    from torch_tpu_bridge.wrappers.transformers import TransformersForCausalLM, build_module

    target = CompileOptions(XlaCompiler(make_mesh(devices=Slice.named(tpu).devices)), layer_loop=loop)
    module = build_module(Source(str(CONFIGS / config)).config(), torch.bfloat16)
    start = time.perf_counter()
    step = PagedStep(TransformersForCausalLM(module, target), BatchLimits(8192, 64, 2048, 128))
    lowered = [step.lower(tokens, 256) for tokens in BUCKETS]
    traced = time.perf_counter()
    list(ThreadPoolExecutor(threads).map(lambda each: each.compile(), lowered))
    return traced - start, time.perf_counter() - start


def peer(python: str) -> tuple[float, float]:
    from torch_tpu_bridge.tools.slices import ABSENT

    command = [python, HERE / "peer_step.py", CONFIGS / "llama-8b", "v6e:2x2", "4", *map(str, BUCKETS)]
    lines = subprocess.check_output(command, env=ABSENT | {"VLLM_NO_USAGE_STATS": "1"} | dict(os.environ), text=True)
    steps = [json.loads(line) for line in lines.splitlines() if line.startswith('{"tokens"')]
    return sum(step["trace_s"] for step in steps), sum(step["trace_s"] + step["compile_s"] for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", help="a Python that has vllm-tpu")
    parser.add_argument("--unrolled", action="store_true", help="also time layer_loop=False")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    runs = {
        "llama-8b, v6e-4": ("llama-8b", "v6e-4", True, 2),
        "llama-8b, v6e-4, one bucket at a time": ("llama-8b", "v6e-4", True, 1),
        "llama-70b, v6e-8": ("llama-70b", "v6e-8", True, 2),
    } | ({"llama-8b, v6e-4, unrolled": ("llama-8b", "v6e-4", False, 2)} if args.unrolled else {})
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times = {name: pool.apply(ours, run) for name, run in runs.items()}
    if args.peer:
        times["tpu-inference: llama-8b, v6e-4"] = peer(args.peer)
    else:
        print("No --peer was given, so tpu-inference is left out.", file=sys.stderr)
    for name, (trace, total) in times.items():
        ratio = total / times["llama-8b, v6e-4"][1]
        print(f"{name:<40}{trace:6.1f} s trace +{total - trace:6.1f} s compile ={total:6.1f} s  {ratio:5.2f}x")


if __name__ == "__main__":
    main()
