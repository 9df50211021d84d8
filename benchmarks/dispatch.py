"""The host's time to find a step's executable, beside the time that JAX takes to launch it, on four CPU devices.

    python benchmarks/dispatch.py

"From the normal form" is how a call finds it the first time that it sees a sharding.
"""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache


def microseconds(work: Callable[[], Any]) -> float:
    return min(timeit.repeat(work, number=200, repeat=20)) / 200 * 1e6


def measure(compiler: XlaCompiler, arrays: int) -> None:
    """With the arguments of a step whose cache is so many arrays."""
    by_heads = NamedSharding(compiler.mesh, PartitionSpec(None, "model", None))
    cache = [jax.device_put(np.zeros((4, 4, 4), np.float32), by_heads) for _ in range(arrays)]
    args = {}, cache, np.zeros(64, np.int32), compiler.put(np.zeros(16, np.int32)), {}
    step = compiler.jit(lambda params, cache, batch, newest, inputs: newest + batch[0] + sum(x[0, 0, 0] for x in cache))
    step(*args)
    (executable,) = step.executables.values()
    launch = microseconds(lambda: executable(*args).block_until_ready())
    step._by_sharding = dict.fromkeys(step._by_sharding, lambda *_: None)
    found = microseconds(lambda: step(*args))
    normal = microseconds(lambda: step._executable(args))
    print(
        f"{arrays:2} cache arrays: found in {found:.1f} us, from the normal form in {normal:.1f}, run in {launch:.0f}"
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for count in 1, 4, 48:
        measure(XlaCompiler.of(Mesh(np.array(jax.devices("cpu")), ("model",)), DiskCache()), count)
