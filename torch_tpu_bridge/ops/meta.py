"""Shape inference by PyTorch's meta kernels: the shapes, strides and dtypes of an operator's results."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import torch
from jax.tree_util import PyTreeDef
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from ..blame import delegates
from .memory import Strided


class _TensorSpec(NamedTuple):
    """All of a tensor but its data, as a key for the cache of results."""

    layout: Strided
    dtype: torch.dtype
    conjugated: bool
    negated: bool


def meta_result(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The result of `op` on the meta device. It is cached and shared, so it must not be changed."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    specs = (_TensorSpec(Strided.of(x), x.dtype, x.is_conj(), x.is_neg()) if torch.is_tensor(x) else x for x in leaves)
    return _result(op, torch.get_default_dtype(), structure, *specs)


@lru_cache(maxsize=4096, typed=True)
@delegates
def _result(op: OpOverload, default_dtype: torch.dtype, structure: PyTreeDef, *leaves: Any) -> Any:
    """The cached result of `op` on the meta device. `default_dtype` is here only as part of the cache's key."""
    with _disable_current_modes():
        args, kwargs = structure.unflatten(map(_on_meta, leaves))
        if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
            kwargs["device"] = "meta"
        return op(*args, **kwargs)


def _on_meta(leaf: object) -> object:
    if not isinstance(leaf, _TensorSpec):
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf
    tensor = torch.empty(leaf.layout.end, dtype=leaf.dtype, device="meta").as_strided(*leaf.layout)
    torch._C._set_conj(tensor, leaf.conjugated)
    torch._C._set_neg(tensor, leaf.negated)
    return tensor
