"""What the vLLM runner does on the host for a step of 256 decodes, beside vLLM's own scheduler in the same steps.

    python benchmarks/host_work.py [--tensor-parallel N]

The model is small, with random weights. Each call's results are waited for after its clock stops, so the times hold the
runner's Python, its transfers and its dispatches, and none of the devices' work. The steps are run again with
repetition and frequency penalties on every sequence. What is sent does not depend on the size of the vocabulary.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from typing import Any

SEQUENCES, STEPS = 256, 100
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    devices = parser.parse_args().tensor_parallel
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", JAX_NUM_CPU_DEVICES=str(devices))
    import jax
    import numpy as np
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
    steps: list[dict[str, float]] = []
    counted = [0.0]

    def clock(owner: Any, name: str) -> None:
        call = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if name == "schedule":
                steps.append(defaultdict(float))
            start, before = time.perf_counter(), counted[0]
            result = call(*args, **kwargs)
            steps[-1][name] += time.perf_counter() - start - (counted[0] - before)  # less the clocked calls within it
            if name == "__call__":
                steps[-1]["launches"] += 1
                steps[-1]["bytes"] += sum(x.nbytes for x in jax.tree.leaves(args[1:]) if isinstance(x, np.ndarray))
                jax.block_until_ready(result)
            counted[0] = before + time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    def median(*names: str) -> float:
        return statistics.median(sum(step[name] for name in names) for step in steps)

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
    print("| Step | Our runner, ms | Of which launching | Launches | KiB sent | vLLM's scheduler, ms |")
    print("|---" * 6 + "|")
    for title, penalties in {"Ordinary": {}, "With penalties": PENALTIES}.items():
        steps.clear()
        params = vllm.SamplingParams(temperature=0.8, top_p=0.9, max_tokens=STEPS, ignore_eos=True, **penalties)
        llm.generate([{"prompt_token_ids": [index + 1] * 8} for index in range(SEQUENCES)], params, use_tqdm=False)
        ours = 1000 * median("execute", "sample", "collect", "__call__")
        theirs = 1000 * median("schedule", "update_from_output")
        launching = f"{1000 * median('__call__'):.2f} | {median('launches'):.0f} | {median('bytes') / 1024:.1f}"
        print(f"| {title} | {ours:.2f} | {launching} | {theirs:.2f} |")


if __name__ == "__main__":
    main()
