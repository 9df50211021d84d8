"""Send `vllm serve` mixed requests on loopback, with aborts, invalid ones and a cache too small for them all.

    python benchmarks/endurance.py [MODEL] [--requests 2000] [--length 4000] [--hybrid FAMILY]

It fails unless every valid request is answered, every invalid one is refused, greedy ones match their answers alone,
nothing compiles, and memory stays flat. It also gives the time and memory of a tenth of the requests, and of a prompt
of a tenth of the length, beside Transformers for the same two prompts.

With `--hybrid`, it serves a small random model of that family, with MODEL's tokenizer.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import hybrid_models
import psutil
import torch
from loopback import server, wait_for
from transformers import AutoModelForCausalLM, AutoTokenizer

CLIENTS = 96
PROMPTS = 40
PAGE = 16
MOST_GROWTH = 0.05
KINDS = {"greedy": 40, "streamed": 10, "sampled": 20, "chat": 5, "guided": 5, "aborted": 10, "invalid": 10}
SAMPLED = [
    {"top_p": 0.9},
    {"top_k": 20, "min_p": 0.05, "seed": 1},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"logit_bias": {"7": 3}, "bad_words": ["the"]},
    {"logprobs": 3, "prompt_logprobs": 1},
    {"n": 2},
]
INVALID = [{"temperature": -1}, {"prompt": [10**7]}, {"prompt": []}, {"max_tokens": 10**6}, {"logprob_token_ids": [1]}]


class Traffic:
    """Some prompts start alike, so that the prefix cache is both hit and evicted."""

    def __init__(self, http: httpx.Client, longest: int) -> None:
        draw, self._http = random.Random(0), http
        self.text = [draw.randrange(1000, 9000) for _ in range(longest)]
        self._requests = []
        for _ in range(PROMPTS):
            start, length = draw.choice([0, draw.randrange(longest // 2)]), int(2 ** draw.uniform(2, 8))
            prompt = self.text[start : start + length]
            self._requests.append({"prompt": prompt, "max_tokens": draw.randint(2, 40), "temperature": 0})
        self._alone = [self.tokens(each | {"cache_salt": f"{at}"}) for at, each in enumerate(self._requests)]

    def tokens(self, request: dict[str, Any]) -> list[int]:
        return self._post(request).raise_for_status().json()["choices"][0]["token_ids"]

    def send(self, number: int) -> tuple[str, bool]:
        """The kind of the request, and whether its outcome was right."""
        draw = random.Random(number)
        kind, at = draw.choices([*KINDS], [*KINDS.values()])[0], draw.randrange(PROMPTS)
        request, alone = self._requests[at], self._alone[at]
        if number % 2:  # it shares no page with another
            request = request | {"cache_salt": f"own {number}"}
        try:
            match kind:
                case "greedy":
                    return kind, self.tokens(request) == alone
                case "streamed":
                    return kind, self._streamed(request, None) == alone
                case "aborted":
                    return kind, self._streamed(request | {"max_tokens": 200}, 1)[0] == alone[0]
                case "sampled":
                    return kind, len(self.tokens(request | {"temperature": 0.8} | draw.choice(SAMPLED))) == len(alone)
                case "guided":
                    guide = {"structured_outputs": {"choice": ["Yes", "No"]}, "ignore_eos": False, "max_tokens": 8}
                    answer = self._post(request | guide).raise_for_status().json()
                    return kind, answer["choices"][0]["text"] in ("Yes", "No")
                case "chat":
                    chat = {"messages": [{"role": "user", "content": f"What follows {number}?"}], "max_tokens": 8}
                    answer = self._post(chat, "chat/completions").raise_for_status().json()
                    return kind, answer["usage"]["completion_tokens"] == 8
                case _:
                    return kind, self._post(request | draw.choice(INVALID)).status_code == 400
        except (httpx.HTTPError, LookupError) as error:
            print(f"Request {number}: {error!r}", file=sys.stderr)
            return kind, False

    def _post(self, request: dict[str, Any], route: str = "completions") -> httpx.Response:
        return self._http.post(f"/v1/{route}", json=_whole(request))

    def _streamed(self, request: dict[str, Any], most: int | None) -> list[int]:
        tokens: list[int] = []
        with self._http.stream("POST", "/v1/completions", json=_whole(request | {"stream": True})) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
                if most and len(tokens) >= most:
                    break
        return tokens


def _whole(request: dict[str, Any]) -> dict[str, Any]:
    return {"model": "it", "ignore_eos": True, "return_token_ids": True} | request


def measured(pid: int, calls: list[Callable[[], Any]]) -> tuple[list[Any], float, list[float]]:
    """Their results, the seconds that they took together, and the server's resident MiB as they ran."""
    processes, sizes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)], []
    with ThreadPoolExecutor(CLIENTS) as pool:
        start, futures = time.perf_counter(), [pool.submit(call) for call in calls]
        while not sizes or not all(future.done() for future in futures):
            wait(futures, 0.25)
            sizes.append(sum(each.memory_info().rss for each in processes) / 2**20)
    return [future.result() for future in futures], time.perf_counter() - start, sizes


