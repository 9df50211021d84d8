"""Shrinks a config, so that a small copy of a model can be checked. Its flags and spellings stay as they are."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..blame import model_code
from ..errors import UnsupportedError

# One way to shrink a config: it takes the settings of one level, and returns those that change.
type Cut = Callable[[dict[str, Any]], dict[str, Any]]

# The names under which model families keep each size.
_LAYERS = r"(num|n)_(hidden_|decoder_)?layers?|decoder_layers"
_HIDDEN = r"hidden_size|d_model|n_embd|word_embed_proj_dim"
_MLPS = r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|n_inner|share_expert_dim"
_HEADS = r"(\w+_)?num_attention_heads|n_heads?|num_heads"
_KV_HEADS = r"(\w+_)?num_(global_)?(key_value|kv)_heads|multi_query_group_num"
_WINDOWS = r"(sliding_|attention_)?window(_size)?|attention_chunk_size|floor_scale|index_topk"
_CLAMPS = r"\w*soft_?cap\w*|swiglu_limit|clip_qkv"
_VOCAB = 2048
LONGEST_WINDOW = 32


def shrunken[C: (PreTrainedConfig, dict[str, Any])](config: C, *cuts: Cut) -> C:
    """A copy of a config, or of its JSON, with the cuts made at every level."""
    config = copy.deepcopy(config)
    for cut in cuts:
        for settings in _levels(config):
            settings.update(cut(settings))
    return config


def cuts_that_build(
    config: PreTrainedConfig, cuts: Sequence[Cut], build: Callable[[PreTrainedConfig], object]
) -> list[Cut]:
    """Those of `cuts` that a model takes. `build` makes a module with no weights from a config."""
    with suppress(UnsupportedError):
        build(shrunken(config, *cuts))
        return list(cuts)
    kept: list[Cut] = []
    for cut in cuts:
        with suppress(UnsupportedError):
            build(shrunken(config, *kept, cut))
            kept.append(cut)
    return kept


def layers_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """A model's decoder layers by name: the entries of the `ModuleList` that holds the most parameters."""
    with model_code():
        root = module.get_decoder() if hasattr(module, "get_decoder") else module  # type: ignore[operator]
    lists = [part for part in root.modules() if isinstance(part, torch.nn.ModuleList)]
    largest = max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=())
    layers = set(largest)
    return {name: part for name, part in module.named_modules() if part in layers}


def fewer_layers(config: PreTrainedConfig, *modules: torch.nn.Module) -> Cut:
    """Keep the layers up to the first of each kind, in any of the `modules` that were built from `config`."""
    total = len(layers_of(modules[0]))
    text_settings = vars(config.get_text_config(decoder=True))
    per_layer = [value for value in text_settings.values() if _has_entry_per_layer(value, total)]
    # A list of every layer's number, such as of those that are MoE, does not tell them apart.
    per_layer = [values for values in per_layer if list(values) != list(range(total))]
    depth = 2
    for module in modules:
        layers = list(layers_of(module).values())[:total]
        kinds = [repr((_structure(layer), [values[i] for values in per_layer])) for i, layer in enumerate(layers)]
        flags = [repr(_flags(layer)) for layer in layers]
        # Flags that only one layer has may mark it as the last of its kind, as some layer of the copy will be.
        shared_flags = [each for each in flags if flags.count(each) > 1]
        first_layers = [*map(kinds.index, kinds), *map(flags.index, shared_flags)]
        depth = max(depth, max(first_layers, default=0) + 1)

    def cut(settings: dict[str, Any]) -> dict[str, Any]:
        counts = {name: min(depth, total) for name, count in _sizes(settings, _LAYERS).items() if count == total}
        lists = {name: x[:depth] for name, x in settings.items() if _has_entry_per_layer(x, total, str(name))}
        return counts | lists

    return cut


def capped(pattern: str, most: int) -> Cut:
    """Cap the settings whose names fit `pattern`."""
    return lambda settings: {name: min(size, most) for name, size in _sizes(settings, pattern).items()}


def smaller_mlps(settings: dict[str, Any]) -> dict[str, Any]:
    """Cap the MLPs' intermediate sizes.

    In a narrow model, an MLP of four times the hidden size is left alone: some classes assume that.
    """
    hidden = next(iter(_sizes(settings, _HIDDEN).values()), 0)
    sizes = _sizes(settings, _MLPS).items()
    return {name: min(size, 256) for name, size in sizes if size != 4 * hidden or hidden > 1024}


