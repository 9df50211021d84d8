"""From PyTorch operators to JAX: the tensors that stand in during a trace, the lowerings, and the attention swap."""
