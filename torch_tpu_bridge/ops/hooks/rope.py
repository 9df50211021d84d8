"""Rotary embeddings whose frequencies follow the length of the sequence: dynamic NTK and LongRoPE.

Transformers takes that length from the largest position in a call, which in a flat batch is another sequence's. So each
token brings its own *horizon*: the length that Transformers' `generate` would have seen when it came to that token.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import jax
import torch
from jax import Array
from torch.utils import _pytree as pytree
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...blame import delegates
from ..dispatch import traced, value_of


def thresholds(root: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str | None, str, int]]:
    """Each such embedding, with its type of layer, its kind, and the length up to which its frequencies are fixed."""
    module: Any
    for module in root.modules():
        kinds: Any = getattr(module, "rope_type", None) if hasattr(type(module).forward, "__wrapped__") else None
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind in ("dynamic", "longrope") and hasattr(module, "max_seq_len_cached"):
                settings = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
                fixed = module.max_seq_len_cached if kind == "dynamic" else settings["original_max_position_embeddings"]
                yield module, layer_type, kind, fixed


@contextmanager
def use_horizons(root: torch.nn.Module, horizons: Array) -> Iterator[None]:
    """`horizons` has an entry for each token."""
    rules: dict[Any, dict[str | None, tuple[str, int]]] = {}
    for module, layer_type, kind, fixed in thresholds(root):
        rules.setdefault(module, {})[layer_type] = kind, fixed
    with ExitStack() as stack:
        for module, by_layer_type in rules.items():
            stack.enter_context(
                mock.patch.object(module, "forward", partial(_forward, module, by_layer_type, horizons))
            )
        yield


@delegates
def _forward(
    module: Any, rules: Any, horizons: Array, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> Any:
    options = {"layer_type": layer_type} if layer_type else {}
    plain = partial(inspect.unwrap(type(module).forward), module, x, **options)
    if layer_type not in rules:
        return plain(position_ids)
    (kind, fixed), name = rules[layer_type], f"{layer_type}_inv_freq" if layer_type else "inv_freq"
    short, found = getattr(module, name), list[Any]()

    @delegates
    def one_token(position: Array, horizon: Array) -> list[Array]:
        length = traced(horizon, torch.int64)
        seen = length if kind == "dynamic" else fixed + 1
        long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=seen, layer_type=layer_type)
        setattr(module, name, torch.where(length > fixed, long, short))
        found.extend(pytree.tree_flatten(plain(traced(position[..., None], position_ids.dtype))))
        setattr(module, name, short)
        return [value_of(table).squeeze(-2) for table in found[0]]

    arrays = jax.vmap(one_token, in_axes=(-1, 0), out_axes=-2)(value_of(position_ids), horizons)
    return found[1].unflatten(traced(array, table.dtype) for array, table in zip(arrays, found[0], strict=True))
