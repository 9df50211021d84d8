"""Ways to call a Transformers model on the next tokens of one sequence, with what it kept of the earlier ones."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from ...blame import model_code
from ..calling import call, numbers_its_own_positions

# From a module, token ids, how many came before, and the state (at first None), to logits and the new state.
type ForwardFn = Callable[[Any, torch.Tensor, int, Any], tuple[torch.Tensor, Any]]

_CACHE_NAMES = *ALL_CACHE_NAMES, "past_key_values", "cache_params"
_NEVER_FULL = 2**30


def cache_argument(module: torch.nn.Module) -> str | None:
    return next((name for name in _CACHE_NAMES if name in inspect.signature(module.forward).parameters), None)


def with_own_cache(module: Any, token_ids: torch.Tensor, num_computed: int, cache: Any) -> tuple[torch.Tensor, Any]:
    """Call the model with its own cache, as `generate` does."""
    name = cache_argument(module)
    assert name
    if not num_computed and getattr(module, "_supports_default_dynamic_cache", lambda: True)():
        with model_code():
            cache = DynamicCache(config=module.config)
        for layer in cache.layers:  # the mask applies the window, and a layer that only grows can be kept in pages
            if hasattr(layer, "sliding_window"):
                layer.sliding_window = _NEVER_FULL
    positions = torch.arange(token_ids.shape[1]) + num_computed
    offered = {"position_ids": positions[None], "cache_position": positions}
    if numbers_its_own_positions(module):
        offered.clear()
    output = call(module, token_ids, **offered, **{name: cache}, use_cache=True)
    returned = (output.get(name) for name in _CACHE_NAMES)
    return output["logits"], next((each for each in returned if each is not None), cache)


def by_rerunning(module: Any, token_ids: torch.Tensor, num_computed: int, earlier: Any) -> tuple[torch.Tensor, Any]:
    """Call the model on the whole sequence. This is the last resort, whose state is the tokens themselves."""
    whole = torch.cat([earlier, token_ids], 1) if num_computed else token_ids
    return call(module, whole, use_cache=False)["logits"][:, num_computed:], whole
