"""The lowerings, JAX functions that compute ATen operators: torchax's where it is known to be right, or else ours.

A lowering gets arrays for tensors. The dispatcher promotes the inputs of pointwise operators and casts every result.
"""

from . import arithmetic, indexing, layers, linalg, pooling, shapes  # noqa: F401
from .table import Args, Kwargs, Lowering, LoweringTable, aten, lowers, torchax_lowering

own_lowering = lowers.find

__all__ = ["Args", "Kwargs", "Lowering", "LoweringTable", "aten", "own_lowering", "torchax_lowering"]
