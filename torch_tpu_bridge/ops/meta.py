"""What PyTorch's meta kernels say of an operator's results: their shapes, strides and dtypes."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..blame import delegates
from .memory import Strided


class _Spec(NamedTuple):
    layout: Strided
    dtype: torch.dtype
    conjugated: bool
    negated: bool


def meta_result(op: Any, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = jax.tree.flatten((args, kwargs))
    specs = (_Spec(Strided.of(x), x.dtype, x.is_conj(), x.is_neg()) if torch.is_tensor(x) else x for x in leaves)
    return _result(op, torch.get_default_dtype(), structure, *specs)


@lru_cache(maxsize=4096, typed=True)
@delegates
def _result(op: Any, default_dtype: torch.dtype, structure: Any, *leaves: Any) -> Any:
    with _disable_current_modes():
        args, kwargs = structure.unflatten(map(_on_meta, leaves))
        if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
            kwargs["device"] = "meta"
        return op(*args, **kwargs)


def _on_meta(leaf: Any) -> Any:
    if not isinstance(leaf, _Spec):
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf
    tensor = torch.empty(leaf.layout.end, dtype=leaf.dtype, device="meta").as_strided(*leaf.layout)
    torch._C._set_conj(tensor, leaf.conjugated)
    torch._C._set_neg(tensor, leaf.negated)
    return tensor
