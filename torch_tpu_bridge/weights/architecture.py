"""Compares two models in all but the values of their weights: their layers, and the settings that they compute by."""

import copy
import inspect
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, masking_utils, modeling_rope_utils

_NUMBERED = re.compile(r"(?:^|\.)(\d+)\.")
# Settings that matter only to training, to loading, to other heads or to what a call returns.
_HARMLESS = re.compile(
    r"""_(?!remove_final_layer_norm).* | ignore_keys_at_rope_validation
    | architectures | auto_map | transformers_version | (torch_)?dtype | quantization_config | name_or_path
    | use_cache | cache_implementation | return_dict | output_(attentions|hidden_states|router_logits)
    | (pad|bos|eos|sep|unk|mask|decoder_start)_(token_id|index) | tie_word_embeddings | num_logits_to_keep
    | .*(dropout|pdrop|layerdrop|drop_path|input_jitter|initializer|loss_coef|loss_alpha|z_loss).* | init_std
    | gradient_checkpointing | pretraining_tp | chunk_size_feed_forward | .*_implementation | use_mamba_kernels
    | id2label | label2id | num_labels | problem_type | summary_.* | classifier_.* | task_specific_params""",
    re.VERBOSE,
)
_ROPE_BY_LENGTH = "dynamic", "longrope", "yarn"  # their frequencies may depend on max_position_embeddings


def stack_of(name: str) -> str | None:
    """The path of the list of layers that a weight is in, if it is in one."""
    found = _NUMBERED.search(name)
    return name[: found.start()] if found else None


def layer_numbers(sizes: Mapping[str, int]) -> list[int]:
    """The numbers of the layers in the largest list of them, from the size of each named weight."""
    totals: Counter[str] = Counter()
    numbers = defaultdict(set)
    for name, size in sizes.items():
        if found := _NUMBERED.search(name):
            totals[name[: found.start()]] += size
            numbers[name[: found.start()]].add(int(found[1]))
    return sorted(numbers[max(totals, key=totals.__getitem__)]) if totals else []


def differences(new: PreTrainedConfig, loaded: PreTrainedConfig) -> list[str]:
    """A phrase for each setting that changes the computation and is not the same in the two configs."""
    if new.model_type != loaded.model_type:  # one may be the other's language model
        new = new.get_text_config(decoder=True)
        loaded = loaded.get_text_config(decoder=True)
    if new.model_type != loaded.model_type:
        return [f"model_type is {new.model_type!r}, not {loaded.model_type!r}"]
    return list(_differences(new, loaded, ""))


def _differences(new: PreTrainedConfig, loaded: PreTrainedConfig, path: str) -> Iterator[str]:
    names = {name for name in (*vars(new), *vars(loaded)) if not _HARMLESS.fullmatch(name)}
    if _layer_overrides(new) != _layer_overrides(loaded):
        yield f"{path}per_layer_config is {_layer_overrides(new)}, not {_layer_overrides(loaded)}"
    theirs, ours = _settings(new, names), _settings(loaded, names)
    words = _words_in_modeling_code(type(new).__module__)
    for name in sorted(names):
        value, old = theirs.get(name), ours.get(name)
        if isinstance(value, PreTrainedConfig) and isinstance(old, PreTrainedConfig):
            yield from _differences(value, old, f"{path}{name}.")
        elif value != old and (words is None or name in words or hasattr(PreTrainedConfig, name)):
            yield f"{path}{name} is {value!r}, not {old!r}"


def _layer_overrides(config: PreTrainedConfig) -> Any:
    return _plain(getattr(vars(config).get("_heterogeneity_spec"), "per_layer_overrides", {}))


def _settings(config: PreTrainedConfig, names: set[str]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    if getattr(config, "rope_parameters", None):
        config.standardize_rope_params()  # building a model does this to its config
    own = vars(config)  # `getattr` refuses a setting that some layers override
    found = {name: _plain(own[name] if name in own else getattr(config, name, None)) for name in names}
    rope = found.get("rope_parameters") or {}
    kinds = [each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]
    if kinds and not any(kind in _ROPE_BY_LENGTH for kind in kinds):
        found.pop("max_position_embeddings", None)
    return found


def _plain(value: Any) -> Any:
    """Without what differs only in spelling: tuples, entries that are None, and the older name of `rope_type`."""
    if isinstance(value, dict):
        older = "type" if "rope_type" in value else None
        return {str(name): _plain(x) for name, x in value.items() if x is not None and name != older}
    return [_plain(x) for x in value] if isinstance(value, list | tuple) else value


@cache
def _words_in_modeling_code(config_module: str) -> frozenset[str] | None:
    """What the models beside a config may read, or None if their code is not found. The rest are notes."""
    with suppress(KeyError, OSError, TypeError):
        sources = sys.modules[config_module], masking_utils, modeling_rope_utils
        shared = [Path(inspect.getfile(source)) for source in sources]
        if files := [*shared[0].parent.glob("modeling_*.py")]:
            return frozenset(word for file in (*files, *shared) for word in re.findall(r"\w+", file.read_text("utf-8")))
    return None
