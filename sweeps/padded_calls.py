"""Holds calls of `compile` that share a padded program to eager PyTorch, with junk in the padding.

    python sweeps/padded_calls.py operators [NAME ...] [--data-parallel N]
    python sweeps/padded_calls.py models [MODEL_TYPE ...] [--data-parallel N]

Each OpInfo operator is called with some of its samples' axes at other sizes, and each tiny causal model with other
lengths and batch sizes. One is "shared" if its last call compiled nothing, "apart" if that had a program of its own,
and WRONG if a call differs from eager PyTorch where a program for its shapes alone does not. That fails the run.
"""

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any
from unittest import mock

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import make_zoo
import operators
import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.device_copies import DeviceCopies

VERDICTS = "WRONG", "apart", "shared", "not run"
SHAPES = (2, 21), (3, 37), (4, 30), (3, 27)
SAMPLES = 2
_ARGUMENT = DeviceCopies.argument


def with_junk(copies: DeviceCopies, tensor: torch.Tensor, leaf: Any, *rest: Any) -> Any:
    junk = torch.nan if tensor.is_floating_point() else 1
    padded = torch.full(leaf.shape, junk).to(tensor.dtype)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return _ARGUMENT(copies, padded, leaf, *rest)


@contextmanager
def counting_compiles() -> Iterator[list[str]]:
    events: list[str] = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def judge(module: torch.nn.Module, calls: Sequence[Any], compare: Callable[[Any, Any], None], replicas: int) -> str:
    """`calls` are lists of tensors, each of which is the module's one argument."""
    compiled = ttb.compile(module, data_parallel=replicas, compile_cache=False)
    for tensors in calls:
        want = module(operators._copies(tensors))
        with counting_compiles() as compiles:
            try:
                compare(compiled(operators._copies(tensors)), want)
            except Exception as error:
                with suppress(Exception):
                    compare(ttb.compile(module, compile_cache=False)(operators._copies(tensors)), want)
                    print([tuple(x.shape) for x in tensors], type(error).__name__, " ".join(str(error).split())[:300])
                    return "WRONG"
                return "not run"
    return "apart" if compiles else "shared"


class Applied(torch.nn.Module):
    """A function of a list of tensors, and of any submodules."""

    def __init__(self, function: Callable[..., Any], *parts: torch.nn.Module) -> None:
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.function(*self.parts, *tensors)


def stretched(x: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """With each axis of `old` entries made `new` long, by repeating them. Floats then move a little, to break ties."""
    for axis in range(x.ndim):
        if x.shape[axis] == old:
            x = x.index_select(axis, torch.arange(new) % old)
    return x * (1 - torch.rand(x.shape) / 100) if x.is_floating_point() else x


def operator_verdicts(name: str, replicas: int) -> Iterator[str]:
    for call, tensors, _ in operators.cases(name, torch.float32, 12):
        for size in sorted({size for x in tensors for size in x.shape if size > 1}, reverse=True):
            calls = [[stretched(x, size, size + more) for x in tensors] for more in (6, 1, 2)]
            try:
                for each in calls:
                    call(*operators._copies(each))
            except Exception:  # such sizes are not valid for it
                continue
            yield judge(Applied(call), calls, operators._compare, replicas)
            break


def model_verdicts(model_type: str, replicas: int) -> Iterator[str]:
    model = make_zoo.tiny_model(model_type, {}).eval()
    module = Applied(lambda model, ids, mask: model(input_ids=ids, attention_mask=mask, use_cache=False).logits, model)
    masks = [torch.arange(length) >= torch.arange(batch)[:, None] for batch, length in SHAPES]
    calls = [[torch.randint(3, make_zoo.VOCAB, mask.shape), mask.long()] for mask in masks]
    yield judge(module, calls, lambda got, want: torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3), replicas)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["operators", "models"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--data-parallel", type=int, default=1)
    args = parser.parse_args()
    if args.kind == "operators":  # the elementwise ones have nothing to keep apart
        names = [name for name, op in operators.OPS.items() if not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)]
    else:
        names = sorted(make_zoo.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - make_zoo.NOT_TEXT_GENERATORS.keys())
    verdicts_of = operator_verdicts if args.kind == "operators" else model_verdicts
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    with torch.no_grad(), mock.patch.object(DeviceCopies, "argument", with_junk):
        for name in args.names or names:
            torch.manual_seed(0)
            verdicts = islice(verdicts_of(name, args.data_parallel), SAMPLES)
            verdict = min(verdicts, key=VERDICTS.index, default="not run")
            counts[verdict] += 1
            print(f"{name}: {verdict}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
