"""RoPE whose frequencies follow the length of the sequence: dynamic NTK and LongRoPE.

Transformers takes that length from the largest position in a call, which in a flat batch is another sequence's. So each
token brings its own *horizon*: the length that Transformers' `generate` would have seen when it came to that token.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import torch
from jax import Array
from torch.utils import _pytree as pytree
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...blame import delegates
from ...compat import replaced
from ..dispatch import traced, value_of


class _Scaling(NamedTuple):
    """A RoPE type, and the length up to which its frequencies are fixed."""

    rope_type: str
    threshold: int


def thresholds(root: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str | None, str, int]]:
    """Each such embedding, with its layer type, its RoPE type, and the length up to which its frequencies are fixed."""
    module: Any
    for module in root.modules():
        if not hasattr(type(module).forward, "__wrapped__"):  # by Transformers' `dynamic_rope_update`
            continue
        rope_types: Any = getattr(module, "rope_type", None)
        by_layer_type = rope_types if isinstance(rope_types, dict) else {None: rope_types}
        for layer_type, rope_type in by_layer_type.items():
            if rope_type not in ("dynamic", "longrope") or not hasattr(module, "max_seq_len_cached"):
                continue
            settings = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
            if rope_type == "dynamic":
                yield module, layer_type, rope_type, module.max_seq_len_cached
            else:
                yield module, layer_type, rope_type, settings["original_max_position_embeddings"]


@contextmanager
def use_horizons(root: torch.nn.Module, horizons: Array) -> Iterator[None]:
    """Within this, each token's frequencies follow its own entry of `horizons`."""
    scalings: dict[torch.nn.Module, dict[str | None, _Scaling]] = {}
    for module, layer_type, rope_type, threshold in thresholds(root):
        scalings.setdefault(module, {})[layer_type] = _Scaling(rope_type, threshold)
    with ExitStack() as stack:
        for module, by_layer_type in scalings.items():
            forward = partial(_forward, module, by_layer_type, horizons)
            stack.enter_context(replaced(module, "forward", forward))
        yield


@delegates
def _forward(
    module: Any,
    scalings: dict[str | None, _Scaling],
    horizons: Array,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    layer_type: str | None = None,
) -> Any:
    """The module's own `forward`, without its update of the frequencies, mapped over the tokens."""
    options = {"layer_type": layer_type} if layer_type else {}
    own_forward = partial(inspect.unwrap(type(module).forward), module, x, **options)
    if layer_type not in scalings:
        return own_forward(position_ids)
    rope_type, threshold = scalings[layer_type]
    buffer_name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
    short_frequencies = getattr(module, buffer_name)
    tables: list[torch.Tensor] = []
    structure: Any = None

    @delegates
    def one_token(position: Array, horizon: Array) -> list[Array]:
        nonlocal tables, structure
        length = traced(horizon, torch.int64)
        seq_len = length if rope_type == "dynamic" else threshold + 1
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](module.config, seq_len=seq_len, layer_type=layer_type)
        setattr(module, buffer_name, torch.where(length > threshold, long_frequencies, short_frequencies))
        result = own_forward(traced(position[..., None], position_ids.dtype))
        setattr(module, buffer_name, short_frequencies)
        tables, structure = pytree.tree_flatten(result)
        return [value_of(table).squeeze(-2) for table in tables]

    arrays = jax.vmap(one_token, in_axes=(-1, 0), out_axes=-2)(value_of(position_ids), horizons)
    return structure.unflatten(traced(array, table.dtype) for array, table in zip(arrays, tables, strict=True))
