"""Holds every operator in PyTorch's OpInfo database to eager PyTorch, through `compile`.

    python sweeps/operators.py [--dtypes float32 int64] [--samples 6] [--seed 0] [--gradients] [NAME ...]

An operator matches, is refused with an `UnsupportedError`, or is WRONG: other values, or any other error.
Some CPU kernels round to bfloat16 at every step. If we differ from one, but match what it gives in float32, we are
"finer". With `--gradients`, the inputs' gradients are compared too, for a random gradient of each result.
A gradient whose terms cancel, as in a norm over one entry, is mostly rounding. Its verdict is "rounding" if it
matches in float64, and our float32 is within 1e-3 of that, or within twice eager PyTorch's own error.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_tpu_bridge as ttb

DTYPES = "float32", "int64", "bool", "bfloat16"
VERDICTS = "WRONG", "refused", "rounding", "finer", "match"
OPS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
# For bfloat16, one step in the last place of either result. The absolute part scales with the largest entry.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9}
_GRADIENT_TOLERANCE = 1e-4
_MOST_ROUNDING = 1e-3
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


def _compare(got: Any, want: Any, float32_tolerance: float = 2e-5) -> None:
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if not torch.is_tensor(b):
            assert not torch.is_tensor(a), f"a tensor is not {b}"
            assert a == b or (a != a and b != b), f"{a} is not {b}"
        elif b.is_floating_point() or b.is_complex():
            tolerance = _TOLERANCES.get(b.dtype, float32_tolerance)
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


def _failure(error: Exception, cases: Sequence[Any], judge: Callable[..., tuple[str, str]]) -> tuple[str, str]:
    verdict = "refused" if isinstance(error, ttb.UnsupportedError) else "WRONG"
    if verdict == "refused" and len(cases) > 1:  # a refusal must not hide a wrong answer to another sample
        return min((judge([case]) for case in cases), key=lambda x: VERDICTS.index(x[0]))
    return verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"


def judge(cases: Sequence[Any]) -> tuple[str, str]:
    """The arguments are compared too, since a call may write to them."""
    calls, tensors, wanted = zip(*cases, strict=True)
    try:
        given = [_copies(each) for each in tensors]
        got = zip(ttb.compile(Samples(calls), compile_cache=False)(given), given, strict=True)
        finer = [_is_finer(*each) for each in zip(calls, tensors, got, wanted, strict=True)]
    except Exception as error:
        return _failure(error, cases, judge)
    return "finer" if any(finer) else "match", ""


def _gradients(run: Callable[..., Any], tensors: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
    """For each call, its results and then its inputs' gradients. Each call's cotangents start from one seed."""
    leaves = [
        [copy.requires_grad_(x.requires_grad) for x, copy in zip(each, _copies(each), strict=True)] for each in tensors
    ]
    given = [[leaf.clone() for leaf in each] for each in leaves]
    results = run(given)
    outputs, cotangents = [], []
    for each in results:
        generator = torch.Generator().manual_seed(0)
        for result in (x for x in each if torch.is_tensor(x) and x.requires_grad):
            outputs.append(result)
            drawn_as = torch.complex64 if result.is_complex() else torch.float32  # the same values in any precision
            cotangents.append(torch.randn(result.shape, dtype=drawn_as, generator=generator).to(result.dtype))
    torch.autograd.backward(outputs, cotangents)
    return [(each, [leaf.grad for leaf in inputs]) for each, inputs in zip(results, leaves, strict=True)]


def _compiled_gradients(calls: Sequence[Callable[..., Any]], tensors: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
    return _gradients(ttb.compile(Samples(calls), gradients=True, compile_cache=False), tensors)


def _is_rounding(call: Callable[..., Any], tensors: Sequence[torch.Tensor], got: Any, want: Any) -> bool:
    """False if it matches as it is. Raises unless it is near, and matches in float64."""
    try:
        _compare(got, want, _GRADIENT_TOLERANCE)
    except AssertionError:
        _compare(got[0], want[0], _GRADIENT_TOLERANCE)
        wide = [[x.double() if x.is_floating_point() else x for x in tensors]]
        (exact,) = _gradients(Samples([call]), wide)
        _compare(_compiled_gradients([call], wide), [exact], 1e-9)
        for ours, eagers, true in zip(got[1], want[1], exact[1], strict=True):
            assert (ours is None) == (eagers is None), "only one of the two has a gradient"
            if eagers is not None and eagers.numel():
                most = max(_MOST_ROUNDING, 2 * float((eagers - true).abs().max()))
                torch.testing.assert_close(ours.to(true.dtype), true, rtol=0, atol=most)
        return True
    return False


def judge_gradients(cases: Sequence[Any]) -> tuple[str, str]:
    """A gradient must be None wherever eager PyTorch's is."""
    calls, tensors, wanted = zip(*cases, strict=True)
    try:
        got = _compiled_gradients(calls, tensors)
        rounding = [_is_rounding(*each) for each in zip(calls, tensors, got, wanted, strict=True)]
    except Exception as error:
        return _failure(error, cases, judge_gradients)
    return "rounding" if any(rounding) else "match", ""


