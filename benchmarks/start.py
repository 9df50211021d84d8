"""From `load` to the first tokens on this machine's CPU, cold and warm, beside Transformers. Each is a new process.

    python benchmarks/start.py [MODEL]

The model is saved again in files of 100 MB. A CPU device's memory is the host's, so what loading takes beside the
weights is how far the process grows while it loads, less their size. That includes the tracer and the compiler.
"""

import argparse
import tempfile
import threading
import time
from multiprocessing import get_context
from pathlib import Path

import psutil

PROMPT = list(range(100, 132))


def start(folder: str, cache: str | None) -> tuple[float, int, int, int]:
    """Seconds, JAX's traces and compiles, and the bytes by which the process grew at its peak while loading."""
    import jax
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    from torch_tpu_bridge import load

    events, loaded, process = [], threading.Event(), psutil.Process()
    sizes = [process.memory_info().rss]
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))

    def watch() -> None:
        while not loaded.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    begun = time.perf_counter()
    if cache:
        model = load(folder, compile_cache=cache, cache_tokens=128, max_model_len=128)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    loaded.set()
    growth = max(*sizes, process.memory_info().rss) - sizes[0]
    model.generate([PROMPT] if cache else torch.tensor([PROMPT]), max_new_tokens=2)
    counts = (sum(name in event for event in events) for name in ("jaxpr_trace", "backend_compile"))
    return time.perf_counter() - begun, *counts, growth


def main() -> None:
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder, get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder, max_shard_size="100MB")
        sizes = [path.stat().st_size / 1e6 for path in Path(folder).glob("*.safetensors")]
        print(f"The checkpoint is {sum(sizes):.0f} MB, and its largest file {max(sizes):.0f} MB.")
        for title, cache in ("Cold", f"{folder}/cache"), ("Warm", f"{folder}/cache"), ("Transformers", None):
            seconds, traces, compiles, growth = pool.apply(start, (folder, cache))
            memory = f", {growth / 1e6 - sum(sizes):.0f} MB beside the weights" if cache else ""
            print(f"{title}: {seconds:.1f} s, {traces} traces, {compiles} compiles{memory}")


if __name__ == "__main__":
    main()
