"""Reads the scales that a checkpoint brings for an 8-bit KV cache, under the names that quantizers have used."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from ...compiler.matmuls import layer_number
from ...errors import CheckpointError

_CACHE_SCALE = re.compile(r"\.(\d+)\.(?:[\w.]*\.)?(?:(q|k|v|kv)_scale|([qkv])_proj\.output_scale)$")
# Those of activations, which we leave unrounded, and the zero points that symmetric schemes save all the same.
_UNUSED_SCALE = re.compile(
    r"[._](input(_global)?_scale(_ub)?|activation_scale|prob_scale|output_scale|(input|[qkv])_zero_point)$"
)


def is_cache_scale(key: str) -> bool:
    return bool(_CACHE_SCALE.search(key))


def is_activation_scale(key: str) -> bool:
    return bool(_UNUSED_SCALE.search(key)) and not is_cache_scale(key)


def read_cache_scales(
    keys: Iterable[str], read: Callable[[str], Tensor], factor: float
) -> dict[int, dict[str, np.ndarray]]:
    """The saved scales times `factor`, by layer number and then by "q", "k" or "v": one scale, or one for each head."""
    by_layer: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for key in keys:
        match = _CACHE_SCALE.search(key)
        layer = layer_number(key)
        if not match or layer is None:
            continue
        scales = read(key).float().flatten().numpy() * factor
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise CheckpointError(f"The scale {key} must be a positive number.")
        for letter in match[2] or match[3]:  # a "kv" scale serves both
            earlier = by_layer[layer].setdefault(letter, scales)
            if not np.array_equal(earlier, scales):
                raise CheckpointError(f"Layer {layer} has several scales like {key}, and they differ.")
    return dict(by_layer)
