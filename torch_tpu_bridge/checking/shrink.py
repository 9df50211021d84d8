"""A smaller copy of a config that still has every kind of layer, and attention of the same shape."""

import re
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..errors import UnsupportedError

_MOST = {
    r"vocab_size(_per_layer_input)?": 2048,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|n_inner": 256,
    r"num_(local_)?experts|n_routed_experts": 32,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts": 16,
}


def shrunken(config: PreTrainedConfig, build: Any) -> PreTrainedConfig:
    """`build` makes a module with no weights from a config. A change that it refuses is left out."""
    module = build(config)
    for change in (_fewer_layers(module), *(_capped(pattern, most) for pattern, most in _MOST.items())):
        with suppress(UnsupportedError, ValueError, TypeError):
            smaller = type(config).from_dict(change(config.to_dict()), name_or_path=config.name_or_path)
            build(smaller)
            config = smaller
    return config


def layers_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The entries of the list that holds the most parameters."""
    root = module.get_decoder() if hasattr(module, "get_decoder") else module  # type: ignore[operator]
    lists = [part for part in root.modules() if isinstance(part, torch.nn.ModuleList)]
    layers = {*max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=())}
    return {name: part for name, part in module.named_modules() if part in layers}


def _fewer_layers(module: Any) -> Any:
    layers, text = list(layers_of(module).values()), module.config.get_text_config(decoder=True)
    by_layer = [value for value in text.to_dict().values() if isinstance(value, list) and len(value) == len(layers)]
    kinds = [repr(([*layer.state_dict()], [each[i] for each in by_layer])) for i, layer in enumerate(layers)]
    depth = max([2, *(kinds.index(kind) + 1 for kind in kinds)])

    def change(name: str, value: Any) -> Any:
        if isinstance(value, list) and len(value) == len(layers):
            return value[:depth]
        counts_layers = re.fullmatch(r"(num|n)_(hidden_|decoder_)?layers?|decoder_layers", name)
        return min(depth, value) if counts_layers and value == len(layers) else value

    return lambda values: _mapped(values, change)


def _capped(pattern: str, most: int) -> Any:
    def change(name: str, value: Any) -> Any:
        if type(value) is int and re.fullmatch(pattern, name):
            return min(value, most)
        return 0 if name == "pad_token_id" and re.fullmatch(pattern, "vocab_size") and (value or 0) >= most else value

    return lambda values: _mapped(values, change)


def _mapped(values: dict[str, Any], change: Any) -> dict[str, Any]:
    return {k: _mapped(v, change) if isinstance(v, dict) else change(str(k), v) for k, v in values.items()}
