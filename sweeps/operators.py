"""Holds every operator in PyTorch's OpInfo database to eager PyTorch, through `compile`.

    python sweeps/operators.py [--dtypes float32 int64] [--samples 6] [--seed 0] [NAME ...]

An operator matches, is refused with an `UnsupportedError`, or is WRONG: other values, or any other error.
Some CPU kernels round to bfloat16 at every step. If we differ from one, but match what it gives in float32, we are
"finer".
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_tpu_bridge as ttb

DTYPES = "float32", "int64", "bool", "bfloat16"
VERDICTS = "WRONG", "refused", "finer", "match"
OPS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
# For bfloat16, one step in the last place of either result. The absolute part scales with the largest entry.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9}
_UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Which of several equal entries these point to is not defined, so only their values are compared.
_TIED = {"topk", "kthvalue"}


class Samples(torch.nn.Module):
    """Each call's tensors are arguments, so that no value is known while tracing."""

    def __init__(self, calls: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.calls = calls

    def forward(self, tensors: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        return [call(*each) for call, each in zip(self.calls, tensors, strict=True)]


def _prepare(name: str, function: Callable[..., Any], sample: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def call(*tensors: torch.Tensor) -> list[Any]:
        rest = iter(tensors)
        args, kwargs = structure.unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves])
        results = pytree.tree_leaves(function(*args, **kwargs))
        if name in _UNINITIALIZED:
            return [result.zero_() for result in results]
        return results[:1] if name in _TIED else results

    return call, [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _compare(got: Any, want: Any) -> None:
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if not torch.is_tensor(b):
            assert a == b or (a != a and b != b), f"{a} is not {b}"
        elif b.is_floating_point() or b.is_complex():
            tolerance = _TOLERANCES.get(b.dtype, 2e-5)
            largest = float(b.to(torch.complex128).abs().nan_to_num(0, 0).max()) if b.numel() else 0
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * min(largest, 10) + 1e-7, equal_nan=True)
        else:
            torch.testing.assert_close(a, b, rtol=0, atol=0)


def _is_finer(call: Callable[..., Any], tensors: Sequence[torch.Tensor], got: Any, want: Any) -> bool:
    """False if it matches as it is. Raises if it matches neither way."""
    try:
        _compare(got, want)
    except AssertionError:
        if all(x.dtype != torch.bfloat16 for x in tensors):
            raise
        wide = [x.float() if x.dtype == torch.bfloat16 else x for x in _copies(tensors)]
        _compare(got, pytree.tree_map(lambda x, like: x.to(like.dtype), (call(*wide), wide), want))
        return True
    return False


def judge(cases: Sequence[Any]) -> tuple[str, str]:
    """The arguments are compared too, since a call may write to them."""
    calls, tensors, wanted = zip(*cases, strict=True)
    try:
        given = [_copies(each) for each in tensors]
        got = zip(ttb.compile(Samples(calls), compile_cache=False)(given), given, strict=True)
        finer = [_is_finer(*each) for each in zip(calls, tensors, got, wanted, strict=True)]
    except Exception as error:
        verdict = "refused" if isinstance(error, ttb.UnsupportedError) else "WRONG"
        if verdict == "refused" and len(cases) > 1:  # a refusal must not hide a wrong answer to another sample
            return min((judge([case]) for case in cases), key=lambda x: VERDICTS.index(x[0]))
        return verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"
    return "finer" if any(finer) else "match", ""


def cases(name: str, dtype: torch.dtype, count: int, seed: int = 0, in_place: bool = False) -> list[Any]:
    """A seeded handful of the dense samples that eager PyTorch can run, each with its results."""
    op, found = OPS[name], []
    function = op.inplace_variant if in_place else op.op
    if function is None or dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    samples = list(islice(op.sample_inputs("cpu", dtype, set_seed=False), 300))
    random.Random(seed).shuffle(samples)
    for sample in samples:
        call, tensors = _prepare(name, function, sample)
        try:
            given = _copies(tensors)
            results = call(*given)
        except Exception:
            continue
        if all(x.layout == torch.strided for x in (*given, *results) if torch.is_tensor(x)):
            found.append((call, tensors, (results, given)))
        if len(found) == count:
            break
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-place", action="store_true", help="use each operator's in-place variant")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = {dtype: Counter[str]() for dtype in options.dtypes}
    for name in options.names:
        for dtype in options.dtypes:
            if found := cases(name, getattr(torch, dtype), options.samples, options.seed, options.in_place):
                verdict, detail = judge(found)
                totals[dtype][verdict] += 1
                print(verdict, name, dtype, detail, flush=True)
    for dtype, counts in totals.items():
        print(f"{dtype}:", ", ".join(f"{counts[verdict]} {verdict}" for verdict in reversed(VERDICTS)))
    return int(any(counts["WRONG"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