def endure(model: str, requests: int, length: int, folder: Path) -> list[str]:
    """Return what went wrong."""
    flags = [
        "--max-model-len",
        length + PAGE,
        "--num-gpu-blocks-override",
        length // PAGE + 3,
        "--max-num-seqs",
        CLIENTS,
    ]
    flags += ["--additional-config", '{"compile_cache": false, "background_compile": false}']

    def compiles() -> int:
        return (folder / "log").read_text().count("Finished XLA compilation")

    def metric(name: str) -> float:
        return float(re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)", http.get("/metrics").text)[0])

    with (folder / "log").open("w") as log, server(model, *flags, log=log, JAX_LOG_COMPILES="1") as (process, http):
        warm_up, traffic, outcomes = compiles(), Traffic(http, length), Counter[tuple[str, bool]]()
        for numbers in range(requests // 10), range(requests, 2 * requests):
            results, seconds, sizes = measured(process.pid, [partial(traffic.send, number) for number in numbers])
            outcomes.update(results)
            print(f"{len(numbers):,} requests: {seconds:.1f} s, and at most {max(sizes):,.0f} MiB.")
        quarters = [max(sizes[at * len(sizes) // 4 :][: len(sizes) // 4 + 1]) for at in range(4)]
        print("The most MiB in each quarter of that:", ", ".join(f"{size:,.0f}" for size in quarters))
        wait_for(lambda: not metric("kv_cache_usage_perc") and not metric("num_requests_running"), process)
        for count in length // 10, length:
            request = {"prompt": traffic.text[:count], "max_tokens": 1, "cache_salt": f"long {count}"}
            _, seconds, sizes = measured(process.pid, [partial(traffic.tokens, request)])
            print(f"A prompt of {count:,} tokens: {seconds:.2f} s, and at most {max(sizes):,.0f} MiB.")
        preempted, later = metric("num_preemptions_total"), compiles() - warm_up
    print("Right:", ", ".join(f"{outcomes[kind, True]} {kind}" for kind in KINDS))
    print(f"{preempted:.0f} preemptions. {warm_up} compiles at start-up, and {later} after.")
    checks = {f"{outcomes[kind, False]} {kind} requests went wrong.": not outcomes[kind, False] for kind in KINDS}
    checks |= {
        "The cache was never short.": preempted,
        "A request compiled.": not later,
        "The log shows no compile.": warm_up,
    }
    checks["Memory grew."] = quarters[-1] <= quarters[0] * (1 + MOST_GROWTH)
    return [fault for fault, passed in checks.items() if not passed]


@torch.no_grad()
def peer(model: str, length: int) -> None:
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    module(torch.ones(1, PAGE, dtype=torch.long))
    for count in length // 10, length:
        start = time.perf_counter()
        module(torch.ones(1, count, dtype=torch.long), logits_to_keep=1)
        print(f"Transformers, for {count:,} tokens: {time.perf_counter() - start:.2f} s.")


@torch.no_grad()
def save_hybrid(family: str, tokenizer_of: str, length: int, folder: Path) -> str:
    """Its weights are large and its state fades slowly, so that a lost or stale state changes its tokens."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    changes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": length}
    module = hybrid_models.make(family, width=128, layers=4, initializer_range=0.1, **changes)
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -1)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--length", type=int, default=4000, help="tokens in the longest prompt, and in the cache")
    parser.add_argument("--hybrid", choices=hybrid_models.KINDS)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp())
    if args.hybrid:
        args.model = save_hybrid(args.hybrid, args.model, args.length + PAGE, folder / "model")
    print(f"The server's log is {folder / 'log'}.", file=sys.stderr)
    faults = endure(args.model, args.requests, args.length, folder)
    peer(args.model, args.length)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