def gradient_cases(name: str, dtype: torch.dtype, count: int, seed: int = 0, in_place: bool = False) -> list[Any]:
    """As `cases`, for the samples that eager PyTorch can differentiate."""
    found = []
    for call, tensors in (
        _samples(name, dtype, seed, in_place, requires_grad=True) if OPS[name].supports_autograd else ()
    ):
        try:
            (wanted,) = _gradients(Samples([call]), [tensors])
        except Exception:
            continue
        if any(x is not None for x in wanted[1]) and _are_dense(pytree.tree_leaves((tensors, wanted))):
            found.append((call, tensors, wanted))
        if len(found) == count:
            break
    return found


def _are_dense(values: Sequence[Any]) -> bool:
    return all(x.layout == torch.strided for x in values if torch.is_tensor(x))


def _samples(name: str, dtype: torch.dtype, seed: int, in_place: bool, requires_grad: bool = False) -> Iterator[Any]:
    """Each sample's call and its tensors, in a seeded order."""
    op = OPS[name]
    function = op.inplace_variant if in_place else op.op
    if function is None or dtype not in op.supported_dtypes("cpu"):
        return
    torch.manual_seed(seed)
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad, set_seed=False), 300))
    random.Random(seed).shuffle(samples)
    yield from (_prepare(name, function, sample) for sample in samples)


def cases(name: str, dtype: torch.dtype, count: int, seed: int = 0, in_place: bool = False) -> list[Any]:
    """A seeded handful of the dense samples that eager PyTorch can run, each with its results."""
    found = []
    for call, tensors in _samples(name, dtype, seed, in_place):
        try:
            given = _copies(tensors)
            results = call(*given)
        except Exception:
            continue
        if _are_dense([*given, *results]):
            found.append((call, tensors, (results, given)))
        if len(found) == count:
            break
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--dtypes", nargs="+")
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-place", action="store_true", help="use each operator's in-place variant")
    parser.add_argument("--gradients", action="store_true", help="compare gradients, by default in float32")
    options = parser.parse_args()
    options.dtypes = options.dtypes or (DTYPES[:1] if options.gradients else DTYPES)
    find, check = (gradient_cases, judge_gradients) if options.gradients else (cases, judge)
    warnings.simplefilter("ignore")
    totals = {dtype: Counter[str]() for dtype in options.dtypes}
    for name in options.names:
        for dtype in options.dtypes:
            if found := find(name, getattr(torch, dtype), options.samples, options.seed, options.in_place):
                verdict, detail = check(found)
                totals[dtype][verdict] += 1
                print(verdict, name, dtype, detail, flush=True)
    for dtype, counts in totals.items():
        print(f"{dtype}:", ", ".join(f"{counts[verdict]} {verdict}" for verdict in reversed(VERDICTS)))
    return int(any(counts["WRONG"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
