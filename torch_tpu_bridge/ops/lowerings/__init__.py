"""Which JAX function computes each ATen operator: torchax's where it is known to be right, or else ours.

A lowering gets arrays for tensors. The dispatcher promotes the inputs of pointwise operators and casts every result.
"""

from . import arithmetic, indexing, layers, linalg, pooling, shapes  # noqa: F401
from .table import Lowering, LoweringTable, aten, lowers, torchax_lowering

own_lowering = lowers.find

__all__ = ["Lowering", "LoweringTable", "aten", "own_lowering", "torchax_lowering"]