def smaller_vocabulary(settings: dict[str, Any]) -> dict[str, Any]:
    """Cap the vocabulary. Special tokens that would fall outside it move to its upper half."""

    def moved(token: object) -> object:
        return _VOCAB // 2 + token % (_VOCAB // 2) if type(token) is int and token >= _VOCAB else token

    tokens = {name: x for name, x in settings.items() if re.fullmatch(r"\w+_token_(id|index)", str(name))}
    tokens = {name: [*map(moved, x)] if isinstance(x, list) else moved(x) for name, x in tokens.items()}
    return tokens | capped(r"(\w+_)?vocab_size(_per_layer_input)?", _VOCAB)(settings)


def fewer_experts(settings: dict[str, Any]) -> dict[str, Any]:
    """Cap the number of an MoE's experts, and how many each token is routed to."""
    total = capped(r"(moe_)?num_(local_)?experts|n_routed_experts", 32)(settings)
    return total | capped(r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts", 16)(settings)


def fewer_heads(settings: dict[str, Any]) -> dict[str, Any]:
    """Cut the number of attention heads, and the hidden size with it.

    Heads keep their size, and stay multi-head, grouped or multi-query.
    """
    heads = _sizes(settings, _HEADS)
    old_heads = next(iter(heads.values()), 0)
    new_heads = 6 if old_heads.bit_count() > 1 else 4  # ALiBi has one rule for powers of two, and another for the rest
    if old_heads <= new_heads:
        return {}
    kv_heads = {name: new_heads if n == old_heads else min(n, 2) for name, n in _sizes(settings, _KV_HEADS).items()}
    hidden = _sizes(settings, _HIDDEN)
    old_width = next(iter(hidden.values()), 0)
    width_per_head = old_width // old_heads
    sets_head_size = old_width == old_heads * (settings.get("head_dim") or width_per_head)
    new_width = new_heads * (width_per_head if sets_head_size else 48)
    mlps = {name: 4 * new_width for name, size in _sizes(settings, _MLPS).items() if size == 4 * old_width}
    return dict.fromkeys(heads, new_heads) | kv_heads | dict.fromkeys(hidden, new_width) | mlps


def shorter_windows(settings: dict[str, Any]) -> dict[str, Any]:
    """Shorten attention windows to at most `LONGEST_WINDOW`. Those that were equal stay so."""
    windows = _sizes(settings, _WINDOWS).items()
    return {name: min(8 + size.bit_length(), LONGEST_WINDOW) for name, size in windows if size > LONGEST_WINDOW}


def tighter_clamps(settings: dict[str, Any]) -> dict[str, Any]:
    """Lower soft caps and clamps, since random weights would never reach those of a trained model."""
    clamps = {name: x for name, x in settings.items() if re.fullmatch(_CLAMPS, str(name)) and type(x) in (int, float)}
    return {name: min(float(limit), 1.0) for name, limit in clamps.items()}


def unquantized(settings: dict[str, Any]) -> dict[str, Any]:
    """Clear the quantization settings."""
    return dict.fromkeys(settings.keys() & {"quantization_config", "compression_config"})


def _levels(node: object) -> Iterator[dict[str, Any]]:
    """The settings of a config, and of each config or dict nested in it."""
    settings = vars(node) if isinstance(node, PreTrainedConfig) else node
    if isinstance(settings, dict):
        yield settings
        for name, child in list(settings.items()):
            if name != "quantization_config":
                yield from _levels(child)


def _sizes(settings: dict[str, Any], pattern: str) -> dict[str, int]:
    """The positive integer settings whose names fit `pattern`."""
    return {name: x for name, x in settings.items() if type(x) is int and x > 0 and re.fullmatch(pattern, str(name))}


def _has_entry_per_layer(value: Any, layers: int, name: str = "") -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and name.endswith("pattern"))
    return is_sequence and len(value) == layers


def _structure(layer: torch.nn.Module) -> list[object]:
    """A layer's parameter shapes, and its submodules with their attention windows."""
    found: list[object] = [tuple(parameter.shape) for parameter in layer.parameters()]
    for name, part in layer.named_modules():
        found.append((name, type(part).__name__, [x for key, x in vars(part).items() if "window" in key]))
    return found


def _flags(layer: torch.nn.Module) -> list[tuple[str, bool | None]]:
    """The attributes of a layer and its submodules that are True, False or None."""
    return [(key, x) for part in layer.modules() for key, x in vars(part).items() if isinstance(x, bool | None)]
