"""The largest models' steps on simulated devices, as the CPU's compiler reports them. It needs no weights or libtpu.

    python benchmarks/scale.py

`torch-tpu-bridge plan` asks the TPU's compiler the same.
"""

from pathlib import Path

import jax

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.runtime.batch import BatchLimits
from torch_tpu_bridge.runtime.cache import page_bytes, weight_bytes
from torch_tpu_bridge.runtime.config import EngineConfig
from torch_tpu_bridge.runtime.routes import make_step
from torch_tpu_bridge.tools.costs import collectives
from torch_tpu_bridge.weights.source import Source
from torch_tpu_bridge.wrappers.options import CompileOptions

# A config, the devices in a stage, the stages, whether each device has whole experts, and the attention groups.
CASES = [
    ("llama-405b", 64, 1, False, 1),
    ("llama-405b", 8, 8, False, 1),
    *(("deepseek-v3", 32, 1, True, groups) for groups in (1, 4, 32)),
]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    for name, devices, stages, by_expert, groups in CASES:
        source = Source.at(Path(__file__).parents[1] / "tests" / "configs" / name, None, False)
        compiler = XlaCompiler(make_mesh(devices, stages=stages))
        target = CompileOptions(compiler, expert_parallel=by_expert, attention_groups=groups)
        model, _ = EngineConfig(source, max_model_len=4096).build(config := source.config(), target)
        within, _ = collectives(
            make_step(model, BatchLimits(4096, 256, 2048, 128)).lower(64, 256).compile().as_text() or ""
        )
        runs = config.num_hidden_layers * model.graph().microbatches(64).number
        per_layer = ", ".join(f"{count / runs:.3g} {kind}" for kind, count in within.items())
        print(f"{name}, {stages} stage(s) of {devices} in {groups} attention group(s):", end=" ")
        print(f"{weight_bytes(model) / 2**30:.1f} GiB of weights,", end=" ")
        print(f"{page_bytes(model, 1) / groups / 2**10:.1f} KiB of cache a token, and {per_layer} a layer.", flush=True)


if __name__ == "__main__":
    main()
