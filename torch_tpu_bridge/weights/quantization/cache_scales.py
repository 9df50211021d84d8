"""The scales that a checkpoint brings for an 8-bit cache, under the names that its makers have used."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from ...compiler.matmuls import layer_number
from ...errors import CheckpointError

_SCALE = re.compile(r"\.(\d+)\.(?:[\w.]*\.)?(?:(q|k|v|kv)_scale|([qkv])_proj\.output_scale)$")
# Those of activations, which we leave unrounded, and the zero points that symmetric schemes save all the same.
_BYSTANDERS = re.compile(r"[._](input_scale(_ub)?|activation_scale|prob_scale|output_scale|(input|[qkv])_zero_point)$")


def is_cache_scale(key: str) -> bool:
    return bool(_SCALE.search(key))


def is_activation_scale(key: str) -> bool:
    return bool(_BYSTANDERS.search(key)) and not is_cache_scale(key)


def read_cache_scales(keys: Iterable[str], read: Callable[[str], Tensor], factor: float) -> dict[int, dict]:
    """By a layer's number and then by "q", "k" or "v": one scale, or one for each head."""
    found: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for key in keys:
        if (match := _SCALE.search(key)) and (number := layer_number(key)) is not None:
            scales = read(key).float().flatten().numpy() * factor
            if not (np.isfinite(scales) & (scales > 0)).all():
                raise CheckpointError(f"The scale {key} must be a positive number.")
            for kind in match[2] or match[3]:
                if not np.array_equal(found[number].setdefault(kind, scales), scales):
                    raise CheckpointError(f"Layer {number} has several scales like {key}, and they differ.")
    return dict(found)
