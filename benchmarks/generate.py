"""Generate on this machine's CPU, beside Transformers and beside the limit: the model's matmuls alone.

    python benchmarks/generate.py [MODEL] [--only PART] [--dtype D] [--batch N] [--rounds N] [--new N]

prompt: the first token after 3,000, in float32.
decode: the steps that follow the first token after 32, in bfloat16 and float32, at batch 1 and 16.
compiled: a whole call of Transformers' `generate` on `ttb.compile`'s model, beside `ttb.load`'s, greedy and sampled.
length: what a tenfold `max_model_len` changes in those steps.

All is warm, and greedy unless it says otherwise. No prompt comes twice. The contenders take turns, and each figure is
the median of its rounds. The limit is the faster of PyTorch and XLA on the weights of the linear layers. It leaves
attention out.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from transformers import AutoModelForCausalLM

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.xla_options import compiler_options
from torch_tpu_bridge.ops.tensor import to_numpy

LONG_PROMPT, SHORT_PROMPT, ROUNDS = 3000, 32, 7
LIMIT_ROWS = 500  # of the long prompt. A matmul of more rows takes as long for each.
LIMIT_REPEATS = 8  # of a decode step

type Contender = Callable[[], Any]


def median_seconds(contenders: Sequence[Contender], rounds: int = ROUNDS) -> list[float]:
    def seconds(run: Contender) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    _warm_up, *timed = [list(map(seconds, contenders)) for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*timed, strict=True)]


def generating(model: Any, batch: int, prompt: int, new: int, sampled: bool = False) -> Contender:
    """A call of `generate`, ours or Transformers', on fresh random prompts."""
    sampling = {"temperature": 0.8, "top_k": 50, "top_p": 0.9} if sampled else {}

    def run() -> Any:
        ids = torch.randint(100, 1000, (batch, prompt))
        if not isinstance(model, torch.nn.Module):
            return model.generate(ids.tolist(), max_new_tokens=new, ignore_eos=True, **sampling or {"temperature": 0})
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": sampled, "pad_token_id": 0} | sampling
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)  # type: ignore[operator]

    return run


def matmuls_alone(weights: Sequence[torch.Tensor], rows: int, repeats: int) -> list[Contender]:
    """Multiply `rows` by each weight: in PyTorch, and in XLA with the weights on either side, or as a sum."""
    inputs = {width: torch.randn(rows, width).to(weights[0].dtype) for width in {w.shape[1] for w in weights}}
    arrays = [jnp.array(to_numpy(weight)) for weight in weights]
    # With one row, XLA would convert each weight to float32.
    padded = {width: jnp.array(to_numpy(x.expand(max(rows, 2), -1).contiguous())) for width, x in inputs.items()}

    def in_torch() -> None:
        for weight in [*weights] * repeats:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)

    def in_xla(matmul: Callable[[jax.Array, jax.Array], jax.Array]) -> Contender:
        def corners(xs: dict[int, jax.Array], ws: list[jax.Array]) -> list[jax.Array]:
            return [lax.optimization_barrier(matmul(xs[w.shape[1]], w))[0, 0] for w in ws]

        program = jax.jit(lambda *args: jnp.stack(corners(*args)), compiler_options=compiler_options("cpu"))
        return lambda: [program(padded, arrays).block_until_ready() for _ in range(repeats)]

    def as_sum(x: jax.Array, w: jax.Array) -> jax.Array:
        return (w.astype(jnp.float32) * x[0].astype(jnp.float32)).sum(1)[None]

    forms = [jnp.inner, lambda x, w: jnp.inner(w, x), *[as_sum] * (rows == 1)]
    return [in_torch, *map(in_xla, forms)]


def linear_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [layer.weight.detach() for layer in module.modules() if isinstance(layer, torch.nn.Linear)]


def report(title: str, unit: str, ours: float, theirs: float, limits: Sequence[float]) -> None:
    print(f"{title}: {ours:.1f} {unit}, and Transformers {theirs:.1f}: {theirs / ours:.2f}x as fast.", end=" ")
    alone = f"{limits[0]:.1f} in PyTorch and {min(limits[1:]):.1f} in XLA"
    print(f"The matmuls take {alone}: {min(limits) / ours:.0%} of the limit.", flush=True)


def compare_prompts(name: str, dtype: str, rounds: int) -> None:
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    contenders = [generating(model, 1, LONG_PROMPT, 1) for model in (ttb.load(name, dtype=dtype), eager)]
    contenders += matmuls_alone(linear_weights(eager.base_model), LIMIT_ROWS, 1)
    ours, theirs, *limits = median_seconds(contenders, rounds)
    limits = [seconds * LONG_PROMPT / LIMIT_ROWS for seconds in limits]
    report(f"A prompt of {LONG_PROMPT:,} tokens in {dtype}", "s", ours, theirs, limits)


def compare_decodes(name: str, dtype: str, batches: Sequence[int], new: int, rounds: int) -> None:
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    models = ttb.load(name, dtype=dtype), eager
    for batch in batches:
        contenders = [generating(model, batch, SHORT_PROMPT, count) for model in models for count in (1, 1 + new)]
        contenders += matmuls_alone(linear_weights(eager), batch, LIMIT_REPEATS)
        our_first, our_all, their_first, their_all, *limits = (1000 * s for s in median_seconds(contenders, rounds))
        ours = (our_all - our_first) / new
        theirs = (their_all - their_first) / new
        report(f"Decode at batch {batch} in {dtype}", "ms", ours, theirs, [ms / LIMIT_REPEATS for ms in limits])


def compare_compiled(name: str, dtype: str, batches: Sequence[int], new: int, rounds: int) -> None:
    models = ttb.compile(AutoModelForCausalLM.from_pretrained(name, dtype=dtype)), ttb.load(name, dtype=dtype)
    for batch, sampled in product(batches, (False, True)):
        contenders = [generating(model, batch, SHORT_PROMPT, new, sampled) for model in models]
        compiled, loaded = (batch * new / seconds for seconds in median_seconds(contenders, rounds))
        title = f"{'Sampled' if sampled else 'Greedy'} at batch {batch} in {dtype}"
        print(f"{title}: {compiled:.1f} tokens/s, and load's {loaded:.1f}: {compiled / loaded - 1:+.0%}.", flush=True)


def compare_lengths(name: str, dtype: str, batches: Sequence[int], new: int, rounds: int) -> None:
    load = partial(ttb.load, name, dtype=dtype)
    long = load()
    short = load(max_model_len=long.max_model_len // 10)
    for batch in batches:
        longer, shorter = median_seconds([generating(each, batch, SHORT_PROMPT, new) for each in (long, short)], rounds)
        print(f"At batch {batch}, a tenfold max_model_len changes the time by {longer / shorter - 1:+.1%}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["prompt", "decode", "compiled", "length"])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--new", type=int, default=64, help="decode steps in a round")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.only in (None, "prompt"):
        compare_prompts(args.model, args.dtype or "float32", args.rounds)
    if args.only in (None, "decode"):
        for dtype in [args.dtype] if args.dtype else ["bfloat16", "float32"]:
            compare_decodes(args.model, dtype, args.batch, args.new, args.rounds)
    if args.only in (None, "compiled"):
        compare_compiled(args.model, args.dtype or "bfloat16", args.batch, args.new, args.rounds)
    if args.only in (None, "length"):
        compare_lengths(args.model, args.dtype or "bfloat16", args.batch, args.new, args.rounds)


if __name__ == "__main__":
    main()
