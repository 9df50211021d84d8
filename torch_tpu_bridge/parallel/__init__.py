"""Tensor parallelism as a pass over a traced program. The model knows nothing of it."""
