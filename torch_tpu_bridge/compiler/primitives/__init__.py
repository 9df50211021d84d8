"""Our own primitives: operations that a trace records whole, each with a record of what the compiler must know."""

from .markers import head, refusal
from .moe import grouped_matmul
from .paged_attention import attention

__all__ = ["attention", "grouped_matmul", "head", "refusal"]
