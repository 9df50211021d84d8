"""What the vLLM runner does on the host for a step of 256 decodes, beside vLLM's own scheduler in the same steps.

    python benchmarks/host_work.py [--tensor-parallel N]

The model is small, with random weights. Each call's results are waited for after its clock stops, so the times hold the
runner's Python, its transfers and its dispatches, and none of the devices' work.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import batched
from typing import Any

SEQUENCES, STEPS = 256, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    devices = parser.parse_args().tensor_parallel
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", JAX_NUM_CPU_DEVICES=str(devices))
    import jax
    import transformers
    import vllm

    from torch_tpu_bridge.vllm_plugin import results, runner

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 32}
        config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=8192, **sizes)
        config.vocab_size = 2048
        config.save_pretrained(folder)
        options = {"max_num_seqs": SEQUENCES, "block_size": 128, "num_gpu_blocks_override": 3 * SEQUENCES}
        llm = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, tensor_parallel_size=devices, **options)
    spent: dict[str, list[float]] = defaultdict(list)
    counted = [0.0]

    def clock(owner: Any, name: str) -> None:
        call = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, before = time.perf_counter(), counted[0]
            result = call(*args, **kwargs)
            spent[name].append(time.perf_counter() - start - (counted[0] - before))  # less the clocked calls within it
            jax.block_until_ready(jax.live_arrays() if name != "__call__" else ())
            counted[0] = before + time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    scheduler = type(llm.llm_engine.engine_core.engine_core.scheduler)
    stages = {
        runner.Runner: ["execute", "sample"],
        results.AsyncStepResult: ["collect"],
        jax.stages.Compiled: ["__call__"],
        scheduler: ["schedule", "update_from_output"],
    }
    for owner, names in stages.items():
        for name in names:
            clock(owner, name)
    params = vllm.SamplingParams(temperature=0.8, top_p=0.9, max_tokens=STEPS, ignore_eos=True)
    llm.generate([{"prompt_token_ids": [index + 1] * 8} for index in range(SEQUENCES)], params, use_tqdm=False)
    ms = {name: 1000 * statistics.median(times) for name, times in spent.items()}
    parts = {name: ms[name] for name in ("execute", "sample", "collect")}
    parts["JAX's two launches"] = 1000 * statistics.median(map(sum, batched(spent["__call__"], 2)))
    print(f"The runner: {sum(parts.values()):.2f} ms a step ({', '.join(f'{k} {v:.2f}' for k, v in parts.items())})")
    print(f"vLLM's scheduler: {ms['schedule'] + ms['update_from_output']:.2f} ms a step")


if __name__ == "__main__":
    main()
