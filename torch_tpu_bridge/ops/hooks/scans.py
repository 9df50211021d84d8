"""Puts the recurrent primitives in the place of Transformers' short convolution, delta rules and Mamba scans.

Transformers has no registry for these. Each modeling file has its own copy of a few functions, with the signatures of
the GPU packages that they stand in for, and looks them up by name at every call.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import RLock
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ...blame import delegates
from ...compat import replaced
from ...compiler.primitives.record import Record
from ...compiler.primitives.recurrent import convolution_p, gated_delta_rule_p, mamba1_scan_p, mamba2_scan_p
from ...errors import UnsupportedError
from ..dispatch import traced, value_of

# A file's functions are shared by all threads, so one trace at a time replaces them, and only that one sees ours.
_LOCK = RLock()
_ACTIVE = ContextVar("recurrent_primitives", default=False)
# What the functions would apply, and a paged trace never gives them. Like ours, they pass over any other keyword.
_REFUSED = {"cu_seqlens", "cu_seq_lens_q", "seq_idx", "initial_state", "initial_states", "z"}
_REFUSED |= {"output_final_state", "return_final_states", "return_last_state"}


@contextmanager
def recurrent_primitives(root: torch.nn.Module) -> Iterator[None]:
    """Within this, the module's recurrences are traced as primitives. A function that a user has replaced stays."""
    files = {sys.modules.get(kind.__module__) for part in root.modules() for kind in type(part).__mro__}
    with _LOCK, ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(True))
        for file in filter(None, files):
            for name, ours in _REPLACEMENTS.items():
                theirs: Any = vars(file).get(name)
                if theirs and _is_unpatched(theirs):
                    stack.enter_context(replaced(file, name, partial(_either, ours, theirs)))
        yield


def _is_unpatched(function: Any) -> bool:
    """Whether it is Transformers' own code, as are the functions that it wraps and those that it calls by name."""
    if isinstance(function, torch.nn.Module):  # where `kernels` is installed, it makes a module of each
        return _is_unpatched(inspect.getclosurevars(type(function).forward).nonlocals.get("func"))
    namespace = getattr(function, "__globals__", {})  # `functools.wraps` copies `__module__`, and not this
    if not namespace.get("__name__", "").startswith("transformers."):
        return False
    if wrapped := getattr(function, "__wrapped__", None):
        return _is_unpatched(wrapped)
    named = (namespace.get(name) for name in _names_in(function.__code__) if name != function.__name__)
    return all(_is_unpatched(each) for each in named if _is_a_helper(each))


def _is_a_helper(value: Any) -> bool:
    """Whether it is a modeling file's function, or what a user has put in the place of one."""
    home = getattr(value, "__globals__", {}).get("__name__", "")
    is_library = home.startswith(("torch.", "transformers.")) and not home.startswith("transformers.models.")
    return isinstance(value, (FunctionType, partial)) and not is_library


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@delegates
def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if _ACTIVE.get() else theirs)(*args, **kwargs)


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **others: Any
) -> Tensor:
    """The short causal convolution. `hidden_states` are `[1, channels, tokens]`, and `weight` is `[channels, taps]`."""
    _check(hidden_states, others)
    x = hidden_states[0].T.to(weight.dtype)
    out = _apply(convolution_p, torch.float32, x, weight.T) if weight.shape[1] > 1 else x * weight.T
    out = (out if bias is None else out + bias).to(weight.dtype)
    out = out if activation is None else ACT2FN[activation](out)
    return out.to(hidden_states.dtype).T[None]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule.

    Each operand is `[1, tokens, heads, ...]`. The log decay `g` is one number for a head, or one for each key channel.
    """
    _check(query, others)
    q, k = (x[0].float() for x in (query, key))
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    decay = g[0].float().reshape(*beta.shape[1:], -1)
    out = _apply(gated_delta_rule_p, value.dtype, q * q.shape[-1] ** -0.5, k, value[0], decay, beta[0].float())
    return out[None].to(query.dtype), None


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **others: Any,
) -> Tensor:
    """The Mamba-2 scan.

    `hidden_states` are `[1, tokens, heads, head_size]`, and `B` and `C` are `[1, tokens, groups, state_size]`.
    """
    _check(hidden_states, others)
    x = hidden_states[0]
    steps = _time_steps(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)
    out = _apply(mamba2_scan_p, torch.float32, x, steps.float(), A.float(), B[0], C[0])
    return (out if D is None else out + D[:, None] * x.float())[None]


def _mamba1_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **others: Any,
) -> Tensor:
    """The Mamba-1 scan. Tokens are the last axis, as in `hidden_states`, which are `[1, channels, tokens]`."""
    _check(hidden_states, others)
    x = hidden_states[0].T
    steps = _time_steps(dt[0].T, delta_bias, delta_softplus)
    out = _apply(mamba1_scan_p, torch.float32, x, steps.float(), A.float(), B[0].T, C[0].T).to(x.dtype)
    out = out if D is None else out + x * D
    out = out if z is None else out * F.silu(z[0].T)
    return out.T[None]


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _apply(primitive: Record, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    return traced(primitive.bind(*map(value_of, operands)), dtype)


def _check(x: Tensor, others: dict[str, Any]) -> None:
    given = sorted(name for name in _REFUSED & others.keys() if others[name] is not None and others[name] is not False)
    if given:
        raise UnsupportedError(f"A recurrent layer was given {', '.join(given)}, which the kernel does not apply")
    if len(x) != 1:
        raise UnsupportedError("A recurrent layer was given a batch of its model's own making")


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _mamba1_scan,
}
