"""`x[mask]` on its way to `y[mask] = ...`, where its length, which depends on the mask's values, is never needed."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree

from ..errors import UnsupportedError
from .lowerings import aten
from .tensor import TracedTensor, traced, value_of

_ROW_BY_ROW = {aten.to, aten._to_copy, aten.linear, aten.layer_norm, aten.floor_divide, aten.rsub, aten.detach}


class Selection(TracedTensor):
    """`rows` has room for every row. The chosen come first, and the first is repeated, as broadcasting would do."""

    rows: torch.Tensor
    reason: str

    @staticmethod
    def of(rows: torch.Tensor, reason: str) -> "Selection":
        self = Selection.wrap(None, rows)
        self.rows, self.reason = rows, reason
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(self.reason)

    stored = size = numel = nelement = __len__ = _refuse
    shape = property(_refuse)


def select(x: torch.Tensor, mask: torch.Tensor, reason: str) -> Selection:
    flags = jnp.ravel(value_of(mask))
    order = jnp.argsort(flags == 0, stable=True)
    chosen = jnp.where(flags[order], order, order[:1])
    return Selection.of(x.reshape(flags.size, *x.shape[mask.ndim :])[traced(chosen, torch.int64)], reason)


def with_selections(op: Any, args: Any, kwargs: Any) -> Any:
    tensors = [leaf for leaf in jax.tree.leaves((args, kwargs)) if torch.is_tensor(leaf)]
    first, *rest = selections = [x for x in tensors if isinstance(x, Selection)]
    plain_args, plain_kwargs = pytree.tree_map_only(Selection, lambda x: x.rows, (args, kwargs))
    if op is aten.index_put_.default and args[2] is first and not rest:
        (mask, *others), rank = args[1], first.ndim
        if not others and mask is not None and mask.dtype == torch.bool and args[0].ndim - mask.ndim + 1 == rank:
            return op(*plain_args, **plain_kwargs)
    others = [x for x in tensors if not isinstance(x, Selection)]
    if op.overloadpacket in (aten.linear, aten.layer_norm):
        apart = args[0] is first and not rest and first.ndim > (1 if op.overloadpacket is aten.linear else len(args[1]))
    else:
        alike = all((x.ndim, len(x.rows)) == (first.ndim, len(first.rows)) for x in selections)
        apart = alike and all(x.ndim < first.ndim for x in others)
    if not apart or not (torch.Tag.pointwise in op.tags or op.overloadpacket in _ROW_BY_ROW):
        raise UnsupportedError(first.reason)
    if op._schema.is_mutable and args[0] is not first:
        raise UnsupportedError(first.reason)
    result = op(*plain_args, **plain_kwargs)
    return first if result is first.rows else pytree.tree_map(lambda x: Selection.of(x, first.reason), result)
