"""Lets PyTorch code say where a model's head begins."""

from torch import Tensor

from ...compiler.primitives import head
from ..dispatch import is_tracing
from ..tensor import traced, value_of


def as_head_input(hidden: Tensor) -> Tensor:
    """The same tensor. In a trace, a step ends here, and whatever follows runs only on the rows that are asked for."""
    return traced(head(value_of(hidden)), hidden.dtype) if is_tracing() else hidden
