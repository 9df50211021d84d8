"""From launching `vllm serve` to its first answer on this machine's CPU, with and without compiles in the background.

    python benchmarks/first_answer.py [MODEL] [FLAGS OF VLLM SERVE]

The first two starts each have an empty compile cache, and the third has the second's. The request is 32 tokens in and 8
out. Each server is then ended at once, whatever it is still compiling. The warm-up is vLLM's own figure, from the
end of loading until its engine is ready.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from loopback import server

REQUEST = {"model": "it", "prompt": list(range(100, 132)), "max_tokens": 8, "temperature": 0, "ignore_eos": True}
STARTS = ("Cold, in the background", "a", True), ("Cold, waiting for everything", "b", False), ("Warm", "b", True)


def start(model: str, flags: list[str], cache: Path, in_background: bool) -> str:
    settings = json.dumps({"compile_cache": str(cache), "background_compile": in_background})
    log = cache.with_suffix(".log")
    begun = time.perf_counter()
    with log.open("w") as file, server(model, *flags, "--additional-config", settings, log=file) as (process, http):
        listening = time.perf_counter() - begun
        answer = http.post("/v1/completions", json=REQUEST | {"return_token_ids": True}).raise_for_status()
        answered = time.perf_counter() - begun
    ending = time.perf_counter() - begun - answered
    (warm_up,) = re.findall(r"init engine .* took ([\d.]+) s", log.read_text())
    return (
        f"warm-up {warm_up} s, listening at {listening:.1f} s, first answer at {answered:.1f} s: "
        f"{answer.json()['choices'][0]['token_ids']}. Ended in {ending:.1f} s, with status {process.returncode}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        for title, cache, in_background in STARTS:
            print(f"{title}: {start(arguments.model, flags, Path(folder, cache), in_background)}", flush=True)


if __name__ == "__main__":
    main()
